"""The kernel's table of the sockets that receive on a port, by way of sock_diag or /proc."""

import _socket
import errno
import os
import struct
import sys
from collections.abc import Iterator

_SOCK_DIAG, _BY_FAMILY, _DUMP, _ERROR, _DONE = 4, 20, 0x301, 2, 3
_LISTENING, _ANY_STATE = 1 << 10, 0xFFFF
_ATTRIBUTES_START = 88
_IPV6_ONLY = struct.pack("HHB", 5, 11, 1)


def list_receivers(port: int, *, datagram: bool = False) -> list[tuple[bytes, int]]:
    """Return (address, inode) of each TCP listener or UDP socket on `port` in this namespace.

    A dual-stack IPv6 socket is listed under both wildcard addresses.
    """
    try:
        return _query_sock_diag(port, datagram)
    except OSError as error:  # Debian builds it as modules, which may not be loadable
        if error.errno not in (errno.ENOENT, errno.EPROTONOSUPPORT):
            raise
    return [*_read_proc_tables(port, datagram)]


def find_tcp_endpoint(inode: int, *, is_peer: bool) -> tuple[bytes, int] | None:
    """Return the local or the remote (address, port) of the TCP socket `inode`, if it has one."""
    for _, local, remote, _, *fields in _iter_proc_rows("tcp"):
        if int(fields[5]) == inode:
            return _parse_proc_endpoint(remote if is_peer else local)
    return None


def format_label(inode: int) -> bytes:
    """Return the abstract name that a Landlock supervisor holds for its sandbox's socket."""
    return b"\0pytest-sandbox/socket/%d" % inode


def is_sandbox_socket(inode: int) -> bool:
    """Return True if `inode` is labelled as a sandbox's. This must not be used to grant access."""
    probe = _socket.socket(_socket.AF_UNIX, _socket.SOCK_DGRAM)
    try:
        return not probe.connect_ex(format_label(inode))
    finally:
        probe.close()


def _read_proc_tables(port: int, datagram: bool) -> Iterator[tuple[bytes, int]]:
    """Yield the receivers from /proc, which is slower and does not show dual-stack sockets."""
    rows = _iter_proc_rows("udp") if datagram else _iter_proc_rows("tcp", only_listeners=True)
    for _, local, _, _, *fields in rows:
        address, local_port = _parse_proc_endpoint(local)
        if local_port == port:
            yield address, int(fields[5])
            if address == bytes(16):
                yield bytes(4), int(fields[5])


def _iter_proc_rows(protocol: str, *, only_listeners: bool = False) -> Iterator[list[str]]:
    for path in filter(os.path.exists, (f"/proc/net/{protocol}", f"/proc/net/{protocol}6")):
        with open(path, encoding="ascii") as table:
            next(table)
            for row in map(str.split, table):
                if only_listeners and row[3] != "0A":  # listeners come first
                    break
                yield row


def _parse_proc_endpoint(text: str) -> tuple[bytes, int]:
    host, _, port = text.partition(":")
    words = (int(host[start : start + 8], 16) for start in range(0, len(host), 8))
    return b"".join(word.to_bytes(4, sys.byteorder) for word in words), int(port, 16)


def _query_sock_diag(port: int, datagram: bool) -> list[tuple[bytes, int]]:
    protocol = _socket.IPPROTO_UDP if datagram else _socket.IPPROTO_TCP
    states = _ANY_STATE if datagram else _LISTENING
    found = []
    kernel = _socket.socket(_socket.AF_NETLINK, _socket.SOCK_RAW, _SOCK_DIAG)
    try:
        for family, size in ((_socket.AF_INET, 4), (_socket.AF_INET6, 16)):
            request = struct.pack("BBxxI", family, protocol, states) + port.to_bytes(2) + bytes(46)
            kernel.send(struct.pack("IHH8x", 16 + len(request), _BY_FAMILY, _DUMP) + request)
            for row in _read_rows(kernel):
                address, (inode,) = row[24 : 24 + size], struct.unpack_from("I", row, 84)
                found.append((address, inode))
                if address == bytes(16) and _IPV6_ONLY not in row[_ATTRIBUTES_START:]:
                    found.append((bytes(4), inode))
    finally:
        kernel.close()
    return found


def _read_rows(kernel: _socket.socket) -> Iterator[bytes]:
    while True:
        data = kernel.recv(1 << 15)
        while data:
            length, kind, status = struct.unpack_from("IH10xi", data)
            if kind in (_ERROR, _DONE):
                if status < 0:
                    raise OSError(-status, f"listing sockets: {os.strerror(-status)}")
                return
            yield data[:length]
            data = data[(length + 3) & ~3 :]
