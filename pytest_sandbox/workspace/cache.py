"""Caches values computed from file contents between runs, so that only changed files are read."""

import os
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from typing import Any, TypeVar

from pytest_sandbox.filesystem.cache import CacheDirectory, hash_text, load_value, save_value
from pytest_sandbox.filesystem.signature import is_cacheable
from pytest_sandbox.paths import ensure_cache_directory

T = TypeVar("T")
_MAX_CACHE_FILES = 400


class ContentCache:
    """The cached values of one kind for one tree. `identifiers` name both."""

    def __init__(self, *identifiers: object) -> None:
        self._directory = CacheDirectory(
            ensure_cache_directory("contents-v1"), max_entries=_MAX_CACHE_FILES
        )
        self._path = os.path.join(self._directory.path, hash_text(ascii(identifiers)))
        self._loaded: dict[Hashable, Any] = load_value(self._path) or {}
        self._used: dict[Hashable, Any] = {}

    def get_or_compute(
        self, key: Hashable, paths: Iterable[str], compute: Callable[..., T], *arguments: object
    ) -> T:
        """Return the value for `key`, calling `compute(*arguments)` to read `paths` on a miss.

        `key` must be marshallable, and change with the signature of each path. None is not cached.
        """
        value: T
        if key in self._loaded:
            value = self._used[key] = self._loaded[key]
            return value
        may_store = all(map(is_cacheable, paths))
        if (value := compute(*arguments)) is not None and may_store:
            self._used[key] = value
        return value

    def save(self) -> None:
        """Store the values that were requested, and drop the rest."""
        with suppress(OSError):
            if self._used == self._loaded:
                os.utime(self._path)  # the least recently used file expires first
                return
            save_value(self._path, self._used)
            if not self._loaded:
                self._directory.remove_expired()
