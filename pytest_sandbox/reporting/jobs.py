"""The jobs of a matrix, with the names shared by nox, CI systems and merged reports."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from pytest_sandbox.routing.traits import BUILT_IN

FREE_PROVIDERS = tuple(name for name, traits in BUILT_IN.items() if traits.kind != "cloud")
#: What the `availability` plugin prints before its reason.
UNAVAILABLE = "the provider is unavailable: "


class NoxJob(NamedTuple):
    """One cell of the matrix: a provider, with a Python version or a profile."""

    provider: str
    python: str = ""
    #: The profile that `provider` simulates.
    simulate: str = ""

    @property
    def name(self) -> str:
        """The name of the job's column and report file."""
        subject = f"simulate-{self.simulate.replace('/', '-')}" if self.simulate else self.provider
        return f"{subject}-{self.python}" if self.python else subject

    @property
    def session(self) -> str:
        version = f"-{self.python}" if self.python else ""
        if self.simulate:
            return f"simulate{version}({self.simulate})"
        return f"sandbox{version}({self.provider})"


def parse_python_version(job: str, providers: Iterable[str]) -> str:
    """Return the version in a `NoxJob.name`, such as "3.11" in "docker-pypy3.11".

    Return "" for other names, such as "alpine-3.19".
    """
    subjects = "|".join(map(re.escape, {*BUILT_IN, *providers}))
    match = re.fullmatch(rf"(?:{subjects}|simulate-.+)-[a-z-]*(3(?:\.\d+){{1,2}})t?", job)
    return match[1] if match else ""
