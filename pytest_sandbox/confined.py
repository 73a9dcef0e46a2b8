"""Detects whether this process runs inside a pytest-sandbox sandbox.

An environment variable could be stale, so the marker is a signature in RLIMIT_RSS, which every
descendant inherits regardless of its environment. Linux ignores that limit, and the value is too
large to have an effect on other systems.
"""

import sys

#: Turns off the observation of a sandbox's other processes, which takes its one seccomp listener.
OBSERVE_VARIABLE = "PYTEST_SANDBOX_OBSERVE"
_MODULUS = 1 << 24
#: The low bits of the limit. The high bits are as large as the hard limit allows.
_SIGNATURE = 0x5A4DB1


def is_confined() -> bool:
    if sys.platform == "win32":
        return False
    import resource

    return resource.getrlimit(resource.RLIMIT_RSS)[0] % _MODULUS == _SIGNATURE


def is_observation_off(value: str | None) -> bool:
    """Return True if `value`, the value of `OBSERVE_VARIABLE`, disables observation."""
    return (value or "").strip().lower() in ("0", "off", "false", "no")


def mark_as_confined() -> None:
    """Set the marker. Call inside a sandbox, in an ancestor process of the user's code."""
    import resource

    hard = resource.getrlimit(resource.RLIMIT_RSS)[1]
    maximum = 1 << 62 if hard == resource.RLIM_INFINITY else hard
    resource.setrlimit(
        resource.RLIMIT_RSS, (maximum // _MODULUS * _MODULUS - _MODULUS + _SIGNATURE, hard)
    )
