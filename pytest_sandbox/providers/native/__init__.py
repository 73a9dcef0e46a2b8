"""The `native` provider: the operating system's own confinement. See docs/providers.md."""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pytest_sandbox.providers.native.provider import PROVIDER as PROVIDER


def __getattr__(name: str) -> object:
    """Import PROVIDER lazily, so that launchers do not pay for the host-side imports."""
    if name != "PROVIDER":
        raise AttributeError(name)
    from pytest_sandbox.providers.native.provider import PROVIDER

    return PROVIDER
