"""A worker's connection to the monitor in its agent."""

import contextlib
import json
import os
import select
from typing import NamedTuple

from pytest_sandbox.clock import monotonic
from pytest_sandbox.guest.monitor.requests import MonitorReply, MonitorRequest, StopWatching
from pytest_sandbox.protocol.structs import as_list

# Bound now, because tests patch these modules.
_read, _pread, _write_all, _exit, _select = os.read, os.pread, os.write, os._exit, select.select
_getpid, _close = os.getpid, os.close


class MonitorEnds(NamedTuple):
    """A worker's descriptors, and the pid that all of the sandbox's processes descend from."""

    requests: int
    replies: int
    #: Readable when a watched file has changed. Only the agent reads from it.
    inotify: int | None
    #: /proc/loadavg, whose last field is the most recently allocated pid.
    load_average: int | None
    reaper_pid: int


class MonitorClient:
    """Sends requests to the monitor. A worker and its forks use the descriptors one at a time."""

    def __init__(self, ends: MonitorEnds) -> None:
        self.reaper_pid = ends.reaper_pid
        #: Whether the monitor must check for changes after every test, regardless of the cost.
        self.is_exact = False
        self._pid = _getpid()
        self._ends = ends
        self._encode = json.JSONEncoder(default=as_list).encode
        self._decode = json.JSONDecoder().decode
        self._watched_fds = [] if ends.inotify is None else [ends.inotify]
        self._is_polling = ends.inotify is None
        self._last_pid = b""

    def adopt_fork(self) -> None:
        """Let this fork of the worker send requests."""
        self._pid = _getpid()

    def list_descriptors(self) -> dict[str, int]:
        names = ("requests", "replies", "inotify", "load_average")
        return {name: fd for name in names if (fd := getattr(self._ends, name)) is not None}

    def is_own_process(self) -> bool:
        """Return False in a fork that a test or a plugin has made."""
        return _getpid() == self._pid

    def may_have_changes(self) -> bool:
        """Return False if no watched file has changed and no process has started since the last
        request. This takes two system calls."""
        if self._is_polling or _select(self._watched_fds, [], [], 0)[0]:
            return True
        return not self._last_pid or self._read_last_pid() != self._last_pid

    def send_request(self, request: MonitorRequest) -> MonitorReply:
        """Send `request` and return its reply. Replies to interrupted requests are skipped."""
        self._last_pid = self._read_last_pid()
        request_id = monotonic()
        # The first line break ends the earlier request, if that was sent only in part.
        data = memoryview(f"\n{self._encode([request_id, as_list(request)])}\n".encode())
        while data:
            data = data[_write_all(self._ends.requests, data) :]
        received = b""
        while True:
            received += _read(self._ends.replies, 1 << 16) or _exit(1)  # the agent is gone
            *lines, received = received.split(b"\n")
            for line in lines:
                with contextlib.suppress(ValueError):
                    reply_id, fields = self._decode(line.decode())
                    if reply_id == request_id:
                        self._is_polling = (reply := MonitorReply(*fields[1:])).is_polling
                        return reply

    def stop_watching(self) -> None:
        while self._watched_fds:
            _close(self._watched_fds.pop())  # first, so that the agent's slow close is the last
        self.send_request(StopWatching())
        self._is_polling = True

    def _read_last_pid(self) -> bytes:
        """Return the most recently allocated pid, or b"" if it is unavailable, as under gVisor."""
        if self._ends.load_average is None:
            return b""
        return _pread(self._ends.load_average, 128, 0).rpartition(b" ")[2].lstrip(b"0\n")


#: Set by the agent in each worker that it forks.
connection: MonitorClient
