"""The duration of each test in earlier parallel runs, kept in pytest's cache."""

import json
import os
from collections.abc import Iterable

import pytest

from pytest_sandbox.compat import pytest_private
from pytest_sandbox.paths import is_within

CACHE_KEY = "sandbox/durations"


def read_durations(config: pytest.Config) -> dict[str, float]:
    """Return seconds by test id. Unlike `config.cache`, this works before pytest is configured."""
    if not (directory := pytest_private.get_cache_directory(config)):
        return {}
    try:
        with open(os.path.join(directory, "v", CACHE_KEY), "rb") as file:
            entries = json.load(file).items()
    except (OSError, ValueError, AttributeError):
        return {}
    return {
        nodeid: seconds
        for nodeid, seconds in entries
        if isinstance(seconds, float) and 0 <= seconds < float("inf")
    }


def select_durations(
    config: pytest.Config, durations: dict[str, float], arguments: Iterable[str]
) -> list[float]:
    """Return the durations of the tests that the path `arguments` select, or else of all."""
    start, prefixes = config.invocation_params.dir, []
    for argument in arguments:
        path, separator, name = argument.partition("::")
        path = os.path.abspath(os.path.join(start, path))
        if is_within(str(config.rootpath), path):
            return [*durations.values()]
        relative = os.path.relpath(path, config.rootpath).replace(os.sep, "/")
        prefixes.append(relative + separator + name)
    selected = tuple(prefixes or [""])
    return [seconds for nodeid, seconds in durations.items() if nodeid.startswith(selected)]
