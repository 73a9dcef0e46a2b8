"""Checks whether the worker is safe to fork: forks share descriptors and lack threads."""

import contextlib
import os
import stat
import threading
from collections.abc import Collection

import pytest

from pytest_sandbox.compat import launch, plugins
from pytest_sandbox.guest.monitor import client
from pytest_sandbox.kernel.process_tree import list_descendants


class ProcessBaseline:
    """The open files, processes and shared memory before the first conftest is loaded."""

    def __init__(self, project_fds: Collection[int] = ()) -> None:
        """`project_fds` are those that the project has opened already, as in a forked worker."""
        files = (info for fd, info in stat_open_files().items() if fd not in project_fds)
        self._files = {(info.st_dev, info.st_ino) for info in files}
        self._processes = _list_pids()
        self._memory = _list_shared_mappings()

    def find_shared_state(self) -> str | None:
        """Describe what a fork would share or lack, apart from open files."""
        for library in launch.detect_patches():
            return f"a fork would share the event loop of {library}"
        if (thread := _find_blocking_thread()) is not None:
            return f"loading the tests started a thread ({thread})"
        if _list_pids() - self._processes:
            return "loading the tests started a process"
        if _list_shared_mappings() - self._memory:
            return "loading the tests made a lock or memory that processes share"
        return None

    def find_fork_blocker(self, config: pytest.Config) -> str | None:
        if reason := self.find_shared_state():
            return reason
        harmless = plugins.get_idle_descriptors(config)
        for fd, info in self.list_new_files().items():
            # Changes to a linked regular file are detected after each unit.
            is_named = stat.S_ISREG(info.st_mode) and info.st_nlink
            is_inert = stat.S_ISCHR(info.st_mode) or stat.S_ISDIR(info.st_mode) or fd in harmless
            if not (is_named or is_inert):
                return "loading the tests left a socket, pipe or temporary file open"
        return None

    def read_offsets(self) -> dict[int, int]:
        """Return the offset of each file that the project has opened. All forks share them."""
        return {
            fd: os.lseek(fd, 0, os.SEEK_CUR)
            for fd, status in self.list_new_files().items()
            if stat.S_ISREG(status.st_mode)
        }

    def list_new_files(self) -> dict[int, os.stat_result]:
        files = stat_open_files().items()
        return {fd: info for fd, info in files if (info.st_dev, info.st_ino) not in self._files}


BASELINE = pytest.StashKey[ProcessBaseline]()


def _list_pids() -> set[int]:
    return set(list_descendants(client.connection.reaper_pid))


def stat_open_files() -> dict[int, os.stat_result]:
    files = {}
    for fd in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):  # the descriptor used by listdir is already closed
            files[fd] = os.fstat(fd)
    return files


def _list_shared_mappings() -> set[bytes]:
    with open("/proc/self/maps", "rb") as maps:
        return {line for line in maps if b" rw-s " in line}


def _find_blocking_thread() -> str | None:
    """Return the name of a thread that a fork would lack, or None."""
    for thread in threading.enumerate()[1:]:
        if not plugins.is_idle_thread(thread):
            return thread.name
    # a fork-safe pool, such as numpy's, stops its threads at the first fork
    if _list_native_threads():
        if not (pid := os.fork()):
            os._exit(0)
        with contextlib.suppress(ChildProcessError):
            os.waitpid(pid, 0)
    return min(_list_native_threads(), default=None)


def _list_native_threads() -> set[str]:
    names = set()
    known = {str(thread.native_id) for thread in threading.enumerate()}
    for task in set(os.listdir("/proc/self/task")) - known:
        with contextlib.suppress(OSError), open(f"/proc/self/task/{task}/comm", "rb") as file:
            names.add(os.fsdecode(file.read()).strip())
    # pyarrow's allocator works without this thread in a fork
    return names - {"jemalloc_bg_thd"}
