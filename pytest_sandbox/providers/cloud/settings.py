"""Reads the environment variables that configure a cloud. An empty value counts as unset."""

import getpass
import math
import os
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from pytest_sandbox.errors import InvalidValueError, Unavailable
from pytest_sandbox.routing.values import parse_boolean

DAY = 24 * 3600
#: The maximum TTL in seconds, and so the longest that a machine outlives a killed run.
MAX_TTL_SECONDS = 300


def get_text(name: str, default: str = "") -> str:
    return os.environ.get(name, "").strip() or default


def get_required(name: str, description: str) -> str:
    if not (value := get_text(name)):
        raise Unavailable(f"{name} is not set", f"set {name} to {description}")
    return value


def get_key(name: str, description: str = "") -> str:
    """Return an API key, which is required if `description` is given.

    The key is validated here, since an HTTP library would quote a malformed one in its error.
    """
    value = get_required(name, description) if description else get_text(name)
    if not (value.isascii() and value.isprintable()) or " " in value:
        raise InvalidValueError(
            f"{name} holds a space or a character that no key has. Copy the key again."
        )
    return value


def get_bool(name: str, default: bool) -> bool:
    try:
        return parse_boolean(get_text(name, str(default)))
    except ValueError:
        raise _build_error(name, "true or false") from None


def get_int(name: str, default: int, unit: str, *, minimum: int = 1, maximum: int = 10**8) -> int:
    try:
        if minimum <= (value := int(get_text(name, str(default)))) <= maximum:
            return value
    except ValueError:
        pass
    raise _build_error(
        name, f"{unit}: a whole number from {minimum} to {maximum}, such as {default}"
    )


def get_float(name: str, unit: str, example: float, *, minimum: float) -> float | None:
    try:
        if not get_text(name):
            return None
        if math.isfinite(value := float(get_text(name))) and value >= minimum:
            return value
    except ValueError:
        pass
    raise _build_error(name, f"a number of {unit} from {minimum:g} up, such as {example:g}")


def get_url(name: str, default: str = "") -> str:
    if not (value := get_text(name, default).rstrip("/")):
        return ""
    try:
        parts = urlsplit(value)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return value
    except ValueError:
        pass
    raise _build_error(name, "a URL that starts with https:// or http://")


def get_host(name: str, default: str = "") -> str:
    value = get_text(name, default).lower()
    is_ipv6 = value.count(":") > 1
    if not all(char.isalnum() or char in (":." if is_ipv6 else "-._") for char in value):
        raise _build_error(name, "a host name or an address, with no scheme or port")
    return value


def _build_error(name: str, expected: str) -> InvalidValueError:
    return InvalidValueError(f"{name} is {get_text(name)!r}. Set it to {expected}.")


def _get_reconnect_timeout() -> float:
    return get_float("SANDBOX_RECONNECT_TIMEOUT", "seconds", 120, minimum=1) or 120


def _get_user() -> str:
    try:
        return get_text("SANDBOX_USER_ID") or getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return str(os.getuid())


@dataclass(frozen=True, kw_only=True)
class CloudSettings:
    """The settings that the shared code needs. Each provider adds those of its SDK."""

    name: str
    title: str
    key_variable: str
    key: str = field(repr=False)
    endpoint: str
    image_variable: str
    image: str
    #: Seconds that a machine keeps running after each renewal.
    ttl_seconds: int
    #: Whether a machine is paused for the next run, or else deleted.
    keep: bool
    #: Other lifecycle settings fixed at creation. A machine with different ones is not reused.
    lifecycle: tuple[int, ...] = ()
    #: Seconds after which a paused machine is deleted, if the service does not expire it.
    retention: float = DAY
    request_timeout: float = 60
    create_timeout: float = 180
    #: Whether the service can block a machine's traffic, and gives each one a kernel of its own.
    is_isolated: bool = True
    #: (variable name, seconds) of the set-up timeout.
    setup_limit: tuple[str, float] | None = None
    #: Seconds for which a machine may be unreachable before it counts as lost.
    reconnect_timeout: float = field(default_factory=_get_reconnect_timeout)
    user: str = field(default_factory=_get_user)

    @property
    def heartbeat(self) -> float:
        return min(self.reconnect_timeout / 24, 5)

    @property
    def stall_timeout(self) -> float:
        """Seconds without data after which a stream is considered dead."""
        return min(self.reconnect_timeout / 4, 20)

    @property
    def lease_timeout(self) -> float:
        """Seconds that the relay waits for the host; longer than `reconnect_timeout`."""
        return self.reconnect_timeout * 1.5
