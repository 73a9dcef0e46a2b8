"""The local record of this user's cloud machines, stored in the cache directory."""

import contextlib
import fcntl
import hashlib
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pytest_sandbox.paths import ensure_cache_directory

FORMAT = 1


def compute_digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:16]


class Bindings:
    """The file `{"version": 1, "sandboxes": {platform: {key: [machine id, ...]}}}`.

    It is only a cache: labels find the same machines, so an unusable file counts as empty.
    """

    def __init__(self, platform: str) -> None:
        self._platform = platform
        self._path = Path(ensure_cache_directory("cloud"), "bindings.json")

    def list_machines(self, key: str | None = None) -> list[str]:
        slot = self._read_slots().get(self._platform, {})
        return [machine for name, ids in slot.items() if key in (name, None) for machine in ids]

    def bind_machine(self, key: str, machine: str) -> None:
        self._update_slot(
            lambda slot: {**slot, key: list(dict.fromkeys([machine, *slot.get(key, ())]))}
        )

    def remove_machine(self, machine: str) -> None:
        self._update_slot(
            lambda slot: {k: [other for other in v if other != machine] for k, v in slot.items()}
        )

    def _update_slot(self, change: Callable[[dict[str, list[str]]], dict[str, list[str]]]) -> None:
        with contextlib.suppress(OSError), open(self._path.with_suffix(".lock"), "a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            slots = self._read_slots()
            changed = change(slots.get(self._platform, {}))
            slots[self._platform] = {key: ids for key, ids in changed.items() if ids}
            draft = self._path.with_suffix(".new")
            draft.write_text(json.dumps({"version": FORMAT, "sandboxes": slots}, indent=1))
            draft.replace(self._path)

    def _read_slots(self) -> dict[str, dict[str, list[str]]]:
        try:
            stored = json.loads(self._path.read_bytes())
            slots = stored["sandboxes"] if stored["version"] == FORMAT else {}
            return {
                name: {k: _filter_valid_ids(v) for k, v in slot.items()}
                for name, slot in slots.items()
            }
        except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
            return {}


def _filter_valid_ids(stored: Any) -> list[str]:
    """Return the ids in `stored` that are safe to put in a URL."""
    names = stored if isinstance(stored, list) else []
    return [
        name
        for name in names
        if name.isascii() and name.replace("-", "").replace("_", "").isalnum()
    ]


class LocalLock:
    """A file lock on one machine among local runs, which detects a holder that was killed."""

    def __init__(self, platform: str, machine: str, *, wait: bool = False) -> None:
        """Acquire the lock, or raise BlockingIOError if a live run holds it."""
        self._path = os.path.join(
            ensure_cache_directory("cloud", "locks"), compute_digest(platform, machine)
        )
        while True:
            self._descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600)
            try:
                fcntl.flock(self._descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            except BaseException:
                os.close(self._descriptor)
                raise
            # otherwise the previous holder just unlinked it
            if os.fstat(self._descriptor).st_nlink:
                break
            os.close(self._descriptor)
        #: False while a killed run's relay may hold the machine, so that `holder` is preserved.
        self.is_resolved = not os.fstat(self._descriptor).st_size
        #: True if a `Lease` owns this lock and will release it.
        self.is_transferred = False
        if self.is_resolved:
            with contextlib.suppress(OSError):  # on a full disk, the next run has to wait instead
                os.write(self._descriptor, os.urandom(16))
        info = os.fstat(self._descriptor)
        #: Identical for a killed run and its local successor, but not for a copy of the cache.
        self.holder = compute_digest(
            os.pread(self._descriptor, 16, 0).hex(), info.st_ino, info.st_ctime_ns
        )

    def release_lock(self) -> None:
        """Release the lock. Idempotent."""
        descriptor, self._descriptor = self._descriptor, -1
        if descriptor >= 0:
            if self.is_resolved:
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(self._path)
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # a forked child has the descriptor too
            os.close(descriptor)
