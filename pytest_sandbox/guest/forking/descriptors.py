"""Gives a fork its own open files, under the template's descriptor numbers."""

import fcntl
import os
import posix
import stat
import tempfile
from collections.abc import Collection, Mapping
from typing import NamedTuple

from pytest_sandbox.guest.channel import copy_to_private_fd
from pytest_sandbox.guest.isolation.fork_safety import stat_open_files

_COPY_BYTES = 1 << 30
#: An unlinked file's other flags, such as O_TMPFILE, applied to its creation.
_REOPEN_FLAGS = os.O_ACCMODE | os.O_APPEND | os.O_NONBLOCK


class _OpenFile(NamedTuple):
    """What an open file description refers to."""

    path: str
    identity: tuple[int, int]
    flags: int
    offset: int
    is_unlinked: bool


class DescriptorTable:
    """Create it before pytest starts, when all descriptors but 0, 1 and 2 are the worker's own."""

    def __init__(self) -> None:
        statuses = stat_open_files()
        self._internal_fds = statuses.keys() - {0, 1, 2}
        self._stream_numbers = {_get_identity(statuses[fd]): fd for fd in range(3)}
        #: Maps each copy of a standard stream to 0, 1 or 2.
        self._stream_copies: dict[int, int] = {}
        self._files: dict[int, _OpenFile] = {}
        #: Maps each descriptor that shares its offset with one of `_files` to that one.
        self._duplicates: dict[int, int] = {}

    def record_open_files(self, idle_fds: Collection[int], scratch: str) -> str | None:
        """Record what a fork must reopen. Return a description of the first file that it cannot.

        A file that is open for writing is accepted only below `scratch`, where pytest's logs are.
        Another may be a database, which notices that its inode has changed.
        """
        self._stream_copies, self._files, self._duplicates = {}, {}, {}
        for fd, status in stat_open_files().items():
            if fd in self._internal_fds or fd in idle_fds:
                continue
            if (number := self._stream_numbers.get(_get_identity(status))) is not None:
                self._stream_copies[fd] = number
            elif stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode):
                path, flags = posix.readlink(f"/proc/self/fd/{fd}"), fcntl.fcntl(fd, fcntl.F_GETFL)
                if flags & os.O_ACCMODE and status.st_nlink and not path.startswith(f"{scratch}/"):
                    return f"{path} open for writing"
                offset = 0 if flags & os.O_PATH else posix.lseek(fd, 0, os.SEEK_CUR)
                file = _OpenFile(path, _get_identity(status), flags, offset, not status.st_nlink)
                self._add_file(fd, file)
            elif not stat.S_ISCHR(status.st_mode) or posix.isatty(fd):
                return "a socket, a pipe or a terminal open"
        return None

    def _add_file(self, fd: int, file: _OpenFile) -> None:
        for other_fd, other_file in self._files.items():
            if other_file == file and _is_duplicate(fd, other_fd, file.flags):
                self._duplicates[fd] = other_fd
                return
        self._files[fd] = file

    def reopen_files(self, streams: Mapping[int, int]) -> None:
        """Call in the fork's own mount namespace. `streams` has its descriptors for 0, 1 and 2."""
        for fd, number in self._stream_copies.items():
            replace_descriptor(fd, streams[number])
        copies: dict[tuple[int, int], int] = {}
        for fd, file in self._files.items():
            if file.is_unlinked:
                if file.identity not in copies:
                    copies[file.identity] = _copy_to_temporary_file(fd)
                path = f"/proc/self/fd/{copies[file.identity]}"
                opened = posix.open(path, file.flags & _REOPEN_FLAGS)
            else:
                opened = posix.open(file.path, file.flags)
            if not file.flags & os.O_PATH:
                posix.lseek(opened, file.offset, os.SEEK_SET)
            replace_descriptor(fd, opened)
            posix.close(opened)
        for fd, original_fd in self._duplicates.items():
            replace_descriptor(fd, original_fd)
        for fd in copies.values():
            posix.close(fd)


def replace_descriptor(fd: int, source_fd: int) -> None:
    posix.dup2(source_fd, fd, inheritable=posix.get_inheritable(fd))


def _get_identity(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino


def _is_duplicate(fd: int, other_fd: int, flags: int) -> bool:
    """Return True if both have one open file description, whose status flags are `flags`."""
    if flags & os.O_PATH:  # it has neither an offset nor flags that can change
        return True
    fcntl.fcntl(fd, fcntl.F_SETFL, flags ^ os.O_NONBLOCK)
    is_shared = fcntl.fcntl(other_fd, fcntl.F_GETFL) != flags
    fcntl.fcntl(fd, fcntl.F_SETFL, flags)
    return is_shared


def _copy_to_temporary_file(fd: int) -> int:
    # Reopened, because `fd` may be write-only.
    with open(f"/proc/self/fd/{fd}", "rb") as source, tempfile.TemporaryFile() as file:
        while posix.sendfile(file.fileno(), source.fileno(), None, _COPY_BYTES):
            pass
        return copy_to_private_fd(file.fileno())
