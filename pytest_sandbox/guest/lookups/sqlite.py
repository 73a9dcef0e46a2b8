"""Watches `sqlite3.connect`, which opens its file in C."""

import sys
from collections.abc import Callable
from typing import Any

from pytest_sandbox.guest.lookups.wrapping import observe_calls
from pytest_sandbox.protocol.to_host import LookupKind


class SqliteWatcher:
    """An import hook that installs the watcher when `sqlite3` loads, which most runs never do."""

    def __init__(self, record_path: Callable[[Any, LookupKind], None]) -> None:
        self._record_path = record_path
        self._is_watching = False
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name == "sqlite3.dbapi2" and not self._is_watching:
            import _sqlite3

            observe_calls(_sqlite3, "connect", self._on_connect, errors=_sqlite3.OperationalError)
            self._is_watching = True

    def _on_connect(self, error: object, database: Any, *_: object, **kwargs: object) -> None:
        if kwargs.get("uri") and str(database).startswith("file:"):
            database = str(database).removeprefix("file:").removeprefix("//").partition("?")[0]
        self._record_path(database, "path")
        self._record_path(database, "write")
