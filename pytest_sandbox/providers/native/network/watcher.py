"""The thread that polls a native sandbox's network sockets.

Most sandboxes never use the network, so handlers are imported at the first packet or query.
"""

import _socket
import functools
import select
from collections.abc import Callable
from contextlib import closing, suppress
from types import BuiltinFunctionType
from typing import TYPE_CHECKING

from pytest_sandbox.network.threads import SocketThreads
from pytest_sandbox.workspace.request import Request

if TYPE_CHECKING:
    from pytest_sandbox.network.firewall import Firewall

_MAX_PACKET_BYTES = 1 << 16
#: Takes a message and its sender.
Handler = Callable[[bytes, object], object]


class Watcher:
    """Owns a set of sockets and dispatches each message to its socket's handler."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self.threads = SocketThreads()
        self._sockets: dict[int, tuple[_socket.socket, Handler | None]] = {}
        is_builtin = isinstance(getattr(select, "poll", None), BuiltinFunctionType)
        self._poll = select.poll() if is_builtin else _SelectPoll()
        self._stop_signal, stopped = _socket.socketpair()
        self.watch_socket(stopped, None)

    @functools.cached_property
    def firewall(self) -> "Firewall":
        return self._request.create_firewall(is_remote=self._request.project.is_screened)

    def watch_socket(self, socket: _socket.socket, handler: Handler | None) -> None:
        """Call before `start`, or from a handler."""
        socket.settimeout(None)
        self._sockets[socket.fileno()] = socket, handler
        self._poll.register(socket, select.POLLIN)

    def close(self, socket: _socket.socket) -> None:
        self._poll.unregister(socket)
        del self._sockets[socket.fileno()]
        socket.close()

    def start(self) -> Callable[[], None]:
        """Start the thread; return a function that stops it after pending messages are handled."""
        thread = self.threads.start(self._run_loop)

        def stop() -> None:
            with closing(self._stop_signal):  # a forked child may hold it open
                self._stop_signal.shutdown(_socket.SHUT_WR)
            if thread:
                thread.join()
            self.threads.stop()

        return stop

    def _run_loop(self) -> None:
        try:
            while self._handle_next():
                pass
        finally:
            for socket, _ in self._sockets.values():
                socket.close()

    def _handle_next(self) -> bool:
        is_busy = False
        for descriptor, events in self._poll.poll():
            socket, handler = self._sockets.get(descriptor, (None, None))
            if socket and handler:
                is_busy = True
                if events & select.POLLHUP:
                    self.close(socket)
                with suppress(OSError):
                    handler(*socket.recvfrom(_MAX_PACKET_BYTES, _socket.MSG_DONTWAIT))
        return is_busy


class _SelectPoll:
    """A minimal `select.poll`, which eventlet lacks and gevent provides without POLLHUP."""

    def __init__(self) -> None:
        self._sockets: set[_socket.socket] = set()

    def register(self, socket: _socket.socket, events: int) -> None:
        self._sockets.add(socket)

    def unregister(self, socket: _socket.socket) -> None:
        self._sockets.remove(socket)

    def poll(self) -> list[tuple[int, int]]:
        def has_hung_up(socket: _socket.socket) -> bool:
            return socket.family == _socket.AF_UNIX and not socket.recv(1, _socket.MSG_PEEK)

        ready = select.select([*self._sockets], [], [])[0]
        return [
            (sock.fileno(), select.POLLHUP if has_hung_up(sock) else select.POLLIN)
            for sock in ready
        ]
