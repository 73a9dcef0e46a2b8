"""Simulates files in /proc/self for every process of a sandbox.

A mount cannot cover them, since each process has its own. The launcher's outer process therefore
intercepts the system calls that open them.
"""

import _socket
import errno
import os
import select
from collections.abc import Callable, Mapping

from pytest_sandbox.kernel import forks, linux, observer, requests, seccomp
from pytest_sandbox.kernel.notifications import CallDispatcher, Notification, send_listener
from pytest_sandbox.providers.native.launcher import spawner

_NOT_A_PLAIN_READ = os.O_WRONLY | os.O_RDWR | os.O_DIRECTORY | os.O_PATH
_RULE_MODULES: list[seccomp.Rule] = [
    ("open", [(1, _NOT_A_PLAIN_READ, 0)], seccomp.NOTIFY),
    ("openat", [(2, _NOT_A_PLAIN_READ, 0)], seccomp.NOTIFY),
    ("openat2", [], seccomp.NOTIFY),
]


def run(files: Mapping[str, bytes | None], start: Callable[[int], object]) -> int:
    """Call `start` in a fork, serve `files` until it exits, and return its exit status.

    `start` receives a descriptor, which the sandbox's first process must pass to `redirect_opens`.
    """
    inbox, outbox = _socket.socketpair()
    os.set_inheritable(outbox.fileno(), True)
    pid = spawner.fork_and_run(start, outbox.fileno())
    outbox.close()
    contents = {os.fsencode(name): content for name, content in files.items()}
    call_observer = observer.CallObserver(is_outside=True)

    def handle_call(call: Notification) -> int | None:
        if requests.is_request(call):
            return call_observer.add_subscriber(call)
        call_observer.observe_call(call)
        return _handle_open(call, contents) if call.name.startswith("open") else None

    CallDispatcher(inbox, handle_call).run({linux.open_pidfd(pid): select.POLLIN})
    return forks.wait_for_exit(pid)


def redirect_opens(outbox: int) -> None:
    try:
        send_listener(
            outbox, seccomp.install_filter([*_RULE_MODULES, *observer.build_rules(range(0))])
        )
    except OSError as error:
        raise OSError(f"simulating /proc/self: {error.strerror}") from None
    os.close(outbox)


def _handle_open(call: Notification, files: Mapping[bytes, bytes | None]) -> int | None:
    path_index = int(call.name != "open")
    try:
        path = call.read_absolute_path(path_index)
        if not path.endswith(tuple(name.rpartition(b"/")[2] for name in files)):
            return None
        flags = call.ints[path_index + 1]
        if call.name == "openat2":
            flags = memoryview(call.read_memory(call.arguments[2], 8)).cast("Q")[0]
    except (OSError, TypeError):  # a bad argument, which the kernel will report
        return None
    name = _strip_proc_prefix(path)
    if name not in files or flags & _NOT_A_PLAIN_READ:
        return None
    if (content := files[name]) is None:
        raise OSError(errno.ENOENT, "hidden")
    copy = linux.call_libc("memfd_create", "simulated", 0)
    try:
        os.pwrite(copy, content, 0)
        return call.add_descriptor(copy, flags)
    finally:
        os.close(copy)


def _strip_proc_prefix(path: bytes) -> bytes:
    """Return `path` relative to /proc/PID, or b"". PID 1 is excluded: it has separate files."""
    match os.path.normpath(path).lstrip(b"/").split(b"/"):
        case [b"proc", process, b"task", _, *rest] | [b"proc", process, *rest]:
            if process in (b"self", b"thread-self") or (process.isdigit() and process != b"1"):
                return b"/".join(rest)
    return b""
