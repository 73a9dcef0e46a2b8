"""Content digests of files, cached between runs so that only changed files are read."""

import hashlib
import os
import stat
from collections.abc import Iterable, Sequence
from contextlib import suppress

from pytest_sandbox.filesystem.signature import get_signature
from pytest_sandbox.workspace.cache import ContentCache
from pytest_sandbox.workspace.upload.receiver import FILE
from pytest_sandbox.workspace.upload.tree import UploadEntry


def compute_key(*values: object) -> str:
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:24]


def with_digests(entries: Sequence[UploadEntry], project: str) -> list[UploadEntry]:
    cache = ContentCache("digests", project)
    result = []
    for entry in entries:
        if entry.kind == FILE and not entry.private:
            if isinstance(source := entry.source, bytes):
                digest = compute_sha256(source)
            else:
                key = source, hash(entry.signature)
                digest = cache.get_or_compute(key, [source], compute_sha256, source)
            entry = UploadEntry(*entry[:7], digest)  # `_replace` takes three times as long
        result.append(entry)
    cache.save()
    return result


def compute_group_digests(groups: Iterable[Iterable[str]], directory: str) -> list[str | None]:
    """Return one digest for each group of files in `directory`, of relative paths and contents."""

    def compute_digest(paths: Iterable[str]) -> str | None:
        listing = [(path.removeprefix(directory), compute_sha256(path)) for path in sorted(paths)]
        return compute_sha256(ascii(listing).encode())

    cache = ContentCache("group digests", directory)
    digests = []
    for group in groups:
        signatures = {}
        for path in group:
            with suppress(OSError):
                if stat.S_ISREG((status := os.stat(path)).st_mode):
                    signatures[path] = get_signature(status)
        key = compute_key("\0".join(signatures), hash(tuple(signatures.values())))
        digests.append(cache.get_or_compute(key, signatures, compute_digest, signatures))
    cache.save()
    return digests


def compute_sha256(source: str | bytes) -> str | None:
    """Return the SHA-256 of bytes or of the file at a path, or None if it is unreadable."""
    if isinstance(source, bytes):
        return hashlib.sha256(source).hexdigest()
    try:
        with open(source, "rb", buffering=0) as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        return None
