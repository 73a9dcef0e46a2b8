"""Inspects the stack for the line that made a lookup, and whether project code requested it."""

import os
import sys
from collections.abc import Iterator
from enum import Enum
from pathlib import PurePath
from types import FrameType

import pluggy
import pytest

from pytest_sandbox.filesystem.source_paths import is_installed_path
from pytest_sandbox.protocol.to_host import LookupKind

Origin = Enum("Origin", "OBSERVER PYTHON IMPORT PYTEST LIBRARY PROJECT")

_OBSERVER_DIRECTORY = f"{os.path.dirname(__file__)}/"
_SANDBOX = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
_PYTEST = (
    f"{os.path.dirname(pytest.__path__[0])}/_pytest/",
    f"{pluggy.__path__[0]}/",
    f"{_SANDBOX}/",
)
_PYTHON = (f"{os.path.dirname(os.__file__)}/", "<")
#: pytest and doctest compile the project's text under these names.
_PROJECT_TEXT = ("<skipif", "<xfail", "<doctest")
_VARIADIC = 0b1100
_realpath, _decode = os.path.realpath, os.fsdecode


class Callers:
    """Classifies frames by source file. `root` is the project root."""

    def __init__(self, root: str) -> None:
        self._root = f"{root}/"
        self._origins: dict[str, Origin] = {}

    def identify_caller(self, kind: LookupKind, raw_subject: str | None) -> tuple[str, bool] | None:
        """Return (location, whether project code requested it), or None for pytest or stdlib code.

        A `raw_subject` of None means that the project is known to have named the subject.
        """
        library, is_importing, callee = "", False, None
        for frame in iter_frames():
            origin = self.get_origin(frame)
            if origin is Origin.PROJECT:
                by_project = raw_subject is None or (
                    not is_importing and _is_requested_by_name(kind, raw_subject, frame, callee)
                )
                return format_location(frame), by_project
            if origin is Origin.PYTEST:
                break
            if origin is Origin.LIBRARY:
                library = library or format_location(frame)
            is_importing |= origin is Origin.IMPORT
            callee = callee if origin is Origin.OBSERVER else frame
        else:
            # A pool's thread runs a submitted call, as for `asyncio.to_thread(open, path)`.
            is_submitted = callee is not None and callee.f_code.co_name == "_bootstrap"
            if is_submitted and not (library or is_importing):
                return "", False
        return (library, raw_subject is None) if library else None

    def find_project_frame(self, *origins: Origin) -> FrameType | None:
        """Return the innermost project frame, if only stdlib and `origins` frames are above it."""
        for frame in iter_frames():
            if (origin := self.get_origin(frame)) not in (Origin.OBSERVER, Origin.PYTHON, *origins):
                return frame if origin is Origin.PROJECT else None
        return None

    def is_called_from(self, *functions: str) -> bool:
        """Return True if the call came directly from one of these stdlib or pytest `functions`."""
        for frame in iter_frames():
            if (origin := self.get_origin(frame)) in (Origin.PROJECT, Origin.LIBRARY):
                return False
            if origin is not Origin.OBSERVER and frame.f_code.co_name in functions:
                return True
            if origin is Origin.PYTEST:
                break
        return False

    def get_origin(self, frame: FrameType) -> Origin:
        file = frame.f_code.co_filename
        if file not in self._origins:
            self._origins[file] = Origin.LIBRARY  # `realpath` makes lookups too
            self._origins[file] = self._classify_file(file)
        return self._origins[file]

    def _classify_file(self, file: str) -> Origin:
        if file.startswith(_OBSERVER_DIRECTORY):
            return Origin.OBSERVER
        if file.startswith("<frozen importlib"):
            return Origin.IMPORT
        if file.startswith(_PROJECT_TEXT):
            return Origin.PROJECT
        if file.startswith(_PYTEST):
            return Origin.PYTEST
        if is_installed_path(file, self._root):
            return Origin.LIBRARY
        if file.startswith(_PYTHON):
            return Origin.PYTHON
        is_in_project = file.startswith(self._root) or _realpath(file).startswith(self._root)
        return Origin.PROJECT if is_in_project else Origin.LIBRARY


def iter_frames() -> Iterator[FrameType]:
    """Yield the stack frames, from the innermost outward."""
    frame = sys._getframe().f_back
    while frame:
        yield frame
        frame = frame.f_back


def format_location(frame: FrameType) -> str:
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def _is_requested_by_name(
    kind: LookupKind, raw_subject: str, frame: FrameType, callee: FrameType | None
) -> bool:
    """Return True if project `frame` passed the subject explicitly, as in `env("DB_URL")`.

    A library called for another purpose, as in `boto3.client("s3")`, probes on its own.
    """
    if callee is None or kind == "address":
        return True
    code = callee.f_code
    count = code.co_argcount + code.co_kwonlyargcount + (code.co_flags & _VARIADIC).bit_count()
    variables = callee.f_locals
    strings = [*_iter_strings([variables.get(name) for name in code.co_varnames[:count]], depth=3)]
    if kind == "variable":
        is_expanded = code.co_name == "expandvars"
        is_prefixed = any(text.isupper() and raw_subject.endswith(text) for text in strings)
        return (
            is_expanded
            or is_prefixed
            or raw_subject in strings
            or raw_subject in frame.f_code.co_consts
        )
    # Also match a parent directory of the subject, or a glob or command that starts with it.
    return any(
        text.startswith(raw_subject) or raw_subject.startswith(f"{text}/")
        for text in strings
        if text
    )


def _iter_strings(value: object, depth: int) -> Iterator[str]:
    kind = type(value)  # `isinstance` would evaluate a lazy proxy
    if issubclass(kind, str | bytes | PurePath):
        yield _decode(value)  # type: ignore[arg-type]
    elif depth and kind in (list, tuple, dict):
        for item in [*value.values()][:20] if kind is dict else value[:20]:  # type: ignore[attr-defined,index]
            yield from _iter_strings(item, depth - 1)
