"""Creates, binds and connects the sandbox's sockets, and sends their datagrams.

While a call is being checked, another thread can change the address in memory or swap the socket
under the descriptor. The broker therefore performs the call itself, with its own copies of both. A
call proceeds only if it is harmless with any address and any socket available to the caller.
"""

import _socket
import errno
import os
import resource
import select
import struct
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress

from pytest_sandbox.kernel import linux, packet_filter
from pytest_sandbox.kernel.notifications import CallCoroutine, Notification
from pytest_sandbox.providers.native.landlock import messages
from pytest_sandbox.providers.native.landlock.destinations import (
    Destinations,
    find_tcp_name,
    parse_family,
)
from pytest_sandbox.providers.native.landlock.socket_copies import (
    SocketCopies,
    SocketCopy,
    get_socket_inode,
)

_KIND = 0xF
_PROTOCOLS = {_socket.SOCK_STREAM: _socket.IPPROTO_TCP, _socket.SOCK_DGRAM: _socket.IPPROTO_UDP}
_LOOPBACK_DEVICE = 772
_FROM_THIS_MACHINE = packet_filter.accept_if(
    (packet_filter.WORD, packet_filter.DEVICE_TYPE, _LOOPBACK_DEVICE, True)
)
#: Control messages that cannot reroute a packet: its class, lifetime, source and segment size.
_HARMLESS = {(0, 1), (0, 2), (0, 8), (41, 50), (41, 52), (41, 62), (41, 67), (17, 103)}
_FLAGS_ARGUMENT = {"sendmsg": 2, "recvmsg": 2}
_MAX_BATCH_SIZE = 1024
_LOOKUP_SECONDS = 2
_LINKS_OF_ONE_THREAD = 3


