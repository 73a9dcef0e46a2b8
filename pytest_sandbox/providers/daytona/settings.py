"""The settings and defaults that Daytona's provider and both SDK adapters share."""

import sys
from dataclasses import dataclass

from pytest_sandbox.providers.cloud import settings as variables
from pytest_sandbox.providers.cloud.service import MachineSize

#: The default image. Daytona's own default may have a different Python version than the host.
PYTHON_IMAGE = "python:{}.{}".format(*sys.version_info)
DEFAULT_SIZE = MachineSize(1, 1024)


@dataclass(frozen=True, kw_only=True)
class DaytonaSettings(variables.CloudSettings):
    """The `DAYTONA_*` variables."""

    is_legacy: bool
    archive_minutes: int
    delete_minutes: int


def is_registry_image(image: str) -> bool:
    """Return True if `image` is a registry reference, not a Daytona snapshot or image name."""
    return ":" in image or "/" in image
