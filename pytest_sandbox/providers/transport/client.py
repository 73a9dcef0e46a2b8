"""The client of `server.serve_requests`: proxies that make remote processes look local."""

import _thread
import io
import itertools
import os
import queue
import select
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import IO, Any, cast

from pytest_sandbox.errors import SandboxError
from pytest_sandbox.providers.transport.mux import Mux
from pytest_sandbox.threads import start_thread

_KILLED = -9
_MAX_QUEUED_REPLIES = 16


class RemoteProcess:
    """A `Process` whose streams are carried by a `Mux`."""

    def __init__(self, mux: Mux, process_id: int, command: Mapping[str, object]) -> None:
        self._mux, self._process_id = mux, process_id
        self._outcome: int | str = 0
        self.ended = threading.Event()
        remote_stdin, self.stdin = _create_pipe()
        self.stdout, remote_stdout = _create_pipe()
        self.stderr, remote_stderr = _create_pipe()
        mux.receive_into(3 * process_id + 1, remote_stdout)
        mux.receive_into(3 * process_id + 2, remote_stderr)
        self._command, self._start_stdin = command, mux.send_from(3 * process_id, remote_stdin)

    def start(self) -> None:
        self._mux.send_message(spawn=self._process_id, **self._command)
        self._start_stdin()

    def kill(self) -> None:
        if not self.ended.is_set():
            self._mux.send_message(kill=self._process_id)

    def wait(self) -> int:
        self.ended.wait()
        if isinstance(self._outcome, str):
            raise SandboxError(self._outcome)
        return self._outcome

    def set_outcome(self, outcome: int | str) -> None:
        """Mark the process as ended, with its exit status or the reason that it was lost."""
        self._outcome = outcome
        self.ended.set()


class Spawner:
    """A client that starts processes on the remote side of a `Mux`."""

    def __init__(
        self,
        mux: Mux,
        get_loss_reason: Callable[[], str | None],
        intercept: Callable[[dict[str, Any]], bool] = lambda message: False,
    ) -> None:
        """`get_loss_reason` is called at EOF, and returns None if this side closed the stream.

        `intercept` receives each message unrelated to a process, and returns True if it handled it.
        """
        self.mux = mux
        self._get_loss_reason, self._intercept = get_loss_reason, intercept
        self._process_ids = itertools.count()
        self._lock = threading.Lock()
        self._running: dict[int, RemoteProcess] = {}
        self._replies: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
        self._loss_reason: str | None = None
        self.ended = threading.Event()
        start_thread(self._dispatch_messages)

    def spawn(self, argv: Sequence[str], *, env: Mapping[str, str], cwd: str) -> RemoteProcess:
        command = {"argv": [*map(str, argv)], "env": dict(env), "cwd": str(cwd)}
        with self._lock:
            if self.ended.is_set():
                raise SandboxError(self._loss_reason or "the sandbox has stopped")
            process_id = next(self._process_ids)
            process = self._running[process_id] = RemoteProcess(self.mux, process_id, command)
        process.start()
        return process

    def receive_reply(self, timeout: float) -> dict[str, Any]:
        """Return the next message that is unrelated to a process."""
        try:
            reply = self._replies.get(timeout=timeout)
        except queue.Empty:
            raise SandboxError(f"it did not answer within {timeout:g} s") from None
        if not reply:
            raise SandboxError(self._loss_reason or "the sandbox has stopped")
        return reply

    def _dispatch_messages(self) -> None:
        for message in self.mux.iter_messages():
            if not isinstance(process_id := message.get("exit"), int):
                if not self._intercept(message) and self._replies.qsize() < _MAX_QUEUED_REPLIES:
                    self._replies.put(message)
                continue
            with self._lock:
                process = self._running.pop(process_id, None)
            if process:
                status = message.get("status")
                process.set_outcome(status if isinstance(status, int) else str(message.get("lost")))
        self._loss_reason = self._get_loss_reason()
        with self._lock:
            self.ended.set()
            for process in self._running.values():
                process.set_outcome(self._loss_reason or _KILLED)
        self._replies.put({})


def _create_pipe() -> tuple[IO[bytes], IO[bytes]]:
    read, write = os.pipe()
    if _thread.start_new_thread.__module__ != "_thread":
        return cast(IO[bytes], _GreenFile(read, "r")), cast(IO[bytes], _GreenFile(write, "w"))
    return open(read, "rb", buffering=0), open(write, "wb", buffering=0)


class _GreenFile(io.FileIO):
    """A pipe end that waits in `select`, so that gevent and eventlet can switch threads."""

    def read(self, size: int | None = -1, /) -> bytes:
        if size is None or size < 0:
            return b"".join(iter(lambda: self.read(io.DEFAULT_BUFFER_SIZE), b""))
        select.select([self], [], [])
        return super().read(size)

    def readinto(self, buffer: Any, /) -> int:
        select.select([self], [], [])
        return super().readinto(buffer)

    def write(self, data: Any, /) -> int:
        # a writable pipe accepts PIPE_BUF bytes
        for start in range(0, len(data), select.PIPE_BUF):
            select.select([], [self], [])
            super().write(data[start : start + select.PIPE_BUF])
        return len(data)
