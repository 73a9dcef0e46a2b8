"""Empty stubs for the Python modules that a provider preloads, such as `google.colab`."""

import importlib
import importlib.util
import sys
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def install_stubs(names: Iterable[str]) -> Callable[[], None]:
    """Add a stub for each of `names` to `sys.modules`. Return a function that removes them."""
    undo = ExitStack()
    for name in sorted(set(names)):
        _create_stub(name, undo)
    return undo.close


def _create_stub(name: str, undo: ExitStack) -> ModuleType:
    module = importlib.util.module_from_spec(ModuleSpec(name, None, is_package=True))
    parent, _, child = name.rpartition(".")
    if parent:
        _replace_item(vars(_import_or_stub(parent, undo)), child, module, undo)
    _replace_item(sys.modules, name, module, undo)
    return module


def _import_or_stub(name: str, undo: ExitStack) -> ModuleType:
    """Import package `name` if it exists, because a stub of `google` would hide `google.auth`."""
    with suppress(ImportError):
        return importlib.import_module(name)
    return _create_stub(name, undo)


def _replace_item(table: dict[str, Any], key: str, value: object, undo: ExitStack) -> None:
    if key in table:
        undo.callback(table.__setitem__, key, table[key])
    else:
        undo.callback(table.pop, key, None)
    table[key] = value
