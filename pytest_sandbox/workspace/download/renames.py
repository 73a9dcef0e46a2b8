"""Detects a renamed directory, so that the entries which no sandbox can send move with it.

A sandbox reports a rename as deletions and new files. That omits what it never saw (secrets,
caches, virtual environments, pipes) and what the host refuses to create (`.git`, outward symlinks).
"""

import os
import stat
from collections import Counter
from collections.abc import Iterator, Mapping, Set

from pytest_sandbox.filesystem.signature import Signature
from pytest_sandbox.filesystem.walk import list_entries
from pytest_sandbox.paths import is_within, iter_ancestors
from pytest_sandbox.protocol.to_host import Change


def is_git_name(name: str) -> bool:
    """Return True if any file system would take `name` for `.git`."""
    return name.lower().rstrip(". ") == ".git"


class RenameDetector:
    """Compares the `removed` paths with the `changes`, whose contents are in the `staged` files."""

    def __init__(
        self,
        before: Mapping[str, Signature],
        removed: Set[str],
        changes: Mapping[str, Change],
        staged: Mapping[str, str],
    ) -> None:
        self._before, self._removed = before, removed
        self._changes, self._staged = changes, staged
        self._new_paths: dict[str, str | None] = {}
        self._files_by_identity: dict[tuple[str, int, int], list[str]] = {}

    def find_moves(self) -> Iterator[tuple[str, str]]:
        """Yield the old and the new path of each entry that the host has to move itself."""
        for directory in sorted(self._removed):
            is_directory = stat.S_ISDIR(self._before.get(directory, (0,))[0])
            if not is_directory or any(map(is_git_name, directory.split(os.sep))):
                continue
            for entry in list_entries(directory) if self._is_real(directory) else ():
                is_plain = not entry.is_symlink() and (entry.is_file() or entry.is_dir())
                if is_plain and entry.path in self._removed and not is_git_name(entry.name):
                    continue
                if new_directory := self._find_new_path(directory):
                    new_path = os.path.join(new_directory, entry.name)
                    if self._is_movable(entry, new_path):
                        yield entry.path, new_path

    @staticmethod
    def _is_real(path: str) -> bool:
        return os.path.realpath(path) == path

    def _is_movable(self, entry: os.DirEntry[str], new_path: str) -> bool:
        change = self._changes.get(new_path)
        if os.path.lexists(new_path):
            return False
        if entry.path not in self._removed:
            return change is None
        if entry.is_symlink():
            # A relative symlink may lead elsewhere from its new path, so it needs the usual check.
            target = os.readlink(entry.path)
            resolved = {
                os.path.normpath(os.path.join(os.path.dirname(path), target))
                for path in (entry.path, new_path)
            }
            return change is not None and change.target == target and len(resolved) == 1
        return (change is not None) == is_git_name(entry.name)

    def _find_new_path(self, directory: str) -> str | None:
        """Return the path that `directory` was renamed to, itself or as part of a parent."""
        for ancestor in iter_ancestors(directory):
            if ancestor not in self._removed:
                break
            if ancestor not in self._new_paths:
                self._new_paths[ancestor] = self._match_files(ancestor)
            if new_ancestor := self._new_paths[ancestor]:
                new_path = new_ancestor + directory.removeprefix(ancestor)
                return new_path if new_path in self._changes else None
        return None

    def _match_files(self, directory: str) -> str | None:
        """Return the one new directory that has the most of the files of `directory`.

        A file matches by its relative path, size and mtime, all of which a rename preserves.
        """
        for path, staged_path in self._staged.items() if not self._files_by_identity else ():
            size, mtime_ns = os.path.getsize(staged_path), self._changes[path].mtime_ns or 0
            self._files_by_identity.setdefault(_get_identity(path, size, mtime_ns), []).append(path)
        match_counts = Counter[str]()
        for path in self._removed:
            mode, size, mtime_ns, *_ = self._before.get(path, (0, 0, 0))
            if stat.S_ISREG(mode) and is_within(path, directory):
                suffix = path.removeprefix(directory)
                matches = self._files_by_identity.get(_get_identity(path, size, mtime_ns), ())
                match_counts.update(
                    match.removesuffix(suffix) for match in matches if match.endswith(suffix)
                )
        best = match_counts.most_common(2)
        is_unique = len(best) == 1 or (len(best) == 2 and best[0][1] > best[1][1])
        return best[0][0] if is_unique else None


def _get_identity(path: str, size: int, mtime_ns: int) -> tuple[str, int, int]:
    """Return the key that matches a renamed file. Its mtime is in whole seconds.

    A sandbox's file system may have coarser timestamps than the host's.
    """
    return os.path.basename(path), size, mtime_ns // 10**9
