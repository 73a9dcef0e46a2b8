"""Recovers a dead worker's last stack dump and the output that pytest had captured."""

import os
import signal
import socket
import stat

from pytest_sandbox.guest.status import PHASES, Status
from pytest_sandbox.protocol.to_host import Exited

#: Terminates a timed-out test. Tests rarely handle this signal, and it dumps no core.
DUMP_SIGNAL = signal.SIGVTALRM
_MAX_TAIL_BYTES = 1 << 20


def send_files(to_agent: socket.socket, files: list[int]) -> None:
    """Send the stack, stdout and stderr `files` to the agent, so they outlive the worker."""
    with to_agent:
        socket.send_fds(to_agent, [b"\0"], files)


def receive_files(from_worker: socket.socket) -> list[int]:
    from_worker.setblocking(False)
    try:
        return socket.recv_fds(from_worker, 1, 3)[1]
    except BlockingIOError:
        return []


def describe_exit(exit_status: int, status: Status, files: list[int]) -> Exited:
    phase, index, subject = status.read()
    stack, stdout, stderr = [*map(_take_tail, files), "", "", ""][:3]
    signal_text = get_signal_name(-exit_status) if exit_status < 0 else ""
    activity = PHASES[phase % len(PHASES)]
    return Exited(exit_status, signal_text, activity, index, subject, stack, stdout, stderr)


def get_signal_name(number: int) -> str:
    names = {member.value: member.name for member in signal.Signals}
    return names.get(number, f"signal {number}")


def _take_tail(file: int) -> str:
    info = os.fstat(file)
    if not stat.S_ISREG(info.st_mode) or not info.st_size:
        return ""
    tail = os.pread(file, _MAX_TAIL_BYTES, max(0, info.st_size - _MAX_TAIL_BYTES))
    os.ftruncate(file, 0)
    os.lseek(file, 0, os.SEEK_SET)
    return tail.decode(errors="replace")
