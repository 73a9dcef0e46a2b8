"""Runs Python code in a sandbox, using only the provider protocol."""

import ast
import queue
import selectors
import textwrap
from collections.abc import Mapping
from contextlib import suppress
from typing import IO, Any, NamedTuple

from pytest_sandbox.protocol.codec import write_all
from pytest_sandbox.providers.protocol import Process, Sandbox
from pytest_sandbox.threads import start_thread

#: Seconds without output after which a provider is considered hung.
TIMEOUT_SECONDS = 120

_PRELUDE = """
import os, socket, subprocess, sys

def read(path):
    try:
        with open(path, errors="replace") as file:
            return file.read()
    except OSError:
        return None

def write(path, text="written"):
    try:
        with open(path, "w") as file:
            file.write(text)
    except OSError:
        return False
    return True

def greeting(address):
    try:
        with socket.socket(socket.AF_UNIX if isinstance(address, str) else socket.AF_INET) as link:
            link.settimeout(3)
            link.connect(address)
            return link.recv(100).decode() or None
    except OSError:
        return None
"""


class ProcessResult(NamedTuple):
    """The exit status and output of a process in the sandbox."""

    status: int
    stdout: bytes
    stderr: bytes


class Guest:
    """Runs code in a sandbox, with os, socket, subprocess, sys and three helpers predefined.

    `read(path)` returns the text or None, `write(path, text)` returns True on success, and
    `greeting(address)` returns what the `Listener` at `address` sends, or None.
    """

    def __init__(
        self, sandbox: Sandbox, refusals: queue.SimpleQueue[tuple[str, int]] | None = None
    ) -> None:
        self.sandbox = sandbox
        #: The (host, port) pairs that the provider passed to `request.refused`.
        self.refusals = refusals or queue.SimpleQueue()

    def spawn(
        self, code: str, *arguments: str, env: Mapping[str, str] = {}, cwd: str = ""
    ) -> Process:
        argv = [self.sandbox.python, "-c", _PRELUDE + textwrap.dedent(code), *arguments]
        return self.sandbox.spawn(argv, env=env, cwd=cwd or self.sandbox.root)

    def run(self, code: str, *arguments: str, **options: Any) -> str:
        """Run `code`, assert that it exits with status 0, and return its stdout."""
        outcome = finish_process(self.spawn(code, *arguments, **options))
        assert outcome.status == 0, outcome.stderr.decode(errors="replace")
        return outcome.stdout.decode()

    def get_value(self, expression: str, **options: Any) -> Any:
        return ast.literal_eval(self.run(f"print(ascii(({expression})))", **options))


def finish_process(process: Process, input_data: bytes = b"") -> ProcessResult:
    """Write `input_data` to stdin, read stdout and stderr to EOF, and wait for the exit."""
    feeder = start_thread(_write_and_close, process.stdin, input_data)
    received = {process.stdout: bytearray(), process.stderr: bytearray()}
    with selectors.DefaultSelector() as selector, process.stdout, process.stderr:
        for stream in received:
            selector.register(stream, selectors.EVENT_READ, stream)
        while selector.get_map():
            events = selector.select(TIMEOUT_SECONDS)
            assert events, "the process neither wrote nor closed its streams"
            for key, _ in events:
                if chunk := key.data.read(1 << 16):
                    received[key.data] += chunk
                else:
                    selector.unregister(key.data)
    feeder.join(TIMEOUT_SECONDS)
    return ProcessResult(process.wait(), *map(bytes, received.values()))


def read_output_line(process: Process) -> str:
    """Read one line of stdout from a running process."""
    line = b""
    with selectors.DefaultSelector() as selector:
        selector.register(process.stdout, selectors.EVENT_READ)
        while not line.endswith(b"\n"):
            assert selector.select(TIMEOUT_SECONDS), "timed out waiting for a line of output"
            byte = process.stdout.read(1)
            assert byte, finish_process(process)
            line += byte
    return line.decode().strip()


def _write_and_close(stream: IO[bytes], data: bytes) -> None:
    with suppress(ConnectionError), stream:
        write_all(stream, data)
