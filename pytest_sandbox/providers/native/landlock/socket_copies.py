"""The supervisor's duplicates of the sandbox's socket descriptors.

The supervisor borrows a descriptor per call where it can, but a default Docker container denies
pidfd_getfd. It then creates each socket itself, and holds a copy while the socket can still be
given a destination. A copy keeps a closed socket open, so copies are swept periodically.
"""

import _socket
import errno
import os
import stat
import time
from collections.abc import Iterable
from contextlib import suppress

from pytest_sandbox.providers.native.launcher import process_tree

_MIN_SWEEP_SECONDS = 0.03
_MAX_REDIRECTED = 10_000


class SocketCopy:
    """A duplicate of a sandbox socket, and its last known /proc/PID/fd path."""

    def __init__(self, socket: _socket.socket, pid: int, descriptor: int) -> None:
        self.socket = socket
        self.inode = os.fstat(socket.fileno()).st_ino
        self.fd_path = f"/proc/{pid}/fd/{descriptor}"
        self.was_missed = False
        #: Whether each send can name another destination.
        self.is_datagram = socket.type == _socket.SOCK_DGRAM and socket.family != _socket.AF_NETLINK

    def is_connected(self) -> bool:
        with suppress(OSError):
            self.socket.getpeername()
            return not self.is_datagram and self.socket.family != _socket.AF_NETLINK
        return False


class SocketCopies:
    """All held socket copies, by inode."""

    def __init__(self) -> None:
        self.held: dict[int, SocketCopy] = {}
        #: The inodes of the sandbox's sockets that other sockets can send or connect to.
        self.servers: set[int] = set()
        #: For recent sockets: inode -> {address actually used: address requested}.
        self.redirected: dict[int, dict[tuple[str, int], bytes]] = {}
        self._next_sweep = 0.0

    def hold_copy(self, copy: SocketCopy) -> None:
        if not self.held:
            self._next_sweep = time.monotonic() + _MIN_SWEEP_SECONDS
        self.held[copy.inode] = copy

    def record_redirect(self, copy: SocketCopy, used: tuple[str, int], requested: bytes) -> None:
        self.redirected.setdefault(copy.inode, {})[used] = requested
        if len(self.redirected) > _MAX_REDIRECTED:
            del self.redirected[next(iter(self.redirected))]

    def release_closed_datagrams(self) -> None:
        self.release_closed([copy.inode for copy in self.held.values() if copy.is_datagram])

    def release_copy(self, copy: SocketCopy) -> None:
        if self.held.pop(copy.inode, None):
            if copy.is_datagram:  # in case the sandbox only hid the socket, disable sending
                with suppress(OSError):
                    copy.socket.shutdown(_socket.SHUT_WR)
            copy.socket.close()

    def release_closed(self, inodes: Iterable[int]) -> bool:
        """Release those of `inodes` that the sandbox has closed. Return True if there were any."""
        closed = self._find_missing([self.held[inode] for inode in inodes if inode in self.held])
        for copy in closed:
            self.release_copy(copy)
        return bool(closed)

    def release_stale(self) -> float | None:
        """If due, release closed and connected sockets. Return the seconds to the next sweep."""
        if self.held and (began := time.monotonic()) >= self._next_sweep:
            for copy in [held for held in self.held.values() if held.is_connected()]:
                self.release_copy(copy)
            missing = set(self._find_missing(list(self.held.values())))
            for copy in list(self.held.values()):
                if copy in missing and copy.was_missed:  # after one miss it may be in transit
                    self.release_copy(copy)
                copy.was_missed = copy in missing
            self._next_sweep = began + max(_MIN_SWEEP_SECONDS, 50 * (time.monotonic() - began))
        return max(0, self._next_sweep - time.monotonic()) if self.held else None

    def _find_missing(self, copies: list[SocketCopy]) -> list[SocketCopy]:
        pending = {f"socket:[{candidate.inode}]": candidate for candidate in copies}
        pending = {
            name: candidate
            for name, candidate in pending.items()
            if _read_link(candidate.fd_path) != name
        }
        for pid in process_tree.list_descendant_pids() if pending else ():
            with suppress(OSError):
                for fd_path in (
                    f"/proc/{pid}/fd/{number}" for number in os.listdir(f"/proc/{pid}/fd")
                ):
                    if copy := pending.pop(_read_link(fd_path), None):
                        copy.fd_path = fd_path
        return list(pending.values())


def get_socket_inode(pid: int, descriptor: int) -> int:
    try:
        status = os.stat(f"/proc/{pid}/fd/{descriptor}")
    except FileNotFoundError:
        raise OSError(errno.EBADF, "not open") from None
    if not stat.S_ISSOCK(status.st_mode):
        raise OSError(errno.ENOTSOCK, "not a socket")
    return status.st_ino


def _read_link(link: str) -> str:
    try:
        return os.readlink(link)
    except OSError:
        return ""