class Broker:
    """Handles the calls that `filter_rules.SOCKET_CALLS` names."""

    def __init__(
        self,
        host: _socket.socket,
        host_ports: tuple[int, ...],
        writable: tuple[str, ...],
        *,
        allow_external: bool,
        landlock_filters_sockets: bool,
    ) -> None:
        """`allow_external` admits datagrams from other machines.

        `landlock_filters_sockets` means that Landlock itself refuses every connection and datagram,
        except to the sandbox's unix sockets.
        """
        self.copies = SocketCopies()
        self.destinations = Destinations(self.copies, host, host_ports, writable)
        self._allow_external, self._landlock_filters_sockets = (
            allow_external,
            landlock_filters_sockets,
        )
        self._can_borrow: bool | None = None
        #: Threads whose send was allowed to proceed because the sandbox had no datagram socket.
        self._senders: set[int] = set()
        hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))

    def handle_call(self, call: Notification) -> CallCoroutine:
        self._senders.discard(call.pid)
        if call.name == "socketpair":
            return (yield from self._make_datagram_pair(call))
        if call.name == "socket":
            return (yield from self._create_socket(call))
        if call.name.startswith(("recv", "get")):
            return (yield from self._translate_result(call))
        with ExitStack() as stack:
            if call.name.startswith("send"):
                return (yield from self._handle_send(call, stack))
            copy = self._copy_for(call, stack)
            if call.name == "connect":
                return (yield from self._connect_socket(call, copy))
            if call.name == "listen":
                return self._listen_on_socket(call, copy) if copy else 0  # already listening
            return self._bind_socket(call, copy) if copy else None

    def _translate_result(self, call: Notification) -> CallCoroutine:
        """Perform a call that returns an address, if that address may have been replaced."""
        is_receive, protocols = (
            call.name.startswith("recv"),
            self.destinations.ports.remapped_protocols,
        )
        is_remapped = True in protocols if is_receive else bool(protocols)
        if not (is_remapped or self.copies.redirected):
            return None
        try:
            inode = get_socket_inode(call.pid, call.ints[0])
        except PermissionError:  # only root can inspect the spawner, which receives commands
            return None
        if not (is_remapped or inode in self.copies.redirected):
            return None
        with ExitStack() as stack:
            copy = self._copy_for(call, stack)
            if copy and copy.socket.family not in (_socket.AF_INET, _socket.AF_INET6):
                return None
            if is_receive:
                return (
                    (yield from self._receive_datagram(call, copy))
                    if copy and copy.is_datagram
                    else None
                )
            if copy:
                name = messages.query_address(copy.socket.fileno(), call.name)
            else:
                name = find_tcp_name(inode, call.name == "getpeername") if call.is_tcp() else b""
            requested = name and self.destinations.restore_address(
                name, inode, bool(copy and copy.is_datagram)
            )
        if requested == name:
            return None
        messages.write_address(call, call.arguments[1], call.arguments[2], requested)
        return 0

    def _receive_datagram(self, call: Notification, copy: SocketCopy) -> CallCoroutine:
        """Receive a datagram, with the sender address that the sandbox expects."""
        message, flags = messages.Message(call), call.ints[_FLAGS_ARGUMENT.get(call.name, 3)]
        (shutdown := select.poll()).register(copy.socket, select.POLLRDHUP)
        for attempt, _ in enumerate(_iter_attempts(copy.socket, flags, _socket.SO_RCVTIMEO)):
            if attempt:
                if any(events & select.POLLRDHUP for _, events in shutdown.poll(0)):
                    message.write_received(b"", b"", b"", 0)
                    return 0
                yield
            with suppress(BlockingIOError):
                data, sender, control, result_flags = messages.receive_datagram(
                    copy.socket.fileno(), message.control_capacity, flags | _socket.MSG_DONTWAIT
                )
                sender = sender and self.destinations.restore_address(sender, copy.inode, True)
                message.write_received(data, sender, control, result_flags)
                return len(data) if flags & _socket.MSG_TRUNC else min(len(data), message.size)
        raise OSError(errno.EAGAIN, "no datagram is available")

    def _copy_for(self, call: Notification, stack: ExitStack) -> SocketCopy | None:
        """Return the held copy of the socket in `call`, or else a duplicate that `stack` closes.

        Return None if pidfd_getfd is denied and no copy is held, as for a connected or listening
        socket.
        """
        if held := self.copies.held.get(get_socket_inode(call.pid, call.ints[0])):
            return held
        if not self._may_borrow(call):
            return None
        socket = _socket.socket(fileno=_copy_descriptor(call, call.ints[0]))
        stack.callback(socket.close)
        return SocketCopy(socket, call.pid, call.ints[0])

    def _may_borrow(self, call: Notification) -> bool:
        if self._can_borrow is None:
            try:
                _copy_descriptor(call, -1)
            except OSError as error:
                self._can_borrow = error.errno == errno.EBADF
        return bool(self._can_borrow)

    def _create_socket(self, call: Notification) -> CallCoroutine:
        family, flags, protocol = call.ints[:3]
        kind = flags & _KIND
        is_ip = family in (_socket.AF_INET, _socket.AF_INET6)
        if is_ip and kind not in _PROTOCOLS:
            raise OSError(errno.EPERM, "only TCP and UDP")
        if is_ip and protocol not in (0, _PROTOCOLS[kind]):
            raise OSError(errno.EPROTONOSUPPORT, "only TCP and UDP")
        if family == _socket.AF_UNIX and kind == _socket.SOCK_RAW:  # another name for datagrams
            flags, kind = flags & ~_KIND | _socket.SOCK_DGRAM, _socket.SOCK_DGRAM
        can_borrow = self._may_borrow(call)
        if kind == _socket.SOCK_DGRAM:
            while self._senders:
                yield from _wait_for_fd_lookup(self._senders)
        elif can_borrow:
            return None
        socket = _socket.socket(fileno=linux.call_libc("socket", family, flags, protocol))
        try:
            if is_ip and kind == _socket.SOCK_DGRAM and not self._allow_external:
                packet_filter.attach_filter(socket, _FROM_THIS_MACHINE)
            number = call.add_descriptor(socket.fileno(), flags)
        except OSError:
            socket.close()
            raise
        copy = SocketCopy(socket, call.pid, number)
        if copy.is_datagram:
            self.copies.servers.add(copy.inode)
        # Unless Landlock refuses its datagrams, track how long the sandbox holds the socket.
        if can_borrow and self._landlock_filters_sockets:
            socket.close()
        else:
            self.copies.hold_copy(copy)
        return number

    def _make_datagram_pair(self, call: Notification) -> CallCoroutine:
        while self._senders:
            yield from _wait_for_fd_lookup(self._senders)
        flags, pair = call.ints[1], bytes(8)
        call.read_spans((call.arguments[3], len(pair)))  # fail before a descriptor is added
        linux.call_libc("socketpair", _socket.AF_UNIX, flags, call.ints[2], pair)
        numbers = []
        for socket in [_socket.socket(fileno=end) for end in memoryview(pair).cast("i")]:
            numbers.append(call.add_descriptor(socket.fileno(), flags))
            self.copies.hold_copy(copy := SocketCopy(socket, call.pid, numbers[-1]))
            self.copies.servers.add(copy.inode)
        call.write_memory(call.arguments[3], linux.pack_words(*numbers, size=4))
        return 0

    def _bind_socket(self, call: Notification, copy: SocketCopy) -> int | None:
        name = messages.read_address(call, call.arguments[1], call.ints[2])
        if copy.socket.family not in (_socket.AF_INET, _socket.AF_INET6):
            if name[2:3] == b"\0":  # an abstract name is free once its socket has closed
                self.copies.release_closed(list(self.copies.held))
            return None  # Landlock checks paths
        self.destinations.bind_socket(copy, name)
        return 0

    def _listen_on_socket(self, call: Notification, copy: SocketCopy) -> int:
        socket, device = copy.socket, (_socket.SOL_SOCKET, _socket.SO_BINDTODEVICE)
        if copy.is_connected():
            raise OSError(errno.EINVAL, "the socket is connected")
        is_tcp = socket.family != _socket.AF_UNIX and socket.type == _socket.SOCK_STREAM
        if is_tcp and socket.getsockopt(*device, 16) != b"lo\0":
            # This makes it unreachable from other machines; undoing it requires a capability.
            socket.setsockopt(*device, b"lo")
        linux.call_libc("listen", copy.socket.fileno(), call.ints[1])
        self.copies.servers.add(copy.inode)
        self.copies.release_copy(copy)
        return 0

    def _connect_socket(self, call: Notification, copy: SocketCopy | None) -> CallCoroutine:
        name = messages.read_address(call, call.arguments[1], call.ints[2])
        if copy is None:
            raise OSError(errno.EISCONN, "the socket is connected or listening")
        if copy.socket.family == _socket.AF_NETLINK:  # its peer is the kernel already
            return 0
        if parse_family(name) == _socket.AF_UNSPEC:  # this disconnects
            return linux.call_libc("connect", copy.socket.fileno(), name, len(name))
        # The copy may be released while we wait.
        with ExitStack() as stack:
            stack.callback(os.close, socket := os.dup(copy.socket.fileno()))
            name = stack.enter_context(self.destinations.resolve_destination(copy, name, call.pid))
            attempts = _iter_attempts(copy.socket, 0, _socket.SO_SNDTIMEO)
            blocks = os.get_blocking(socket)
            try:
                for attempt, _ in enumerate(attempts):
                    if attempt > 1:  # on loopback, the second succeeds
                        yield
                    os.set_blocking(socket, False)
                    try:
                        return linux.call_libc("connect", socket, name, len(name))
                    except BlockingIOError as error:
                        unfinished = error.errno
                    finally:
                        os.set_blocking(socket, blocks)
                raise OSError(unfinished, "connection in progress")
            finally:
                if copy.is_connected():
                    self.copies.release_copy(copy)

    def _handle_send(self, call: Notification, stack: ExitStack) -> CallCoroutine:
        deadline = time.monotonic() + _LOOKUP_SECONDS
        while True:
            # Check this before the socket, which a second thread could swap before exiting.
            is_single_threaded = os.stat(f"/proc/{call.pid}/task").st_nlink == _LINKS_OF_ONE_THREAD
            copy = self._copy_for(call, stack)
            if not (copy and self._needs_address_check(copy)) and self._may_send_directly(
                call, is_single_threaded
            ):
                return None
            if copy:
                break
            # most datagram sockets are a resolver's, and soon close
            if time.monotonic() > deadline:
                raise OSError(errno.EPERM, "no copy of this socket")
            yield
        if call.name != "sendmmsg":
            return (yield from self._send_one(call, copy, messages.Message(call)))
        count = min(call.arguments[2] % 2**32, _MAX_BATCH_SIZE)
        for index in range(count):
            try:
                message = messages.Message(call, index)
                message.set_sent_length((yield from self._send_one(call, copy, message)) or 0)
            except OSError:
                if not index:
                    raise
                return index
        return count

    def _needs_address_check(self, copy: SocketCopy) -> bool:
        """Return True if the destination of a send on `copy` must be checked.

        Only netlink and datagram sockets use an address. Landlock checks socket pairs.
        """
        is_netlink = copy.socket.family == _socket.AF_NETLINK
        return is_netlink or (copy.is_datagram and copy.inode in self.copies.servers)

    def _may_send_directly(self, call: Notification, is_single_threaded: bool) -> bool:
        """Return True if no other thread could swap in a datagram socket during the send."""
        if self._landlock_filters_sockets or is_single_threaded:
            return True
        self.copies.release_closed_datagrams()
        if any(held.is_datagram for held in self.copies.held.values()):
            return False
        self._senders.add(call.pid)
        return True

    def _send_one(
        self, call: Notification, copy: SocketCopy, message: messages.Message
    ) -> CallCoroutine:
        socket, flags = copy.socket, call.ints[_FLAGS_ARGUMENT.get(call.name, 3)]
        with ExitStack() as stack:
            name = message.read_name() if copy.is_datagram else b""
            if name:
                name = stack.enter_context(
                    self.destinations.resolve_destination(copy, name, call.pid)
                )
            controls = [
                _validate_control(call, control, stack) for control in message.iter_controls()
            ]
            sent, zero_copy = 0, 0x4000000
            send_flags = flags & ~zero_copy | _socket.MSG_DONTWAIT | _socket.MSG_NOSIGNAL
            for attempt, _ in enumerate(_iter_attempts(socket, flags, _socket.SO_SNDTIMEO)):
                try:
                    if attempt:
                        yield
                    while True:
                        data = message.read_data(sent)
                        if socket.family == _socket.AF_NETLINK:
                            _check_netlink_read_only(data)
                        sent += messages.send(socket.fileno(), name, data, controls, send_flags)
                        controls = []
                        if sent >= message.size or socket.type != _socket.SOCK_STREAM:
                            return sent
                except BlockingIOError:
                    continue
                except OSError:
                    if not sent:
                        raise
                    break
        if not sent:
            raise OSError(errno.EAGAIN, "the send buffer is full")
        return sent


