"""Reports which paths of a tree have changed, at a cost proportional to the changes."""

import errno
import os
import stat
import time
from collections.abc import Collection, Iterable

from pytest_sandbox.filesystem.mounts import list_mounts
from pytest_sandbox.filesystem.signature import Signature, get_signature
from pytest_sandbox.filesystem.walk import list_entries
from pytest_sandbox.kernel import inotify

#: Watches are a per-user resource that editors need too. Beyond this count, the feed polls.
_MAX_WATCHES = 30_000


class ChangeFeed:
    """Watches each directory below `root`, which it lists once at the start.

    It does not enter mount points, the paths in `skipped`, or existing directories whose name or
    relative path is in `deferred`. Without `inotify_fd`, or once it runs out of watches, it polls.
    """

    def __init__(
        self,
        root: str,
        inotify_fd: int | None,
        skipped: Collection[str] = (),
        deferred: Collection[str] = (),
    ) -> None:
        self.root = root
        self.is_polling = inotify_fd is None
        #: The latest signature of each path that has changed, or None if it no longer exists.
        self.signatures: dict[str, Signature | None] = {}
        self._unchanged: dict[str, Signature | None] = {}
        self._inotify_fd = inotify_fd
        self._skipped = {*skipped, *(path for path, _, _ in list_mounts())} - {root}
        self._deferred_directories: set[str] = set()
        #: By directory: the initial entries with their inode numbers, and the names created since.
        self._initial_entries: dict[str, dict[str, int]] = {}
        self._created_names: dict[str, set[str]] = {}
        self._directories_by_watch: dict[int, str] = {}
        self._watches_by_directory: dict[str, int] = {}
        self._record_initial_tree(root, deferred)
        self.start_ns = max(time.time_ns(), os.stat(root).st_ctime_ns)

    def count_initial_entries(self) -> int:
        return sum(map(len, self._initial_entries.values()))

    def watch_deferred_directories(self) -> None:
        while self._deferred_directories:
            self._record_initial_tree(self._deferred_directories.pop(), ())

    def existed_initially(self, path: str) -> bool:
        directory, _, name = path.rpartition("/")
        return path == self.root or name in self._initial_entries.get(directory, ())

    def was_file_initially(self, path: str) -> bool:
        """Return True if `path` existed at the start, and was not a directory."""
        is_directory = path in self._initial_entries or path in self._deferred_directories
        return not is_directory and self.existed_initially(path)

    def list_changed_files(self) -> list[str]:
        """Return the files that were written or deleted since the start or `mark_unchanged`."""
        paths, parents = [], set(map(os.path.dirname, self.signatures))
        for path, signature in self.signatures.items():
            if path in self._unchanged and self._unchanged[path] == signature:
                continue
            if signature is None:
                paths += [path] * (path not in parents and self.existed_initially(path))
            elif stat.S_ISDIR(signature[0]):
                paths += [path] * self.was_file_initially(path)
            elif self._differs_from_start(path, signature):
                paths.append(path)
        return paths

    def mark_unchanged(self, paths: Iterable[str]) -> None:
        self._unchanged |= {path: self.signatures.get(path) for path in paths}

    def process_events(self, events: Collection[tuple[int, str]]) -> set[str]:
        """Return the paths that may have changed since the last call, given inotify's `events`."""
        if self.is_polling or (inotify.OVERFLOW, "") in events:
            return self.rescan_tree()
        directories = self._directories_by_watch
        paths = (
            f"{directories[watch]}/{name}" if name else directories[watch]
            for watch, name in events
            if watch in directories
        )
        return self._visit_paths(paths, is_rescan=False)

    def rescan_tree(self) -> set[str]:
        """Return the paths that have changed since the last call, by comparing the whole tree."""
        return self._visit_paths([self.root], is_rescan=True)

    def _visit_paths(self, paths: Iterable[str], *, is_rescan: bool) -> set[str]:
        """Check `paths`, and return the paths that may have changed.

        Also checks the entries of each directory that was created, moved or deleted.
        """
        pending, visited, changed = list(paths), set(self._skipped), set()
        while pending:
            if (path := pending.pop()) in visited:
                continue
            visited.add(path)
            try:
                status = os.lstat(path)
            except OSError:
                status = None
            if not is_rescan or self._has_changed(path, status):
                changed.add(path)
                self.signatures[path] = status and get_signature(status)
                directory, _, name = path.rpartition("/")
                names = self._created_names.setdefault(directory, set())
                names.add(name) if status else names.discard(name)
            if not (status and stat.S_ISDIR(status.st_mode)):
                self._deferred_directories.discard(path)
                self._forget_watch(path)
                pending += (f"{path}/{name}" for name in self._list_known_names(path))
            elif path not in self._deferred_directories and (self._add_watch(path) or is_rescan):
                pending += (f"{path}/{name}" for name in self._list_candidate_names(path))
        return changed

    def _has_changed(self, path: str, status: os.stat_result | None) -> bool:
        if path in self.signatures:
            return self.signatures[path] != (status and get_signature(status))
        if not status or not self.existed_initially(path):
            return True
        if stat.S_ISDIR(status.st_mode):
            return status.st_ctime_ns > self.start_ns
        return self._differs_from_start(path, get_signature(status))

    def _differs_from_start(self, path: str, signature: Signature) -> bool:
        directory, _, name = path.rpartition("/")
        ctime_ns, inode = signature[3:]
        # Renaming a directory leaves the ctimes of its entries unchanged.
        return ctime_ns > self.start_ns or inode != self._initial_entries.get(directory, {}).get(
            name
        )

    def _list_known_names(self, directory: str) -> set[str]:
        return {*self._initial_entries.get(directory, ()), *self._created_names.get(directory, ())}

    def _list_candidate_names(self, directory: str) -> set[str]:
        """Return the entries of `directory`, past and present, that may have changed."""
        return self._list_known_names(directory) | _list_names(directory)

    def _record_initial_tree(self, root: str, deferred: Collection[str]) -> None:
        pending = [root]
        while pending:
            self._add_watch(directory := pending.pop())
            entries = list_entries(directory)
            self._initial_entries[directory] = {entry.name: entry.inode() for entry in entries}
            for entry in entries:
                if entry.is_dir(follow_symlinks=False) and entry.path not in self._skipped:
                    if entry.name in deferred or entry.path[len(self.root) + 1 :] in deferred:
                        self._deferred_directories.add(entry.path)
                    else:
                        pending.append(entry.path)

    def _add_watch(self, directory: str) -> bool:
        """Return False if this inode has been watched under the path `directory` all along."""
        if (watch := self._request_watch(directory, inotify.ALL_CHANGES)) is None:
            return True
        if self._watches_by_directory.get(directory) == watch:
            return False
        self._forget_watch(directory)
        self._forget_watch(self._directories_by_watch.get(watch, ""))  # it was renamed
        self._watches_by_directory[directory], self._directories_by_watch[watch] = watch, directory
        return True

    def _request_watch(self, directory: str, mask: int) -> int | None:
        self.is_polling |= len(self._directories_by_watch) >= _MAX_WATCHES
        if self.is_polling or self._inotify_fd is None:
            return None
        try:
            return inotify.add_watch(self._inotify_fd, directory, mask)
        except OSError as error:
            self.is_polling = error.errno in (errno.ENOSPC, errno.ENOMEM)
            return None

    def _forget_watch(self, directory: str) -> None:
        if (watch := self._watches_by_directory.pop(directory, None)) is not None:
            del self._directories_by_watch[watch]


