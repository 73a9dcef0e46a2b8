"""Parsers for the arguments that change a simulated machine: `files`, `user` and the like."""

import os
import re
from collections.abc import Callable, Mapping
from typing import Any

from pytest_sandbox.errors import InvalidValueError
from pytest_sandbox.routing import values
from pytest_sandbox.routing.policy import Overrides

FAULTS = ("timeout", "refused", "error")
HOST_NAME = r"(?a)\w[\w.-]{0,62}"
USER_NAME = r"\w[\w.@-]{0,31}"
MODULE_NAME = r"[^\W\d]\w*(\.[^\W\d]\w*)*"


def _parse_files(value: object) -> tuple[tuple[str, bytes | None], ...]:
    entries: Mapping[Any, Any]
    if isinstance(value, Mapping):
        entries = value
    else:
        lines = (line.partition("=") for line in values.parse_lines(value))
        entries = {path: text.lstrip() if equals else None for path, equals, text in lines}
    if not all(isinstance(content, str | bytes | None) for content in entries.values()):
        raise ValueError("expected text, bytes or None as each file's content")
    return tuple(
        (_parse_path(path), data if data is None else os.fsencode(data))
        for path, data in entries.items()
    )


def _parse_path(value: object) -> str:
    if not (path := values.parse_text(value)).strip("/.~ "):
        raise ValueError("expected paths such as '/etc/example'")
    return path


def _parse_name(value: object, pattern: str, example: str) -> str:
    if not re.fullmatch(pattern, name := values.parse_text(value)):
        raise ValueError(f"expected a name such as {example!r}")
    return name


PARSERS: dict[str, Callable[[object], Any]] = {
    "files": _parse_files,
    "dirs": lambda value: tuple(map(_parse_path, values.parse_lines(value))),
    "user": lambda value: _parse_name(value, USER_NAME, "dev"),
    "hostname": lambda value: _parse_name(value, HOST_NAME, "build-1"),
    "modules": lambda value: tuple(
        _parse_name(word, MODULE_NAME, "a.b") for word in values.parse_words(value)
    ),
    "metadata": values.make_choice_parser(*FAULTS),
}


def list_removed_variables(env: object) -> tuple[str, ...]:
    """Return the names that a marker's `env` sets to None."""
    settings = env.items() if isinstance(env, Mapping) else ()
    return tuple(str(name) for name, value in settings if value is None)


def collect_overrides(arguments: Mapping[str, Any], unset: tuple[str, ...], test: str) -> Overrides:
    """Return the overrides among a test's parsed `arguments`."""
    provided = {name: arguments[name] for name in PARSERS if arguments.get(name)}
    if (provided or unset) and not arguments.get("simulate"):
        argument = next(iter(provided), None) or f"env={{{unset[0]!r}: None}}"
        raise InvalidValueError(
            f"{test}: {argument} changes a simulated machine, and none is named. Set simulate too "
            "('none' is a plain machine), or drop it."
        )
    return Overrides(unset, **provided)
