"""Patches the Windows file functions that bypass `os.stat` and `open`."""

import functools
import os
import shutil
import stat
import sys
from collections.abc import Callable
from typing import Any

from pytest_sandbox.simulation.in_process.patches import Patches

#: For each os.path predicate: the stat function to call, and the test on its mode.
_TESTS: dict[str, tuple[str, Callable[[int], bool]]] = {
    "exists": ("stat", bool),
    "lexists": ("lstat", bool),
    "isdir": ("stat", stat.S_ISDIR),
    "isfile": ("stat", stat.S_ISREG),
    "islink": ("lstat", stat.S_ISLNK),
}


def patch_native_functions(is_simulated: Callable[[Any], object], patches: Patches) -> None:
    def evaluate_predicate(name: str, real: Any, *args: Any, **kwargs: Any) -> Any:
        path = next(iter((*args, *kwargs.values())), None)
        if not is_simulated(path):
            return real(*args, **kwargs)
        stat_name, matches_mode = _TESTS[name]
        try:
            return matches_mode(getattr(os, stat_name)(path).st_mode)
        except (OSError, ValueError):
            return False

    def resolve_path(real: Any, path: Any, **options: Any) -> Any:
        if not is_simulated(path):
            return real(path, **options)
        if options.get("strict") is True:
            os.stat(path)
        return os.path.abspath(path)

    def copy(real: Any, source: str, target: str, *args: Any, **kwargs: Any) -> None:
        if is_simulated(source) or is_simulated(target):
            shutil.copyfile(source, target)
        else:
            real(source, target, *args, **kwargs)

    for name in _TESTS:
        patches.wrap_function(os.path, name, functools.partial(evaluate_predicate, name))
    patches.wrap_function(os.path, "realpath", resolve_path)
    patches.wrap_function(sys.modules.get("_winapi"), "CopyFile2", copy)
