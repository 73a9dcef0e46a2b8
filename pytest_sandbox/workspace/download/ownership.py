"""Records the files that inferred outputs created, which later runs may therefore overwrite."""

import os
from collections.abc import Iterable
from contextlib import suppress

from pytest_sandbox.filesystem.cache import CacheDirectory, hash_text, load_value, save_value
from pytest_sandbox.paths import ensure_cache_directory

_MAX_RECORDS = 400


class CreatedFiles:
    """The record of one output path. It is in the cache directory, which no sandbox can write.

    A lost or damaged record only makes the host refuse to overwrite those files.
    """

    def __init__(self, output_path: str) -> None:
        self._directory = CacheDirectory(
            ensure_cache_directory("outputs-v1"), max_entries=_MAX_RECORDS
        )
        self._path = os.path.join(self._directory.path, hash_text(ascii(output_path)))
        self._fingerprints: dict[str, str | None] = load_value(self._path) or {}

    def is_unchanged(self, path: str) -> bool:
        """Return True if `path` was recorded, and still has the same content and mtime."""
        recorded = self._fingerprints.get(path)
        return recorded is not None and recorded == _compute_fingerprint(path)

    def record_paths(self, paths: Iterable[str]) -> None:
        if added := {path: _compute_fingerprint(path) for path in paths}:
            kept = {path: old for path, old in self._fingerprints.items() if os.path.lexists(path)}
            self._fingerprints = kept | added
            with suppress(OSError):
                save_value(self._path, self._fingerprints)
            self._directory.remove_expired()


def _compute_fingerprint(path: str) -> str | None:
    """Return the SHA-256 and mtime of `path`, or None unless it is a readable regular file."""
    import hashlib

    if os.path.islink(path) or not os.path.isfile(path):
        return None
    with suppress(OSError), open(path, "rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
        return f"{digest} {os.fstat(file.fileno()).st_mtime_ns}"
    return None
