"""The gateway's interface to a native sandbox's network namespace."""

import _socket
import socket
from collections.abc import Callable

from pytest_sandbox.kernel import capture
from pytest_sandbox.network.packets import Packet
from pytest_sandbox.network.relay import relay_sockets
from pytest_sandbox.network.threads import SocketThreads


class NativeNamespace:
    """Implements the gateway's `Namespace` directly on the sockets of a native sandbox.

    As the namespace's owner, the host has all capabilities in it.
    """

    def __init__(
        self, raw: _socket.socket, new_socket: Callable[[], int], threads: SocketThreads
    ) -> None:
        self._raw, self._new_socket, self._threads = raw, new_socket, threads

    def inject_packet(self, packet: bytes) -> None:
        capture.inject_packet(self._raw, packet)

    def relay_connection(self, syn: Packet, outside: socket.socket) -> None:
        with socket.socket(fileno=self._new_socket()) as inner:
            capture.accept_connection(inner, *syn.endpoints)
            relay_sockets(inner, outside, self._threads)