def _iter_attempts(socket: _socket.socket, flags: int, timeout_option: int) -> Iterator[None]:
    """Yield once per attempt, until a blocking call would time out."""
    blocks = os.get_blocking(socket.fileno()) and not flags & (
        _socket.MSG_DONTWAIT | _socket.MSG_ERRQUEUE
    )
    seconds, micros = struct.unpack("qq", socket.getsockopt(_socket.SOL_SOCKET, timeout_option, 16))
    deadline = time.monotonic() + (seconds + micros / 1e6 or float("inf"))
    yield
    while blocks and time.monotonic() < deadline:
        yield


def _wait_for_fd_lookup(threads: set[int]) -> Iterator[None]:
    """Wait until one of `threads` has looked up its descriptor, and remove it from the set.

    That is assumed once the thread sleeps, has exited or has run for two clock ticks.
    """
    thread, first = next(iter(threads)), None
    with suppress(OSError, IndexError):
        while thread in threads:
            with open(f"/proc/{thread}/task/{thread}/stat", "rb") as file:
                fields = file.read().rpartition(b")")[2].split()
            ticks = int(fields[11]) + int(fields[12])
            first = ticks if first is None else first
            if fields[0] not in b"RD" or ticks > first + 2:
                break
            yield
    threads.discard(thread)


