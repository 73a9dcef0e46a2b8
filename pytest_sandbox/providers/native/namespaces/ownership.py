"""Checks whether an overlay can serve a project in a user namespace that maps one uid and gid."""

import os
import stat
from collections.abc import Collection

from pytest_sandbox.filesystem.walk import walk_directories

#: One tool creates each of these trees, so the owner of the root represents the contents.
_UNIFORM_DIRECTORIES = {"node_modules", "site-packages", "__pycache__"}
#: Bounds the start-up time. Beyond this count only directories are checked.
_MAX_FILE_CHECKS = 10_000


def can_copy_up(project: str, excluded_paths: Collection[str]) -> bool:
    """Return True if overlayfs can copy up every path in `project` that this user may modify.

    Copy-up fails with EOVERFLOW if the inode, or a directory above it, has an unmapped uid or gid.
    `project` itself is never copied up: the upper layer is its root. Call this on the host, since
    inside the namespace an unmapped id cannot be distinguished from `nobody`.
    """
    mapped_ids = (os.geteuid(), os.getegid())
    unmapped_paths: set[str] = set()
    file_count = 0
    for directory, entries in walk_directories(project):
        subdirectories = []
        for entry in entries:
            is_directory = entry.is_dir(follow_symlinks=False)
            file_count += not is_directory
            if (file_count > _MAX_FILE_CHECKS and not is_directory) or entry.path in excluded_paths:
                continue
            try:
                status = entry.stat(follow_symlinks=False)
            except OSError:
                continue
            if (status.st_uid, status.st_gid) != mapped_ids or directory in unmapped_paths:
                if _is_modifiable(entry.path, status):
                    return False
                unmapped_paths.add(entry.path)
            if is_directory and entry.name not in _UNIFORM_DIRECTORIES:
                subdirectories.append(entry)
        entries[:] = [] if directory.endswith("/.git/objects") else subdirectories
    return True


def _is_modifiable(path: str, status: os.stat_result) -> bool:
    is_owner = status.st_uid == os.geteuid()
    return is_owner or (not stat.S_ISLNK(status.st_mode) and os.access(path, os.W_OK))
