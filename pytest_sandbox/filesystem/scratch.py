"""Temporary directories that a later run removes if their owner was killed.

Each owner holds a `flock` on a file inside. The kernel releases it however the process ends, and
unlike a process ID it is valid across PID namespaces and is never reused.
"""

from __future__ import annotations

import os
import sys
from contextlib import suppress

from pytest_sandbox.filesystem.removal import remove_tree
from pytest_sandbox.filesystem.walk import list_entries

if sys.platform != "win32":
    import fcntl

_PREFIX, _LOCK_NAME = "sbx-", ".pytest-sandbox-lock"
_NAME_CHARACTERS = "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"
_MAX_PATH_LENGTH = 4096


def generate_scratch_path(parent: str) -> str:
    """Return a random path in `parent`, short enough for the path of a Unix socket below it."""
    name = "".join(_NAME_CHARACTERS[byte % len(_NAME_CHARACTERS)] for byte in os.urandom(6))
    return os.path.join(parent, _PREFIX + name)


def is_scratch_path(path: str) -> bool:
    """Return True if a component of `path` is named like a scratch directory."""
    return f"{os.sep}{_PREFIX}" in path


class ScratchDirectory:
    """The directory `path`, which `generate_scratch_path` has named."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._lock_path = os.path.join(path, _LOCK_NAME)
        self._lock_descriptor: int | None = None
        #: The project that the owner was testing, if known.
        self.project = ""

    def create(self, project: str = "") -> None:
        """Create and lock the directory, unless this object has already done so."""
        if self._lock_descriptor is None:
            os.mkdir(self.path, 0o700)
            self._lock_descriptor = os.open(self._lock_path, os.O_RDWR | os.O_CREAT, 0o600)
            with suppress(OSError):  # a file system without locks
                if sys.platform != "win32":
                    fcntl.flock(self._lock_descriptor, fcntl.LOCK_SH)
                    # An empty file shows that the lock has not been taken yet.
                    os.write(self._lock_descriptor, os.fsencode(f"{project}\n"))

    def join(self) -> None:
        """Become another owner of the existing directory. Raises OSError if it was removed."""
        self._lock_descriptor = os.open(self._lock_path, os.O_RDWR | os.O_NOFOLLOW)
        with suppress(OSError):
            if sys.platform != "win32":
                fcntl.flock(self._lock_descriptor, fcntl.LOCK_SH)

    def leave(self) -> None:
        """Stop being an owner, and remove the directory if no owner is left."""
        self.unlock()
        with suppress(OSError):  # `pytest-sandbox clean` reports the reason
            if self.lock_if_abandoned():
                self.remove()

    def lock_if_abandoned(self) -> bool:
        """Take the lock and return True if the directory is this user's and its owner has ended."""
        with suppress(OSError):
            if sys.platform != "win32" and os.lstat(self.path).st_uid == os.geteuid():
                flags = os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK
                self._lock_descriptor = os.open(self._lock_path, flags)
                if content := os.read(self._lock_descriptor, _MAX_PATH_LENGTH):
                    fcntl.flock(self._lock_descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    self.project = os.fsdecode(content[:-1])
                    return True
        self.unlock()
        return False

    def unlock(self) -> None:
        if self._lock_descriptor is not None:
            os.close(self._lock_descriptor)
            self._lock_descriptor = None

    def remove(self) -> None:
        """The lock file is removed last, so that a later run completes an interrupted removal."""
        try:
            for entry in list_entries(self.path):
                if entry.name != _LOCK_NAME:
                    remove_tree(entry.path)
        finally:
            self.unlock()
        remove_tree(self.path)


def find_abandoned_directories(parents: list[str]) -> list[ScratchDirectory]:
    """Return the scratch directories in `parents` whose owner has ended, unlocked."""
    abandoned = []
    for entry in (entry for parent in parents for entry in list_entries(parent)):
        if entry.name.startswith(_PREFIX) and entry.is_dir(follow_symlinks=False):
            directory = ScratchDirectory(entry.path)
            if directory.lock_if_abandoned():
                directory.unlock()
                abandoned.append(directory)
    return abandoned


def remove_abandoned_directories(parents: list[str]) -> None:
    for directory in find_abandoned_directories(parents):
        directory.leave()
