"""Deduplicates and summarizes the progress messages of sandboxes that start together."""

import contextlib
import threading
from collections.abc import Callable, Iterator

from pytest_sandbox.clock import monotonic

_REPEAT_SECONDS = 30
_COUNT_SECONDS = 5


class StartProgress:
    """The progress of all the sandboxes that one provider is starting."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._lock = threading.Lock()
        self._suppressed_until: dict[str, float] = {}
        self._starting = self._ready = 0
        self._counted = 0.0

    @contextlib.contextmanager
    def track_start(self, show: Callable[[str], None]) -> Iterator[Callable[[str], None]]:
        """Count one starting sandbox, and yield `show` with recently shown lines filtered out."""

        def show_if_new(line: str) -> None:
            with self._lock:
                if monotonic() < self._suppressed_until.get(line, 0):
                    return
                self._suppressed_until[line] = monotonic() + _REPEAT_SECONDS
            show(line)

        with self._lock:
            if not self._starting:
                self._ready, self._counted, self._suppressed_until = 0, monotonic(), {}
            self._starting += 1
        try:
            yield show_if_new
        finally:
            with self._lock:
                self._starting -= 1
        with self._lock:
            self._ready += 1
            if self._starting and monotonic() > self._counted + _COUNT_SECONDS:
                self._counted = monotonic()
                show(f"{self._ready} of {self._ready + self._starting} ready on {self._name}")
