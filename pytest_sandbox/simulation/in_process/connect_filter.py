"""On Linux, redirects a child process's connections to metadata addresses to the simulation.

Each child gets a seccomp filter that hands its `connect` calls to a thread of ours. A filter cannot
be taken off again, so the test's own threads never get one: a child is started from a spare thread
that has it, and a fork installs its own. In one of our sandboxes the agent has the only listener,
and forwards those calls instead.
"""

import _socket
import errno
import io
import os
import posix  # pyfakefs's fixture patches `os`
import re
import socket
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from typing import Any

from pytest_sandbox.kernel import linux, requests, seccomp
from pytest_sandbox.kernel.notifications import CallDispatcher, Notification, send_listener
from pytest_sandbox.network.addresses import try_parse_address
from pytest_sandbox.simulation.in_process.patches import Patches
from pytest_sandbox.simulation.in_process.sockets import Sockets

#: The byte range of the address in each family's sockaddr.
_ADDRESS = {socket.AF_INET.value: slice(4, 8), socket.AF_INET6.value: slice(8, 24)}
_DNS = 53  # some clouds serve it at their metadata address
#: The pool must be large, because `os.system` blocks its thread until the command exits.
_MAX_THREADS = 1024
#: The filters of the running simulations, innermost last.
_filters: list["ConnectFilter"] = []


class ConnectFilter:
    """The filter of one simulation. It starts no thread until there is a child."""

    def __init__(self, sockets: Sockets, patches: Patches) -> None:
        self.sockets = sockets
        self._pid = os.getpid()
        self._lock = threading.Lock()
        self._channel: tuple[_socket.socket, _socket.socket] | None = None
        self._supervisor: threading.Thread | None = None
        self._threads = ThreadPoolExecutor(_MAX_THREADS, "simulated-spawn")
        self._this_thread = threading.local()
        self._is_supported: bool | None = None
        self._is_forwarded = False
        _filters.append(self)
        patches.callback(self._close_filter)

    def is_supported(self) -> bool:
        """Return False on an old kernel, or under another seccomp listener such as Landlock's."""
        if self._is_supported is None:
            try:
                self._run_filtered(lambda: None)
                self._start_supervisor()
                self._is_supported = True
            except OSError:
                self._is_supported = False
        return self._is_supported

    def spawn(self, real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Call the process-spawning function `real` from a thread that has the filter."""
        if self.is_supported() and os.getpid() == self._pid:  # a forked child's filter is inherited
            return self._run_filtered(lambda: real(*args, **kwargs))
        return real(*args, **kwargs)

    def _run_filtered(self, work: Callable[[], Any]) -> Any:
        caller = threading.get_native_id()

        def run() -> Any:
            if threading.get_native_id() == caller:
                raise OSError("threads are greenlets here")
            if not hasattr(self._this_thread, "is_filtered"):
                self._filter_this_thread()
                self._this_thread.is_filtered = True
            return work()

        return self._threads.submit(run).result()

    def _filter_this_thread(self) -> None:
        if not _may_read_children():
            raise OSError("a child's calls could not be read")
        outbox = self._open_channel()[1]
        if self._is_forwarded:
            return
        listener = seccomp.install_filter([("connect", [], seccomp.NOTIFY)])
        send_listener(outbox.fileno(), listener)

    def _open_channel(self) -> tuple[_socket.socket, _socket.socket]:
        with self._lock:
            if not self._channel and (inbox := requests.send_request(requests.FORWARD_CONNECTS)):
                self._channel = (
                    _socket.socket(fileno=inbox),
                    _socket.socket(fileno=posix.dup(inbox)),
                )
                self._is_forwarded = True
            self._channel = self._channel or _socket.socketpair()
            return self._channel

    def _start_supervisor(self) -> None:
        inbox, _ = self._open_channel()

        def run() -> None:
            with closing(inbox):
                CallDispatcher(inbox, _handle_connect).run()

        with self._lock:
            if not self._supervisor:
                self._supervisor = threading.Thread(target=run, name="metadata", daemon=True)
                self._supervisor.start()

    def _enter_fork(self) -> None:
        self._lock = threading.Lock()
        with suppress(OSError):
            self._is_supported = hasattr(self._this_thread, "is_filtered")
            self._filter_this_thread()
            self._is_supported = True
        for end in self._open_channel():
            end.close()

    def _close_filter(self) -> None:
        """Stop redirecting. The supervisor runs until all children exit, allowing their calls."""
        _filters.remove(self)
        if os.getpid() != self._pid:
            return
        self._threads.shutdown(wait=False)
        if not self._channel:
            return
        if self._is_forwarded:
            self._channel[1].shutdown(_socket.SHUT_RDWR)
        self._channel[1].close()
        if self._supervisor:
            self._supervisor.join(0.1)
        else:
            self._channel[0].close()


def _may_read_children() -> bool:
    get_dumpable = 3
    if linux.call_libc("prctl", get_dumpable, 0, 0, 0, 0) != 1:  # a fork inherits that
        return False
    try:
        setting = posix.open("/proc/sys/kernel/yama/ptrace_scope", os.O_RDONLY)
    except FileNotFoundError:
        return True
    with io.FileIO(setting) as file:
        return int(file.read()) <= 1


def _handle_connect(call: Notification) -> int | None:
    if not (running := _filters[-1:]):
        return None
    sockets, descriptor = running[0].sockets, call.ints[0]
    # If the caller's memory is unreadable, this raises and the connection fails.
    if not call.is_tcp():
        return None
    target = call.read_memory(call.arguments[1], 24).ljust(24, b"\0")
    family, port = memoryview(target).cast("H")[0], int.from_bytes(target[2:4])
    if family not in _ADDRESS or port == _DNS:
        return None
    host = str(try_parse_address(socket.inet_ntop(family, target[_ADDRESS[family]])))
    if not sockets.is_metadata(host):
        return None
    if not (state := re.search(rb"flags:\s*(\d+)", call.read_proc_file(f"fdinfo/{descriptor}"))):
        raise OSError(errno.EBADF, "closed meanwhile")
    flags = int(state[1], 8)
    with sockets.open_connection(host, port) as connection:
        connection.setblocking(not flags & os.O_NONBLOCK)
        call.add_descriptor(connection.fileno(), flags, replacing=descriptor)
    return 0


def _make_fork_hook(
    step: Callable[[ConnectFilter], object], pid: Callable[[], int]
) -> Callable[[], None]:
    def run_step() -> None:
        for innermost in _filters[-1:]:
            if innermost._pid == pid():  # a grandchild has already inherited the filter
                step(innermost)

    return run_step


os.register_at_fork(
    before=_make_fork_hook(ConnectFilter._open_channel, os.getpid),
    after_in_parent=_make_fork_hook(ConnectFilter._start_supervisor, os.getpid),
    after_in_child=_make_fork_hook(ConnectFilter._enter_fork, os.getppid),
)
