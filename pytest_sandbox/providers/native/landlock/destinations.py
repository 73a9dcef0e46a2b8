"""Classifies socket addresses: in the sandbox, allowed by the firewall, or refused."""

import _socket
import errno
import os
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from pytest_sandbox.kernel import linux, socket_table
from pytest_sandbox.network import dns, resolver_files
from pytest_sandbox.network.addresses import Address, is_local_address, parse_address
from pytest_sandbox.providers.native.landlock.port_map import FIRST_UNPRIVILEGED_PORT, PortMap
from pytest_sandbox.providers.native.landlock.socket_copies import SocketCopies, SocketCopy
from pytest_sandbox.providers.native.launcher.process_tree import resolve_for_process

#: Address family -> (minimum sockaddr length, slice that holds the IP address).
_LAYOUTS = {_socket.AF_INET: (16, slice(4, 8)), _socket.AF_INET6: (24, slice(8, 24))}
_LOOPBACK = {4: parse_address("127.0.0.1"), 6: parse_address("::1")}
#: The owners of a socket.
_THIS_SANDBOX, _OTHER_SANDBOX, _HOST = range(3)


def parse_family(name: bytes) -> int:
    return int.from_bytes(name[:2], sys.byteorder)


def find_tcp_name(inode: int, is_peer: bool) -> bytes:
    """Return the local or remote sockaddr of a TCP socket without a descriptor for it, or b""."""
    if not (endpoint := socket_table.find_tcp_endpoint(inode, is_peer=is_peer)):
        return b""
    packed, port = endpoint
    family, size = (_socket.AF_INET, 16) if len(packed) == 4 else (_socket.AF_INET6, 28)
    empty = family.to_bytes(2, sys.byteorder).ljust(size, b"\0")
    return _build_sockaddr(empty, parse_address(packed), port)


