"""Records when the environment reaches code whose reads cannot be observed.

The host then decides from the project's source which variables that code may have read.
"""

import contextlib
import os
import subprocess
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import islice
from typing import Any

import pytest

from pytest_sandbox.filesystem.source_paths import is_project_path
from pytest_sandbox.guest.lookups.callers import Origin, iter_frames
from pytest_sandbox.guest.lookups.log import MAX_LOOKUPS, LookupLog
from pytest_sandbox.guest.lookups.wrapping import observe_calls
from pytest_sandbox.protocol.to_host import EnvironmentExposure, ExposureKind
from pytest_sandbox.simulation import markers

#: A copy that passes only through these modules was made by their caller.
_MAPPING_MODULES = ("os", "collections", "collections.abc", "copy")
#: `os.environ.clear` and `mock.patch.dict` enumerate the variables only to remove or restore them.
_NON_READING_FUNCTIONS = ("clear", "_patch_dict", "_unpatch_dict")
_MAX_FRAMES, _MAX_ARGUMENTS, _MAX_ARGUMENT_LENGTH, _MAX_RETAINED = 12, 64, 1 << 14, 32
# Bound now, because tests and pyfakefs replace these.
_decode, _getcwd, _join = os.fsdecode, os.getcwd, os.path.join
_Frames = tuple[tuple[str, int], ...]


