"""Iterative directory traversal. It follows no symlink below the root and skips what vanishes."""

from __future__ import annotations

import os
import stat

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Collection, Iterator


def list_entries(directory: str) -> list[os.DirEntry[str]]:
    """Return the entries of `directory`, or an empty list if it cannot be listed."""
    try:
        with os.scandir(directory) as entries:
            return list(entries)
    except OSError:
        return []


def walk_directories(
    root: str, skipped: Collection[str] = (), *, cross_mounts: bool = True
) -> Iterator[tuple[str, list[os.DirEntry[str]]]]:
    """Yield `root` and each directory below it with its entries, parents first.

    Entries whose name or path is in `skipped` are omitted. The caller can prune the walk by
    removing entries from the yielded list. No file is passed to `stat`.
    """
    root_device = None if cross_mounts else _get_device(root)
    pending = [root]
    while pending:
        directory = pending.pop()
        if cross_mounts or _get_device(directory) == root_device:
            entries = list_entries(directory)
            if skipped:
                entries = [
                    entry
                    for entry in entries
                    if entry.name not in skipped and entry.path not in skipped
                ]
            yield directory, entries
            pending += [entry.path for entry in entries if entry.is_dir(follow_symlinks=False)]


def walk_tree(
    root: str, skipped: Collection[str] = (), *, cross_mounts: bool = False
) -> Iterator[tuple[str, os.stat_result]]:
    """Yield `root`, which may be a file, and each path below it with its `lstat`, parents first."""
    try:
        yield root, (root_status := os.lstat(root))
    except OSError:
        return
    if stat.S_ISDIR(root_status.st_mode):
        for _, entries in walk_directories(root, skipped, cross_mounts=cross_mounts):
            for entry in entries:
                try:
                    status = os.lstat(entry.path)  # on Windows, `entry.stat` omits the inode
                except OSError:
                    continue
                yield entry.path, status


def _get_device(path: str) -> int | None:
    try:
        return os.stat(path).st_dev
    except OSError:
        return None
