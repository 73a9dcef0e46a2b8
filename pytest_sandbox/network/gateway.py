"""The host-side gateway of a sandbox that has a private network namespace."""

import errno
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

from pytest_sandbox.network import dns, packets
from pytest_sandbox.network.addresses import get_family, is_local_address
from pytest_sandbox.network.firewall import Firewall
from pytest_sandbox.network.packets import Packet
from pytest_sandbox.network.ports import is_host_listening
from pytest_sandbox.network.threads import SocketThreads

_ICMP_CODES = {errno.ECONNREFUSED: packets.CLOSED_PORT, errno.ENETUNREACH: packets.NO_NETWORK}
_MAX_TRACKED_SYNS = 4096
_IDLE_SECONDS = 60


class Namespace(Protocol):
    """The sandbox side of the gateway; see `kernel.capture`."""

    def inject_packet(self, packet: bytes) -> None: ...

    def relay_connection(self, syn: Packet, outside: socket.socket) -> None:
        """Accept the connection for `syn` and relay it to `outside`, or raise OSError.

        May return immediately or when the connection ends. Takes ownership of `outside`.
        """


class Gateway:
    """Makes the connections that the firewall permits, and refuses the others."""

    def __init__(self, firewall: Firewall, namespace: Namespace, threads: SocketThreads) -> None:
        self._firewall, self._namespace, self._threads = firewall, namespace, threads
        #: Recent SYNs, to detect retransmissions while the destination is slow to respond.
        self._syns: dict[tuple[bytes, bytes], None] = {}
        self._flows: dict[tuple[object, ...], socket.socket] = {}
        self._flows_lock = threading.Lock()

    def route_packet(self, data: bytes) -> None:
        """Handle one captured packet without blocking on the destination."""
        if not (packet := packets.parse_packet(data)):
            return
        if packet.is_reset:
            # Only Linux has a fast way to check whether the host listens on the port.
            is_unknown = self._firewall.is_remote or sys.platform != "linux"
            if is_unknown or is_host_listening(packet.source_port):
                self._firewall.report_refusal(packet.source, packet.source_port)
        elif packet.protocol == packets.TCP:
            self._route_syn(packet)
        elif packet.port == dns.PORT:
            self._start_thread(self._resolve_query, packet)
        else:
            self._route_datagram(packet)

    def _route_syn(self, syn: Packet) -> None:
        address = self._firewall.resolve_alias(syn.destination)
        is_new = (key := (syn.destination.packed, syn.body[:8])) not in self._syns
        self._syns[key] = None
        if len(self._syns) > _MAX_TRACKED_SYNS:
            del self._syns[next(iter(self._syns))]
        if not self._firewall.is_permitted(address, syn.port):
            if is_new:
                self._firewall.report_refusal(address, syn.port)
            icmp_code = packets.CLOSED_PORT if is_local_address(address) else packets.NO_NETWORK
            self._namespace.inject_packet(syn.build_refusal(icmp_code))
        elif is_new:
            self._start_thread(self._open_connection, syn)

    def _open_connection(self, syn: Packet) -> None:
        address = self._firewall.resolve_alias(syn.destination)
        try:
            outside = socket.socket(get_family(address))
            with self._threads.track_socket(outside, close_on_error=True):
                outside.settimeout(None)
                outside.connect((str(address), syn.port))
                outside.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
                self._namespace.relay_connection(syn, outside)
        except OSError as error:
            self._namespace.inject_packet(
                syn.build_refusal(_ICMP_CODES.get(error.errno or 0, packets.NO_HOST))
            )

    def _resolve_query(self, query: Packet) -> None:
        if reply := self._firewall.resolve_query(query.payload, has_ipv6=False):
            self._namespace.inject_packet(query.build_reply(reply))

    def _route_datagram(self, packet: Packet) -> None:
        address = self._firewall.resolve_alias(packet.destination)
        key = (packet.source, packet.source_port, address, packet.port)
        try:
            with self._flows_lock:
                if key not in self._flows:
                    if not self._firewall.is_permitted(address, packet.port, datagram=True):
                        self._firewall.report_refusal(address, packet.port)
                        raise PermissionError
                    self._flows[key] = flow = socket.socket(get_family(address), socket.SOCK_DGRAM)
                    flow.settimeout(_IDLE_SECONDS)
                    with suppress(OSError):  # sending then fails
                        flow.connect((str(address), packet.port))
                    self._start_thread(self._relay_replies, packet, key)
                self._flows[key].send(packet.payload)
        except OSError:
            self._namespace.inject_packet(packet.build_refusal(packets.CLOSED_PORT))

    def _relay_replies(self, request: Packet, key: tuple[object, ...]) -> None:
        flow = self._flows[key]
        try:
            with self._threads.track_socket(flow):
                while (payload := flow.recv(65507)) or not self._threads.is_stopped:
                    self._namespace.inject_packet(request.build_reply(payload))
        except ConnectionRefusedError:
            self._namespace.inject_packet(request.build_refusal(packets.CLOSED_PORT))
        finally:
            with self._flows_lock:
                self._flows.pop(key).close()

    def _start_thread(
        self, function: Callable[..., None], packet: Packet, *arguments: object
    ) -> None:
        if not self._threads.start(function, packet, *arguments):
            self._namespace.inject_packet(packet.build_refusal(packets.NO_HOST))