class Destinations:
    """Translates the address requested by the sandbox into the one the supervisor uses."""

    def __init__(
        self,
        copies: SocketCopies,
        host: _socket.socket,
        host_ports: tuple[int, ...],
        writable: tuple[str, ...],
    ) -> None:
        """`host` is connected to `providers.native.network.supervisor_queries`."""
        self._copies, self._host, self._writable = copies, host, writable
        self._host_ports = host_ports
        self.ports = PortMap()

    @contextmanager
    def resolve_destination(self, copy: SocketCopy, name: bytes, pid: int) -> Iterator[bytes]:
        if copy.socket.family != _socket.AF_UNIX:
            yield self._resolve_ip_destination(copy, name)
            return
        if copy.is_datagram:  # our copy of a closed socket would still receive
            self._copies.release_closed_datagrams()
        if parse_family(name) != _socket.AF_UNIX or len(name) < 3:
            raise OSError(errno.EINVAL, "not a unix address")
        elif name[2] == 0:
            self._check_abstract(name[3:])
            yield name
        else:  # use a descriptor, so that the path cannot be swapped after the check
            path = os.path.join(b"/proc/%d/cwd" % pid, name[2:].partition(b"\0")[0])
            opened = os.open(resolve_for_process(pid, path), os.O_PATH)
            try:
                link = f"/proc/self/fd/{opened}"
                if not stat.S_ISSOCK(os.fstat(opened).st_mode):
                    raise OSError(errno.ECONNREFUSED, "not a socket")
                if not f"{os.readlink(link)}/".startswith(self._writable):
                    raise OSError(errno.EACCES, "outside the sandbox")
                yield name[:2] + link.encode() + b"\0"
            finally:
                os.close(opened)

    def bind_socket(self, copy: SocketCopy, name: bytes) -> None:
        """Bind to the real port for `name`. For TCP, the host's own addresses map to loopback."""
        (address, port), datagram = _parse_sockaddr(name), copy.is_datagram
        is_special = address.is_loopback or address.is_unspecified or address.is_multicast
        if not (datagram or is_special) and is_local_address(address):
            address = _LOOPBACK[address.version]
        real_port = port and self._choose_port(port, datagram)
        if real_port != port and port < FIRST_UNPRIVILEGED_PORT:
            _check_privilege(copy, _build_sockaddr(name, address, port))
        while not self._try_bind(copy, _build_sockaddr(name, address, real_port)):
            if self._copies.release_closed([*self._copies.held]):  # a copy may have had the port
                continue
            if (
                not port
                or self._is_pinned(real_port, datagram)
                or self.ports.was_bound(real_port, datagram)
            ):
                raise OSError(errno.EADDRINUSE, "the port is in use")
            real_port = self._remap_port(port, datagram)
        self.ports.record_bind(copy.socket.getsockname()[1], datagram)
        if port:
            self.ports.label_socket(copy.inode)

    def restore_address(self, name: bytes, inode: int, datagram: bool) -> bytes:
        """Return the sockaddr that the sandbox expects on socket `inode` for the real `name`."""
        address, port = _parse_sockaddr(name)
        if redirected := self._copies.redirected.get(inode, {}).get((str(address), port)):
            return redirected
        requested_port = self.ports.get_requested_port(port, datagram)
        if requested_port != port and is_local_address(address):
            return name[:2] + requested_port.to_bytes(2) + name[4:]
        return name

    def has_server(self, port: int) -> bool:
        """Return True if the sandbox listens on the TCP `port`."""
        return self._has_own_receiver(self.ports.get_real_port(port, False), False)

    def _try_bind(self, copy: SocketCopy, name: bytes) -> bool:
        """Bind `copy` to the real `name`. Return False if that address is in use."""
        address, port = _parse_sockaddr(name)
        # Options such as SO_REUSEPORT must not let a test receive the host's traffic.
        if port and _has_port_reuse(copy):
            for other, inode in self._list_receivers(port, copy.is_datagram):
                overlaps = _can_receive(other, address) or address.is_unspecified
                if overlaps and inode not in self._copies.servers:
                    return False
        try:
            linux.call_libc("bind", copy.socket.fileno(), name, len(name))
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
            return False
        return True

    def _choose_port(self, port: int, datagram: bool) -> int:
        """Return the real port for `port`, remapping it if it is in use outside the sandbox."""
        real_port = self.ports.get_real_port(port, datagram)
        if self.ports.get_requested_port(real_port, datagram) == port and (
            self._is_pinned(real_port, datagram)
            or (
                not self._list_receivers(real_port, datagram)
                and self.ports.reserve_port(real_port, datagram)
            )
        ):
            return real_port
        return self._remap_port(port, datagram)

    def _is_pinned(self, real_port: int, datagram: bool) -> bool:
        """Return True if the sandbox can already reach a server on `real_port`."""
        is_granted = not datagram and real_port in self._host_ports
        return is_granted or self._has_own_receiver(real_port, datagram)

    def _remap_port(self, port: int, datagram: bool) -> int:
        def is_free(real_port: int) -> bool:
            return not (real_port in self._host_ports or self._list_receivers(real_port, datagram))

        return self.ports.remap_port(port, datagram, is_free)

    def _has_own_receiver(self, real_port: int, datagram: bool) -> bool:
        receivers = self._list_receivers(real_port, datagram)
        return any(inode in self._copies.servers for _, inode in receivers)

    def _find_owners(
        self, address: Address, target: Address, real_port: int, datagram: bool
    ) -> set[int]:
        """Return the owners of the sockets that `address` or its substitute `target` reaches."""
        receivers = self._list_receivers(real_port, datagram) if real_port else []
        owners = set()
        for bound, inode in receivers if receivers and is_local_address(address) else ():
            if inode in self._copies.servers:
                if _can_receive(bound, target):
                    owners.add(_THIS_SANDBOX)
            elif _can_receive(bound, address) or _can_receive(bound, target):
                owners.add(_OTHER_SANDBOX if socket_table.is_sandbox_socket(inode) else _HOST)
        return owners

    def _resolve_ip_destination(self, copy: SocketCopy, name: bytes) -> bytes:
        (address, port), datagram = _parse_sockaddr(name), copy.is_datagram
        loopback = _LOOPBACK[address.version]
        address = loopback if address.is_unspecified else address
        target = address if datagram or address.is_loopback else loopback
        # A nameserver on loopback may be a NAT rule and no socket, as Docker's is.
        is_lookup = port == dns.PORT and str(address) in resolver_files.read_nameservers()
        for real_port in dict.fromkeys((self.ports.get_real_port(port, datagram), port)):
            owners = self._find_owners(address, target, real_port, datagram)
            if owners == {_THIS_SANDBOX} and not is_lookup:
                return _build_sockaddr(name, target, real_port)
        if datagram and address.is_loopback and not is_lookup and _HOST not in owners:
            # The sandbox may bind the port after this socket has connected to it.
            real_port = port and self._choose_port(port, datagram)
            if self._find_owners(address, target, real_port, datagram) <= {_THIS_SANDBOX}:
                return _build_sockaddr(name, target, real_port)
        self._host.send(f"{address} {port} {datagram:d} {_HOST in owners:d}".encode())
        verdict = self._host.recv(16)
        if verdict == b"yes":
            return _build_sockaddr(name, address, port)
        if verdict.isdigit():  # the port on which the host answers DNS queries
            self._copies.record_redirect(copy, (str(loopback), int(verdict)), name)
            return _build_sockaddr(name, loopback, int(verdict))
        if datagram or not is_local_address(address):
            raise OSError(errno.ENETUNREACH, "outside the sandbox")
        # Nothing listens on port 0, so this fails exactly as a closed port does.
        return _build_sockaddr(name, loopback, 0)

    def _list_receivers(self, port: int, datagram: bool) -> list[tuple[Address, int]]:
        receivers = socket_table.list_receivers(port, datagram=datagram)
        if self._copies.release_closed(inode for _, inode in receivers):
            receivers = socket_table.list_receivers(port, datagram=datagram)
        return [(parse_address(address), inode) for address, inode in receivers]

    def _check_abstract(self, name: bytes) -> None:
        """Require all sockets with this name to be the sandbox's; /proc/net/unix shows NUL as @."""
        with open("/proc/net/unix", "rb") as table:
            rows = [line.rstrip(b"\n").split(None, 7) for line in table]
        displayed, connected = [b"@" + name.replace(b"\0", b"@")], b"03"
        matches = [row for row in rows if row[7:] == displayed and row[6].isdigit()]
        # A connection that was accepted shows its listener's name.
        matches = [
            row for row in matches if row[5] != connected or int(row[4], 16) == _socket.SOCK_DGRAM
        ]
        inodes = {int(row[6]) for row in matches} - {0}
        if not inodes or not inodes <= self._copies.servers:
            raise OSError(errno.ECONNREFUSED, "outside the sandbox")


