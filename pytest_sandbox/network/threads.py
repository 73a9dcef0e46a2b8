"""The host's threads that wait on sockets for one sandbox."""

import _socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

THREAD_NAME = "sandbox-network"
#: A sandbox must not be able to use up the host's threads.
MAX_THREADS = 4096


class SocketThreads:
    """Starts socket threads, and interrupts them by shutting their sockets down."""

    def __init__(self) -> None:
        self.is_stopped = False
        self._sockets: set[_socket.socket] = set()
        self._lock = threading.Lock()
        self._slots = threading.Semaphore(MAX_THREADS)

    def start(self, function: Callable[..., object], *arguments: object) -> threading.Thread | None:
        """Run `function` in a thread, ignoring OSError. Return None at MAX_THREADS."""

        def run() -> None:
            try:
                with suppress(OSError):
                    function(*arguments)
            finally:
                self._slots.release()

        if not self._slots.acquire(blocking=False):
            return None
        thread = threading.Thread(target=run, name=THREAD_NAME, daemon=True)
        thread.start()
        return thread

    @contextmanager
    def track_socket(
        self, socket: _socket.socket, *, close_on_error: bool = False
    ) -> Iterator[None]:
        """Register `socket` for the duration of the block, so that `stop` interrupts its I/O."""
        try:
            with self._lock:
                if self.is_stopped:
                    raise ConnectionAbortedError
                self._sockets.add(socket)
            yield
        except OSError:
            if close_on_error:
                socket.close()
            raise
        finally:
            with self._lock:
                self._sockets.discard(socket)

    def stop(self) -> None:
        with self._lock:
            self.is_stopped = True
            for socket in self._sockets:
                with suppress(OSError):
                    socket.shutdown(_socket.SHUT_RDWR)
