"""The agent's seccomp supervisor, which observes the processes that a worker starts.

A process can have only one seccomp listener. So this one also serves the two features that would
install another: simulated metadata connections, and a nested sandbox.
"""

import _socket
import _thread
import contextlib
import os
import select
from typing import NamedTuple

from pytest_sandbox.kernel import observer, requests
from pytest_sandbox.kernel.notifications import (
    CallCoroutine,
    CallDispatcher,
    Notification,
)


class ConnectForwarding(NamedTuple):
    """A process that handles its descendants' `connect` calls, and a socket to that process."""

    pid: int
    outbox: _socket.socket


class WorkerSupervisor:
    """Observes the system calls of a worker's processes in a thread of the agent.

    Create it before forking the worker. The worker calls `install_filter`, and its parent `start`.
    """

    def __init__(self) -> None:
        self._inbox, self.outbox = _socket.socketpair()
        self._observer = observer.CallObserver()
        self._forwardings: list[ConnectForwarding] = []
        self._spawned_pids: list[int] = []

    def install_filter(self) -> str:
        """Install the seccomp filter. Return "" on success, or else the reason for the failure."""
        try:
            observer.install_filter(self.outbox.fileno())
        except OSError as error:
            return error.strerror or str(error)
        finally:
            self._inbox.close()
            self.outbox.close()
        return ""

    def open_pipe(self, ignored_prefixes: list[str]) -> int:
        """Make the agent the subscriber, and return the pipe of records."""
        return self._observer.open_pipe(os.getpid(), [*map(os.fsencode, ignored_prefixes)])

    def start(self) -> None:
        """Start the dispatcher thread, which ends when the last filtered process exits."""
        self.outbox.close()
        _thread.start_new_thread(self._serve_calls, ())

    def _serve_calls(self) -> None:
        with contextlib.closing(self._inbox):
            receive = self._observer.fast_path.receive_call
            CallDispatcher(self._inbox, self._handle_call, receive).run()

    def _handle_call(self, call: Notification) -> int | CallCoroutine | None:
        if requests.is_request(call):
            return self._handle_request(call)
        if call.name == "seccomp":  # it will fail with EBUSY
            self._observer.add_record(call, observer.CALL, b"seccomp")
        self._observer.observe_call(call)
        return self._forward_connect(call) if self._forwardings and call.name == "connect" else None

    def _handle_request(self, call: Notification) -> int:
        name, *words = requests.read_request(call)
        if name == requests.SUBSCRIBE:
            return self._observer.add_subscriber(call)
        if name == requests.RELEASE_LISTENER:
            call.close_listener()
            _thread.exit()
        is_spawn = name == requests.SPAWN_UNFILTERED
        kind = _socket.SOCK_STREAM if is_spawn else _socket.SOCK_SEQPACKET
        local, remote = _socket.socketpair(_socket.AF_UNIX, kind)
        with contextlib.closing(remote):
            if is_spawn:
                with contextlib.closing(local):
                    self._spawn_command(words, local.fileno())
            else:
                self._forwardings.append(ConnectForwarding(int(call.read_status()["Tgid"]), local))
            return requests.grant_request(call, remote.fileno())

    def _spawn_command(self, argv: list[bytes], stream: int) -> None:
        for pid in [*self._spawned_pids]:
            with contextlib.suppress(ChildProcessError):  # reaped with the agent's other children
                if not os.waitpid(pid, os.WNOHANG)[0]:
                    continue
            self._spawned_pids.remove(pid)
        actions = [(os.POSIX_SPAWN_DUP2, stream, number) for number in range(3)]
        self._spawned_pids.append(os.posix_spawn(argv[0], argv, os.environ, file_actions=actions))

    def _forward_connect(self, call: Notification) -> CallCoroutine:
        """Forward `call` to the innermost simulation of the caller's nearest simulating ancestor.

        The call continues unchanged if there is none, or if that simulation ends without
        responding.
        """
        for forwarding in [each for each in self._forwardings if _is_closed(each.outbox)]:
            self._forwardings.remove(forwarding)
            forwarding.outbox.close()
        outboxes = dict(self._forwardings)
        with contextlib.suppress(OSError):
            pid = int(call.read_status()["PPid"]) if outboxes else 0
            while pid and pid not in outboxes:
                with open(f"/proc/{pid}/stat", "rb") as file:
                    pid = int(file.read().rpartition(b")")[2].split()[1])
            if pid:
                call.forward_to(outboxes[pid])
                while not _is_closed(outboxes[pid]):
                    yield
        return None


def _is_closed(outbox: _socket.socket) -> bool:
    """Return True if `outbox` or its peer is closed. It receives no data, so readable means EOF."""
    return outbox.fileno() < 0 or bool(select.select([outbox], [], [], 0)[0])
