"""Requests from a filtered process to its supervisor, which needs no descriptor for them.

A request is a `seccomp` call with an operation that the kernel does not have. The filter passes it
to the supervisor. Without such a filter it fails with EINVAL.
"""

import errno
import posix

from pytest_sandbox.kernel import linux, seccomp
from pytest_sandbox.kernel.notifications import Notification

#: Returns a pipe of the calls that fail. See `observer.CallObserver`.
SUBSCRIBE = b"subscribe"
#: Returns an inbox for a `CallDispatcher`, which receives the `connect` calls of descendants.
FORWARD_CONNECTS = b"forward-connects"
#: Starts a command outside the filter, so that it can install a listener of its own. Returns a
#: socket to its standard streams.
SPAWN_UNFILTERED = b"spawn-unfiltered"
#: Closes the listener, so that the caller's forks can each install one. From then on, the calls
#: that the caller's filter intercepts fail with ENOSYS, as this request does.
RELEASE_LISTENER = b"release-listener"

_OPERATION = 0x53424F58
_MAX_REQUEST_BYTES = 1 << 16
RULE: seccomp.Rule = ("seccomp", [(0, seccomp.WORD, _OPERATION)], seccomp.NOTIFY)


def send_request(*words: bytes) -> int | None:
    """Return a close-on-exec descriptor, or None if no supervisor grants the request."""
    data = b"\0".join(words)
    while "seccomp" in seccomp.NUMBERS:
        try:
            return linux.call_libc(
                "syscall", seccomp.NUMBERS["seccomp"], _OPERATION, len(data), data
            )
        except InterruptedError:
            continue
        except OSError:
            break
    return None


def is_request(call: Notification) -> bool:
    return call.name == "seccomp" and call.ints[0] == _OPERATION


def read_request(call: Notification) -> list[bytes]:
    if not 0 < call.ints[1] <= _MAX_REQUEST_BYTES:
        raise OSError(errno.E2BIG, f"a request of {call.ints[1]} bytes")
    return call.read_spans((call.arguments[2], call.ints[1])).split(b"\0")


def grant_request(call: Notification, descriptor: int) -> int:
    return call.add_descriptor(descriptor, posix.O_CLOEXEC)
