"""Detects an editor's debugger on the host, and attaches a worker to it as a subprocess."""

import importlib
import os
import sys
from typing import Any, NamedTuple

import pytest

_LOOPBACK = ("127.0.0.1", "localhost")
#: Higher than the maximum pid of any system.
_ABOVE_EVERY_PID = 1 << 23


class Adapter(NamedTuple):
    """The address at which debugpy's adapter accepts subprocesses of process `parent`."""

    port: int
    token: str | None
    parent: int
    #: The debugpy package, which an editor keeps outside the environment.
    directory: str


def is_attached() -> bool:
    constants = sys.modules.get("_pydevd_bundle.pydevd_constants")
    return bool(constants and constants.get_global_debugger())


def find_adapter() -> Adapter | None:
    """Return the adapter, or None unless a local debugpy is set to follow subprocesses."""
    holder = getattr(sys.modules.get("pydevd"), "SetupHolder", None)
    setup, debugpy = getattr(holder, "setup", None) or {}, sys.modules.get("debugpy")
    if not (debugpy and setup.get("multiprocess") and setup.get("client") in _LOOPBACK):
        return None
    token = setup.get("client-access-token")
    return Adapter(int(setup["port"]), token, os.getpid(), os.path.realpath(debugpy.__path__[0]))


def attach_debugger(adapter: Adapter, host_root: str, root: str) -> None:
    """Connect to `adapter`, and block until the editor has set its breakpoints."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYDEVD_DISABLE_FILE_VALIDATION", "1")
        patch.setattr(sys, "path", [os.path.dirname(adapter.directory), *sys.path])
        debugpy: Any = importlib.import_module("debugpy")
        debugpy.configure(subProcess=False)
        if root != host_root:
            files: Any = importlib.import_module("pydevd_file_utils")
            files.setup_client_server_paths([(host_root, root)])
        # The adapter identifies processes by pid and may signal them. A sandbox pid names an
        # unrelated process on the host, so report a fake one.
        pid = _ABOVE_EVERY_PID + int.from_bytes(os.urandom(3))
        patch.setattr(os, "getpid", lambda: pid)
        patch.setattr(os, "getppid", lambda: adapter.parent)
        debugpy.connect((_LOOPBACK[0], adapter.port), access_token=adapter.token)
        debugpy.wait_for_client()
