"""Observes reads of the xdist worker id, which differs in each fork."""

import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

from pytest_sandbox.compat import known

_VARIABLE = "PYTEST_XDIST_WORKER"
_STANDARD_LIBRARY = ("<frozen ", os.__file__, __file__)
#: These copy all of `os.environ`: for the `file` program, and as the base of a WSGI request.
_ENVIRONMENT_COPIERS = ("platform", "wsgiref")


class IdentityWatcher:
    """Watches PYTEST_XDIST_WORKER from its construction until `stop_watching`."""

    def __init__(self) -> None:
        #: The file and line of the first read.
        self.reader: tuple[str, int] | None = None
        self._encode_key = os.environ.encodekey
        vars(os.environ)["encodekey"] = self._observe_lookup

    def stop_watching(self) -> None:
        vars(os.environ)["encodekey"] = self._encode_key

    def find_derived_variable(self) -> str | None:
        """Return the name of another environment variable that contains the worker id."""
        variables = dict(vars(os.environ)["_data"].items())  # without recording lookups
        worker_id = variables.pop(_VARIABLE.encode(), None)
        names = (name for name, value in variables.items() if worker_id and worker_id in value)
        return next(map(os.fsdecode, names), None)

    def watch_workerinput(self, workerinput: dict[str, Any]) -> dict[str, Any]:
        """Return a copy of `workerinput` whose "workerid" is watched too."""
        return _WatchedInput(workerinput, self._record_read)

    def _observe_lookup(self, name: str) -> str:
        if name == _VARIABLE:
            self._record_read()
        return self._encode_key(name)

    def _record_read(self) -> None:
        frame = sys._getframe(1)
        while frame.f_back and frame.f_code.co_filename.startswith(_STANDARD_LIBRARY):
            if frame.f_code.co_name == "__contains__":  # the variable is set in every fork
                return
            frame = frame.f_back
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if not (package in _ENVIRONMENT_COPIERS or known.get_quirks(package).may_share_worker_id):
            self.reader = self.reader or (frame.f_code.co_filename, frame.f_lineno)


class _WatchedInput(dict[str, Any]):
    """Calls `on_read` when the value of "workerid" may be read."""

    def __init__(self, values: dict[str, Any], on_read: Callable[[], None]) -> None:
        super().__init__(values)
        self._on_read = on_read

    def __getitem__(self, key: str) -> Any:
        if key == "workerid":
            self._on_read()
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default

    def __iter__(self) -> Iterator[str]:
        """With this override, `dict(self)` and `self.copy()` read through `__getitem__`."""
        return super().__iter__()

    def items(self) -> Any:
        return dict(self).items()

    def values(self) -> Any:
        return dict(self).values()
