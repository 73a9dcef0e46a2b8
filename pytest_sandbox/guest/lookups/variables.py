"""Records lookups of environment variables in `os.environ`."""

import contextlib
import linecache
import os
import re
from collections.abc import Iterator
from itertools import islice

from pytest_sandbox.compat.settings_libraries import iter_settings_variables
from pytest_sandbox.guest.lookups.callers import iter_frames
from pytest_sandbox.guest.lookups.exposures import ExposureWatcher
from pytest_sandbox.guest.lookups.log import LookupLog
from pytest_sandbox.simulation import markers
from pytest_sandbox.workspace.environment import ALLOWED

#: Set in every sandbox, so if it is missing, a test has cleared the environment.
_ALWAYS_SET = b"PYTEST_SANDBOX"
#: `os.environ.pop` and monkeypatch's `delenv` read a variable before removing it.
_REMOVERS = ("pop", "delitem")
_NEVER_BLOCKED = {name.encode() for name in (*ALLOWED, "PYTEST_CURRENT_TEST")}
_LISTERS = ("__iter__", "copy")
_decode = os.fsdecode


class Variables(dict[bytes, bytes]):
    """The backing dict of `os.environ`, which records misses.

    Replacing only the dict keeps `os.environ` the same object, and adds no cost to a hit.
    """

    def __init__(self, log: LookupLog) -> None:
        super().__init__(os.environb)
        self._log = log
        #: Variables that the run removed, which plain pytest would not find either. The value is
        #: True if the removal outlasts the running test.
        self._removed: dict[bytes, bool] = {}
        for mapping in (os.environ, os.environb):
            vars(mapping)["_data"] = self
        self.exposures = ExposureWatcher(log, lambda: [*self._removed])

    def begin_test(self) -> None:
        if self._removed:
            self._removed = {name: True for name, lasts in self._removed.items() if lasts}

    def __missing__(self, name: bytes) -> bytes:
        if name in _NEVER_BLOCKED:  # the common case, such as gettext's variables
            raise KeyError(name)
        with contextlib.suppress(Exception):
            is_removal = self._log.callers.is_called_from(*_REMOVERS)
            if self._may_be_blocked(name) and (not is_removal or self._is_popped_setting()):
                self._log.record_lookup("variable", _decode(name), _decode(name))
            if is_removal:
                self._record_removal(name)
        raise KeyError(name)

    def __delitem__(self, name: bytes) -> None:
        if not name.startswith(b"PYTEST_") and _ALWAYS_SET in self:
            self._record_removal(name)
            # Code that sets and then removes a variable had read it only to restore it.
            if name in self and not self._log.callers.is_called_from("undo", "popitem"):
                self._log.discard_lookup("variable", _decode(name))
        super().__delitem__(name)

    def __iter__(self) -> Iterator[bytes]:
        with contextlib.suppress(Exception):
            self._record_iteration()
        return super().__iter__()

    def __reduce__(self) -> tuple[type[dict[bytes, bytes]], tuple[dict[bytes, bytes]]]:
        return dict, (self.copy(),)

    def _may_be_blocked(self, name: bytes) -> bool:
        is_simulated = markers.are_removed and markers.is_marker_variable(_decode(name))
        return _ALWAYS_SET in self and not (name in self or name in self._removed or is_simulated)

    def _is_popped_setting(self) -> bool:
        """Return True if module-level code uses the popped value. Functions pop to restore it."""
        frame = self._log.callers.find_project_frame()
        if not frame or frame.f_code.co_name != "<module>":
            return False
        source_line = linecache.getline(frame.f_code.co_filename, frame.f_lineno)
        return not re.match(r"(.*[:;])?\s*[\w.]+\.pop\(.*(\)|\(|,)\s*(#.*)?$", source_line)

    def _record_removal(self, name: bytes) -> None:
        if not self._log.callers.is_called_from("popitem"):
            self._removed[name] = self._removed.get(name) or self._log.scope is not None

    def _record_iteration(self) -> None:
        """Lookups in a copy cannot be observed, so they are inferred."""
        for name in (
            name for frame in islice(iter_frames(), 2, 8) for name in iter_settings_variables(frame)
        ):
            if self._may_be_blocked(name.encode()):
                self._log.record_lookup("variable", name, None)
        self.exposures.add_copy()


class AuditedVariables(Variables):
    """Also records the lookups that succeed."""

    def __getitem__(self, name: bytes) -> bytes:
        value = super().__getitem__(name)
        with contextlib.suppress(Exception):
            if not self._log.callers.is_called_from(*_LISTERS):
                self._log.record_lookup("variable", _decode(name), _decode(name), is_found=True)
        return value
