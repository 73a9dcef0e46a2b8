"""Returns the changed paths of a tree to their state at a checkpoint."""

import contextlib
import glob
import os
import stat
import tempfile
from collections.abc import Collection, Iterable

from pytest_sandbox.filesystem.removal import remove_tree

#: Limits of the copies that a checkpoint takes. A change to any other file cannot be undone.
_MAX_BACKUP_BYTES, _MAX_BACKUP_FILES = 64 << 20, 3000
#: Tests rarely change files in these directories, so those are the last to be backed up.
_BULK_DIRECTORY_NAMES = frozenset({".git", "node_modules", "site-packages"})


class RestoreError(OSError):
    """A path's content at the checkpoint is not available."""


class BackupStore:
    """Holds file contents in one unnamed temporary file."""

    def __init__(self) -> None:
        self._fd, path = tempfile.mkstemp()
        os.unlink(path)
        self._size = 0
        #: The offset and length of each path's content.
        self._extents: dict[str, tuple[int, int]] = {}

    def add_files(self, statuses: dict[str, os.stat_result]) -> None:
        """Back up the regular files in `statuses`, smallest first, until a limit is reached."""
        candidates = sorted(
            (not _BULK_DIRECTORY_NAMES.isdisjoint(path.split("/")), status.st_size, path)
            for path, status in statuses.items()
            if stat.S_ISREG(status.st_mode)
        )
        for _, size, path in candidates[: _MAX_BACKUP_FILES - len(self._extents)]:
            if self._size + size <= _MAX_BACKUP_BYTES:
                with contextlib.suppress(OSError), open(path, "rb") as file:
                    if os.pwrite(self._fd, file.read(size), self._size) == size:
                        self._extents[path] = self._size, size
                        self._size += size

    def get_extent(self, path: str) -> tuple[int, int, int] | None:
        """Return the descriptor, offset and length of the backup of `path`."""
        return (self._fd, *self._extents[path]) if path in self._extents else None

    def close(self) -> None:
        os.close(self._fd)


class TreeCheckpoint:
    """The state of the tree at `root`.

    `statuses` has the `lstat` of its paths, and None for a deleted one. If `is_sparse`, any other
    path is as in the read-only tree `original`; otherwise it does not exist. `original` supplies
    the content of each file that is not in `backup`.
    """

    def __init__(
        self,
        root: str,
        statuses: dict[str, os.stat_result | None],
        backup: BackupStore,
        original: str | None = None,
        *,
        is_sparse: bool = False,
    ) -> None:
        self._root, self._statuses, self._backup = root, statuses, backup
        self._original, self._is_sparse = original, is_sparse
        self._link_targets = {
            path: os.readlink(path)
            for path, status in statuses.items()
            if status and stat.S_ISLNK(status.st_mode)
        }

    def restore_paths(self, paths: Iterable[str], kept_paths: Collection[str]) -> None:
        """Restore `paths` to their state at the checkpoint. Raises OSError.

        A new directory is kept if one of `kept_paths` exists in it.
        """
        directories: dict[str, os.stat_result | None] = {}
        for path in sorted(paths):
            expected = self.get_expected_status(path)
            if path != self._root and (parent := os.path.dirname(path)) not in directories:
                directories[parent] = self.get_expected_status(parent)
                if _is_directory(directories[parent]):
                    _create_writable_directory(parent)
            if _is_directory(expected):
                _create_writable_directory(path)
                directories[path] = expected
            elif expected:
                self._restore_file(path, expected)
            # Below a path that has been restored to a non-directory, `path` could traverse a
            # symlink.
            elif os.path.realpath(parent) == parent and not any(
                kept.startswith(f"{path}/") and os.path.lexists(kept) for kept in kept_paths
            ):
                remove_tree(path)
            if path.endswith(".py") and os.path.realpath(parent) == parent:
                _remove_bytecode(path)
        for directory, expected in sorted(directories.items(), reverse=True):
            if expected and _is_directory(expected):
                _set_attributes(directory, expected)

    def get_expected_status(self, path: str) -> os.stat_result | None:
        if path in self._statuses or not self._is_sparse:
            return self._statuses.get(path)
        original_path = self._get_original_path(path)
        parent = os.path.dirname(original_path)
        return read_status(original_path) if os.path.realpath(parent) == parent else None

    def _get_original_path(self, path: str) -> str:
        if self._original is None:
            raise RestoreError(f"{path} has no backup")
        return self._original + path.removeprefix(self._root)

    def _restore_file(self, path: str, expected: os.stat_result) -> None:
        if stat.S_ISLNK(expected.st_mode):
            target = self._link_targets.get(path) or os.readlink(self._get_original_path(path))
            remove_tree(path)
            os.symlink(target, path)
        elif not stat.S_ISREG(expected.st_mode):
            raise RestoreError(f"{path} was a socket, pipe or device")
        elif extent := self._backup.get_extent(path):
            _write_content(path, expected, *extent)
        else:
            with open(self._get_original_path(path), "rb") as source:
                status = os.fstat(source.fileno())
                if (status.st_size, status.st_mtime_ns) != (expected.st_size, expected.st_mtime_ns):
                    raise RestoreError(f"{path} differs from {source.name}")
                _write_content(path, expected, source.fileno(), 0, status.st_size)
        _set_attributes(path, expected)


