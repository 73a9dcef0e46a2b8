"""Classifies IP addresses relative to the current machine."""

import _socket
from contextlib import closing, suppress
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

Address = IPv4Address | IPv6Address

#: Where clouds serve metadata: link-local, then Alibaba's, Azure's and Oracle's addresses, then
#: AWS's, Oracle's and Google's on IPv6.
_METADATA = "169.254.0.0/16 100.100.100.200 168.63.129.16 192.0.0.192"
_METADATA += " fd00:ec2::/32 fd00:c1::a9fe:a9fe fd20:ce::254"
_METADATA_NETWORKS = [*map(ip_network, _METADATA.split())]
#: Reserved for documentation, so no machine has them.
_UNASSIGNED: dict[int, Address] = {
    4: IPv4Address("203.0.113.254"),
    6: IPv6Address("2001:db8:ffff::fffe"),
}


def parse_address(address: str | bytes) -> Address:
    """Parse `address`, converting an IPv4-mapped IPv6 address to IPv4."""
    parsed = ip_address(address)
    return getattr(parsed, "ipv4_mapped", None) or parsed


def try_parse_address(host: str) -> Address | None:
    with suppress(ValueError):
        return parse_address(host)
    return None


def get_family(address: Address) -> int:
    return _socket.AF_INET if address.version == 4 else _socket.AF_INET6


def is_metadata_address(address: Address) -> bool:
    return any(address in network for network in _METADATA_NETWORKS)


def is_link_local(address: Address) -> bool:
    return address.is_link_local or is_metadata_address(address)


def is_local_address(address: Address) -> bool:
    """Return True if a packet to `address` can reach this machine. Sends no packets."""
    if address.is_loopback or address.is_unspecified or address.is_multicast:
        return True
    if not _can_bind(address):
        return False
    if not _can_bind(_UNASSIGNED[address.version]):
        return True
    # This machine allows binding any address, so check the source address of the route.
    with closing(_socket.socket(get_family(address), _socket.SOCK_DGRAM)) as probe:
        try:
            probe.connect((str(address), 9))
        except OSError as error:
            return isinstance(error, PermissionError)  # a broadcast address
        source = parse_address(probe.getsockname()[0])
    return source == address or address in _read_interface_addresses()


def _can_bind(address: Address) -> bool:
    with (
        suppress(OSError),
        closing(_socket.socket(get_family(address), _socket.SOCK_DGRAM)) as probe,
    ):
        probe.bind((str(address), 0))
        return True
    return False


def _read_interface_addresses() -> set[Address]:
    """Return Linux's local IPv4 addresses. Only the first per subnet is used as a source."""
    with suppress(OSError), open("/proc/net/fib_trie") as trie:
        words = trie.read().split()
        local = (
            index
            for index, word in enumerate(words)
            if word == "LOCAL" and words[index - 2] == "/32"
        )
        return {parse_address(words[index - 3]) for index in local if words[index - 4] == "|--"}
    return set()
