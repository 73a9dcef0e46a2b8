"""Lists the descendants of a process."""

import os
import sys

_SET_CHILD_SUBREAPER = 36


def become_subreaper() -> None:
    """On Linux, make the orphans among this process's descendants its children."""
    if sys.platform == "linux":
        from pytest_sandbox.kernel import linux

        linux.call_libc("prctl", _SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def list_descendants(root_pid: int) -> list[int]:
    pids = [root_pid]
    for pid in pids:
        pids += _list_children(pid)
    return pids[1:]


def read_parent_pid(pid: int) -> int:
    """Return the parent pid of process `pid`, or 0 if that process does not exist."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            return int(file.read().rpartition(b")")[2].split()[1])
    except (OSError, IndexError):
        return 0


def _list_children(pid: int) -> list[int]:
    if sys.platform == "darwin":
        import ctypes

        buffer = (ctypes.c_int * 4096)()
        ctypes.CDLL(None).proc_listchildpids(pid, buffer, ctypes.sizeof(buffer))
        return [child for child in buffer if child]
    if not os.path.exists("/proc/thread-self/children"):  # requires CONFIG_PROC_CHILDREN
        pids = map(int, filter(str.isdigit, os.listdir("/proc")))
        return [child for child in pids if read_parent_pid(child) == pid]
    children: list[int] = []
    try:
        thread_ids = os.listdir(f"/proc/{pid}/task")
    except OSError:
        return children
    for thread_id in thread_ids:
        try:
            with open(f"/proc/{pid}/task/{thread_id}/children", "rb", buffering=0) as file:
                children += map(int, file.read().split())
        except OSError:
            continue
    return children
