"""The process that an agent supervises, and its standard streams."""

import contextlib
import fcntl
import os
import signal
import socket
import sys
import termios
from typing import TYPE_CHECKING

from pytest_sandbox.confined import OBSERVE_VARIABLE, is_observation_off
from pytest_sandbox.guest.channel import FIRST_PRIVATE_FD, WorkerEnds, copy_to_private_fd
from pytest_sandbox.guest.status import Status
from pytest_sandbox.kernel import forks
from pytest_sandbox.protocol import framing
from pytest_sandbox.protocol.to_guest import Start

if TYPE_CHECKING:
    from pytest_sandbox.guest.agent.supervisor import WorkerSupervisor
    from pytest_sandbox.guest.lookups.command import CommandWatcher


class WorkerProcess:
    """Forks on construction. In the child, `pid` is 0 and `ends` is set."""

    ends: WorkerEnds
    #: Where a waiting fork is to send its seccomp listener.
    listener_outbox: int | None = None

    def __init__(self, start: Start) -> None:
        self.fork = start.fork
        self.status = Status(_create_private_file()) if start.fork else Status()
        self.timed_out = False
        #: The child's last deadline, and the seconds by which it has been extended.
        self.deadline = self.extension = 0.0
        #: The number of relay passes that read little data.
        self.small_read_count = 0
        parent_fds, child_fds = _open_streams(start)
        self.stdin = parent_fds[0]
        self.outputs = {parent_fds[2]: framing.STDERR, parent_fds[1]: framing.STDOUT}
        (self.channel, channel), (commands, self.commands) = os.pipe(), os.pipe()
        self.files, files = socket.socketpair()
        self.flush_pipe, flush_pipe = os.pipe()
        is_observed = start.command is None or start.observed_root
        supervisor = _create_supervisor() if is_observed else "it is a command"
        self.watcher: CommandWatcher | None = None
        if start.observed_root and not isinstance(supervisor, str):
            from pytest_sandbox.guest.lookups import command

            self.watcher = command.CommandWatcher(start.observed_root, supervisor.open_pipe)
        # Python's own handler would drop a signal that came just after the fork or before exec.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        self.pid = os.fork()
        if self.pid:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            files.close()
            if not isinstance(supervisor, str):
                supervisor.start()
            if self.watcher:
                self.watcher.start()
            for fd in {channel, commands, flush_pipe, *child_fds}:
                os.close(fd)
            for fd in {self.channel, self.commands, *parent_fds}:
                os.set_blocking(fd, False)
            return
        os.setsid()
        os.umask(start.umask)
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        forks.set_standard_streams(child_fds)
        if 0 in start.terminal:
            fcntl.ioctl(0, termios.TIOCSCTTY, 0)
        self.files.close()
        filter_error = supervisor if isinstance(supervisor, str) else ""
        if not isinstance(supervisor, str):
            if start.fork:
                self.listener_outbox = copy_to_private_fd(supervisor.outbox.fileno())
            else:
                filter_error = supervisor.install_filter()
        self.ends = WorkerEnds(
            copy_to_private_fd(channel),
            copy_to_private_fd(commands),
            copy_to_private_fd(flush_pipe),
            socket.socket(fileno=copy_to_private_fd(files.detach())),
            tuple(map(copy_to_private_fd, self.outputs)),
            self.status,
            filter_error,
        )
        os.closerange(3, FIRST_PRIVATE_FD)

    @property
    def worker_pid(self) -> int:
        """The pid of the process that runs tests, which leads a process group."""
        return self.fork.pid if self.fork else self.pid

    def send_signal(self, number: int) -> None:
        """Signal the worker's process group, as a terminal does."""
        try:
            os.killpg(self.worker_pid, number)
        except (ProcessLookupError, PermissionError):
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(self.pid, number)  # it has not called setsid yet

    def resize_terminal(self, size: tuple[int, int]) -> None:
        for fd in filter(os.isatty, self.outputs):
            termios.tcsetwinsize(fd, size)

    def close(self) -> None:
        self.files.close()
        for fd in {self.channel, self.commands, self.flush_pipe, self.stdin, *self.outputs} - {-1}:
            os.close(fd)


def _create_private_file() -> int:
    import tempfile

    with tempfile.TemporaryFile() as file:
        return copy_to_private_fd(file.fileno())


def _create_supervisor() -> "WorkerSupervisor | str":
    """Return a supervisor, or the reason why none can be created."""
    if is_observation_off(os.environ.get(OBSERVE_VARIABLE)):
        return f"{OBSERVE_VARIABLE} is off"
    if sys.platform != "linux" or "PYTEST_SANDBOX" not in os.environ:
        return "seccomp needs a sandbox on Linux"
    try:
        from pytest_sandbox.guest.agent.supervisor import WorkerSupervisor
    except (ImportError, OSError):
        return "this Python cannot load ctypes"
    return WorkerSupervisor()


def exec_command(argv: list[str]) -> None:
    forks.set_write_error_signals(is_ignored=False)
    try:
        os.execvp(argv[0], argv)
    except OSError as error:
        reason = f"cannot run {argv[0]!r} in the sandbox: {error.strerror}"
        advice = (
            "If it lies outside the project and the system's directories, expose it with --read."
        )
        print(f"pytest-sandbox: {reason}. {advice}", file=sys.stderr, flush=True)
        os._exit(127 if isinstance(error, FileNotFoundError) else 126)


def _open_streams(start: Start) -> tuple[list[int], list[int]]:
    """Return the agent's and the child's descriptors for stdin, stdout and stderr."""
    if start.terminal:
        master, slave = os.openpty()
        termios.tcsetwinsize(slave, start.size)
        if 0 not in start.terminal:
            # The host's terminal is then not in raw mode, and translates line endings itself.
            settings = termios.tcgetattr(slave)
            settings[1] &= ~termios.OPOST
            termios.tcsetattr(slave, termios.TCSANOW, settings)
    ends = []
    for fd in range(3):
        if fd in start.terminal:
            ends.append((master, slave))
        else:
            reader, writer = os.pipe()
            ends.append((reader, writer) if fd else (writer, reader))
    return [fd for fd, _ in ends], [fd for _, fd in ends]
