"""Host-side handles for a launcher and the processes that it spawns."""

import _socket
import os
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from io import FileIO
from typing import IO

from pytest_sandbox.confined import is_confined
from pytest_sandbox.errors import SandboxError
from pytest_sandbox.providers.native import forkserver
from pytest_sandbox.providers.native.launcher import spec

# Only what the interpreter needs to start and to encode paths as the host does.
_LAUNCHER_VARIABLES = ("LANG", "LC_ALL", "LC_CTYPE", "LD_LIBRARY_PATH")
_LOST = "the sandbox has stopped, or its launcher was killed"


class MechanismRefusedError(Exception):
    """A mechanism is unavailable on this machine, or cannot enforce the policy."""


class Launcher:
    """A launcher process: a new interpreter, or a fork of the fork server."""

    #: Set once the launcher has reported its pid.
    pid: int

    def __init__(self, mechanism: str, *, may_fork: bool) -> None:
        self._stop_lock = threading.Lock()
        self._stopped = False
        self._child = 0
        channel = _spawn_unfiltered(mechanism) or (may_fork and forkserver.fork_launcher(mechanism))
        if not channel:
            env = {name: os.environ[name] for name in _LAUNCHER_VARIABLES if name in os.environ}
            try:
                self._child, channel = forkserver.spawn(spec.build_command(mechanism), env)
            except OSError as error:
                raise MechanismRefusedError(
                    f"cannot start {sys.executable}: {error.strerror}"
                ) from None
        self._channel = channel
        channel.setblocking(True)

    def wait_until_ready(self) -> tuple[str, list[int]]:
        """Wait for the next READY byte; return the last line and the descriptors received."""
        output, descriptors = b"", []
        with suppress(ConnectionError):
            while (reply := spec.receive_descriptors(self._channel))[0]:
                descriptors += reply[1]
                if reply[0] == spec.READY:
                    return _get_last_line(output), descriptors
                output += reply[0]
        for descriptor in descriptors:
            os.close(descriptor)
        raise MechanismRefusedError(
            _get_last_line(output) or "the launcher exited without an error message"
        )

    def send_spec(self, launch_spec: spec.Spec) -> None:
        with suppress(ConnectionError):  # `wait_until_ready` then reports the cause
            self._channel.sendall(spec.encode_message(vars(launch_spec)))

    def spawn(self, argv: Sequence[str], env: Mapping[str, str], cwd: str) -> "LaunchedProcess":
        command = spec.encode_message(([*map(str, argv)], dict(env), str(cwd)))
        # Pipes only: macOS discards a socket's data if it is closed before the launcher receives
        # it.
        stdin, stdout, stderr, control, status = (os.pipe() for _ in range(5))
        child_fds = (stdin[0], stdout[1], stderr[1], control[0], status[1])
        process = LaunchedProcess(stdin[1], stdout[0], stderr[0], control[1], status[0])
        try:
            try:
                spec.send_descriptors(self._channel, child_fds)
            finally:
                for descriptor in child_fds:
                    os.close(descriptor)
            while command:
                command = command[os.write(control[1], command) :]
        except OSError:
            for stream in (process.stdin, process.stdout, process.stderr):
                stream.close()
            raise SandboxError(_LOST) from None
        return process

    def create_socket(self) -> int:
        """Return the descriptor of a new TCP socket in the sandbox's network namespace."""
        local, remote = _socket.socketpair()
        try:
            local.setblocking(True)
            with closing(remote):
                spec.send_descriptors(self._channel, [remote.fileno()])
            for descriptor in spec.receive_descriptors(local)[1]:
                return descriptor
        finally:
            local.close()
        raise ConnectionAbortedError(_LOST)

    def stop(self) -> None:
        with self._stop_lock:
            if self._stopped:
                return
            self._stopped = True
            with suppress(OSError):
                self._channel.shutdown(_socket.SHUT_WR)
                while self._channel.recv(4096):  # the launcher closes its end after clean-up
                    pass
            self._channel.close()
            with suppress(ChildProcessError):
                if self._child:
                    os.waitpid(self._child, 0)


class LaunchedProcess:
    """A process that a launcher has spawned."""

    def __init__(self, stdin: int, stdout: int, stderr: int, control: int, status: int) -> None:
        self.stdin: IO[bytes] = FileIO(stdin, "w")
        self.stdout: IO[bytes] = FileIO(stdout)
        self.stderr: IO[bytes] = FileIO(stderr)
        self._control, self._from_launcher = FileIO(control, "w"), FileIO(status)
        self._wait_lock = threading.Lock()
        self._status: bytes | None = None

    def kill(self) -> None:
        with suppress(OSError, ValueError):  # the process has exited
            self._control.write(b"k")

    def wait(self) -> int:
        with self._wait_lock:
            if self._status is None:
                self._status = self._from_launcher.read(16)
                self._close_pipes()
        if not self._status:
            raise SandboxError(_LOST)
        return int(self._status)

    def _close_pipes(self) -> None:
        self._control.close()
        self._from_launcher.close()

    __del__ = _close_pipes


def _spawn_unfiltered(mechanism: str) -> _socket.socket | None:
    """In one of our sandboxes, ask its agent for a launcher that may install a seccomp listener."""
    if sys.platform != "linux" or not is_confined():
        return None
    from pytest_sandbox.kernel import requests

    argv = map(os.fsencode, spec.build_command(mechanism))
    descriptor = requests.send_request(requests.SPAWN_UNFILTERED, *argv)
    return None if descriptor is None else _socket.socket(fileno=descriptor)


def _get_last_line(output: bytes) -> str:
    line = output.decode(errors="replace").strip().rpartition("\n")[2]
    return line.partition("] ")[2] if line.startswith("[Errno") else line
