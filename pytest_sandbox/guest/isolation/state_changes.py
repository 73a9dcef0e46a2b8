"""Describes what a test changed in its process and in the temp directory.

Descriptions hold names, never values. Comparing the state calls no method of the project's objects.
"""

import contextlib
import functools
import logging
import os
import sys
import tempfile
from collections import deque
from collections.abc import Generator, Iterator, Mapping
from itertools import islice
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import pytest

from pytest_sandbox.compat import pytest_private
from pytest_sandbox.filesystem.snapshot import CACHE_DIRECTORY_NAMES, TreeSnapshot
from pytest_sandbox.filesystem.source_paths import is_project_path
from pytest_sandbox.guest.channel import Channel
from pytest_sandbox.guest.status import Status
from pytest_sandbox.protocol.to_host import StateChanges
from pytest_sandbox.text import format_truncated

_MAX_DEPTH, _MAX_OBJECT_COUNT = 4, 500
_FRAMEWORK_PACKAGES = frozenset({"_pytest", "pytest", "pluggy", "pytest_sandbox", "__main__"})
_ATOMIC_TYPES = frozenset({str, bytes, int, float, bool, type(None)})
_LRU_CACHE_TYPE = type(functools.cache(len))
_getcwd = os.getcwd  # bound now, because a polluter may patch it


class _ProcessState(NamedTuple):
    """A process's state between two tests."""

    variables: dict[str, str]
    cwd: str
    sys_path: list[str]
    modules: dict[str, object]
    #: By module: the fingerprints of a project's globals, and a library's functions and classes.
    attributes: dict[str, dict[str, object]]


class StateObserver:
    """A plugin that sends `StateChanges` for each test."""

    def __init__(self, config: pytest.Config, channel: Channel, status: Status) -> None:
        self._config, self._channel, self._status = config, channel, status
        self._root = os.path.join(config.rootpath, "")
        #: The value and the latest fingerprint of each active fixture of a wider scope.
        self._fixtures: dict[str, tuple[object, object]] = {}

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self) -> Generator[None, object, object]:
        index, fixtures_before = self._status.read()[1], set(self._fixtures)
        skipped = {*CACHE_DIRECTORY_NAMES, str(self._config.rootpath), os.path.expanduser("~")}
        temp_files = TreeSnapshot(tempfile.gettempdir(), skipped)
        before = _read_state(self._root)
        result = yield
        # The test may have broken what this uses, and the trial's outcome must not depend on it.
        with contextlib.suppress(Exception):
            after = _read_state(self._root)
            descriptions = [
                *_describe_state_changes(before, after),
                *self._describe_fixture_changes(),
                *self._describe_temp_files(temp_files),
                *(f"set up {name}" for name in self._fixtures if name not in fixtures_before),
                *_describe_imports(before, after),
            ]
            self._channel.queue_message(StateChanges(index, descriptions))
        return result

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, request: pytest.FixtureRequest) -> Generator[None, Any, Any]:
        __tracebackhide__ = True
        value = yield
        if request.scope != "function" and _get_package(type(value)) != "_pytest":
            name = f"{request.scope} fixture {request.fixturename!r}"
            self._fixtures[name] = value, _compute_fingerprint(value)
            request.addfinalizer(lambda: self._fixtures.pop(name, None))
        return value

    def _describe_fixture_changes(self) -> Iterator[str]:
        for name, (value, previous) in self._fixtures.items():
            if (fingerprint := _compute_fingerprint(value)) != previous:
                self._fixtures[name] = value, fingerprint
                yield f"changed the value of {name}"

    def _describe_temp_files(self, snapshot: TreeSnapshot) -> Iterator[str]:
        """Describe the files changed since `snapshot` of the temp directory, except in basetemp.

        The monitor reports the project's files and those under HOME.
        """
        base_temp = pytest_private.get_base_temp(self._config)
        changed, deleted = snapshot.compute_diff()
        for path in (*changed, *deleted):
            is_base_temp = base_temp and f"{path}/".startswith(f"{base_temp}/")
            if not (is_base_temp or os.path.isdir(path) or os.path.islink(path)):
                action = "modified" if path in snapshot.signatures else "created"
                yield f"{action if path in changed else 'deleted'} {path}"


def _read_state(root: str) -> _ProcessState:
    cwd = ""
    with contextlib.suppress(OSError):
        cwd = _getcwd()
    modules: dict[str, object] = dict(sys.modules)
    attributes = {
        name: dict(_read_attributes(name, _get_namespace(module), root))
        for name, module in modules.items()
        if name.partition(".")[0] not in _FRAMEWORK_PACKAGES
        and issubclass(type(module), ModuleType)
    }
    return _ProcessState(dict(os.environ), cwd, list(sys.path), modules, attributes)


