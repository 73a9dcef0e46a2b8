"""Keeps a copy of a tree in sync with its source, across runs that modify the copy."""

from __future__ import annotations

import marshal
import os
import stat
from contextlib import suppress

from pytest_sandbox.filesystem.cache import load_value, save_value
from pytest_sandbox.filesystem.manifest import (
    DIRECTORY,
    SELF,
    Listing,
    Manifest,
    find_unchanged_directories,
    get_listing,
    get_subdirectories,
    read_listing,
)
from pytest_sandbox.filesystem.removal import remove_tree

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Collection, Iterable


class TreeMirror:
    """The copy at `root`. All other paths are relative to it, in the form "/a/b".

    One cycle is `sync_entries`, after which the caller creates the missing files and sets the
    directories' attributes; `record_baseline`; any use of the copy; and `revert_changes`.
    """

    def __init__(self, root: str, *, max_processes: int = 1) -> None:
        self.root = root
        self._max_processes = max_processes
        #: The manifest of the source's entries that exist in the copy.
        self.source_manifest: Manifest = {}
        #: The manifest of the same entries, as read from the copy.
        self._copy_manifest: Manifest = {}
        #: The directories that `sync_entries` changed and left with mode 0700, parents first.
        self.updated_directories: list[str] = []

    def load_manifests(self, path: str) -> bool:
        """Read what `save_manifests` wrote. Return False if it is missing or corrupt."""
        self.source_manifest, self._copy_manifest = load_value(path) or ({}, {})
        return bool(self.source_manifest)

    def save_manifests(self, path: str) -> None:
        save_value(path, (self.source_manifest, self._copy_manifest))

    def sync_entries(
        self, list_source: Callable[[str], Listing], always_updated: Collection[str] = ()
    ) -> list[str]:
        """Remove stale entries and create directories. Return the files and symlinks to create.

        `always_updated` names directories to which the caller adds entries of its own.
        """
        previous, self.source_manifest = self.source_manifest, {}
        unchanged = find_unchanged_directories(previous, list_source, self._max_processes)
        missing_paths = []
        pending = [("", True)]
        for directory, exists in pending:
            if exists and directory in unchanged and directory not in always_updated:
                self.source_manifest[directory] = previous[directory]
                pending += ((path, True) for path in unchanged[directory])
                continue
            actual = get_listing(previous, directory) if exists else {}
            expected = list_source(directory)
            self.source_manifest[directory] = marshal.dumps(expected)
            self.updated_directories.append(directory)
            os.makedirs(self.root + directory, exist_ok=True)
            os.chmod(self.root + directory, stat.S_IRWXU)
            current_names = _find_equal_names(actual, expected)
            for name in actual.keys() - current_names - {SELF}:
                remove_tree(f"{self.root}{directory}/{name}")
            for name, value in expected.items():
                if value is DIRECTORY:
                    pending.append((f"{directory}/{name}", name in current_names))
                elif name not in current_names and name != SELF:
                    missing_paths.append(f"{directory}/{name}")
        return missing_paths

    def record_baseline(self, transient_paths: Iterable[str] = ()) -> None:
        """Record the complete copy. `revert_changes` will also remove `transient_paths`."""
        excluded: dict[str, set[str]] = {path: set() for path in self.updated_directories}
        for path in transient_paths:
            directory, _, name = path.rpartition("/")
            if directory in self.source_manifest:
                excluded.setdefault(directory, set()).add(name)
        for directory, names in excluded.items():
            listing = read_listing(self.root + directory)
            self._retain_entries(directory, listing, listing.keys() - names)

    def revert_changes(self) -> None:
        """Remove every entry that differs from the baseline. No process may be using the copy."""
        unchanged = find_unchanged_directories(
            self._copy_manifest, lambda path: read_listing(self.root + path), self._max_processes
        )
        directories = [""]
        for directory in directories:
            if directory in unchanged:
                directories += unchanged[directory]
                continue
            _reset_attributes(path := self.root + directory)
            listing = read_listing(path)
            intact_names = _find_equal_names(get_listing(self._copy_manifest, directory), listing)
            retained = self._retain_entries(directory, listing, intact_names)
            for name in listing.keys() - retained.keys() - {SELF}:
                remove_tree(f"{path}/{name}")
            directories += get_subdirectories(directory, retained)
        self.source_manifest = {path: self.source_manifest[path] for path in directories}
        self._copy_manifest = {path: self._copy_manifest[path] for path in directories}

    def _retain_entries(self, directory: str, copy_listing: Listing, names: set[str]) -> Listing:
        """Limit both manifests to those of `names` that came from the source, and return them."""
        source_listing = get_listing(self.source_manifest, directory)
        names = names & source_listing.keys()
        retained = {name: copy_listing[name] for name in names}
        self._copy_manifest[directory] = marshal.dumps(retained)
        self.source_manifest[directory] = marshal.dumps({n: source_listing[n] for n in names})
        return retained


def _find_equal_names(first: Listing, second: Listing) -> set[str]:
    """Return the names that have equal values in both listings.

    `SELF` is omitted, so that the attributes of a modified directory are set again.
    """
    return {name for name, _ in first.items() & second.items()} - {SELF}


def _reset_attributes(directory: str) -> None:
    """Reset the owner, mode and extended attributes, which could carry data to a later run."""
    with suppress(OSError):
        os.chown(directory, os.geteuid(), os.getegid())
    os.chmod(directory, stat.S_IRWXU)
    with suppress(OSError):  # not every file system has extended attributes
        for name in os.listxattr(directory):
            if not name.startswith("security."):
                os.removexattr(directory, name)
