"""Returns a sandbox's files and processes to their state at a checkpoint."""

import os
import stat
from collections.abc import Collection, Iterable

from pytest_sandbox.filesystem.mounts import list_mounts
from pytest_sandbox.filesystem.snapshot import TreeSnapshot
from pytest_sandbox.filesystem.walk import walk_tree
from pytest_sandbox.guest.monitor import processes
from pytest_sandbox.guest.monitor.feed import ChangeFeed, OverlayChangeFeed
from pytest_sandbox.guest.monitor.restore import (
    BackupStore,
    RestoreError,
    TreeCheckpoint,
    read_status,
)

_DEV_SHM = "/dev/shm"
_PRESERVED_NAMES = frozenset({"__pycache__", ".hypothesis"})


class SandboxCheckpoint:
    """The saved state of the project that `feed` watches, the `private` directories and processes.

    `original` is the unchanged project, if the sandbox can read it. `kept_paths` are never reset.
    """

    def __init__(
        self, feed: ChangeFeed, original: str | None, private: list[str], kept_paths: list[str]
    ) -> None:
        self._root, self._kept_paths = feed.root, kept_paths
        self._changed_paths: set[str] = set()
        self._backup = BackupStore()
        # A mount below a temp directory may be as large as a virtual environment.
        skipped = {feed.root, *kept_paths, *(path for path, _, _ in list_mounts())}
        self._private_trees = []
        for directory in private:
            self._backup.add_files(statuses := dict(walk_tree(directory, skipped)))
            checkpoint = TreeCheckpoint(directory, {**statuses}, self._backup)
            self._private_trees.append((TreeSnapshot(directory, skipped), checkpoint))
        self._project = self._create_project_checkpoint(feed, original)
        self._pids = processes.list_pids()

    def add_changes(self, paths: Iterable[str]) -> None:
        """Record the changed project `paths` that the feed has reported."""
        self._changed_paths.update(path for path in paths if not self._is_kept(path))

    def kill_processes(self, spared_pids: Collection[int]) -> bool:
        """Kill processes newer than the checkpoint, except `spared_pids`. False if one survives."""
        return processes.kill_processes({*self._pids, *spared_pids})

    def take_changes(self) -> set[str]:
        paths, self._changed_paths = self._changed_paths, set()
        return paths

    def classify_files(self, paths: Iterable[str]) -> tuple[list[str], list[str]]:
        """Split the project's `paths` into (written files, deleted files)."""
        written: list[str] = []
        deleted: list[str] = []
        for path in sorted(paths):
            status = read_status(path)
            latest = status or self._project.get_expected_status(path)
            if latest and not stat.S_ISDIR(latest.st_mode):
                (written if status else deleted).append(path)
        return written, deleted

    def restore_files(self, project_paths: Collection[str]) -> None:
        """Restore `project_paths` and the private directories. Raises OSError."""
        for snapshot, checkpoint in self._private_trees:
            changed, deleted = snapshot.compute_diff()
            if snapshot.root != _DEV_SHM and os.path.basename(snapshot.root) == "shm":
                # Under Landlock, a symlink represents each directory in the real /dev/shm.
                for path in filter(os.path.islink, (*snapshot.signatures, *changed)):
                    raise RestoreError(f"{os.readlink(path)} exists")
            if changed or deleted:
                checkpoint.restore_paths([*changed, *deleted], [self._root, *self._kept_paths])
                snapshot.signatures = snapshot.read_signatures()
        self._project.restore_paths(project_paths, self._kept_paths)

    def close(self) -> None:
        self._backup.close()

    def _create_project_checkpoint(self, feed: ChangeFeed, original: str | None) -> TreeCheckpoint:
        is_sparse = isinstance(feed, OverlayChangeFeed)
        statuses: dict[str, os.stat_result | None]
        if is_sparse:
            statuses = {path: read_status(path) for path in feed.signatures}
        else:
            feed.watch_deferred_directories()
            statuses = dict(walk_tree(feed.root, {*_PRESERVED_NAMES, *self._kept_paths}))

        def needs_backup(path: str, status: os.stat_result) -> bool:
            is_changed = path in feed.signatures or status.st_ctime_ns > feed.start_ns
            is_scrubbed = path.endswith("/.git/config")  # the original may hold credentials
            return (not original or is_changed or is_scrubbed) and not self._is_kept(path)

        self._backup.add_files(
            {
                path: status
                for path, status in statuses.items()
                if status and needs_backup(path, status)
            }
        )
        return TreeCheckpoint(feed.root, statuses, self._backup, original, is_sparse=is_sparse)

    def _is_kept(self, path: str) -> bool:
        if not _PRESERVED_NAMES.isdisjoint(path.removeprefix(self._root).split("/")):
            return True
        return any(f"{path}/".startswith(f"{kept}/") for kept in self._kept_paths)