def _read_attributes(
    module_name: str, namespace: Mapping[str, object], root: str
) -> Iterator[tuple[str, object]]:
    file = namespace.get("__file__")
    is_project = type(file) is str and is_project_path(file, root)
    for name, value in namespace.items():
        if type(name) is not str or name.startswith("__") or issubclass(type(value), ModuleType):
            continue
        if not is_project:
            if callable(value):
                yield name, id(value)
            continue
        yield name, _compute_fingerprint(value)
        members = _get_namespace(value) if issubclass(type(value), type) else {}
        if members.get("__module__") == module_name:
            for key in (key for key in members if not key.startswith("__")):
                yield f"{name}.{key}", _compute_fingerprint(members[key])


def _describe_state_changes(before: _ProcessState, after: _ProcessState) -> Iterator[str]:
    for name in _list_changed_keys(before.variables, after.variables):
        if name != "PYTEST_CURRENT_TEST":
            yield f"{'set' if name in after.variables else 'unset'} variable {name}"
    if before.cwd != after.cwd:
        yield f"changed the working directory to {after.cwd or 'one that it deleted'}"
    if before.sys_path != after.sys_path:
        yield "changed sys.path"
    for name, module in before.modules.items():
        if name not in after.modules:
            yield f"removed sys.modules[{name!r}]"
        elif after.modules[name] is not module:
            yield f"replaced sys.modules[{name!r}]"
        else:
            previous, latest = before.attributes.get(name, {}), after.attributes.get(name, {})
            yield from (f"changed {name}.{key}" for key in _list_changed_keys(previous, latest))


def _describe_imports(before: _ProcessState, after: _ProcessState) -> Iterator[str]:
    added = after.modules.keys() - before.modules.keys()
    names = sorted(
        name
        for name in added
        if name.partition(".")[0] not in _FRAMEWORK_PACKAGES
        and name.rpartition(".")[0] not in added
    )
    names.sort(key=lambda name: name.partition(".")[0] in sys.stdlib_module_names)
    if names:
        yield f"added {format_truncated(names)} to sys.modules"


def _list_changed_keys(before: Mapping[str, object], after: Mapping[str, object]) -> list[str]:
    return sorted(key for key in {*before, *after} if before.get(key) != after.get(key))


def _get_package(cls: type) -> str:
    return str(_get_namespace(cls).get("__module__")).partition(".")[0]


def _get_namespace(value: object) -> dict[str, Any]:
    base: Any = type if issubclass(type(value), type) else object
    try:
        return dict(base.__getattribute__(value, "__dict__"))
    except Exception:
        return {}


def _compute_fingerprint(value: object) -> list[object]:
    """Return a comparable summary of the first `_MAX_OBJECT_COUNT` objects that `value` reaches."""
    fingerprint: list[object] = []
    queue = deque([(value, 0)])
    while queue and len(fingerprint) < _MAX_OBJECT_COUNT:
        current, depth = queue.popleft()
        if type(current) in _ATOMIC_TYPES:
            fingerprint.append(current)
            continue
        size, children = _list_children(current)
        fingerprint.append((id(current), size))
        if depth < _MAX_DEPTH:
            queue += ((child, depth + 1) for child in children)
    return fingerprint


def _list_children(value: Any) -> tuple[int, list[object]]:
    """Return the size of `value`, and the first of the objects that make up its state."""
    cls = type(value)
    if issubclass(cls, dict):
        pairs = list(islice(dict.items(value), _MAX_OBJECT_COUNT))
        return dict.__len__(value), [member for pair in pairs for member in pair]
    base: Any
    for base in (list, tuple, set, frozenset, deque, bytearray):
        if issubclass(cls, base):
            return base.__len__(value), list(islice(base.__iter__(value), _MAX_OBJECT_COUNT))
    if cls is _LRU_CACHE_TYPE:
        return value.cache_info().currsize, []
    if issubclass(cls, logging.Logger):  # its other attributes change with each message
        return 0, [value.level, value.disabled, value.propagate, *map(id, value.handlers)]
    if issubclass(cls, type | ModuleType | FunctionType) or _get_package(cls) == "_pytest":
        return 0, []
    namespace = _get_namespace(value)
    return len(namespace), list(namespace.values())
