"""The object returned by the `sandbox` fixture, for controlling a sandbox from a host test."""

import contextlib
import json
import os
import posixpath
import re
import subprocess
import threading
from collections.abc import Mapping, Sequence
from typing import IO, Any, Literal, NamedTuple, overload

from pytest_sandbox.clock import monotonic
from pytest_sandbox.errors import InvalidValueError, SandboxError
from pytest_sandbox.protocol.codec import write_all
from pytest_sandbox.providers.protocol import Process, Sandbox
from pytest_sandbox.routing import values
from pytest_sandbox.threads import start_thread

StrPath = str | os.PathLike[str]
_GREP_TIMEOUT = "SANDBOX_GREP_TIMEOUT"
_DRAIN_TIMEOUT_SECONDS = 1

# An image need not have cat or grep, but it has Python.
_ERROR_WRAPPER = """
import json, os, sys
path = sys.argv[1]
try:
    exec(sys.argv[2])
except OSError as error:
    sys.exit(json.dumps([error.errno, error.strerror]))
"""
_READ = "sys.stdout.buffer.write(open(path, 'rb').read())"
_WRITE = """
os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
with open(path, "wb") as file:
    file.write(sys.stdin.buffer.read())
"""
_GREP = """
import fnmatch, re
pattern, flags, glob = json.load(sys.stdin)
search = re.compile(pattern, flags).search

def walk_files():
    for parent, children, names in os.walk(path):
        children[:] = sorted(set(children) - {".git"})
        yield from (os.path.join(parent, name) for name in sorted(fnmatch.filter(names, glob)))

os.stat(path)
for name in walk_files() if os.path.isdir(path) else [path]:
    if os.path.isfile(name) and os.access(name, os.R_OK):
        with open(name, "rb") as file:
            if b"\\0" not in file.peek(8192):
                for number, raw in enumerate(file, 1):
                    if search(line := raw.decode(errors="replace").rstrip("\\r\\n")):
                        print(json.dumps([os.path.normpath(name), number, line]))
"""


class Match(NamedTuple):
    """A line that `grep` found."""

    path: str
    line_number: int
    line: str


