"""Finds the files that a process was still writing when the sandbox stopped it.

Such a file may be truncated, so the host keeps it aside instead of writing it back.
"""

import contextlib
import os
import stat
from collections.abc import Iterable, Iterator

from pytest_sandbox.filesystem.walk import list_entries

#: How long background processes may delay the download.
TIMEOUT_SECONDS = 5
_LOG_NAME = "unfinished"


def iter_written_files(pids: Iterable[int]) -> Iterator[str]:
    """Yield the regular files that `pids` have open for writing. Yields nothing without /proc."""
    for link in (entry.path for pid in pids for entry in list_entries(f"/proc/{pid}/fd")):
        with contextlib.suppress(OSError):  # it has just been closed
            # The mode of the symlink is the descriptor's access mode.
            if os.lstat(link).st_mode & stat.S_IWUSR and stat.S_ISREG(os.stat(link).st_mode):
                yield os.readlink(link)


def record_unfinished(scratch: str, paths: Iterable[str]) -> None:
    os.makedirs(scratch, exist_ok=True)
    with open(os.path.join(scratch, _LOG_NAME), "ab") as log:
        log.writelines(os.fsencode(path) + b"\0" for path in paths)


def read_unfinished(scratch: str) -> set[str]:
    with contextlib.suppress(OSError), open(os.path.join(scratch, _LOG_NAME), "rb") as log:
        return set(os.fsdecode(log.read()).split("\0")[:-1])
    return set()
