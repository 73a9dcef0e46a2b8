"""The copy of a large project in a volume, which successive containers run their tests in.

It is part of the supervisor, and uses only the standard library.
"""

from __future__ import annotations

import contextlib
import os

from pytest_sandbox.filesystem.manifest import DIRECTORY, SELF, Listing
from pytest_sandbox.filesystem.mirror import TreeMirror
from pytest_sandbox.filesystem.mounts import is_memory_backed
from pytest_sandbox.filesystem.signature import wait_for_timestamp_tick
from pytest_sandbox.workspace.upload.receiver import DIR, Row, copy_files

#: Relative to the file store, which no test can access.
_MANIFESTS_PATH = "manifest-v1"


class CachedVolume:
    """The copy at `root`. It is verified before each use, so it may have been left in any state."""

    def __init__(self, root: str) -> None:
        self._mirror = TreeMirror(root)
        self._is_complete = False

    def update(self, blobs: str, pages: list[str], rows: list[Row]) -> None:
        """Synchronize the copy with the host's listing.

        Replaces the receiver's `copy_files` step.
        """
        self._mirror.load_manifests(_MANIFESTS_PATH)
        self._mirror.revert_changes()
        copy_files(blobs, pages, rows, self._find_current_paths)
        # On a tmpfs, a write through mmap leaves the signature unchanged.
        if not is_memory_backed(os.stat(self._mirror.root).st_dev):
            self._mirror.record_baseline()
            self._mirror.save_manifests(_MANIFESTS_PATH)
            wait_for_timestamp_tick(_MANIFESTS_PATH)
        self._is_complete = True

    def undo_changes(self) -> bool:
        """Revert the tests' changes. Return True if only the project's files remain.

        Call when no other process is left.
        """
        with contextlib.suppress(OSError):
            if self._is_complete:
                self._mirror.revert_changes()
                return True
        return False

    def _find_current_paths(self, rows: list[Row]) -> set[str]:
        """Remove the entries that differ from `rows`, and return the paths that are up to date."""
        mirror = self._mirror
        listings: dict[str, Listing] = {}
        for path, kind, *attributes in rows:
            directory, _, name = path.rpartition("/")
            value = (kind, *attributes)
            listings.setdefault(directory, {})[name] = DIRECTORY if kind == DIR else value
            if kind == DIR:
                listings.setdefault(path, {})[SELF] = value
        missing_paths = mirror.sync_entries(lambda path: listings.get(mirror.root + path, {}))
        directories = [mirror.root + path for path in mirror.source_manifest]
        paths = {f"{path}/{name}" for path in directories for name in listings[path]}
        outdated = (mirror.root + path for path in missing_paths + mirror.updated_directories)
        return paths.union(directories).difference(outdated)
