"""Reads the settings from the environment, and connects to the service when first needed."""

import warnings
from urllib.parse import urlsplit

from pytest_sandbox.errors import Unavailable, make_missing_extra_error
from pytest_sandbox.providers.cloud import settings as variables
from pytest_sandbox.providers.cloud.provider import CloudProvider
from pytest_sandbox.providers.cloud.service import CloudAPI, MachineSize
from pytest_sandbox.providers.daytona.settings import DEFAULT_SIZE, PYTHON_IMAGE, DaytonaSettings
from pytest_sandbox.routing.traits import BUILT_IN

_ARCHIVE, _DELETE = "DAYTONA_AUTO_ARCHIVE_INTERVAL", "DAYTONA_AUTO_DELETE_INTERVAL"
_USE_0X = "for a self-hosted server, pip install 'daytona<1'; for Daytona Cloud, unset {}"


class DaytonaProvider(CloudProvider[DaytonaSettings]):
    """The provider named `daytona`."""

    traits = BUILT_IN["daytona"]
    rate_variable = "DAYTONA_HOURLY_RATE"
    prices = (0.0504, 0.0162, 3.95)
    default_size = DEFAULT_SIZE
    gpu_size = MachineSize(4, 16384)  # Daytona's default size would cost as much as the GPU

    def load_settings(self) -> DaytonaSettings:
        key = variables.get_key("DAYTONA_API_KEY", "a key from the Daytona dashboard")
        stop = variables.get_int("DAYTONA_AUTO_STOP_INTERVAL", 5, "minutes")
        archive = variables.get_int(_ARCHIVE, 5, "minutes", minimum=0)
        delete = variables.get_int(_DELETE, 1440, "minutes", minimum=-1)
        timeout = variables.get_int("DAYTONA_TIMEOUT", 180, "seconds")
        is_legacy = _is_legacy_sdk()
        return DaytonaSettings(
            name="daytona",
            title="Daytona",
            key_variable="DAYTONA_API_KEY",
            key=key,
            endpoint=_get_legacy_endpoint() if is_legacy else _get_cloud_endpoint(delete),
            image_variable="DAYTONA_IMAGE",
            image=variables.get_text("DAYTONA_IMAGE", PYTHON_IMAGE),
            ttl_seconds=stop * 60,
            keep=delete != 0,
            lifecycle=(stop, archive, delete),
            create_timeout=600,  # it may have to pull an image
            setup_limit=("DAYTONA_TIMEOUT", timeout),
            is_legacy=is_legacy,
            archive_minutes=archive,
            delete_minutes=delete,
        )

    def create_api(self, settings: DaytonaSettings) -> CloudAPI:
        # Both SDK versions warn about variables that are handled here, and a project may turn
        # warnings into errors. `catch_warnings` is not thread-safe.
        warnings.filterwarnings("ignore", module=str(__package__))
        if settings.is_legacy:
            from pytest_sandbox.providers.daytona.v0 import LegacyService

            return LegacyService(settings)
        from pytest_sandbox.providers.daytona.v2 import DaytonaCloudAPI

        return DaytonaCloudAPI(settings)


def _is_legacy_sdk() -> bool:
    from importlib.metadata import PackageNotFoundError, version

    try:
        return version("daytona").startswith("0.")
    except PackageNotFoundError:
        raise make_missing_extra_error("daytona") from None


def _get_legacy_endpoint() -> str:
    url = variables.get_url("DAYTONA_SERVER_URL") or variables.get_url("DAYTONA_API_URL")
    if not url and variables.get_text("DAYTONA_V2_API_URL"):
        raise Unavailable(
            "the installed 0.x SDK ignores DAYTONA_V2_API_URL, and would send the key elsewhere",
            "pip install 'daytona>=2', or set DAYTONA_SERVER_URL",
        )
    return url or "https://app.daytona.io/api"


def _get_cloud_endpoint(delete_minutes: int) -> str:
    url = variables.get_url("DAYTONA_V2_API_URL")
    # DAYTONA_API_URL may be there for other programs, if the 2.x SDK has a server of its own.
    for name in ("DAYTONA_SERVER_URL", *(["DAYTONA_API_URL"] if _is_cloud(url) else [])):
        if not _is_cloud(variables.get_url(name)):
            raise Unavailable(
                f"the installed 2.x SDK ignores {name}, and would send your key to Daytona Cloud",
                _USE_0X.format(name),
            )
    for name in (_ARCHIVE, *([_DELETE] if delete_minutes else [])):
        if variables.get_text(name):
            raise Unavailable(f"the installed 2.x SDK cannot honour {name}", _USE_0X.format(name))
    return url


def _is_cloud(url: str) -> bool:
    return not url or f".{urlsplit(url).hostname}".endswith((".daytona.io", ".daytona.com"))