class OverlayChangeFeed(ChangeFeed):
    """A feed that scans nothing at first, and watches each directory that enters the upper layer.

    `upper` is the overlay's upper layer, and `original` shows its lower layers.
    """

    def __init__(self, root: str, inotify_fd: int | None, upper: str, original: str) -> None:
        self._upper, self._original = upper, original
        super().__init__(root, inotify_fd)
        self.mark_unchanged(self.rescan_tree())

    def existed_initially(self, path: str) -> bool:
        return os.path.lexists(self._original + path.removeprefix(self.root))

    def was_file_initially(self, path: str) -> bool:
        original = self._original + path.removeprefix(self.root)
        return os.path.islink(original) or os.path.isfile(original)

    def _has_changed(self, path: str, status: os.stat_result | None) -> bool:
        return path not in self.signatures or super()._has_changed(path, status)

    def _list_known_names(self, directory: str) -> set[str]:
        original = self._original + directory.removeprefix(self.root)
        initial_names = () if os.path.islink(original) else _list_names(original)
        return {*initial_names, *self._created_names.get(directory, ())}

    def _list_candidate_names(self, directory: str) -> set[str]:
        deleted_names = self._list_known_names(directory) - _list_names(directory)
        return deleted_names | _list_names(self._upper + directory.removeprefix(self.root))

    def _record_initial_tree(self, root: str, deferred: Collection[str]) -> None:
        return

    def _add_watch(self, directory: str) -> bool:
        if not super()._add_watch(directory):
            return False
        # A copy-up, which precedes every change further down, shows only in the upper layer.
        upper = self._upper + directory.removeprefix(self.root)
        if (watch := self._request_watch(upper, inotify.NEW_ENTRIES)) is not None:
            self._directories_by_watch[watch] = directory
        return True


def _list_names(directory: str) -> set[str]:
    return {entry.name for entry in list_entries(directory)}
