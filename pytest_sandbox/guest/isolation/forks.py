"""A pool of worker forks. Each is created and prepared while the previous one runs tests."""

import contextlib
import marshal
import os
import select
import signal
import socket
from collections import deque
from collections.abc import Callable
from typing import Any

from pytest_sandbox.guest.channel import copy_to_private_fd
from pytest_sandbox.guest.isolation import pages, random_state
from pytest_sandbox.kernel.forks import wait_for_exit

#: The number of idle forks to keep ready.
_IDLE_FORK_COUNT = 2
_PAGE_SCAN_TIMEOUT_SECONDS = 1
_EXIT_WAIT_SECONDS = 0.05
# Bound now, because fixtures patch these modules while a fork reports.
_write, _dumps, _load, _select = os.write, marshal.dumps, marshal.load, select.select
_poll = getattr(select, "poll", None)  # eventlet removes it


class Pipe:
    """Carries marshalled values between a fork and its parent, half duplex."""

    def __init__(self, end: socket.socket) -> None:
        with end:
            end.setblocking(True)  # whatever the default timeout is
            self._file = open(copy_to_private_fd(end.fileno()), "rb")  # noqa: SIM115

    def send(self, value: Any) -> None:
        data = memoryview(_dumps(value))
        while data:
            data = data[_write(self._file.fileno(), data) :]

    def receive_value(self) -> Any:
        """Return the next value. Raises EOFError."""
        return _load(self._file)

    def wait_readable(self, seconds: float) -> bool:
        if not _poll:  # `select` takes no descriptor above 1023
            return bool(_select([self._file], [], [], seconds)[0])
        (poller := _poll()).register(self._file, select.POLLIN)
        return bool(poller.poll(seconds * 1000))

    def close(self) -> None:
        self._file.close()


class Fork(Pipe):
    """The parent's end of one fork."""

    def __init__(self, end: socket.socket, pid: int) -> None:
        super().__init__(end)
        self.pid = pid

    def receive_reply(self) -> Any:
        """Return the fork's next value. Raises EOFError if the fork has exited."""
        # A child of the fork may hold the pipe open, so also poll for the fork's exit.
        while not self.wait_readable(0.05):
            if os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                raise EOFError
        return self.receive_value()

    def close_and_wait(self) -> int:
        self.close()
        return wait_for_exit(self.pid)


class ForkPool:
    """A pool of forks that are created ahead of use."""

    def __init__(self, serve: Callable[[Pipe, Any], None]) -> None:
        """Each fork calls `serve(pipe, first assignment)`, and then exits."""
        self._serve = serve
        self._idle: deque[Fork] = deque()
        self._busy: Fork | None = None
        self._hot_pages: pages.Spans | None = None
        self._random_steps = random_state.build_fork_steps()

    @property
    def idle_pids(self) -> set[int]:
        return {fork.pid for fork in self._idle}

    def start(self, assignment: Any) -> Fork:
        while True:
            if not self._idle:
                self._add_fork()
            fork = self._busy = self._idle.popleft()
            try:
                fork.send(assignment)
                break
            except OSError:  # a test has killed it
                fork.close_and_wait()
        while len(self._idle) < _IDLE_FORK_COUNT:
            self._add_fork()
        return fork

    def end_fork(self, fork: Fork) -> int:
        """Wait for `fork` to exit, and return its exit status."""
        if self._hot_pages is None:
            fork.wait_readable(_EXIT_WAIT_SECONDS)  # the exit handlers write pages too
            self._hot_pages = pages.find_written_pages(fork.pid)
        return fork.close_and_wait()

    def close(self) -> None:
        """Close and reap all forks, including the busy one, which Ctrl-C may leave unreaped."""
        forks = [*self._idle, *filter(None, [self._busy])]
        for fork in forks:
            fork.close()
        for fork in forks:
            with contextlib.suppress(ChildProcessError):
                fork.close_and_wait()

    def _add_fork(self) -> None:
        parent_end, child_end = socket.socketpair()
        # Block SIGINT: Python discards exceptions raised in os.register_at_fork handlers.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        if pid := os.fork():
            child_end.close()
            self._idle.append(Fork(parent_end, pid))
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            return
        try:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            for other in (parent_end, self._busy, *self._idle):
                if other:
                    other.close()
            for step in self._random_steps:
                step()
            pipe = Pipe(child_end)
            pages.populate_pages(self._hot_pages or [])
            self._serve(pipe, pipe.receive_value())
            # stay alive until the worker has scanned the written pages
            if self._hot_pages is None:
                pipe.send(None)
                pipe.wait_readable(_PAGE_SCAN_TIMEOUT_SECONDS)
        finally:
            os._exit(0)