class SandboxHandle:
    """Runs commands and accesses files in a sandbox.

    Relative paths are resolved against `cwd`, the sandbox's copy of the rootdir.
    """

    def __init__(self, sandbox: Sandbox, cwd: str, default_timeout: float | None = None) -> None:
        self._sandbox = sandbox
        self._default_timeout = default_timeout
        self.cwd = cwd
        #: The path of an interpreter in the sandbox that has the project's packages.
        self.python = sandbox.python

    def run(
        self,
        command: str | Sequence[StrPath],
        *,
        input: str | bytes = b"",
        env: Mapping[str, str] | None = None,
        cwd: StrPath = ".",
        timeout: float | str | None = None,
        check: bool = False,
        text: bool = True,
    ) -> subprocess.CompletedProcess[Any]:
        """Run `command` (an argument list, or a string for `sh`) and capture its output.

        After `timeout`, kills the process and raises `subprocess.TimeoutExpired`. With `check`,
        raises `subprocess.CalledProcessError` for a nonzero exit status.
        """
        arguments = ["sh", "-c", command] if isinstance(command, str) else command
        argv = [os.fspath(argument) for argument in arguments]
        if not argv:
            raise InvalidValueError(
                "sandbox.run() got an empty command. Give a string or some arguments."
            )
        limit = self._default_timeout if timeout is None else _parse_seconds(timeout, "timeout")
        directory = posixpath.normpath(posixpath.join(self.cwd, os.fspath(cwd)))
        process = self._sandbox.spawn(argv, env=env or {}, cwd=directory)
        status, *raw = _collect_output(process, _as_bytes(input), limit)
        stdout, stderr = (output.decode(errors="replace") if text else output for output in raw)
        if status is None:
            raise subprocess.TimeoutExpired(command, limit or 0, stdout, stderr)
        result = subprocess.CompletedProcess(command, status, stdout, stderr)
        if check:
            result.check_returncode()
        return result

    @overload
    def read(self, path: StrPath, *, text: Literal[True] = True) -> str: ...
    @overload
    def read(self, path: StrPath, *, text: Literal[False]) -> bytes: ...
    def read(self, path: StrPath, *, text: bool = True) -> str | bytes:
        """Return a file's contents, as UTF-8 text unless `text` is false. Raises OSError."""
        content = self._run_file_script(_READ, path)
        return content.decode() if text else content

    def write(self, path: StrPath, content: str | bytes) -> None:
        """Create or replace a file, creating its parent directories."""
        self._run_file_script(_WRITE, path, _as_bytes(content))

    def grep(
        self,
        pattern: str | re.Pattern[str],
        path: StrPath = ".",
        *,
        glob: str = "*",
        timeout: float | str | None = None,
    ) -> list[Match]:
        """Return the lines that match the regex `pattern` in the text file or tree at `path`."""
        compiled = re.compile(pattern)
        if timeout is None:
            timeout = _parse_seconds(os.environ.get(_GREP_TIMEOUT) or 30, _GREP_TIMEOUT)
        query = json.dumps([compiled.pattern, compiled.flags, glob]).encode()
        try:
            output = self._run_file_script(_GREP, path, query, timeout)
        except subprocess.TimeoutExpired as expired:
            error = subprocess.TimeoutExpired(f"grep {compiled.pattern} {path}", expired.timeout)
            error.add_note(f"Search less, or raise `timeout` or {_GREP_TIMEOUT}.")
            raise error from None
        return [Match(*json.loads(line)) for line in output.splitlines()]

    def _run_file_script(
        self, code: str, path: StrPath, stdin_data: bytes = b"", timeout: float | str | None = None
    ) -> bytes:
        argv = [self.python, "-I", "-S", "-X", "utf8", "-c", _ERROR_WRAPPER, path, code]
        result = self.run(argv, input=stdin_data, timeout=timeout, text=False)
        if result.returncode == 0:
            return bytes(result.stdout)
        try:
            error_number, reason = json.loads(result.stderr)
        except (ValueError, TypeError):
            detail = result.stderr.decode(errors="replace")[-1000:] or f"status {result.returncode}"
            raise SandboxError(f"the sandbox could not use {path}: {detail}") from None
        raise OSError(error_number, reason, os.fspath(path))


def _collect_output(
    process: Process, stdin_data: bytes, timeout: float | None
) -> tuple[int | None, bytes, bytes]:
    """Return (exit status, stdout, stderr). The status is None after a timeout."""
    stdout, stderr = bytearray(), bytearray()
    outcome: list[int | SandboxError] = []

    def feed_stdin() -> None:
        with contextlib.suppress(OSError), process.stdin:  # it need not read everything
            write_all(process.stdin, stdin_data)

    def drain_stream(stream: IO[bytes], buffer: bytearray) -> None:
        with stream:
            while chunk := stream.read(1 << 16):
                buffer += chunk

    def wait() -> None:
        try:
            outcome.append(process.wait())
        except SandboxError as error:
            outcome.append(error)

    start_thread(feed_stdin)
    threads = [
        start_thread(drain_stream, process.stdout, stdout),
        start_thread(drain_stream, process.stderr, stderr),
    ]
    threads.append(start_thread(wait))
    has_finished = False
    try:
        has_finished = _join_threads(threads, timeout)
    finally:
        if not has_finished:
            process.kill()
            _join_threads(threads, _DRAIN_TIMEOUT_SECONDS)
    if not has_finished:
        return None, bytes(stdout), bytes(stderr)
    if isinstance(outcome[0], SandboxError):
        raise outcome[0]
    return outcome[0], bytes(stdout), bytes(stderr)


def _join_threads(threads: list[threading.Thread], timeout: float | None) -> bool:
    started = monotonic()
    for thread in threads:
        thread.join(None if timeout is None else max(0, started + timeout - monotonic()))
    return not any(thread.is_alive() for thread in threads)


def _as_bytes(content: str | bytes) -> bytes:
    return content.encode() if isinstance(content, str) else content


def _parse_seconds(value: object, source: str) -> float:
    try:
        return values.parse_seconds(value)
    except ValueError as error:
        raise InvalidValueError(f"{source} is {value!r}: {error}") from None
