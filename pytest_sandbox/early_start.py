"""Starts the fork server before pytest is imported, so both import pytest in parallel.

pytest_sandbox.pth calls `start_if_requested` in an interpreter launched as pytest. The server takes
no settings, so a wrong guess here costs only time.
"""

import gc
import os
import sys

_CONFIG_FILES = (
    "pytest.toml", ".pytest.toml", "pytest.ini", ".pytest.ini", "pyproject.toml", "tox.ini",
    "setup.cfg",
)  # fmt: skip
#: More allocations than importing pytest and the runner takes.
_STARTUP_GC_THRESHOLD = 300_000


def start_if_requested() -> None:
    try:
        settings_text = " ".join(
            [*sys.argv, os.environ.get("PYTEST_ADDOPTS", ""), *_read_nearest_config()]
        )
        # Not `re`, whose import would delay the server's start.
        providers = [
            value.lstrip(" \t\r\n=:\"',[")
            for value in settings_text.lower().replace("_", "-").split("sandbox-provider")[1:]
        ]
        if not providers or "--no-sandbox" in sys.argv:
            return
        _postpone_garbage_collection()
        if any(value.startswith(("auto", "native", "all")) for value in providers):
            from pytest_sandbox.runner.node.agent_command import preload_worker

            preload_worker(os.getcwd())
    except OSError:  # pytest will hit the same error and report it
        pass


def _postpone_garbage_collection() -> None:
    """Raise the threshold until the next collection. Collections take a tenth of import time."""
    thresholds = gc.get_threshold()

    def restore_thresholds(phase: str, details: object) -> None:
        gc.set_threshold(*thresholds)
        gc.callbacks.remove(restore_thresholds)

    if 0 < thresholds[0] < _STARTUP_GC_THRESHOLD:  # `site` can read a .pth file twice
        gc.callbacks.append(restore_thresholds)
        gc.set_threshold(_STARTUP_GC_THRESHOLD)


def _read_nearest_config() -> list[str]:
    directory = os.getcwd()
    while not (
        files := [*filter(os.path.isfile, (f"{directory}/{name}" for name in _CONFIG_FILES))]
    ):
        if directory == (directory := os.path.dirname(directory)):
            break
    texts = []
    for path in files:
        with open(path, encoding="utf-8", errors="replace") as file:
            texts.append(file.read())
    return texts