def read_status(path: str) -> os.stat_result | None:
    try:
        return os.lstat(path)
    except OSError:
        return None


def _is_directory(status: os.stat_result | None) -> bool:
    return status is not None and stat.S_ISDIR(status.st_mode)


def _create_writable_directory(path: str) -> None:
    if not (status := read_status(path)) or not _is_directory(status):
        remove_tree(path)
        os.mkdir(path, stat.S_IRWXU)
    elif status.st_mode & stat.S_IRWXU != stat.S_IRWXU:
        os.chmod(path, stat.S_IRWXU)


def _write_content(
    path: str, expected: os.stat_result, source_fd: int, offset: int, length: int
) -> None:
    """Write `length` bytes at `offset` of `source_fd` to `path`.

    The inode is kept if possible, because the worker may have the file open.
    """
    if status := read_status(path):
        is_foreign_link = status.st_nlink > 1 and status.st_ino != expected.st_ino
        if is_foreign_link or not stat.S_ISREG(status.st_mode):
            remove_tree(path)
        elif not status.st_mode & stat.S_IWUSR:
            os.chmod(path, stat.S_IWUSR)
    fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, stat.S_IWUSR)
    try:
        os.ftruncate(fd, length)  # after a truncation to 0, ext4 would flush the file on close
        end = offset + length
        while offset < end:
            if not (written := os.sendfile(fd, source_fd, offset, end - offset)):
                raise RestoreError(f"the source of {path} is truncated")
            offset += written
    finally:
        os.close(fd)


def _set_attributes(path: str, expected: os.stat_result) -> None:
    status = os.lstat(path)
    if (status.st_uid, status.st_gid) != (expected.st_uid, expected.st_gid):
        os.lchown(path, expected.st_uid, expected.st_gid)
    if status.st_mode != expected.st_mode:
        os.chmod(path, stat.S_IMODE(expected.st_mode))
    with contextlib.suppress(PermissionError):  # a shared directory, such as /tmp
        os.utime(path, ns=(expected.st_atime_ns, expected.st_mtime_ns), follow_symlinks=False)


def _remove_bytecode(source_path: str) -> None:
    """Remove the cached bytecode of `source_path`.

    Python validates it by size and mtime in seconds, which another version of the source may share.
    """
    directory, name = os.path.split(glob.escape(source_path))
    for path in glob.glob(f"{directory}/__pycache__/{name.removesuffix('py')}*.pyc"):
        os.unlink(path)
