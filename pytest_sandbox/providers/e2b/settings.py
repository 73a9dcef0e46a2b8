"""The settings and defaults that E2B's provider and its service share."""

import sys
from dataclasses import dataclass

from pytest_sandbox.errors import Unavailable
from pytest_sandbox.providers.cloud import settings as variables

PYTHON = "{}.{}".format(*sys.version_info)
#: Built in the account when it is first needed.
PYTHON_TEMPLATE = f"pytest-sandbox-python-{PYTHON.replace('.', '-')}"


@dataclass(frozen=True, kw_only=True)
class E2BSettings(variables.CloudSettings):
    """The `E2B_*` variables."""

    auto_resume: bool
    domain: str
    sandbox_url: str
    #: The maximum run time of a sandbox under the account's plan, in seconds, as configured.
    plan_limit: int


def build_duration_error(seconds: float, limit: float) -> Unavailable:
    return Unavailable(
        f"a test is expected to take {seconds / 60:.0f} min, and the E2B plan stops a sandbox "
        f"after {limit / 60:.0f} min",
        "split the test, change the plan, or use another provider",
    )