class ExposureWatcher:
    """Installs watchers on construction, and records each exposure of the environment.

    `list_removed` returns the variables that the run has removed from `os.environ`.
    """

    def __init__(self, log: LookupLog, list_removed: Callable[[], Iterable[bytes]]) -> None:
        self._log, self._list_removed = log, list_removed
        self._store: dict[bytes, bytes] = vars(os.environb)["_data"]
        self._initial_names = {*self._store.keys()}
        self._pending: dict[tuple[object, ...], EnvironmentExposure] = {}
        #: Exposures that outlast one test, such as a copy in a module's global.
        self._retained: dict[tuple[ExposureKind, _Frames], list[str]] = {}
        self.item: pytest.Item | None = None
        observe_calls(subprocess.Popen, "__init__", self._on_popen, on_success=True)
        observe_calls(os, "system", self._on_system, on_success=True)
        for name in ("posix_spawn", "posix_spawnp"):
            observe_calls(os, name, self._on_spawn, on_success=True)
        observe_calls(os, "forkpty", self._on_forkpty, on_success=True)
        # `subprocess` has bound this function already, so only process pools call the wrapper.
        if launcher := sys.modules.get("_posixsubprocess"):
            observe_calls(launcher, "fork_exec", self._on_pool_start, on_success=True)
        with contextlib.suppress(ImportError):
            import ctypes

            observe_calls(ctypes.CDLL, "__getitem__", self._on_symbol, on_success=True)

    def begin_test(self, item: pytest.Item) -> None:
        is_new_file = self.item is None or self.item.path != item.path
        self.item = item
        for (kind, stack), overridden in [*self._retained.items()] if is_new_file else ():
            self._put_exposure(kind, (stack[0], (str(item.path), 0)), overridden)

    def take_exposures(self) -> list[EnvironmentExposure]:
        pending, self._pending = self._pending, {}
        return [*pending.values()]

    def add_copy(self) -> None:
        """Record that the caller is enumerating `os.environ`."""
        is_direct = True
        for frame in iter_frames():
            origin = self._log.callers.get_origin(frame)
            if origin is Origin.PYTHON and frame.f_code.co_name in _NON_READING_FUNCTIONS:
                return
            if origin is Origin.PROJECT:
                self._add_exposure("copy" if is_direct else "library_copy")
            if origin in (Origin.PROJECT, Origin.PYTEST, Origin.IMPORT):
                return
            is_direct &= (
                origin is Origin.OBSERVER or frame.f_globals["__name__"] in _MAPPING_MODULES
            )

    def add_extension_modules(self) -> None:
        """Record each of the project's extension modules that has been imported."""
        for module in [*sys.modules.values()]:
            # `getattr` would load a lazy module.
            with contextlib.suppress(AttributeError, KeyError):
                path = object.__getattribute__(module, "__dict__")["__file__"]
                if path.endswith(".so") and is_project_path(path, self._log.root):
                    self._add_exposure("binary", [path])

    def _on_popen(self, error: object, popen: subprocess.Popen[Any], *_: Any, **more: Any) -> None:
        args, env = popen.args, more.get("env")
        argv = [*args] if isinstance(args, list | tuple) else [args]
        if error is None:
            argv[:0] = ["sh", "-c"] if more.get("shell") else []
            self._add_exposure("command", argv, more.get("cwd"), env)

    def _on_spawn(self, _: object, path: Any, argv: Sequence[Any], env: Any, **__: Any) -> None:
        self._add_exposure("command", argv, env=env)

    def _on_forkpty(self, outcome: object) -> None:
        """`pty.spawn` and pexpect execute their `argv` in the child, which cannot report it."""
        frames = (frame for frame in islice(iter_frames(), 6) if frame.f_code.co_name == "spawn")
        if isinstance(outcome, tuple) and outcome[0] and (frame := next(frames, None)):
            values = frame.f_locals
            self._add_exposure("command", values["argv"], values.get("cwd"), values.get("env"))

    def _on_system(self, _: object, command: Any) -> None:
        self._add_exposure("command", ["sh", "-c", command])

    def _on_pool_start(self, _: object, argv: Sequence[Any], *__: object) -> None:
        if "resource_tracker" not in str(argv):
            self._add_exposure("pool")

    def _on_symbol(self, _: object, library: Any, symbol: object) -> None:
        if symbol in ("getenv", "secure_getenv"):
            self._add_exposure("copy")
        elif library._name and is_project_path(
            path := _join(_getcwd(), library._name), self._log.root
        ):
            self._add_exposure("binary", [path])

    def _add_exposure(
        self,
        kind: ExposureKind,
        argv: Sequence[Any] = (),
        cwd: Any = None,
        env: Mapping[Any, Any] | None = None,
    ) -> None:
        # A simulation removes variables on purpose, and so does a test that clears them all.
        if markers.are_removed or b"PYTEST_SANDBOX" not in self._store:
            return
        # An environment that was built from nothing would lack the variable on the host too.
        if env is not None and "PYTEST_SANDBOX" not in map(_decode, env):
            return
        own_frames = (f for f in iter_frames() if self._log.callers.get_origin(f) is Origin.PROJECT)
        stack = tuple((f.f_code.co_filename, f.f_lineno) for f in islice(own_frames, _MAX_FRAMES))
        if self.item and self._log.scope is None:  # its fixture may be acting for it
            stack += ((str(self.item.path), (self.item.location[1] or 0) + 1),)
        if not stack and kind != "binary":
            return
        names = {*self._store.keys(), *map(os.fsencode, env or ()), *self._list_removed()}
        overridden = sorted(map(_decode, names - self._initial_names))
        words = [_decode(word)[:_MAX_ARGUMENT_LENGTH] for word in argv[:_MAX_ARGUMENTS]]
        directory = _join(_getcwd(), _decode(cwd or "")) if words else ""
        self._put_exposure(kind, stack, overridden, words, directory)
        is_lasting = kind in ("copy", "pool") and self._log.scope is not None
        if is_lasting and len(self._retained) < _MAX_RETAINED:
            self._retained[kind, stack[:1]] = overridden

    def _put_exposure(
        self,
        kind: ExposureKind,
        stack: _Frames,
        overridden: list[str],
        argv: Sequence[str] = (),
        directory: str = "",
    ) -> None:
        if len(self._pending) < MAX_LOOKUPS:
            scope = self._log.scope
            exposure = EnvironmentExposure(kind, [*stack], overridden, [*argv], directory, scope)
            self._pending.setdefault((kind, stack, scope, directory, *overridden, *argv), exposure)
