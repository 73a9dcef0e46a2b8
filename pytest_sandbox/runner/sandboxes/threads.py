"""Background threads that start and stop sandboxes concurrently."""

import socket
import threading
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from pytest_sandbox.threads import start_thread

T = TypeVar("T")


class Threads:
    """Runs tasks in threads and hands results to the main thread, which owns runner state."""

    def __init__(self) -> None:
        #: Readable when `deliver_results` has a result. None until the first thread starts.
        self.wakeup: socket.socket | None = None
        self._waker: socket.socket
        #: For each result, a callback that delivers it and a callback that discards it.
        self._results: deque[tuple[Callable[[], None], Callable[[], None]]] = deque()
        self._stop_threads: list[threading.Thread] = []
        self._lock = threading.Lock()
        self._is_closed = False

    def start(
        self, task: Callable[[], T], on_result: Callable[[T], None], discard: Callable[[T], None]
    ) -> None:
        """Run `task` in a thread. Its result goes to `on_result`, or after `close` to `discard`."""
        if not self.wakeup:
            self.wakeup, self._waker = socket.socketpair()

        def run() -> None:
            self.await_stops()  # so that a released machine can be reused
            value = task()
            with self._lock:
                if not self._is_closed:
                    self._results.append((partial(on_result, value), partial(discard, value)))
                    self._waker.send(b"\0")
                    return
            discard(value)

        start_thread(run)

    def stop(self, task: Callable[[], None], in_thread: bool) -> None:
        if not in_thread:
            task()
            return
        thread = start_thread(task)
        self._stop_threads = [*filter(threading.Thread.is_alive, self._stop_threads), thread]

    def deliver_results(self) -> None:
        while self._results and self.wakeup:
            self.wakeup.recv(1)
            self._results.popleft()[0]()

    def await_stops(self) -> None:
        for thread in self._stop_threads:
            thread.join()

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
        while self._results:
            self.stop(self._results.popleft()[1], in_thread=True)
        if self.wakeup:
            self.wakeup.close()
            self._waker.close()
            self.wakeup = None
        self.await_stops()
