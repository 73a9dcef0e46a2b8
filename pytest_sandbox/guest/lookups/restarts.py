"""Retries the system calls that a signal can interrupt only in a sandbox.

There they wait for a supervisor, and one that is interrupted has not begun. Python repeats those
that can be interrupted anywhere, such as `open`, by itself.
"""

import _imp
import errno
import os
import posix
import select
import signal
import socket
from collections.abc import Callable
from typing import Any

from pytest_sandbox.guest.lookups.wrapping import SOCKET_CLASS, drop_wrapper_frame, replace_function

_FILE_CALLS = """chdir chmod chown fchown lchown link listdir lstat mkdir remove removexattr rename
    replace rmdir scandir setxattr stat truncate unlink utime""".split()  # noqa: SIM905
_PROCESS_CALLS = ("kill", "killpg", "sched_setaffinity", "setpriority")
# Bound at import, because eventlet removes `poll`.
_poll, _READABLE = select.poll, select.POLLIN | select.POLLERR


def restart_interrupted_calls(*, is_connect_only: bool) -> None:
    """`is_connect_only` says that the filter exempts this process's other calls, given ASLR."""
    from pytest_sandbox.kernel import linux

    is_connect_only = is_connect_only and linux.is_address_space_randomized()
    for owner, names in (
        (os, (*_FILE_CALLS, *_PROCESS_CALLS)),
        (SOCKET_CLASS, ("__init__", "bind", "listen", "getsockname", "getpeername")),
    ):
        for name in () if is_connect_only else names:
            replace_function(owner, name, _wrap_with_retry(getattr(owner, name)))
    for name in ("connect", "connect_ex"):
        wrapper = _wrap_with_retry(getattr(SOCKET_CLASS, name), _has_not_begun)
        replace_function(SOCKET_CLASS, name, wrapper)


def restart_calls_in_child() -> None:
    """Protect a Python subprocess, for which the filter exempts no call."""
    restart_interrupted_calls(is_connect_only=False)
    vars(posix).update(stat=os.stat, listdir=os.listdir)  # the import system calls these
    # These do not report EINTR as such.
    for owner, name in ((os, "access"), (_imp, "create_dynamic")):
        replace_function(owner, name, _wrap_with_signals_blocked(getattr(owner, name)))


def _wrap_with_signals_blocked(function: Callable[..., Any]) -> Callable[..., Any]:
    faults = {signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGSEGV}
    blocked = signal.valid_signals() - faults

    def call_with_signals_blocked(*arguments: Any, **keywords: Any) -> Any:
        previous = signal.pthread_sigmask(signal.SIG_BLOCK, ())
        try:
            signal.pthread_sigmask(signal.SIG_BLOCK, blocked)  # may run a handler that raises
            return function(*arguments, **keywords)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, previous)

    return call_with_signals_blocked


def _wrap_with_retry(
    function: Callable[..., Any], was_interrupted: Callable[..., bool] | None = None
) -> Callable[..., Any]:
    def call_with_retry(*arguments: Any, **keywords: Any) -> Any:
        while True:
            try:
                result = function(*arguments, **keywords)
            except BaseException as error:
                if not (isinstance(error, InterruptedError) and error.errno == errno.EINTR):
                    drop_wrapper_frame(error)
                    raise
            else:
                if not (was_interrupted and was_interrupted(result, *arguments)):
                    return result

    return call_with_retry


def _has_not_begun(result: int | None, sock: socket.socket, address: Any) -> bool:
    """Return True if `connect` never started. Python assumes that it continues after EINTR."""
    if result:
        return result == errno.EINTR
    try:
        sock.getpeername()
    except OSError:  # also after a reset, and for port 0
        (poller := _poll()).register(sock, _READABLE)
        is_reset = any(events & _READABLE for _, events in poller.poll(0))
        return not is_reset and (sock.family == socket.AF_UNIX or address[1] != 0)
    return False
