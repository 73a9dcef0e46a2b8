"""Lists, describes and kills the processes of a sandbox."""

import contextlib
import os
import signal
import sys
import time
from collections.abc import Collection
from typing import NamedTuple

from pytest_sandbox.kernel import process_tree

_KILL_TIMEOUT_SECONDS = 2
_other_reaper_pids: set[int] = set()


class ProcessStatus(NamedTuple):
    """The fields of /proc/PID/stat that the monitor uses."""

    #: "R" if it is runnable, "Z" if it has exited, and so on.
    state: str
    parent_pid: int
    #: Distinguishes two processes that had the same pid.
    start_time: str


def adopt_orphans() -> None:
    """Call in the agent, so that every process of its child descends from `get_reaper_pid()`."""
    if os.getppid() != 1:
        with contextlib.suppress(ImportError, OSError):
            process_tree.become_subreaper()


def get_reaper_pid() -> int:
    """Return the pid of the process that inherits orphans. Call in the agent."""
    return 1 if os.getppid() == 1 else os.getpid()


def include_init_descendants() -> None:
    """Make `list_pids` find a worker that is a child of PID 1, as a forked worker is."""
    _other_reaper_pids.add(1)


def list_pids() -> list[int]:
    """Return the processes of the sandbox, zombies included. Call in the agent."""
    reaper_pids = {get_reaper_pid(), *_other_reaper_pids}
    return [pid for reaper_pid in reaper_pids for pid in process_tree.list_descendants(reaper_pid)]


def read_process_status(pid: int) -> ProcessStatus | None:
    if sys.platform != "linux":
        fields = _run_ps(pid, "state=,ppid=,lstart=").split(maxsplit=2)
        return ProcessStatus(fields[0][0], int(fields[1]), fields[2]) if fields else None
    try:
        with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
            fields = file.read().rpartition(b")")[2].decode().split()
        # A process stays alive as long as any thread does.
        state = "R" if fields[0] == "Z" and int(fields[17]) > 1 else fields[0]
        return ProcessStatus(state, int(fields[1]), fields[19])
    except (OSError, IndexError):
        return None


def is_waiting_for_supervisor(pid: int) -> bool:
    """Return True if the process `pid` sleeps only until a seccomp notification is answered."""
    with contextlib.suppress(OSError), open(f"/proc/{pid}/wchan", "rb") as file:
        return b"seccomp" in file.read()
    return False


def read_command_line(pid: int) -> list[str]:
    if sys.platform != "linux":
        return _run_ps(pid, "command=").split()
    with contextlib.suppress(OSError), open(f"/proc/{pid}/cmdline", "rb") as file:
        return os.fsdecode(file.read(4096)).rstrip("\0").split("\0")
    return []


def kill_processes(spared_pids: Collection[int]) -> bool:
    """Kill every process except `spared_pids`. Return False on a timeout."""
    deadline = time.monotonic() + _KILL_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        if not (pids := [pid for pid in list_pids() if pid not in spared_pids]):
            return True
        for pid in pids:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, os.WNOHANG)  # an orphan that the agent has adopted
        time.sleep(0.0005)
    return False


def _run_ps(pid: int, columns: str) -> str:
    import subprocess

    with contextlib.suppress(OSError):
        command = ["/bin/ps", "-o", columns, "-p", str(pid)]
        return os.fsdecode(subprocess.run(command, capture_output=True, check=False).stdout).strip()
    return ""
