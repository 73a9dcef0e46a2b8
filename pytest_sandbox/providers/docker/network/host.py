"""The host side of a container's network. Validates every message from the container."""

import functools
import itertools
import queue
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from pytest_sandbox.network.relay import connect_to_loopback, relay_sockets
from pytest_sandbox.network.threads import SocketThreads
from pytest_sandbox.providers.docker.network.handover import PATH_INSIDE, Handover
from pytest_sandbox.providers.protocol import Request
from pytest_sandbox.providers.transport.mux import FIRST_CONNECTION, Mux
from pytest_sandbox.threads import start_thread

if TYPE_CHECKING:
    from pytest_sandbox.network.gateway import Gateway
    from pytest_sandbox.network.packets import Packet

#: The container numbers `host_ports` connections below this value, and the host numbers external
#: connections from this value up.
_FIRST_OUTSIDE = FIRST_CONNECTION + (1 << 30)
_ACCEPT_TIMEOUT = 60


class RelayedNetwork:
    """Relays one container's connections. Implements the gateway's `Namespace`."""

    def __init__(self, mux: Mux, request: Request, handover: Handover | None) -> None:
        self._mux, self._request, self._handover = mux, request, handover
        self._threads = SocketThreads()
        self._pipes = itertools.count(_FIRST_OUTSIDE)
        self._pending_accepts: dict[int, queue.SimpleQueue[socket.socket | bool]] = {}
        self._sends: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()

    def open_network(self) -> None:
        policy = self._request.policy
        path = self._handover and PATH_INSIDE
        arguments = policy.host_ports, bool(policy.network or policy.hosts), path
        self._mux.send_message(network="open_network", arguments=arguments)
        start_thread(self._run_sends)

    def stop(self) -> None:
        self._sends.put(None)
        self._threads.stop()

    def handle_message(self, message: dict[str, Any]) -> bool:
        """Handle `message` and return True if it is a network message."""
        match message:
            case {"packet": str(packet)}:
                with suppress(OSError, ValueError):
                    self._gateway.route_packet(bytes.fromhex(packet))
            case {"opened": True} if self._handover:
                self._handover.accept_supervisor()
            case {"joined": int(pipe), "by": transport}:
                inner = (
                    self._handover.receive_socket()
                    if self._handover and transport == "handover"
                    else None
                )
                if outcome := self._pending_accepts.get(pipe):
                    outcome.put(inner or transport == "stream")
            case {"connect": int(pipe), "port": int(port)}:
                if FIRST_CONNECTION <= pipe < _FIRST_OUTSIDE:
                    self._connect_to_host(pipe, port)
            case _:
                return False
        return True

    def inject_packet(self, packet: bytes) -> None:
        self._queue_command("inject_packet", packet.hex())

    def relay_connection(self, syn: "Packet", outside: socket.socket) -> None:
        self._pending_accepts[pipe := next(self._pipes)] = outcome = queue.SimpleQueue[
            socket.socket | bool
        ]()
        self._queue_command("relay_connection", pipe, *syn.endpoints)
        try:
            if not (inner := outcome.get(timeout=_ACCEPT_TIMEOUT)):
                raise ConnectionAbortedError
        except queue.Empty:
            raise TimeoutError from None
        finally:
            del self._pending_accepts[pipe]
        if inner is True:
            self._attach_socket(pipe, outside)
        else:
            relay_sockets(inner, outside, self._threads)

    @functools.cached_property
    def _gateway(self) -> "Gateway":
        from pytest_sandbox.network.gateway import Gateway

        return Gateway(self._request.create_firewall(), self, self._threads)

    def _connect_to_host(self, pipe: int, port: int) -> None:
        if port not in self._request.policy.host_ports:
            return
        if not (connection := connect_to_loopback(port)):  # substitute a closed connection
            connection, other_end = socket.socketpair()
            other_end.close()
        self._attach_socket(pipe, connection)

    def _attach_socket(self, pipe: int, connection: socket.socket) -> None:
        send = self._mux.attach_socket(pipe, connection)
        self._queue_command("start_sending", pipe)
        self._sends.put(send)

    def _queue_command(self, method: str, *arguments: object) -> None:
        """Queue a command, so that the thread that reads from the container never blocks.

        Podman's conmon forwards no input while its output is unread, which would deadlock.
        """
        self._sends.put(lambda: self._mux.send_message(network=method, arguments=arguments))

    def _run_sends(self) -> None:
        while send := self._sends.get():
            send()