def _parse_sockaddr(name: bytes) -> tuple[Address, int]:
    if parse_family(name) not in _LAYOUTS:
        raise OSError(errno.EAFNOSUPPORT, "not an IP address")
    min_length, ip_slice = _LAYOUTS[parse_family(name)]
    if len(name) < min_length:
        raise OSError(errno.EINVAL, "too short")
    return parse_address(name[ip_slice]), int.from_bytes(name[2:4])


def _build_sockaddr(name: bytes, address: Address, port: int) -> bytes:
    """Return a copy of the sockaddr `name` with `address` and `port`."""
    result, ip_slice = bytearray(name), _LAYOUTS[parse_family(name)][1]
    mapped = (bytes(10) + b"\xff\xff" + address.packed)[ip_slice.start - ip_slice.stop :]
    result[2:4], result[ip_slice] = port.to_bytes(2), mapped
    return bytes(result)


def _can_receive(bound: Address, address: Address) -> bool:
    return bound == address or (bound.is_unspecified and bound.version == address.version)


def _check_privilege(copy: SocketCopy, name: bytes) -> None:
    """Raise PermissionError if the user may not bind the port in `name`, even if it is free."""
    probe = _socket.socket(copy.socket.family, copy.socket.type)
    try:
        linux.call_libc("bind", probe.fileno(), name, len(name))
    except OSError as error:
        if error.errno == errno.EACCES:
            raise
    finally:
        probe.close()


def _has_port_reuse(copy: SocketCopy) -> bool:
    options = [_socket.SO_REUSEPORT, *[_socket.SO_REUSEADDR] * copy.is_datagram]
    return any(copy.socket.getsockopt(_socket.SOL_SOCKET, option) for option in options)
