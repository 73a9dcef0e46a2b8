"""Captures outbound packets in a network namespace that has only a loopback device.

The default route points to loopback, where raw sockets receive a packet and the kernel ignores it.
A connection therefore stays pending until it is refused with an ICMP error, or accepted here under
its destination address. This module is sent to containers as source.
"""

from __future__ import annotations

import _socket

from pytest_sandbox.kernel.loopback import add_route
from pytest_sandbox.kernel.packet_filter import (
    BYTE,
    INNER_BYTE,
    INNER_HALF,
    INNER_WORD,
    SKIP_IP_HEADER,
    WORD,
    BpfCondition,
    BpfInstruction,
    accept_if,
    attach_filter,
)

#: net_bind_service and net_raw, which `accept_connection` requires.
CAPABILITIES = 1 << 10 | 1 << 13
MAX_PACKET_BYTES = 1 << 16
_SYN, _RESET_AND_ACK, _DNS = 0x02, 0x14, 53
_SOURCE, _DESTINATION, _SEQUENCE, _FLAGS = 12, 16, 4, 13
_TRANSPARENT = 19
_HANDSHAKE_SECONDS = 5


def start(nameservers: list[str], reaches_outside: bool) -> list[_socket.socket]:
    """Return raw sockets to read, followed by UDP sockets that must stay open.

    The raw sockets receive outbound SYNs and datagrams, DNS queries, and resets from closed
    loopback ports (without the IP header for IPv6). The first also serves `inject_packet`.
    """
    outbound: BpfCondition = (BYTE, _DESTINATION, 127, False)
    reset = (INNER_BYTE, _FLAGS, _RESET_AND_ACK, True), (INNER_WORD, _SEQUENCE, 0, True)
    tcp = accept_if(outbound, (INNER_BYTE, _FLAGS, _SYN, True))
    tcp += accept_if((BYTE, _SOURCE, 127, True), *reset)
    udp, sockets = accept_if(outbound), []
    for server in {address for address in nameservers if address.startswith("127.")}:
        sockets.append(_socket.socket(_socket.AF_INET, _socket.SOCK_DGRAM))
        sockets[-1].setsockopt(_socket.SOL_SOCKET, _socket.SO_REUSEADDR, 1)
        attach_filter(sockets[-1], [])
        sockets[-1].bind((server, _DNS))  # or the kernel would reject the query first
        number = int.from_bytes(_socket.inet_aton(server), "big")
        udp += accept_if((WORD, _DESTINATION, number, True), (INNER_HALF, 2, _DNS, True))
    sockets[:0] = (
        _open_raw_socket(_socket.AF_INET, _socket.IPPROTO_TCP, [SKIP_IP_HEADER, *tcp]),
        _open_raw_socket(_socket.AF_INET, _socket.IPPROTO_UDP, [SKIP_IP_HEADER, *udp]),
    )
    sockets[0].setsockopt(_socket.IPPROTO_IP, _socket.IP_HDRINCL, 1)
    try:  # noqa: SIM105
        sockets.append(_open_raw_socket(_socket.AF_INET6, _socket.IPPROTO_TCP, accept_if(*reset)))
    except OSError:  # the machine has no IPv6
        pass
    # Programs connect a UDP socket to detect a network, so without one that must fail.
    add_route(only_tcp=not reaches_outside)
    for server in nameservers:
        if _is_outside_ipv4(server):
            add_route(server)
    return sockets


def inject_packet(raw: _socket.socket, packet: bytes) -> None:
    try:  # noqa: SIM105
        raw.sendto(packet, ("127.0.0.1", 0))
    except OSError:  # the sandbox has stopped
        pass


def accept_connection(
    sock: _socket.socket, client: tuple[str, int], server: tuple[str, int]
) -> None:
    """Make `sock`, a new socket in the namespace, the peer of a pending connection.

    This binds to `server` and connects to `client` (a TCP simultaneous open), and fails if the
    client has aborted.
    """
    sock.setsockopt(_socket.IPPROTO_IP, _TRANSPARENT, 1)
    sock.setsockopt(_socket.SOL_SOCKET, _socket.SO_REUSEADDR, 1)
    sock.setsockopt(_socket.IPPROTO_TCP, _socket.TCP_NODELAY, 1)
    sock.bind(server)
    sock.settimeout(_HANDSHAKE_SECONDS)
    sock.connect(client)
    sock.settimeout(None)


def _is_outside_ipv4(server: str) -> bool:
    return server.replace(".", "").isdigit() and not server.startswith(("127.", "0."))


def _open_raw_socket(
    family: int, protocol: int, instructions: list[BpfInstruction]
) -> _socket.socket:
    raw = _socket.socket(family, _socket.SOCK_RAW, protocol)
    raw.setsockopt(_socket.SOL_SOCKET, _socket.SO_RCVBUF, 4 << 20)
    attach_filter(raw, instructions)
    return raw
