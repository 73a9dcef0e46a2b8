"""PID 1 of a container: executes the host's commands. Its exit stops the container.

It is sent as source, and runs on the image's Python with only the standard library.
"""

from __future__ import annotations

import contextlib
import functools
import io
import os
import signal
import sys
import threading
import time

from pytest_sandbox.kernel.linux import SET_NO_NEW_PRIVS, call_libc
from pytest_sandbox.protocol.codec import write_all
from pytest_sandbox.providers.docker.cached_copy import CachedVolume
from pytest_sandbox.providers.docker.network.inside import ContainerNetwork
from pytest_sandbox.providers.transport.mux import Mux, open_raw_stdout
from pytest_sandbox.providers.transport.server import Child, serve_requests
from pytest_sandbox.threads import start_thread
from pytest_sandbox.workspace.upload.receiver import serve_steps

_KILL_TIMEOUT = 5


class ReceiverThread:
    """Runs the upload receiver in a thread with a process interface, to avoid a second Python."""

    def __init__(self, cached: CachedVolume | None) -> None:
        from_host, self.stdin = _create_pipe()
        self.stdout, to_host = _create_pipe()
        self.stderr, errors = _create_pipe()

        def run() -> None:
            with io.BufferedReader(from_host) as commands, to_host, errors:
                try:
                    steps = {"copy_files": cached.update} if cached else {}
                    serve_steps(commands, io.BufferedWriter(to_host), **steps)
                except Exception as error:
                    with contextlib.suppress(OSError):
                        errors.write(ascii(error).encode())

        self._thread = start_thread(run)

    def kill(self) -> None:
        """Do nothing: the receiver exits at EOF on stdin."""

    def wait(self) -> int:
        self._thread.join()
        return 0


def _create_pipe() -> tuple[io.FileIO, io.FileIO]:
    read, write = os.pipe()
    return io.FileIO(read, "r"), io.FileIO(write, "w")


class ContainerInit:
    """The command server that runs as PID 1. The host calls its public methods by name."""

    def __init__(self) -> None:
        self._mux = Mux(sys.stdin.buffer.read, functools.partial(write_all, open_raw_stdout()))
        self._children: dict[int, Child] = {}
        self._spawn_lock = threading.Lock()
        self._spawned = threading.Event()
        self._reaper: threading.Thread | None = None
        self._network = ContainerNetwork(self._mux)
        self._cached: CachedVolume | None = None

    def run(self) -> None:
        # PID 1 receives signals from inside the container only if it has a handler for them.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        call_libc("prctl", SET_NO_NEW_PRIVS, 1, 0, 0, 0)
        self._mux.send_message(ready=True)
        for message in serve_requests(self._mux, self._spawn_process):
            if "network" in message:
                getattr(self._network, message["network"])(*message["arguments"])
            else:
                getattr(self, message["call"])(*message["arguments"])
        if self._cached:  # the host has died
            self.kill_processes()

    def configure_image(self, uid: int, gid: int, name: str, home: str, vault: str) -> None:
        """Add the test user to the image, and create `vault` with no permissions."""
        for path, number, fields in (
            ("/etc/passwd", uid, f"{gid}::{home}:/bin/sh"),
            ("/etc/group", gid, ""),
        ):
            with open(path, "a+", errors="surrogateescape") as file:
                file.seek(0)
                rows = [line.split(":") for line in file.read().splitlines()]
                same = [row for row in rows if row[2:3] == [str(number)]]
                label = same[0][0] if same else name
                others = [":".join(row) for row in rows if row not in same and row[0] != label]
                file.truncate(0)
                file.write("\n".join([*others, f"{label}:x:{number}:{fields}\n"]))
        os.makedirs(vault, exist_ok=True)
        os.chmod(vault, 0)

    def set_user(self, uid: int, gid: int, directories: list[str], modes: dict[str, int]) -> None:
        """Chown `directories` (parents first) to the user, and drop root permanently."""
        for directory, mode in modes.items():
            os.chmod(directory, mode)
        for directory in directories:
            os.makedirs(directory, exist_ok=True)
        if uid:
            for directory in reversed(directories):
                os.chown(directory, uid, gid)
            os.setgroups([])
            os.setgid(gid)
            os.setuid(uid)

    def use_cached_copy(self, root: str) -> None:
        """Mark `root` as a volume that outlives the container."""
        self._cached = CachedVolume(root)

    def check_files(self, paths: list[str]) -> None:
        self._mux.send_message(found=all(map(os.path.isfile, paths)))

    def change_directory(self, directory: str) -> None:
        os.chdir(directory)

    def kill_processes(self) -> None:
        if os.getpid() != 1:  # otherwise kill(-1) could reach processes outside the container
            os._exit(0)
        with contextlib.suppress(ProcessLookupError):
            os.kill(-1, signal.SIGKILL)  # every process of the container but this one
        self._mux.send_message(halted=True)
        cached, self._cached = self._cached, None
        if cached:
            self._mux.send_message(clean=_await_last_process() and cached.undo_changes())

    def _spawn_process(
        self, argv: list[str], env: dict[str, str], cwd: str
    ) -> Child | ReceiverThread:
        if not argv and not self._reaper:  # never after a test has run
            return ReceiverThread(self._cached)
        with self._spawn_lock:
            child = Child(argv, env, cwd)
            self._children[child.pid] = child
        self._spawned.set()
        self._reaper = self._reaper or start_thread(self._reap_children)
        return child

    def _reap_children(self) -> None:
        """Reap orphans, which are reparented to PID 1, preserving each `Child`'s exit status."""
        while self._spawned.wait():
            self._spawned.clear()
            with contextlib.suppress(ChildProcessError):
                while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT):
                    with self._spawn_lock, contextlib.suppress(ChildProcessError):
                        if (child := self._children.pop(ended.si_pid, None)) is not None:
                            child.wait()
                        else:
                            os.waitpid(ended.si_pid, 0)


def _await_last_process() -> bool:
    """Wait for killed processes to finish pending writes and exit. Return False on timeout."""
    deadline = time.monotonic() + _KILL_TIMEOUT
    while sum(map(str.isdecimal, os.listdir("/proc"))) > 1:
        if time.monotonic() > deadline:
            return False
        time.sleep(0.001)
    return True


def main() -> None:
    try:
        ContainerInit().run()
    except Exception as error:
        print(f"{type(error).__name__}: {error}", file=sys.stderr, flush=True)
    os._exit(0)
