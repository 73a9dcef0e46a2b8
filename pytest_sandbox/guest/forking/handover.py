"""Connects a forked worker to the agent of its sandbox.

The agent starts a child as it does for any worker. That child sends its descriptors to the fork,
and then only waits, to exit as the fork does.
"""

import _socket
import contextlib
import os
import posix
import resource
import signal
import socket
from typing import NoReturn

from pytest_sandbox.guest.channel import WorkerEnds, copy_to_private_fd
from pytest_sandbox.guest.forking.namespaces import HANDOVER_ADDRESS, ForkEnds
from pytest_sandbox.guest.monitor import client
from pytest_sandbox.kernel import linux

_MAX_DESCRIPTORS = 32


def list_agent_descriptors(ends: WorkerEnds) -> dict[str, int]:
    """Return by name the descriptors that lead to the agent for all of a worker's life."""
    return {
        "channel": ends.channel,
        "commands": ends.commands,
        "flush": ends.flush_pipe,
        **{f"output{index}": fd for index, fd in enumerate(ends.outputs)},
        **client.connection.list_descriptors(),
    }


def serve_as_proxy(ends: WorkerEnds, listener_outbox: int | None) -> NoReturn:
    """In the agent's child, hand over `ends` and the supervisor's `listener_outbox`."""
    # The fork can join only a mount namespace that its user namespace owns. The kernel locks the
    # mounts of such a copy, so the fork cannot undo a read-only mount or a mask.
    linux.call_libc("setns", linux.open_pidfd(1), linux.NEW_USER)
    linux.call_libc("unshare", linux.NEW_MOUNT)
    descriptors = list_agent_descriptors(ends) | {str(fd): fd for fd in range(3)}
    descriptors |= {"files": ends.files.fileno(), "status": ends.status.fd}
    descriptors |= {"mounts": os.open("/proc/self/ns/mnt", os.O_RDONLY)}
    descriptors |= {} if listener_outbox is None else {"outbox": listener_outbox}
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as fork:
        fork.connect(HANDOVER_ADDRESS)
        socket.send_fds(fork, [" ".join(descriptors).encode()], descriptors.values())
        (exit_pipe,) = socket.recv_fds(fork, 1, 1)[1]
    status = int(os.read(exit_pipe, 16))
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with contextlib.suppress(OSError):  # SIGKILL has no handler
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status)


def receive_descriptors(ends: ForkEnds) -> dict[str, int]:
    """In the fork, wait for `serve_as_proxy`. Return the descriptors that it sent, by name."""
    proxy = _socket.socket(fileno=ends.listener._accept()[0])  # type: ignore[attr-defined]
    proxy.setblocking(True)
    names, received, _, _ = socket.recv_fds(proxy, 1024, _MAX_DESCRIPTORS)  # type: ignore[arg-type]
    socket.send_fds(proxy, [b"\0"], [ends.exit_pipe])  # type: ignore[arg-type]
    descriptors = dict(zip(names.decode().split(), map(copy_to_private_fd, received), strict=True))
    for fd in (*received, ends.exit_pipe, proxy.detach(), ends.listener.detach()):
        posix.close(fd)
    return descriptors
