"""Maps the ports that a sandbox requests to real ports of the loopback that it shares.

A port is mapped to itself unless the host or another sandbox uses it. Supervisors reserve real
ports from each other with abstract Unix socket names, which the kernel assigns atomically and
releases when their process ends. `bind` alone would not do: with SO_REUSEADDR, it succeeds for
every sandbox until one of them listens.
"""

import _socket
import errno
import itertools
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from pytest_sandbox.kernel import socket_table

#: (port, True for UDP).
Endpoint = tuple[int, bool]
FIRST_UNPRIVILEGED_PORT = 1024
#: Limits the supervisor's descriptors. The oldest name of each kind is released first.
_MAX_NAMES = 256


class PortMap:
    """The real port of each port that one sandbox has requested."""

    def __init__(self) -> None:
        self._real_ports: dict[Endpoint, int] = {}
        #: The inverse of `_real_ports`. Neither holds a port that is mapped to itself.
        self._requested_ports: dict[Endpoint, int] = {}
        self._reserved: set[Endpoint] = set()
        self._bound: set[Endpoint] = set()
        self._reservations: deque[_socket.socket] = deque()
        self._labels: deque[_socket.socket] = deque()
        #: The `is_datagram` values of the protocols that have a remapped port.
        self.remapped_protocols: set[bool] = set()

    def get_real_port(self, port: int, is_datagram: bool) -> int:
        return self._real_ports.get((port, is_datagram), port)

    def get_requested_port(self, real_port: int, is_datagram: bool) -> int:
        return self._requested_ports.get((real_port, is_datagram), real_port)

    def was_bound(self, real_port: int, is_datagram: bool) -> bool:
        return (real_port, is_datagram) in self._bound

    def record_bind(self, real_port: int, is_datagram: bool) -> None:
        self._bound.add((real_port, is_datagram))

    def label_socket(self, inode: int) -> None:
        """Make `socket_table.is_sandbox_socket(inode)` true in every process of the host."""
        _hold_name(socket_table.format_label(inode), self._labels)

    def reserve_port(self, real_port: int, is_datagram: bool) -> bool:
        """Return False if another sandbox has reserved `real_port`."""
        endpoint = real_port, is_datagram
        if endpoint not in self._reserved and endpoint not in self._bound:
            name = b"\0pytest-sandbox/%b/%d" % (b"udp" if is_datagram else b"tcp", real_port)
            if not _hold_name(name, self._reservations):
                return False
            self._reserved.add(endpoint)
        return True

    def remap_port(self, port: int, is_datagram: bool, is_free: Callable[[int], bool]) -> int:
        """Map `port` to a newly reserved real port for which `is_free` is true, and return that.

        Ports outside the ephemeral range come first, since the kernel never assigns those.
        """
        low, high = _read_ephemeral_range()
        for real_port in itertools.chain(
            range(65535, high, -1),
            range(low - 1, FIRST_UNPRIVILEGED_PORT - 1, -1),
            range(high, low - 1, -1),
        ):
            endpoint = real_port, is_datagram
            is_used = endpoint in self._reserved or endpoint in self._bound
            if not is_used and self.reserve_port(*endpoint) and is_free(real_port):
                self._real_ports[port, is_datagram] = real_port
                self._requested_ports[endpoint] = port
                self.remapped_protocols.add(is_datagram)
                return real_port
        raise OSError(errno.EADDRINUSE, "no real port is free")


def _hold_name(name: bytes, holders: deque[_socket.socket]) -> bool:
    """Add a socket with the abstract `name` to `holders`. Return False if the name is in use."""
    holder = _socket.socket(_socket.AF_UNIX, _socket.SOCK_DGRAM)
    try:
        holder.bind(name)
    except OSError as error:
        holder.close()
        if error.errno != errno.EADDRINUSE:
            raise
        return False
    holders.append(holder)
    if len(holders) > _MAX_NAMES:
        holders.popleft().close()
    return True


def _read_ephemeral_range() -> tuple[int, int]:
    with suppress(OSError), open("/proc/sys/net/ipv4/ip_local_port_range", "rb") as file:
        low, high = map(int, file.read().split())
        return low, high
    return 32768, 60999
