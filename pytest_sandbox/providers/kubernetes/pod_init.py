"""Runs in the pod. An `exec` dies with its connection, so PID 1 runs the command instead.

`serve_command` is PID 1, and `attach_streams` is each `exec`. Both are sent as source and use only
the standard library. Nothing is written to the container's own output, which the cluster logs.
"""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable

SOCKET = os.path.expanduser("~/pod-init.sock")


def copy(read: Callable[[int], bytes], write: Callable[[bytes], object]) -> None:
    with contextlib.suppress(OSError):
        while data := read(1 << 18):
            write(data)


def start_thread(function: Callable[..., object], *arguments: object) -> threading.Thread:
    (thread := threading.Thread(target=function, args=arguments, daemon=True)).start()
    return thread


def serve_command(seconds: str) -> None:
    """Run the first line received as a command. Each new connection takes over its streams."""
    for number in (signal.SIGTERM, signal.SIGALRM):
        signal.signal(number, lambda *_: os._exit(0))
    signal.alarm(int(float(seconds)) + 1)  # in case the run dies before connecting
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(SOCKET)
    listener.listen()
    current = listener.accept()[0]
    local, remote = socket.socketpair()
    command = (first := current.makefile("rb")).readline()
    end = remote.fileno()
    child = subprocess.Popen([b"sh", b"-c", command], stdin=end, stdout=end, stderr=end)
    remote.close()
    signal.alarm(0)  # from here on, the command has its own idle timeout

    def forward_output(data: bytes) -> None:
        with contextlib.suppress(OSError):  # lost data is retransmitted
            current.sendall(data)

    def accept_connections() -> None:
        nonlocal current
        while True:
            newer = listener.accept()[0]
            stale, current = current, newer
            stale.shutdown(socket.SHUT_RDWR)
            start_thread(copy, current.recv, local.sendall)

    start_thread(copy, first.read1, local.sendall)
    start_thread(accept_connections)
    output = start_thread(copy, local.recv, forward_output)
    while os.wait()[0] != child.pid:  # orphans are reparented here too
        pass
    output.join(1)
    time.sleep(0.2)  # exiting kills `attach_streams`, which may hold the last output
    os._exit(0)


def attach_streams() -> None:
    connection = socket.socket(socket.AF_UNIX)
    while connection.connect_ex(SOCKET):
        time.sleep(0.01)

    def send() -> None:
        copy(lambda size: os.read(0, size), connection.sendall)
        os._exit(0)

    start_thread(send)
    copy(connection.recv, lambda data: (sys.stdout.buffer.write(data), sys.stdout.flush()))
    os._exit(0)


if __name__ == "__main__":
    serve_command(sys.argv[2]) if sys.argv[1] == "serve" else attach_streams()
