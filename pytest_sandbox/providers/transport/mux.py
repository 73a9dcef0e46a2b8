"""Multiplexes messages and pipes over one byte stream to a container or cloud machine.

Both ends run this module. It is sent as source, so it may use only the standard library.
"""

from __future__ import annotations

import contextlib
import json
import queue
import threading
from collections.abc import Callable, Iterator

from pytest_sandbox.protocol.codec import FrameCodec, write_all
from pytest_sandbox.threads import start_thread

TYPE_CHECKING = False  # importing `typing` would slow every start
if TYPE_CHECKING:
    import socket
    from typing import IO, Any

_MESSAGE, _DATA, _CREDIT, _CLOSED = range(4)
_CHUNK = 64 << 10
# Flow control: an unread pipe blocks its writer after this many bytes; other pipes continue.
_WINDOW = 4 << 20
_CODEC = FrameCodec("!BII", range(_CLOSED + 1), 16 << 20)  # kind, pipe, length
#: Process n uses pipes 3n, 3n + 1 and 3n + 2. Pipe numbers for sockets start here.
FIRST_CONNECTION = 1 << 31


def open_raw_stdout() -> IO[bytes]:
    return open(1, "wb", buffering=0, closefd=False)


class Mux:
    """A multiplexer: one end of the byte stream."""

    def __init__(self, read: Callable[[int], bytes], write: Callable[[bytes], None]) -> None:
        self._read, self._write = read, write
        self._write_lock = threading.Lock()
        self._changed = threading.Condition()
        self._credit: dict[int, int] = {}
        self._receive_queues: dict[int, queue.SimpleQueue[bytes]] = {}
        #: The number of bytes that the peer may still send on each pipe.
        self._receive_window: dict[int, int] = {}
        self._ended = False

    def send_message(self, **message: object) -> None:
        self._send_frame(_MESSAGE, 0, json.dumps(message).encode())

    def iter_messages(self) -> Iterator[dict[str, Any]]:
        """Yield messages and route pipe data. All pipes close on EOF or a malformed frame."""
        try:
            while True:
                (kind, pipe), payload = _CODEC.read_frame(self._read)
                if kind == _MESSAGE:
                    yield dict(json.loads(payload))
                else:
                    self._route_frame(kind, pipe, payload)
        except (EOFError, OSError, ValueError, TypeError, RecursionError):
            return
        finally:
            with self._changed:
                self._ended = True
                self._credit.clear()
                for chunks in self._receive_queues.values():
                    chunks.put(b"")
                self._changed.notify_all()

    def send_from(self, pipe: int, source: IO[bytes]) -> Callable[[], object]:
        """Return a function that starts sending `source`; call it once the peer knows `pipe`."""
        with self._changed:
            if not self._ended:
                self._credit[pipe] = _WINDOW
        return lambda: start_thread(self._pump_source, pipe, source)

    def receive_into(
        self, pipe: int, sink: IO[bytes], on_done: Callable[[], object] = tuple
    ) -> None:
        with self._changed:
            self._receive_window[pipe] = _WINDOW + _CHUNK
            chunks = self._receive_queues[pipe] = queue.SimpleQueue()
            if self._ended:
                chunks.put(b"")
        start_thread(self._drain_queue, pipe, chunks, sink, on_done)

    def attach_socket(self, pipe: int, connection: socket.socket) -> Callable[[], object]:
        """Relay `connection` in both directions. Return the start function of `send_from`."""
        source: Any = connection.makefile("rb", buffering=0)
        sink: Any = connection.makefile("wb", buffering=0)

        def close_connection() -> None:
            with connection, contextlib.suppress(OSError):
                connection.shutdown(2 if self._ended else 1)  # SHUT_RDWR wakes the reader too

        self.receive_into(pipe, sink, close_connection)
        return self.send_from(pipe, source)

    def _route_frame(self, kind: int, pipe: int, payload: bytes) -> None:
        with self._changed:
            if kind == _DATA and pipe in self._receive_queues:
                self._receive_window[pipe] -= len(payload)
                if self._receive_window[pipe] < 0:
                    raise ValueError("the peer exceeded the receive window")
                self._receive_queues[pipe].put(payload)
            elif kind == _CREDIT and pipe in self._credit:
                self._credit[pipe] += int(payload)
            elif kind == _CLOSED:
                self._credit.pop(pipe, None)
            self._changed.notify_all()

    def _pump_source(self, pipe: int, source: IO[bytes]) -> None:
        with source:
            while True:
                try:
                    chunk = source.read(_CHUNK)
                except OSError:  # a connection that was reset
                    chunk = b""
                with self._changed:
                    self._changed.wait_for(lambda: self._credit.get(pipe, 1) > 0)
                    if pipe not in self._credit:
                        return
                    self._credit[pipe] -= len(chunk)
                    if not chunk:
                        del self._credit[pipe]
                self._send_frame(_DATA, pipe, chunk)
                if not chunk:
                    return

    def _drain_queue(
        self,
        pipe: int,
        chunks: queue.SimpleQueue[bytes],
        sink: IO[bytes],
        on_done: Callable[[], object],
    ) -> None:
        delivered = 0
        with sink:
            try:
                for chunk in iter(chunks.get, b""):
                    write_all(sink, chunk)
                    delivered += len(chunk)
                    if delivered >= _WINDOW // 4:
                        with self._changed:
                            self._receive_window[pipe] = (
                                self._receive_window.get(pipe, 0) + delivered
                            )
                        self._send_frame(_CREDIT, pipe, b"%d" % delivered)
                        delivered = 0
            except OSError:
                self._send_frame(_CLOSED, pipe, b"")
        with self._changed:
            self._receive_queues.pop(pipe, None)
            self._receive_window.pop(pipe, None)
        on_done()

    def _send_frame(self, kind: int, pipe: int, payload: bytes) -> None:
        # `iter_messages` reports EOF
        with self._write_lock, contextlib.suppress(OSError, ValueError):
            self._write(_CODEC.encode_frame(kind, pipe, payload=payload))
