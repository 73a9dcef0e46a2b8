"""Mock servers for the cloud services, on loopback, for use with the real SDKs.

They are written from the SDKs' sources and the services' documentation, and may differ from the
real services.
"""

import contextlib
import importlib
import importlib.metadata
import importlib.util

NAMES = ("e2b", "daytona", "cubesandbox")


def get_unavailable_reason(name):
    """Return why this machine cannot run the mock server `name`, or None."""
    from tests.standins.machine import get_unsupported_reason

    # CubeSandbox runs E2B's agent, so its mock server checks requests against E2B's models.
    for module in (name, "aiohttp", *(["e2b"] if name == "cubesandbox" else [])):
        if importlib.util.find_spec(module) is None:
            return f"{module} is not installed"
    return get_unsupported_reason()


@contextlib.contextmanager
def run_server(name):
    """Yield a running `base.MockServer`. Its `env` holds the variables for the SDK."""
    if name not in NAMES:
        raise ValueError(f"there is no mock server for {name!r}; choose from {', '.join(NAMES)}")
    if name == "daytona":
        name += "0" if importlib.metadata.version("daytona").startswith("0.") else "2"
    with importlib.import_module(f"{__name__}.{name}").MockServer() as standin:
        yield standin
