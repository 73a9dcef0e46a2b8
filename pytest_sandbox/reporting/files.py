"""Report files. The suffix chooses the format."""

import os
from collections.abc import Iterable
from pathlib import Path

from pytest_sandbox.errors import InvalidValueError, SandboxError
from pytest_sandbox.reporting.markdown import as_markdown
from pytest_sandbox.reporting.page import as_html
from pytest_sandbox.reporting.record import Record, as_json

_FORMATS = {".json": as_json, ".md": as_markdown, ".html": as_html}


def check_paths(paths: Iterable[str], source: str) -> None:
    """Raise InvalidValueError now for a report path that could not be written at the end."""
    for path in map(Path, paths):
        directory = next(parent for parent in path.absolute().parents if os.path.exists(parent))
        if path.suffix.lower() not in _FORMATS:
            problem = f"the suffix chooses the format, so end it in one of {', '.join(_FORMATS)}"
        elif os.path.isdir(path):
            problem = "it is a directory, so name a file"
        elif not directory.is_dir() or not os.access(directory, os.W_OK):
            problem = (
                f"{str(directory)!r} is not a directory that can be written to, so name another"
            )
        else:
            continue
        raise InvalidValueError(f"{source}={str(path)!r}: {problem}.")


def write_reports(record: Record, paths: Iterable[str | Path]) -> None:
    for path in map(Path, paths):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(_FORMATS[path.suffix.lower()](record), "utf-8")
        except OSError as error:
            raise SandboxError(f"cannot write the report {str(path)!r}: {error.strerror}") from None
