"""Cache directories, in which a missing or corrupt entry is a cache miss instead of an error."""

from __future__ import annotations

import marshal
import os
import time
from binascii import crc32
from contextlib import suppress

from pytest_sandbox.filesystem.removal import remove_tree
from pytest_sandbox.filesystem.walk import list_entries

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class CacheDirectory:
    """The entries of the directory `path`, which expire by count or by age, oldest mtime first."""

    def __init__(
        self, path: str, *, max_entries: int | None = None, ttl_seconds: float = float("inf")
    ) -> None:
        self.path = path
        self._max_entries, self._ttl_seconds = max_entries, ttl_seconds

    def read_mtimes(self) -> dict[str, float]:
        """Return the mtime of each entry by path, newest first."""
        mtimes = {}
        for entry in list_entries(self.path):
            with suppress(OSError):
                mtimes[entry.path] = entry.stat(follow_symlinks=False).st_mtime
        return dict(sorted(mtimes.items(), key=lambda item: -item[1]))

    def find_expired(self) -> set[str]:
        mtimes, cutoff = self.read_mtimes(), time.time() - self._ttl_seconds
        recent_paths = [path for path, mtime in mtimes.items() if mtime >= cutoff]
        return mtimes.keys() - recent_paths[: self._max_entries]

    def remove_expired(self) -> None:
        for path in self.find_expired():
            remove_tree(path, ignore_errors=True)


def load_value(path: str) -> Any:
    """Return the value that `save_value` wrote to `path`, or None if it is missing or corrupt."""
    with suppress(OSError), open(path, "rb") as file:
        checksum, data = file.read(4), file.read()
        if data and checksum == crc32(data).to_bytes(4):
            return marshal.loads(data)
    return None


def save_value(path: str, value: Any) -> None:
    """Replace `path` atomically with the marshalled `value` and its checksum."""
    data, temporary_path = marshal.dumps(value), f"{path}.{os.urandom(8).hex()}"
    try:
        with open(temporary_path, "xb") as file:
            file.write(crc32(data).to_bytes(4) + data)
        os.replace(temporary_path, path)
    except OSError:
        remove_tree(temporary_path, ignore_errors=True)
        raise


def hash_text(text: str) -> str:
    """Return a hash that is equal in every process, without the cost of importing hashlib."""
    return f"{hash(tuple(os.fsencode(text))) % 2**64:016x}"
