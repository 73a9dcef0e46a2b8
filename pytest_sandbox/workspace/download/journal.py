"""State shared by all sandboxes of a run, including across xdist worker processes."""

import contextlib
import threading
from collections import ChainMap
from collections.abc import Iterator, MutableMapping
from io import FileIO
from json import dumps, loads


class Journal:
    """Records the absolute path of each received artifact, and the cost incurred so far."""

    def __init__(self, shared_file: str | None = None) -> None:
        self._shared_file = shared_file
        self._entries: dict[str, float] = {}
        self._position = 0
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def lock_entries(self) -> Iterator[MutableMapping[str, float]]:
        with self._lock:
            if self._shared_file is None:
                yield self._entries
                return
            import fcntl

            # This may run in a thread during host tests, which may have mocked `open`.
            with FileIO(self._shared_file, "a+") as file:
                fcntl.flock(file, fcntl.LOCK_EX)
                file.seek(self._position)
                for line in file.readall().splitlines():
                    self._entries.update(loads(line))
                self._position = file.tell()
                updates: dict[str, float] = {}
                yield ChainMap(updates, self._entries)
                if updates:
                    file.write(dumps(updates).encode() + b"\n")
