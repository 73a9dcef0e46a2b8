"""Forks the calling process into new namespaces, below an init process of its own."""

import _socket
import contextlib
import os
import posix  # `os` is wrapped by the lookup watchers
import signal
from typing import NamedTuple, NoReturn

from pytest_sandbox.kernel import forks, linux
from pytest_sandbox.kernel.id_maps import map_ids

#: An abstract address, which is private to each network namespace.
HANDOVER_ADDRESS = b"\0pytest-sandbox-handover"


class ForkEnds(NamedTuple):
    """The descriptors that a new fork holds."""

    #: Listens on `HANDOVER_ADDRESS`.
    listener: _socket.socket
    #: The init process writes the fork's exit status to this pipe.
    exit_pipe: int


def fork_into_namespaces() -> int | ForkEnds:
    """Return `ForkEnds` in the fork, and the pid of its init process in the caller.

    The fork has the caller's pid, so that a value derived from it stays valid. Raises OSError.
    """
    own_pid, (reader, writer) = posix.getpid(), posix.pipe()
    if not (child_pid := os.fork()):
        posix.close(reader)
        try:
            return _create_namespaces(own_pid, writer)
        except BaseException as error:
            posix.write(writer, f"{error}".encode(errors="replace"))
            posix._exit(1)
    posix.close(writer)
    with open(reader, "rb") as pipe:
        reply = pipe.read().decode(errors="replace")
    with contextlib.suppress(ChildProcessError):  # the project may ignore SIGCHLD
        posix.waitpid(child_pid, 0)
    if not reply.isdigit():
        raise OSError(reply or "the fork exited")
    map_ids(int(reply))
    return int(reply)


def _create_namespaces(worker_pid: int, reply_pipe: int) -> ForkEnds:
    """Return only in the fork. `reply_pipe` reaches end of file once the fork has its pid."""
    flags = linux.NEW_USER | linux.NEW_PID | linux.NEW_NET | linux.NEW_IPC
    linux.call_libc("unshare", flags, operation="creating namespaces")
    listener = _socket.socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
    listener.setblocking(True)
    listener.bind(HANDOVER_ADDRESS)
    listener.listen()
    if init_pid := os.fork():
        posix.write(reply_pipe, b"%d" % init_pid)
        posix._exit(0)
    posix.setsid()
    exit_reader, exit_writer = posix.pipe()
    for _ in range(2, worker_pid):  # each failed spawn uses up one pid
        with contextlib.suppress(OSError):
            posix.posix_spawn("", ["-"], {})
    if pid := os.fork():
        _run_init(pid, exit_writer)
    posix.setsid()
    posix.close(reply_pipe)
    posix.close(exit_writer)
    return ForkEnds(listener, exit_reader)


def _run_init(worker_pid: int, exit_pipe: int) -> NoReturn:
    """Reap processes until killed, and write the exit status of `worker_pid` to `exit_pipe`."""
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        posix.dup2(exit_pipe, 0)
        posix.close(1)
        posix.close(2)
        forks.close_other_descriptors()
        while True:
            if (status := forks.reap_children().get(worker_pid)) is not None:
                with contextlib.suppress(OSError):  # reported already, and the pid is reused
                    posix.write(0, b"%d\n" % status)
            signal.sigwait([signal.SIGCHLD])
    finally:
        posix._exit(1)
