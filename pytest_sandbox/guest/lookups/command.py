"""Collects the failed lookups of a command's processes, for `pytest-sandbox run`."""

import _thread
import os
import time
from collections.abc import Callable, Iterator

from pytest_sandbox.guest.lookups import records
from pytest_sandbox.kernel import observer
from pytest_sandbox.protocol.to_host import Lookup, LookupKind

_MAX_RECORDS = 50_000
#: The observer handles each path anew after a read, so reading each record would slow the command.
_READ_INTERVAL_SECONDS = 0.5


class CommandWatcher:
    """Subscribes on construction, and after `start` reads the records in a thread of the agent.

    `root` is the project's. `open_pipe` subscribes to the agent's own observer, which is used
    unless the launcher has one.
    """

    def __init__(self, root: str, open_pipe: Callable[[list[str]], int]) -> None:
        prefixes = records.list_ignored_prefixes(root)
        self._reader, self._root = observer.subscribe(prefixes) or open_pipe(prefixes), root
        #: (kind, subject) -> True if the subject's last component was on the caller's command line.
        self._records: dict[tuple[str, str], bool] = {}
        self._lock = _thread.allocate_lock()

    def start(self) -> None:
        _thread.start_new_thread(self._read_periodically, ())

    def list_lookups(self) -> list[Lookup]:
        self._read_pipe()
        with self._lock:
            return [*self._iter_lookups()]

    def _read_periodically(self) -> None:
        while True:
            time.sleep(_READ_INTERVAL_SECONDS)
            self._read_pipe()

    def _read_pipe(self) -> None:
        with self._lock:
            for kind, subject, command_line in records.read_records(self._reader):
                key = kind, os.fsdecode(subject)
                if key in self._records or len(self._records) < _MAX_RECORDS:
                    is_named = os.path.basename(subject.rstrip(b"/")) in command_line
                    self._records[key] = self._records.get(key, False) or is_named

    def _iter_lookups(self) -> Iterator[Lookup]:
        search_path = [directory.rstrip("/") for directory in os.get_exec_path()]
        home = os.environ.get("HOME", "~")
        kinds: dict[str, LookupKind] = {"read": "path", "socket": "path", "write": "write"}
        for (kind, subject), is_named in self._records.items():
            directory, _, name = subject.rpartition("/")
            if kind == "call":
                yield Lookup("call", subject, "", False, "")
            elif kind == "read" and directory in search_path:
                if not any(os.access(f"{path}/{name}", os.X_OK) for path in search_path):
                    yield Lookup("program", name, "", False, "")
            elif kind in kinds and ("mkdir", subject) not in self._records:
                path = records.abbreviate_home(os.path.normpath(subject), home, self._root)
                if not records.is_system_probe(kind, path, self._root):
                    yield Lookup(kinds[kind], path, "", is_named, "")
