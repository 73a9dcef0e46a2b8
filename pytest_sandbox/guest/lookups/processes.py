"""Converts the failed system calls of other processes and C code to lookups.

The records come through one pipe: from the seccomp observer, and from forks of this process.
"""

import contextlib
import functools
import marshal
import os
import posix  # `os` is wrapped by our watchers, and patched by tests
import re
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from select import PIPE_BUF
from threading import get_ident
from typing import Any, NamedTuple

from pytest_sandbox.confined import OBSERVE_VARIABLE, is_observation_off
from pytest_sandbox.guest.channel import copy_to_private_fd
from pytest_sandbox.guest.lookups.callers import format_location
from pytest_sandbox.guest.lookups.files import FileWatcher, can_open
from pytest_sandbox.guest.lookups.log import LookupLog
from pytest_sandbox.guest.lookups.records import (
    is_system_probe,
    list_ignored_prefixes,
    read_records,
)
from pytest_sandbox.guest.lookups.scripts import list_scripts, read_script
from pytest_sandbox.guest.lookups.wrapping import observe_calls
from pytest_sandbox.protocol.to_host import Lookup, LookupKind

#: What may follow a path in a command: a glob of its entries, or the end of the word.
_PATH_END = r"(?:/[^/\s]*[*?[]|/?(?![\w./-]))"
_INTERPRETERS = re.compile(r"(^|/)((ba|da|z)?sh|python[\d.]*|node|perl|ruby)$")
_XDG_PREFIX = re.compile(r"^~/(\.cache/|\.config/|\.local/(share|state)/)?")
_MAX_COMMANDS = 64
# Bound now, because tests and pyfakefs replace these.
_decode, _dumps = os.fsdecode, marshal.dumps


class _Command(NamedTuple):
    """A command that the project's own code started."""

    text: str
    directory: str
    location: str
    #: The paths in the variables that the run has set for it, one on each line.
    variable_paths: str


