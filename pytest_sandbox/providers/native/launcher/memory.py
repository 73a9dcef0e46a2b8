"""Enforces a memory limit by polling, since an unprivileged user cannot create a cgroup.

RLIMIT_AS counts address space, so it would break threads, runtimes and mapped files that use little
memory.
"""

import os
import time
from collections.abc import Callable

from pytest_sandbox.providers.native.launcher.spec import KILL

_GRACE_SECONDS = 0.05


def list_namespace_pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit() and name != "1"]


class Watchdog:
    """A poller that kills a process when the sandbox is over its limit."""

    INTERVAL_MS = 10

    def __init__(self, limit: int, processes: Callable[[], list[int]], tmpfs: str = "") -> None:
        self._limit = limit
        self._processes = processes
        self._due = 0.0
        self._tmpfs = tmpfs
        self._peak_mapped: dict[int, int] = {}
        self._first_seen: dict[int, float] = {}

    def enforce_limit(self) -> None:
        """Kill a process whose peak exceeds the limit, or the largest if the total does."""
        if (now := time.monotonic()) < self._due:
            return
        self._due = now + self.INTERVAL_MS / 2000
        sizes = {pid: _read_sizes(pid, "status") for pid in self._processes()}
        sizes = {pid: size for pid, size in sizes.items() if b"VmHWM" in size}
        # Mapped files can be dropped at any time, so they do not count.
        self._peak_mapped = {
            pid: max(size[b"RssFile"], self._peak_mapped.get(pid, 0)) for pid, size in sizes.items()
        }
        peaks = {pid: size[b"VmHWM"] - self._peak_mapped[pid] for pid, size in sizes.items()}
        if over := [pid for pid, peak in peaks.items() if peak > self._limit]:
            _kill_process(over[0])
            return
        # Until it calls exec, a vfork child reports its parent's memory as its own.
        self._first_seen = {pid: self._first_seen.get(pid, now) for pid in sizes}
        eligible = (
            pid for pid, first_seen in self._first_seen.items() if now - first_seen > _GRACE_SECONDS
        )
        used = {pid: (sizes[pid][b"RssAnon"], sizes[pid][b"RssShmem"]) for pid in eligible}
        if not self._is_over_limit(used):
            return
        for pid in list(used):  # forks share pages, so read the exact (slower) PSS figures
            if b"Pss_Anon" in (shares := _read_sizes(pid, "smaps_rollup")):
                used[pid] = shares[b"Pss_Anon"], shares[b"Pss_Shmem"]
            elif b"VmHWM" not in _read_sizes(pid, "status"):
                del used[pid]  # the process exited; its shared pages count for the others
        if used and self._is_over_limit(used):
            _kill_process(max(used, key=lambda pid: sum(used[pid])))

    def _is_over_limit(self, used: dict[int, tuple[int, int]]) -> bool:
        files = 0
        if self._tmpfs:
            status = os.statvfs(self._tmpfs)
            files = (status.f_blocks - status.f_bfree) * status.f_frsize
        private, shared = (sum(pair[part] for pair in used.values()) for part in (0, 1))
        return private + max(shared, files) > self._limit  # shared memory is often such a file


def _read_sizes(pid: int, table: str) -> dict[bytes, int]:
    try:
        with open(f"/proc/{pid}/{table}", "rb") as file:
            rows = [line.split() for line in file.readlines()[1:] if line.endswith(b" kB\n")]
    except OSError:
        return {}
    return {name.rstrip(b":"): int(size) << 10 for name, size, _ in rows}


def _kill_process(pid: int) -> None:
    try:  # noqa: SIM105
        os.kill(pid, KILL)
    except OSError:
        pass
