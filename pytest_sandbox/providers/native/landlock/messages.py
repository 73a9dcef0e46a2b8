"""Reads and writes the arguments of send and receive calls in the caller's memory."""

import _socket
import errno
import struct
from collections.abc import Iterator

from pytest_sandbox.kernel import linux
from pytest_sandbox.kernel.notifications import Notification

_HEADER = struct.Struct("QI4xQQQQi4x")  # msghdr
_CONTROL = struct.Struct("Qii")  # cmsghdr
_BATCH_ENTRY = _HEADER.size + 8
_MAX_NAME_BYTES, _MAX_IOVECS, _MAX_CONTROL_BYTES = 128, 1024, 1 << 16
#: Longer stream data is sent in several chunks. No datagram is this long.
_MAX_DATA_BYTES = 1 << 20

#: Level, type and data.
Control = tuple[int, int, bytes]


def read_address(call: Notification, pointer: int, size: int) -> bytes:
    """Copy a socket address from the caller. Only this copy is checked and used."""
    if not 0 <= size <= _MAX_NAME_BYTES:
        raise OSError(errno.EINVAL, "not an address")
    return call.read_spans((pointer, size)) if pointer else b""


def write_address(call: Notification, pointer: int, size_pointer: int, name: bytes) -> None:
    """Copy the socket address `name` to the caller's buffer, and its length to `size_pointer`."""
    (capacity,) = struct.unpack("I", call.read_spans((size_pointer, 4)))
    call.write_memory(pointer, name[:capacity])
    call.write_memory(size_pointer, struct.pack("I", len(name)))


def query_address(socket: int, function: str) -> bytes:
    """Return the raw sockaddr from `function`, which is getsockname or getpeername."""
    name, size = bytes(_MAX_NAME_BYTES), struct.pack("I", _MAX_NAME_BYTES)
    linux.call_libc(function, socket, name, size)
    return name[: struct.unpack("I", size)[0]]


class Message:
    """One message of sendto, sendmsg, sendmmsg, recvfrom or recvmsg."""

    def __init__(self, call: Notification, index: int = 0) -> None:
        self._call = call
        self._header = 0
        self._control = (0, 0)
        if call.name in ("sendto", "recvfrom"):
            self._iovecs = [(call.arguments[1], call.arguments[2])]
            self._name = call.arguments[4], call.ints[5]
        else:
            self._header = call.arguments[1] + index * _BATCH_ENTRY
            fields = _HEADER.unpack(call.read_spans((self._header, _HEADER.size)))
            self._name, (vector, count), self._control = fields[0:2], fields[2:4], fields[4:6]
            if count > _MAX_IOVECS or self._control[1] > _MAX_CONTROL_BYTES:
                raise OSError(errno.EMSGSIZE, "too many parts")
            self._iovecs = list(struct.iter_unpack("QQ", call.read_spans((vector, 16 * count))))
        self.size = sum(size for _, size in self._iovecs)

    def read_name(self) -> bytes:
        return read_address(self._call, *self._name) if self._name[0] else b""

    def read_data(self, start: int) -> bytes:
        return self._call.read_spans(*self._iter_ranges(start, _MAX_DATA_BYTES))

    def iter_controls(self) -> Iterator[Control]:
        data = self._call.read_spans(self._control) if self._control[1] else b""
        while len(data) >= _CONTROL.size:
            length, level, kind = _CONTROL.unpack_from(data)
            if not _CONTROL.size <= length <= len(data):
                raise OSError(errno.EINVAL, "bad control message")
            yield level, kind, data[_CONTROL.size : length]
            data = data[(length + 7) & ~7 :]

    def set_sent_length(self, size: int) -> None:
        """Set msg_len of this message in a sendmmsg batch."""
        self._call.write_memory(self._header + _HEADER.size, struct.pack("I", size))

    @property
    def control_capacity(self) -> int:
        return self._control[1]

    def write_received(self, data: bytes, sender: bytes, control: bytes, flags: int) -> None:
        call, rest = self._call, data
        for pointer, size in self._iter_ranges(0, len(data)):
            call.write_memory(pointer, rest[:size])
            rest = rest[size:]
        if self._name[0]:
            size_pointer = self._header + 8 if self._header else call.arguments[5]
            write_address(call, self._name[0], size_pointer, sender)
        if control:
            call.write_memory(self._control[0], control)
        if self._header:
            flags |= _socket.MSG_TRUNC * bool(rest)
            call.write_memory(self._header + 40, struct.pack("Qi", len(control), flags))

    def _iter_ranges(self, start: int, limit: int) -> Iterator[tuple[int, int]]:
        for pointer, size in self._iovecs:
            skipped = min(start, size)
            if taken := min(size - skipped, limit):
                yield pointer + skipped, taken
            start, limit = start - skipped, limit - taken


def send(socket: int, name: bytes, data: bytes, controls: list[Control], flags: int) -> int:
    """Call sendmsg, with `name` as a raw sockaddr."""
    packed = b"".join(
        _CONTROL.pack(_CONTROL.size + len(payload), level, kind)
        + payload
        + bytes(-len(payload) % 8)
        for level, kind, payload in controls
    )
    vector = struct.pack("QQ", linux.get_address(data), len(data))
    named = (linux.get_address(name), len(name)) if name else (0, 0)
    rest = (linux.get_address(vector), 1, linux.get_address(packed), len(packed), 0)
    return linux.call_libc("sendmsg", socket, _HEADER.pack(*named, *rest), flags)


def receive_datagram(
    socket: int, control_capacity: int, flags: int
) -> tuple[bytes, bytes, bytes, int]:
    """Return a datagram, its sender's raw sockaddr, its packed control messages and its flags."""
    data, sender, control = bytes(1 << 16), bytes(_MAX_NAME_BYTES), bytes(control_capacity)
    vector = struct.pack("QQ", linux.get_address(data), len(data))
    named = linux.get_address(sender), len(sender)
    rest = linux.get_address(vector), 1, linux.get_address(control), len(control), 0
    count = linux.call_libc("recvmsg", socket, header := _HEADER.pack(*named, *rest), flags)
    _, sender_size, _, _, _, control_size, result_flags = _HEADER.unpack(header)
    return data[:count], sender[:sender_size], control[:control_size], result_flags
