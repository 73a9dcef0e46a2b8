"""The worker's connection to the host, relayed by the agent."""

import fcntl
import json
import os
import select
import socket
import sys
from collections import deque
from time import sleep
from typing import NamedTuple

from pytest_sandbox.clock import monotonic
from pytest_sandbox.guest.status import Status
from pytest_sandbox.protocol import framing
from pytest_sandbox.protocol.structs import S, Struct, as_list
from pytest_sandbox.protocol.to_guest import ToWorker
from pytest_sandbox.protocol.to_host import FromWorker

#: Internal descriptors start here, so tests get the same fd numbers as under plain pytest.
FIRST_PRIVATE_FD = min(200, os.sysconf("SC_OPEN_MAX") % 2**31 // 2)
# Bound now, because tests patch these modules while a report is being sent.
_getpid, _read, _write, _exit = os.getpid, os.read, os.write, os._exit
_select = select.select
#: Timeouts in seconds for a CPU-starved agent, and for a daemon that never stops writing.
_AGENT_TIMEOUT, _FLOOD_TIMEOUT = 2, 0.05


class WorkerEnds(NamedTuple):
    """The worker's ends of the pipes, socket and memory that it shares with the agent."""

    #: Pipes to and from the agent. Sockets would be seen by a test that counts its sockets.
    channel: int
    commands: int
    #: Writing a byte here makes the agent forward the channel's contents immediately.
    flush_pipe: int
    #: Carries open files to the agent.
    files: socket.socket
    #: The agent's ends of stdout and stderr, polled to check that it has read them.
    outputs: tuple[int, ...]
    status: Status
    #: Why the agent does not supervise the worker's system calls, or "" if it does.
    filter_error: str


class Channel:
    """Sends and receives messages, ordered with the worker's stdout and stderr."""

    def __init__(self, ends: WorkerEnds) -> None:
        self.fd = ends.channel
        self._commands = ends.commands
        self._flush_pipe = ends.flush_pipe
        self._outputs = ends.outputs
        self._status = ends.status
        self._pid = _getpid()
        self._encode = json.JSONEncoder(separators=(",", ":"), default=_as_json).encode
        self._reader = framing.MessageReader(ToWorker)
        self._inbox: deque[ToWorker] = deque()
        self._outbox: list[str] = []
        self._streams = (sys.stdout, sys.stderr)

    def claim_ownership(self) -> None:
        """Allow this fork of the worker to send messages."""
        self._pid = _getpid()

    def queue_message(self, message: FromWorker) -> None:
        """Queue a message for the next `send`."""
        try:
            text = self._encode(as_list(message))
        except (TypeError, ValueError, RecursionError):
            text = self._encode(_make_encodable(message))
        self._outbox.append(text + "\n")

    def send(self, message: FromWorker) -> None:
        if _getpid() != self._pid:
            _exit(0)  # a process forked by a test has returned into pytest
        self.queue_message(message)
        self._wait_for_output_relay()
        data = memoryview("".join(self._outbox).encode())
        self._outbox.clear()
        try:
            while data:
                data = data[_write(self.fd, data) :]
        except BaseException:  # such as Ctrl-C, after which more messages follow
            self._outbox.append(framing.RETRACTION)
            raise

    def peek_message(self) -> ToWorker:
        """Wait for the next message, and leave it for `receive_message`."""
        while not self._inbox:
            self.request_flush()
            if not (data := _read(self._commands, framing.MAX_FRAME)):
                _exit(1)  # the agent is gone
            self._inbox += self._reader.feed_bytes(data)
        return self._inbox[0]

    def receive_message(self, kind: type[S]) -> S:
        self.peek_message()
        message = self._inbox.popleft()
        assert isinstance(message, kind)
        return message

    def discard_messages(self) -> None:
        """Drop the unread messages, which were addressed to the process that was forked."""
        self._reader.clear_buffer()
        self._inbox.clear()

    def request_flush(self) -> None:
        """Make the agent forward the sent messages to the host immediately."""
        _write(self._flush_pipe, b"\0")

    def has_input(self) -> bool:
        return bool(self._inbox or _select([self._commands], [], [], 0)[0])

    def _wait_for_output_relay(self) -> None:
        """Wait until the agent has read pending output, so that it precedes the next message."""
        for stream in self._streams:
            try:  # noqa: SIM105 (this runs five times a test)
                stream.flush()
            except (OSError, ValueError):
                pass
        if _select(self._outputs, [], [], 0)[0]:
            deadline, relays = monotonic() + _AGENT_TIMEOUT, self._status.get_relay_count()
            while _select(self._outputs, [], [], 0)[0] and monotonic() < deadline:
                if (self._status.get_relay_count() - relays) % 256 > 1:
                    deadline = min(deadline, monotonic() + _FLOOD_TIMEOUT)
                sleep(0.00005)


def copy_to_private_fd(fd: int) -> int:
    return fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, FIRST_PRIVATE_FD)


def _as_json(value: object) -> object:
    return as_list(value) if isinstance(value, Struct) else as_text(value)


def as_text(value: object) -> str:
    try:
        return str(value)
    except Exception:
        return f"<unprintable {type(value).__name__}>"


def _make_encodable(value: object, depth: int = 0) -> object:
    """Stringify what JSON rejects: non-string keys, cycles, deep nesting and huge integers."""
    if isinstance(value, Struct):
        value = as_list(value)
    if depth < 20 and isinstance(value, dict):
        return {as_text(key): _make_encodable(item, depth + 1) for key, item in value.items()}
    if depth < 20 and isinstance(value, list | tuple):
        return [_make_encodable(item, depth + 1) for item in value]
    if value is None or isinstance(value, str | float):
        return value
    return value if isinstance(value, int) and value.bit_length() < 1000 else as_text(value)
