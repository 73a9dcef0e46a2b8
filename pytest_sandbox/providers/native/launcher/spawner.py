"""Runs in the sandbox: spawns the host's commands and reports their exit statuses.

A request is one byte with five pipes: the three standard streams, a control pipe (the command, then
optionally one byte that means "kill") and a status pipe. A request with a single socket instead
asks for a new TCP socket in this network namespace.
"""

import _signal as signal  # type: ignore[import-not-found]  # `signal` imports enum
import _socket
import os
import select
import sys

from pytest_sandbox.confined import mark_as_confined
from pytest_sandbox.kernel import forks
from pytest_sandbox.providers.native.launcher import process_cap
from pytest_sandbox.providers.native.launcher.spec import (
    CHANNEL,
    KILL,
    filter_startup_variables,
    receive_descriptors,
    receive_message,
    send_descriptors,
)

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import NoReturn, TypeVar

    from pytest_sandbox.providers.native.launcher.memory import Watchdog

    T = TypeVar("T")

_FAILED = 70


class Preloaded:
    """The Python command that this process preloaded, which a fork can run without exec."""

    def __init__(
        self, argv: list[str], env: dict[str, str], run: "Callable[[str, dict[str, str]], None]"
    ) -> None:
        self._command = argv, filter_startup_variables(env)
        self._run = run

    def run_if_matching(self, argv: list[str], env: dict[str, str], added: dict[str, str]) -> None:
        """Run the preloaded command if `argv` and `env` match it. Return only on a mismatch."""
        if (argv, filter_startup_variables(env)) == self._command:
            self._run(argv[-1], env | added)


#: Set in a launcher that was forked from the fork server.
preloaded: Preloaded | None = None


def run_and_exit(function: "Callable[..., object]", *arguments: object) -> "NoReturn":
    """Call `function` and exit. An exception's text is sent to the host as the reason."""
    status = _FAILED
    try:
        function(*arguments)
        status = 0
    except Exception as error:
        reason = str(error) if isinstance(error, OSError) else repr(error)
        os.write(2, f"\n{reason}\n".encode(errors="replace"))
    finally:
        os._exit(status)


def fork_and_run(function: "Callable[..., object]", *arguments: object) -> int:
    return os.fork() or run_and_exit(function, *arguments)


def watch_parent() -> list[int]:
    """Return a pidfd of the parent, which signals its death even if a fork holds the channel."""
    if sys.platform != "linux":
        return []
    from pytest_sandbox.kernel.linux import open_pidfd

    try:
        return [open_pidfd(os.getppid())]
    except OSError:
        return []


def serve_as_init(
    parent_death_fds: list[int],
    listeners: list[int],
    view: str,
    memory: int | None,
    tmpfs: str,
) -> None:
    """Serve as PID 1 of a namespace. On exit, the kernel kills all other processes in it."""
    from pytest_sandbox.kernel import linux

    watchdog = None
    if memory:
        from pytest_sandbox.providers.native.launcher.memory import Watchdog, list_namespace_pids

        watchdog = Watchdog(memory, list_namespace_pids, tmpfs)
    linux.drop_privileges(linux.ROOT_CAPABILITIES if os.geteuid() == 0 else 0)
    serve_requests(parent_death_fds, listeners, view, watchdog)


def serve_requests(
    parent_death_fds: list[int],
    listeners: list[int],
    view: str,
    watchdog: "Watchdog | None" = None,
    *,
    startup: str = "",
) -> None:
    """Report `view` to the host, then serve spawn requests until the host disconnects.

    `startup` is a directory to prepend to each command's PYTHONPATH.
    """
    mark_as_confined()
    process_cap.limit_user(has_pid_namespace=os.getpid() == 1)
    channel = _socket.socket(fileno=os.dup(CHANNEL))
    child_ended = forks.create_sigchld_pipe()
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # process 1 gets only the signals it handles
    poll = select.poll()
    for descriptor in (CHANNEL, child_ended, *parent_death_fds):
        poll.register(descriptor, select.POLLIN)
    channel.sendall(f"\n{view}".encode())
    send_descriptors(channel, listeners)
    for listener in listeners:
        os.close(listener)

    running: dict[int, tuple[int, int]] = {}  # pid -> (control pipe, status pipe)
    while True:
        ready = {
            descriptor for descriptor, _ in poll.poll(watchdog.INTERVAL_MS if watchdog else None)
        }
        if not ready.isdisjoint(parent_death_fds):
            return
        for pid, (control, _) in running.items():
            if control in ready:
                poll.unregister(control)
                if _try_call(os.read, control, 1):
                    _try_call(os.kill, pid, KILL)
                    _try_call(os.killpg, pid, KILL)
        if child_ended in ready:
            os.read(child_ended, 4096)
            for pid, exit_status in forks.reap_children().items():
                if pid in running:
                    control, status = running.pop(pid)
                    _try_call(os.write, status, b"%d\n" % exit_status)
                    poll.register(control, 0)  # so that unregister cannot fail
                    poll.unregister(control)
                    os.close(control)
                    os.close(status)
        if CHANNEL in ready:
            request = _try_call(receive_descriptors, channel)
            if not request or not request[0]:
                return
            if len(request[1]) == 1:
                _try_call(_send_new_socket, _socket.socket(fileno=request[1][0]))
                continue
            *streams, control, status = request[1]
            argv, env, cwd = receive_message(control)
            running[_spawn_command(streams, argv, env, cwd, startup)] = control, status
            poll.register(control, select.POLLIN)
        if watchdog:
            watchdog.enforce_limit()


def _send_new_socket(connection: _socket.socket) -> None:
    try:
        sock = _socket.socket()
        send_descriptors(connection, [sock.fileno()])
        sock.close()
    finally:
        connection.close()


def _try_call(action: "Callable[..., T]", *arguments: object) -> "T | None":
    """Return the result of `action`, or None on OSError, as when the peer has exited."""
    try:
        return action(*arguments)
    except OSError:
        return None


def _spawn_command(
    streams: list[int], argv: list[str], env: dict[str, str], cwd: str, startup: str
) -> int:
    if pid := os.fork():
        for stream in streams:
            os.close(stream)
        return pid
    try:
        forks.set_standard_streams(streams)
        os.setsid()
        forks.set_write_error_signals(is_ignored=False)
        os.makedirs(cwd, exist_ok=True)
        os.chdir(cwd)
        path = ":".join(filter(None, (startup, env.get("PYTHONPATH"))))
        added = {"PYTHONPATH": path} if startup else {}
        if preloaded:
            preloaded.run_if_matching(argv, env, added)
        os.execvpe(argv[0], argv, env | added)
    except (OSError, ValueError) as error:
        os.write(2, os.fsencode(f"cannot run {argv[0]} in {cwd}: {error}\n"))
    finally:
        os._exit(127)
