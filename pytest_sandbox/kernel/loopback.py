"""Configures a private loopback device. This module is sent to containers as source."""

import _socket
import os
import sys
from collections.abc import Iterable

from pytest_sandbox.kernel.linux import pack_words

LOOPBACK_ADDRESSES = ("127.0.0.1", "::1")
_NEW_LINK, _NEW_ADDRESS, _NEW_ROUTE, _NEW_RULE, _LOOPBACK, _UP = 16, 20, 24, 32, 1, 1


def enable_device() -> None:
    _send_request(_NEW_LINK, pack_words(0, _LOOPBACK, _UP, _UP, size=4), "bringing up loopback")


def add_route(host: str = "", *, only_tcp: bool = False) -> None:
    """Add the route `HOST dev lo src 127.0.0.1`, or the default route. No address is assigned."""
    table, static, link_scope, unicast = 100 if only_tcp else 254, 4, 253, 1
    if only_tcp:
        look_up, protocol = 1, 22
        rule = bytes([_socket.AF_INET, 0, 0, 0, table, 0, 0, look_up]) + bytes(4)
        rule += _pack_attribute(protocol, bytes([_socket.IPPROTO_TCP]))
        _send_request(_NEW_RULE, rule, "adding a rule", create_or_replace=0x400)
    header = bytes([_socket.AF_INET, 32 * bool(host), 0, 0, table, static, link_scope, unicast])
    destination, device, source = 1, 4, 7
    body = header + bytes(4) + _pack_attribute(destination, _socket.inet_aton(host or "0"))
    body += _pack_attribute(device, pack_words(_LOOPBACK, size=4))
    body += _pack_attribute(source, _socket.inet_aton(LOOPBACK_ADDRESSES[0]))
    _send_request(_NEW_ROUTE, body, "adding a route", create_or_replace=0x500)


def list_addresses(ports: Iterable[int]) -> list[tuple[str, int]]:
    """Return the addresses on which a client of localhost may look for each of `ports`."""
    return [(host, port) for port in sorted(set(ports)) for host in LOOPBACK_ADDRESSES]


def open_listeners(addresses: list[tuple[str, int]]) -> list[int]:
    """Return a listening descriptor per address, in order, omitting IPv6 ones that fail."""
    listeners = []
    for host, port in addresses:
        family = _socket.AF_INET6 if ":" in host else _socket.AF_INET
        try:
            if host not in LOOPBACK_ADDRESSES:
                _add_address(family, host)
            listener = _socket.socket(family)
            listener.bind((host, port))
        except OSError as error:
            if family == _socket.AF_INET6:  # the machine has no IPv6
                continue
            raise OSError(f"listening on {host}:{port}: {error.strerror}") from None
        listener.listen(_socket.SOMAXCONN)
        listeners.append(listener.detach())
    return listeners


def _add_address(family: int, host: str) -> None:
    packed = _socket.inet_pton(family, host)
    skip_duplicate_check, local_address = 2, 2
    header = bytes([family, 8 * len(packed), skip_duplicate_check, 0]) + pack_words(
        _LOOPBACK, size=4
    )
    attribute = _pack_attribute(local_address, packed)
    _send_request(_NEW_ADDRESS, header + attribute, "adding an address", create_or_replace=0x500)


def _pack_attribute(kind: int, data: bytes) -> bytes:
    return pack_words(4 + len(data), kind, size=2) + data + bytes(-len(data) % 4)


def _send_request(kind: int, body: bytes, operation: str, create_or_replace: int = 0) -> None:
    flags = 5 | create_or_replace  # NLM_F_REQUEST | NLM_F_ACK
    kernel = _socket.socket(_socket.AF_NETLINK, _socket.SOCK_RAW)
    kernel.send(
        pack_words(16 + len(body), size=4) + pack_words(kind, flags, size=2) + bytes(8) + body
    )
    error = -int.from_bytes(kernel.recv(4096)[16:20], sys.byteorder, signed=True)
    kernel.close()
    if error:
        raise OSError(error, f"{operation}: {os.strerror(error)}")
