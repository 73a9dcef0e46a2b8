"""Parses the IPv4 packets from `kernel.capture`, and builds responses to them."""

import struct
from ipaddress import IPv4Address
from typing import NamedTuple

TCP, UDP = 6, 17
_ICMP, _UNREACHABLE = 1, 3
#: ICMP unreachable codes. The client gets ENETUNREACH, EHOSTUNREACH or ECONNREFUSED.
NO_NETWORK, NO_HOST, CLOSED_PORT = 0, 1, 3
_TCP_HEADER, _UDP_HEADER, _RESET = 20, 8, 0x04


class Packet(NamedTuple):
    """A TCP or UDP packet."""

    protocol: int
    source: IPv4Address
    source_port: int
    destination: IPv4Address
    port: int
    #: The IP header, and what follows it.
    header: bytes
    body: bytes

    @property
    def is_reset(self) -> bool:
        return self.protocol == TCP and bool(self.body[13] & _RESET)

    @property
    def payload(self) -> bytes:
        """The payload of a UDP datagram."""
        return self.body[_UDP_HEADER:]

    @property
    def endpoints(self) -> tuple[tuple[str, int], tuple[str, int]]:
        """The client and server addresses."""
        return (str(self.source), self.source_port), (str(self.destination), self.port)

    def build_refusal(self, icmp_code: int) -> bytes:
        rest = bytes(4) + self.header + self.body[:8]
        type_and_code = bytes([_UNREACHABLE, icmp_code])
        return self._build_response(
            _ICMP, type_and_code + _compute_checksum(type_and_code + rest) + rest
        )

    def build_reply(self, payload: bytes) -> bytes:
        """Return a UDP reply to this datagram."""
        header = struct.pack("!4H", self.port, self.source_port, _UDP_HEADER + len(payload), 0)
        return self._build_response(UDP, header + payload)

    def _build_response(self, protocol: int, body: bytes) -> bytes:
        """Return a packet to the sender. The kernel fills in the length and checksum."""
        header = struct.pack("!B7xBB2x", 0x45, 64, protocol)
        return header + self.destination.packed + self.source.packed + body


def parse_packet(data: bytes) -> Packet | None:
    """Return None if `data` is malformed. A bare TCP header is treated as loopback traffic."""
    if len(data) == _TCP_HEADER:
        data = struct.pack("!B8xB2x", 0x45, TCP) + 2 * bytes([127, 0, 0, 1]) + data
    start = (data[0] & 0xF) * 4 if data else 0
    min_length = {TCP: _TCP_HEADER, UDP: _UDP_HEADER}.get(data[9]) if len(data) > start >= 20 else 0
    if not min_length or len(data) < start + min_length:
        return None
    source_port, port = struct.unpack_from("!HH", data, start)
    source, destination = IPv4Address(data[12:16]), IPv4Address(data[16:20])
    return Packet(data[9], source, source_port, destination, port, data[:start], data[start:])


def _compute_checksum(data: bytes) -> bytes:
    return (-int.from_bytes(data + bytes(len(data) % 2)) % 0xFFFF).to_bytes(2)
