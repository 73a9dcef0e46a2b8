"""The container side of the network. Sent as source; uses only the standard library."""

from __future__ import annotations

import _socket
import contextlib
import itertools
import queue
from collections.abc import Callable

from pytest_sandbox.kernel.capture import (
    CAPABILITIES,
    MAX_PACKET_BYTES,
    accept_connection,
    inject_packet,
    start,
)
from pytest_sandbox.kernel.linux import SET_DUMPABLE, call_libc, limit_capabilities
from pytest_sandbox.kernel.loopback import list_addresses, open_listeners
from pytest_sandbox.network.resolver_files import read_nameservers
from pytest_sandbox.providers.transport.mux import FIRST_CONNECTION, Mux
from pytest_sandbox.threads import start_thread

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_KEEP_CAPABILITIES = 8
#: chown, setgid and setuid, which are lost when the supervisor switches user.
_TO_CHANGE_USER = 1 << 0 | 1 << 6 | 1 << 7


class ContainerNetwork:
    """Relays a container's traffic to the host. `network.host` calls its public methods by name."""

    def __init__(self, mux: Mux) -> None:
        self._mux = mux
        self._sockets: list[_socket.socket] = []
        self._handover: _socket.socket | None = None
        self._connections = itertools.count(FIRST_CONNECTION)
        self._connecting: dict[int, Callable[[], object]] = {}
        self._accept_requests: queue.SimpleQueue[tuple[int, Any, Any]] = queue.SimpleQueue()

    def open_network(self, ports: list[int], reaches_outside: bool, handover: str | None) -> None:
        """Set up capture and listeners.

        Call before starting threads: capabilities are per thread.
        """
        if handover:
            with contextlib.suppress(OSError):
                (connection := _socket.socket(_socket.AF_UNIX)).connect(handover)
                self._handover = connection
            self._mux.send_message(opened=True)
        listeners = open_listeners(list_addresses(ports))
        try:
            self._sockets = start(read_nameservers(), reaches_outside)
        except OSError as error:  # as under gVisor. Refusals then go unreported.
            if reaches_outside:
                raise OSError(f"its network cannot be carried through the host: {error}") from None
        if reaches_outside:
            limit_capabilities(_TO_CHANGE_USER | CAPABILITIES)
            call_libc("prctl", SET_DUMPABLE, 0, 0, 0, 0)
            call_libc("prctl", _KEEP_CAPABILITIES, 1, 0, 0, 0)
            start_thread(self._accept_outside)
            call_libc("prctl", _KEEP_CAPABILITIES, 0, 0, 0, 0)
        limit_capabilities(_TO_CHANGE_USER)
        for raw in self._sockets:
            start_thread(self._send_packets, raw)
        for listener in listeners:
            start_thread(self._accept_host_port, listener)

    def inject_packet(self, packet: str) -> None:
        inject_packet(self._sockets[0], bytes.fromhex(packet))

    def relay_connection(self, pipe: int, client: list[object], server: list[object]) -> None:
        self._accept_requests.put((pipe, tuple(client), tuple(server)))

    def start_sending(self, pipe: int) -> None:
        self._connecting.pop(pipe)()

    def _send_packets(self, raw: _socket.socket) -> None:
        while True:
            with contextlib.suppress(OSError):
                self._mux.send_message(packet=raw.recv(MAX_PACKET_BYTES).hex())

    def _accept_outside(self) -> None:
        """Accept each external connection that `relay_connection` queues, and pass it to the host.

        Only this thread keeps the capabilities that this requires in the container's network
        namespace.
        """
        import socket

        for pipe, client, server in iter(self._accept_requests.get, None):
            limit_capabilities(CAPABILITIES)
            try:
                with contextlib.ExitStack() as stack:
                    accept_connection(
                        connection := stack.enter_context(socket.socket()), client, server
                    )
                    if self._handover:
                        socket.send_fds(self._handover, [b"."], [connection.fileno()])  # type: ignore[arg-type]
                    else:
                        self._connecting[pipe] = self._mux.attach_socket(pipe, connection)
                        stack.pop_all()
                self._mux.send_message(joined=pipe, by="handover" if self._handover else "stream")
            except (OSError, RuntimeError):
                self._mux.send_message(joined=pipe, by=None)

    def _accept_host_port(self, descriptor: int) -> None:
        import socket

        listener = socket.socket(fileno=descriptor)
        while True:
            with contextlib.suppress(OSError, RuntimeError):
                connection, _ = listener.accept()
                connection.setsockopt(_socket.IPPROTO_TCP, _socket.TCP_NODELAY, 1)
                pipe = next(self._connections)
                self._connecting[pipe] = self._mux.attach_socket(pipe, connection)
                self._mux.send_message(connect=pipe, port=listener.getsockname()[1])