def _copy_descriptor(call: Notification, descriptor: int) -> int:
    """Duplicate the caller's `descriptor`. Fails with EPERM in a default Docker container."""
    try:
        process = linux.open_pidfd(call.pid)
    except OSError:  # it is not the main thread
        process = linux.open_pidfd(int(call.read_status()["Tgid"]))
    try:
        call.check_pending()
        return linux.copy_process_fd(process, descriptor)
    finally:
        os.close(process)


def _validate_control(
    call: Notification, control: messages.Control, stack: ExitStack
) -> messages.Control:
    level, kind, data = control
    if (level, kind) == (_socket.SOL_SOCKET, _socket.SCM_RIGHTS):
        borrowed = []
        for (descriptor,) in struct.iter_unpack("i", data):
            borrowed.append(_copy_descriptor(call, descriptor))
            stack.callback(os.close, borrowed[-1])
        return level, kind, linux.pack_words(*borrowed, size=4)
    if (level, kind) == (_socket.SOL_SOCKET, _socket.SCM_CREDENTIALS):  # we are the sender
        return level, kind, linux.pack_words(os.getpid(), os.getuid(), os.getgid(), size=4)
    if (level, kind) not in _HARMLESS:
        raise OSError(errno.EPERM, "this control message type is not allowed")
    return control


def _check_netlink_read_only(data: bytes) -> None:
    """Allow only RTM_GET* requests, since the supervisor may be able to change the network."""
    while len(data) >= 16:
        length, kind = struct.unpack_from("IH", data)
        if length < 16 or kind & 3 != 2:
            raise OSError(errno.EPERM, "only read-only netlink requests are allowed")
        data = data[(length + 3) & ~3 :]