class ProcessWatcher:
    """Subscribes to the seccomp observer on construction, and logs its records as lookups.

    `filter_error` is the reason why the agent installed no filter.
    """

    def __init__(self, log: LookupLog, files: FileWatcher, filter_error: str) -> None:
        self._log, self._files = log, files
        #: The file of the running test or collector.
        self.test_file = ""
        self._commands: deque[_Command] = deque(maxlen=_MAX_COMMANDS)
        #: True if a command has failed since the pipe was last read.
        self._has_command_failed = False
        self._variables: dict[bytes, bytes] = vars(os.environb)["_data"]
        self._initial_values = {*map(_decode, self._variables.values())}
        self._search_path = [directory.rstrip("/") for directory in os.get_exec_path()]
        self._is_program_missing = functools.lru_cache(self._search_program)
        self._thread_id = get_ident()
        is_off = is_observation_off(os.environ.get(OBSERVE_VARIABLE))
        self._ignored_prefixes = ["/"] if is_off else list_ignored_prefixes(log.root)
        ends = _open_observer_pipe(self._ignored_prefixes)
        self.is_subscribed = ends is not None
        if is_off or not ends:
            log.store_lookup(
                Lookup("unobserved", f"other processes: {filter_error}", "", False, "")
            )
        self._set_pipe(ends or os.pipe())
        log.send_from_fork = self._send_from_fork
        observe_calls(subprocess.Popen, "__init__", self._on_popen, on_success=True)
        observe_calls(subprocess.Popen, "wait", self._on_exit, on_success=True)
        observe_calls(os, "system", self._on_system, on_success=True)

    def reopen_observer_pipe(self) -> None:
        """In a forked worker, replace the pipe by that of its own sandbox's observer."""
        os.close(self._reader)
        os.close(self._writer)
        self._set_pipe(_open_observer_pipe(self._ignored_prefixes) or os.pipe())

    def _set_pipe(self, ends: tuple[int, int]) -> None:
        self._reader, self._writer = map(copy_to_private_fd, ends)
        for original, copy in zip(ends, (self._reader, self._writer), strict=True):
            os.close(original)
            os.set_blocking(copy, False)
        self._inode = os.fstat(self._reader).st_ino

    def collect_records(self) -> None:
        """Add every record that is in the pipe to the log, under the log's current scope."""
        if self._log.is_in_fork():
            return
        has_command_failed, self._has_command_failed = self._has_command_failed, False
        for kind, subject, detail in read_records(self._reader):
            with contextlib.suppress(Exception):  # a test may have replaced what this uses
                if kind == "lookup":
                    (lookup := Lookup(**subject)).scope = self._log.scope
                    self._log.store_lookup(lookup)
                elif kind == "retract":
                    self._log.discard_lookup(subject, detail)
                else:
                    argv = _decode(detail).split("\0")[:-1]
                    self._add_record(kind, _decode(subject), argv, has_command_failed)

    def _send_from_fork(self, *record: Any) -> None:
        data = _dumps(record)
        with contextlib.suppress(OSError):  # a daemon may have closed or reused the descriptor
            if len(data) <= PIPE_BUF and posix.fstat(self._writer).st_ino == self._inode:
                posix.write(self._writer, data)

    def _on_popen(self, _: object, popen: subprocess.Popen[Any], *__: object, **more: Any) -> None:
        self._add_command(popen.args, more.get("cwd"), more.get("env"))

    def _on_system(self, status: object, command: Any) -> None:
        self._add_command(command)
        self._on_exit(status)

    def _on_exit(self, status: object, *_: object, **__: object) -> None:
        """Associate the pending records with a command's exit `status`."""
        if self._log.scope is None:
            self._has_command_failed |= bool(status)
        elif get_ident() == self._thread_id and self._log.callers.find_project_frame():
            self._has_command_failed = bool(status)
            self.collect_records()  # the pipe has one reader

    def _add_command(self, command: Any, cwd: Any = None, env: Any = None) -> None:
        if frame := self._log.callers.find_project_frame():
            words = command if isinstance(command, list | tuple) else [command]
            directory = self._files.to_absolute(cwd or ".")
            variables = self._variables if env is None or env is os.environ else env
            values = sorted({*map(_decode, variables.values())} - self._initial_values)
            paths = "\n".join(value for value in values if "/" in value)
            text = " ".join(map(_decode, words))
            self._commands.append(_Command(text, directory, format_location(frame), paths))

    def _read_project_texts(self) -> Iterator[tuple[str, str]]:
        """Yield each text in which the project may have named a subject, and its location."""
        for command, directory, line, variable_paths in dict.fromkeys(reversed(self._commands)):
            yield f"{command}\n{variable_paths}", line
            for script in list_scripts(command, directory, self._log.root):
                yield read_script(script), line
        yield read_script(self.test_file), ""

    def _list_working_directories(self) -> set[str]:
        return {
            self._log.root,
            *(command.directory for command in self._commands if command.directory),
        }

    def _is_named_by_own_script(self, subject: str, argv: list[str]) -> bool:
        """Return True if `argv` interprets project code that has the components of `subject`.

        Such code builds the path at run time, as in `Path.home() / ".config" / "app"`.
        """
        if not (subject.startswith("~/") and argv and _INTERPRETERS.search(argv[0])):
            return False
        components = _XDG_PREFIX.sub("", subject).split("/")
        command, directories = " ".join(argv[1:3]), self._list_working_directories()
        scripts = (s for base in directories for s in list_scripts(command, base, self._log.root))
        text = "\n".join(map(read_script, scripts))
        patterns = (rf"""["'/]{re.escape(component)}(?![\w.-])""" for component in components)
        return all(re.search(pattern, text) for pattern in patterns)

    def _add_record(self, kind: str, subject: str, argv: list[str], has_failed: bool) -> None:
        """Convert one record to lookups. See `kernel.observer` for the values of `kind`.

        `argv` is the command line of the caller, or empty for a call of this process.
        """
        log, program = self._log, argv[0].rpartition("/")[2][:80] if argv else ""

        def add_lookup(kind: LookupKind, subject: str, line: str | None) -> None:
            # Other arguments may hold a variable's value, which no report may show.
            words = (word for word in argv[1:3] if " " not in word)
            scripts = (path for word in words for path in list_scripts(word, log.root, log.root))
            script = next(scripts, "").removeprefix(f"{log.root}/")
            lookup = Lookup(kind, subject, line or "", line is not None, log.scope)
            lookup.command = f"{program} {script}".strip()
            lookup.has_command_failed = has_failed and bool(argv)
            log.store_lookup(lookup)

        directory, _, name = subject.rpartition("/")
        if kind == "limit":
            add_lookup("unobserved", f"{program or 'C code'}: {subject}", None)
        elif kind == "call":
            add_lookup("call", subject, None if argv else "")
        elif kind == "port":
            add_lookup("address", f"127.0.0.1:{subject}", None)
        elif kind == "read" and directory in self._search_path:
            if self._is_program_missing(name):
                add_lookup(
                    "program", name, _locate_name(name, re.escape, self._read_project_texts())
                )
        elif (path := self._files.to_absolute(subject)) and "/__pycache__" not in path:
            shown = self._files.to_subject(path)
            if kind == "mkdir":  # the caller created it, so it does not need the host's
                log.discard_lookup("path", shown)
                return
            is_in_project = path.startswith(f"{log.root}/")
            # A hidden file of the project counts anyway, unless it is a program's own settings.
            line = self._locate_path(path) if name.startswith(".") or not is_in_project else None
            if line is None and self._is_named_by_own_script(shown, argv):
                line = ""
            if line is not None or not is_system_probe(kind, shown, log.root):
                add_lookup("write" if kind == "write" else "path", shown, line)

    def _locate_path(self, path: str) -> str | None:
        """Return where the project names `path`, or passes a command a denied parent of it."""
        line = _locate_name(path, self._build_path_pattern, self._read_project_texts())
        while line is None and self._commands and (path := path.rpartition("/")[0]):
            is_base_directory = not _XDG_PREFIX.sub("", f"{self._files.to_subject(path)}/")
            if is_base_directory or can_open(path):
                break
            texts = (
                (f"{c.text}\n{c.variable_paths}", c.location) for c in reversed(self._commands)
            )
            line = _locate_name(path, self._build_path_pattern, texts)
        return line

    def _build_path_pattern(self, path: str) -> str:
        relative_paths = (os.path.relpath(path, base) for base in self._list_working_directories())
        spellings = [*map(re.escape, (path, *relative_paths))]
        if (shown := self._files.to_subject(path)).startswith("~/"):
            spellings.append(r'(?:~|\$HOME|\$[{(]HOME[})])"?' + re.escape(shown[1:]))
        return f"(?:{'|'.join(spellings)})"

    def _search_program(self, name: str) -> bool:
        return not any(posix.access(f"{path}/{name}", posix.X_OK) for path in self._search_path)


def _locate_name(
    subject: str, build_pattern: Callable[[str], str], texts: Iterable[tuple[str, str]]
) -> str | None:
    """Return the location of the first of `texts` in which the pattern for `subject` is a word."""
    name = subject.rpartition("/")[2]
    for text, location in texts:
        if name in text and re.search(rf"(?<![\w./-]){build_pattern(subject)}{_PATH_END}", text):
            return location
    return None


def _open_observer_pipe(ignored_prefixes: list[str]) -> tuple[int, int] | None:
    """Return both ends of the observer's pipe, or None if there is no observer."""
    if sys.platform == "linux":
        with contextlib.suppress(ImportError, OSError):  # an image's Python may lack ctypes
            from pytest_sandbox.kernel import observer

            if (reader := observer.subscribe(ignored_prefixes)) is not None:
                return reader, os.open(f"/proc/self/fd/{reader}", os.O_WRONLY)
    return None
