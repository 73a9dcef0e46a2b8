"""Relays data between a connection in a sandbox and a connection on the host."""

import os
import select
import socket
import struct
import sys
from contextlib import suppress

from pytest_sandbox.network.threads import SocketThreads

_CHUNK = 1 << 20


def connect_to_loopback(port: int) -> socket.socket | None:
    for host in ("127.0.0.1", "::1"):
        with suppress(OSError):
            connection = socket.create_connection((host, port), timeout=5)
            connection.settimeout(None)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            return connection
    return None


def relay_sockets(inner: socket.socket, outer: socket.socket, threads: SocketThreads) -> None:
    """Relay both directions until EOF, then close both sockets. Linux only."""
    with inner, outer, threads.track_socket(inner), threads.track_socket(outer):
        inner.settimeout(None)
        inner.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        if replies := threads.start(_forward_data, outer, inner):
            _forward_data(inner, outer)
            replies.join()


def _forward_data(source: socket.socket, sink: socket.socket) -> None:
    """Copy `source` to `sink` with splice, so that the data stays in the kernel."""
    assert sys.platform == "linux"
    import fcntl

    read, write = os.pipe()
    try:
        is_large = False
        while count := _move_bytes(source.fileno(), write, _CHUNK, ([source], [])):
            # large pipes count against a per-user limit
            if count >= 1 << 15 and not is_large:
                is_large = True
                with suppress(PermissionError):
                    fcntl.fcntl(write, fcntl.F_SETPIPE_SZ, _CHUNK)
            while count:
                count -= _move_bytes(read, sink.fileno(), count, ([], [sink]))
        sink.shutdown(socket.SHUT_WR)
    except OSError:  # propagate as a reset, so a truncated reply does not look complete
        for end in (source, sink):
            with suppress(OSError):
                end.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                end.shutdown(socket.SHUT_RD)
    finally:
        os.close(read)
        os.close(write)


def _move_bytes(
    source: int, sink: int, count: int, awaited: tuple[list[socket.socket], list[socket.socket]]
) -> int:
    """Splice, waiting in `select` if a socket is non-blocking, as under gevent and eventlet."""
    assert sys.platform == "linux"
    while True:
        try:
            return os.splice(source, sink, count)
        except BlockingIOError:
            select.select(*awaited, [])
