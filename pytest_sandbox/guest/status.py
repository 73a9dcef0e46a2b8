"""The worker's current phase, in memory that is shared with the agent and survives a crash."""

import math
import mmap
import os
import struct
from typing import get_args

from pytest_sandbox.protocol.to_host import Activity

IDLE, COLLECT, SETUP, CALL, TEARDOWN, EXIT = range(6)
PHASES: tuple[Activity, ...] = get_args(Activity)
_HEAD = struct.Struct("Bxhid")
_SIZE = 4096


class Status:
    """One page of memory. The worker writes it without a system call."""

    def __init__(self, fd: int = -1) -> None:
        """With `fd`, an empty file, a process that did not inherit the page can map it too."""
        self.fd = fd
        if fd >= 0:
            os.ftruncate(fd, _SIZE + 1)
        self.map_page(fd)
        #: The test's monotonic deadline, or 0. `enter_phase` publishes it.
        self.deadline = 0.0
        self.enter_phase(IDLE)

    def map_page(self, fd: int) -> None:
        self._page = mmap.mmap(fd, _SIZE + 1)

    def enter_phase(self, phase: int, test_index: int = -1, subject: str = "") -> None:
        """Publish `phase`. `subject` is a collector's id or a fixture's name."""
        text = subject.encode(errors="backslashreplace")[: _SIZE - _HEAD.size]
        record = _HEAD.pack(phase, len(text), test_index, self.deadline) + text
        self._page[: len(record)] = record

    def read_deadline(self) -> float:
        return _HEAD.unpack_from(self._page)[-1] or math.inf

    def record_relay(self) -> None:
        """Count one read of the worker's output by the agent."""
        self._page[_SIZE] = (self._page[_SIZE] + 1) % 256

    def get_relay_count(self) -> int:
        """Return the number of relays, modulo 256."""
        return self._page[_SIZE]

    def read(self) -> tuple[int, int, str]:
        phase, length, test_index, _ = _HEAD.unpack_from(self._page)
        return phase, test_index, self._page[_HEAD.size : _SIZE][:length].decode(errors="replace")
