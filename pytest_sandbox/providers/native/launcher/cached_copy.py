"""Caches the copy of a large project between sandboxes, so that only changes are copied.

The cache directory is outside every sandbox. A launcher acquires a copy by renaming it, so no two
share one, and returns it only after reverting everything that its sandbox changed.
"""

import os
from contextlib import suppress
from itertools import accumulate

from pytest_sandbox.filesystem.cache import CacheDirectory, hash_text
from pytest_sandbox.filesystem.manifest import Manifest, get_listing
from pytest_sandbox.filesystem.mirror import TreeMirror
from pytest_sandbox.filesystem.removal import remove_tree
from pytest_sandbox.filesystem.signature import wait_for_timestamp_tick
from pytest_sandbox.providers.native.launcher.spec import Spec

#: The contents of a cache entry: the project's path, the mirror's manifests, and the copy.
_PROJECT, _MANIFESTS, _TREE = "project", "manifests", "tree"
#: A project below both limits is copied faster than a cached copy is verified.
_MIN_FILE_COUNT, _MIN_TOTAL_SIZE = 1000, 32 << 20
_MAX_ENTRIES = 8


class CachedProjectCopy:
    """The cache entry of `mirror`, from before a sandbox starts until after it has ended."""

    def __init__(self, spec: Spec, mirror: TreeMirror) -> None:
        self._spec, self._mirror = spec, mirror
        self._staging_directory = f"{spec.scratch}/kept"
        self._cache = CacheDirectory(spec.cached_copies, max_entries=_MAX_ENTRIES)
        self._prefix = f"{hash_text(spec.project)}-"
        self._previous_entries = [
            path for path in self._cache.read_mtimes() if self._prefix in path
        ]
        self._is_worth_caching = False

    def acquire_copy(self) -> None:
        """Move a cached copy of the project to the mirror's root, if there is one."""
        for path in self._previous_entries:
            with suppress(OSError):  # another launcher has acquired it
                os.rename(path, self._staging_directory)
                os.rename(f"{self._staging_directory}/{_TREE}", self._mirror.root)
                if self._mirror.load_manifests(f"{self._staging_directory}/{_MANIFESTS}"):
                    return
            remove_tree(self._staging_directory)
            remove_tree(self._mirror.root)

    def record_baseline(self, transient_paths: list[str]) -> None:
        """Record the state to revert to. Call when the copy is complete, before its first use."""
        spec = self._spec
        self._is_worth_caching = bool(spec.cached_copies) and _is_large(
            self._mirror.source_manifest
        )
        if self._is_worth_caching:
            secret_paths = [path.removeprefix(spec.project) for path in spec.revealed]
            self._mirror.record_baseline(transient_paths + secret_paths)
            wait_for_timestamp_tick(spec.scratch)

    def release_copy(self) -> None:
        """Revert the copy and return it to the cache. Call when no sandbox process is left.

        Evicted entries are moved to the scratch directory.
        """
        evicted = set(self._previous_entries)  # no sandbox acquired these, so they are outdated
        if self._is_worth_caching:
            with suppress(OSError):  # such as a cache on another file system
                self._store_copy()
            entries = self._cache.read_mtimes()
            evicted.update(path for path in entries if not os.path.isdir(read_project_path(path)))
            evicted.update(self._cache.find_expired())
        for path in evicted:
            with suppress(OSError):
                os.rename(path, f"{self._spec.scratch}/{os.path.basename(path)}")

    def _store_copy(self) -> None:
        root, staging_directory = self._mirror.root, self._staging_directory
        if os.path.realpath(root) != root:
            raise OSError(f"{root} was replaced by a symlink")
        os.chmod(root, 0o700)  # for the rename; the revert notices it, so the next sync resets it
        self._mirror.revert_changes()
        os.makedirs(staging_directory, exist_ok=True)
        os.rename(root, f"{staging_directory}/{_TREE}")
        self._mirror.save_manifests(f"{staging_directory}/{_MANIFESTS}")
        with open(f"{staging_directory}/{_PROJECT}", "wb") as file:
            file.write(os.fsencode(self._spec.project))
        name = self._prefix + os.urandom(4).hex()
        os.rename(staging_directory, f"{self._spec.cached_copies}/{name}")


def _is_large(manifest: Manifest) -> bool:
    values = (value for path in manifest for value in get_listing(manifest, path).values())
    totals = enumerate(accumulate(value[0] if value else 0 for value in values), 1)
    return any(count >= _MIN_FILE_COUNT or size >= _MIN_TOTAL_SIZE for count, size in totals)


def read_project_path(cache_entry: str) -> str:
    with suppress(OSError), open(f"{cache_entry}/{_PROJECT}", "rb") as file:
        return os.fsdecode(file.read())
    return ""
