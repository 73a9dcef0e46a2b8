"""Watches `shutil.which` and `subprocess` for missing programs."""

import os
import shutil
import subprocess
from collections.abc import Callable
from typing import Any

from pytest_sandbox.guest.lookups.log import LookupLog
from pytest_sandbox.guest.lookups.wrapping import observe_calls


def watch_programs(log: LookupLog, record_path: Callable[[Any], None]) -> None:
    """`record_path` receives a missing program that was named by its path."""
    search_path = os.environ.get("PATH")

    def record_program(program: Any) -> None:
        name = os.fsdecode(program)
        if "/" in name:
            record_path(name)
        # otherwise the test changed PATH
        elif search_path and search_path in os.environ["PATH"]:
            log.record_lookup("program", name, name)

    def on_which(outcome: object, cmd: Any, mode: int = 0, path: object = None) -> None:
        if outcome is None and path is None:
            record_program(cmd)

    def on_start(error: OSError, *_: object, **__: object) -> None:
        if isinstance(error, FileNotFoundError | PermissionError):
            record_program(error.filename)

    observe_calls(shutil, "which", on_which, on_success=True)
    observe_calls(subprocess.Popen, "__init__", on_start)
