"""Records the process setup done before pytest started, which a worker must repeat."""

import importlib
import os
import sys
import time
from collections.abc import Sequence

import pytest

_GEVENT_MODULES = {
    "socket": "socket", "time": "time", "select": "select", "threading": "thread", "os": "os",
    "ssl": "ssl", "subprocess": "subprocess", "sys": "sys", "builtins": "builtins",
    "signal": "signal", "queue": "queue",
}  # fmt: skip
_EVENTLET_MODULES = ("os", "select", "socket", "thread", "time")


class LaunchState:
    """The state of the process before any conftest is imported."""

    def __init__(self, args: Sequence[str]) -> None:
        #: The command line, with `addopts`.
        self.args = [os.fspath(arg) for arg in args]
        self.time_ns = time.time_ns()
        self.sys_path = list(sys.path)
        self.patches = detect_patches()

    def get_inserted_paths(self, config: pytest.Config) -> list[str]:
        """Return the leading sys.path entries that the worker's Python and pytest do not add."""
        standard = os.path.dirname(os.path.dirname(os.__file__))
        is_stdlib = [str(path).startswith(standard + os.sep + "python") for path in self.sys_path]
        leading = self.sys_path[: is_stdlib.index(True) if any(is_stdlib) else 0]
        variable = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
        entries = [os.path.abspath(path) for path in leading]
        for entry in (*dict.fromkeys(map(os.path.abspath, variable)), *config.getini("pythonpath")):
            if os.path.abspath(entry) in entries:
                entries.remove(os.path.abspath(entry))
        return entries


_KEY = pytest.StashKey[LaunchState]()


def record_state(config: pytest.Config, args: Sequence[str]) -> LaunchState:
    return config.stash.setdefault(_KEY, LaunchState(args))


def get_state(config: pytest.Config) -> LaunchState:
    """Return the recorded state, recording it now if a conftest loaded this plugin."""
    return config.stash.get(_KEY, None) or record_state(config, config.invocation_params.args)


def detect_patches() -> dict[str, dict[str, bool]]:
    """Map gevent or eventlet to the arguments that reproduce its active monkey patches."""
    patches = {}
    if saved := getattr(sys.modules.get("gevent.monkey"), "saved", None):
        patches["gevent"] = {name: module in saved for module, name in _GEVENT_MODULES.items()}
    if patched := getattr(sys.modules.get("eventlet.patcher"), "already_patched", None):
        patches["eventlet"] = dict.fromkeys(_EVENTLET_MODULES, False) | patched
    return patches


def apply_patches(patches: dict[str, dict[str, bool]]) -> None:
    if "gevent" in patches:
        importlib.import_module("gevent.monkey").patch_all(**patches["gevent"])
    if "eventlet" in patches:
        importlib.import_module("eventlet").monkey_patch(**patches["eventlet"])
