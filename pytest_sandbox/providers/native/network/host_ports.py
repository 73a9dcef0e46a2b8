"""Forwards ports on a sandbox's private loopback to the same ports on the host."""

import socket
from collections.abc import Callable, Iterable

from pytest_sandbox.kernel.loopback import list_addresses
from pytest_sandbox.network.relay import connect_to_loopback, relay_sockets
from pytest_sandbox.network.threads import SocketThreads
from pytest_sandbox.simulation.spec import ServiceSpec


def create_host_ports_service(ports: Iterable[int]) -> ServiceSpec:
    return ServiceSpec(tuple(list_addresses(ports)), _start_forwarding)


def _start_forwarding(listeners: list[socket.socket]) -> Callable[[], None]:
    threads = SocketThreads()
    for listener in listeners:
        threads.start(_accept_connections, listener, threads)
    return threads.stop


def _accept_connections(listener: socket.socket, threads: SocketThreads) -> None:
    with listener, threads.track_socket(listener):
        while True:
            if not threads.start(_forward_connection, inner := listener.accept()[0], threads):
                inner.close()


def _forward_connection(inner: socket.socket, threads: SocketThreads) -> None:
    with inner:
        if outer := connect_to_loopback(inner.getsockname()[1]):
            relay_sockets(inner, outer, threads)
