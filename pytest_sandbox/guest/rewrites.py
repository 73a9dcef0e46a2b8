"""Records which files the worker rewrote from the start, as opposed to appended to or edited.

The content of such a file does not depend on what it held before, so the host can accept the same
content from two workers. A file that another program wrote has no record, and counts as edited.
"""

import os
import sys
from collections.abc import Sequence
from typing import Any

from pytest_sandbox.guest.working_directory import read_working_directory

_LOG_NAME = "rewrites"
_REWRITTEN, _APPENDED = b"w", b"a"
# Bound now, because tests patch these.
_open, _write_all, _close = os.open, os.write, os.close
_fsencode, _normpath = os.fsencode, os.path.normpath


def record_rewrites(scratch: str, roots: Sequence[str]) -> None:
    """Log how this process and its forks open the files under `roots`."""
    os.makedirs(scratch, exist_ok=True)
    log_path = os.path.join(scratch, _LOG_NAME)
    prefixes = tuple(_fsencode(os.path.join(scratch, root)) + b"/" for root in roots)
    states: dict[bytes, bytes] = {}

    def record_open(name: Any, flags: int) -> None:
        path = _fsencode(name)
        directory = b"" if path.startswith(b"/") else _fsencode(read_working_directory()) + b"/"
        path = _normpath(directory + path)
        if not (path + b"/").startswith(prefixes):
            return
        if flags & os.O_APPEND and not flags & os.O_TRUNC and states.get(path) != _APPENDED:
            states[path] = _APPENDED
        elif flags & (os.O_TRUNC | os.O_EXCL) and path not in states:
            states[path] = _REWRITTEN
        else:
            states.setdefault(path, b"")
            return
        descriptor = _open(log_path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        try:
            _write_all(descriptor, states[path] + path + b"\0")
        finally:
            _close(descriptor)

    def handle_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
        try:
            if event == "open":
                record_open(arguments[0], arguments[2])
            elif event == "os.rename":
                record_open(arguments[1], os.O_TRUNC)
        except Exception:  # such as a descriptor in place of a path; the call itself must go on
            return

    sys.addaudithook(handle_audit_event)


def read_rewrites(scratch: str) -> set[str]:
    """Return the paths that were truncated before any other use, and never appended to."""
    try:
        with open(os.path.join(scratch, _LOG_NAME), "rb") as file:
            records = set(file.read().split(b"\0"))
    except OSError:
        return set()
    return {
        os.fsdecode(record[1:])
        for record in records
        if record.startswith(_REWRITTEN) and _APPENDED + record[1:] not in records
    }
