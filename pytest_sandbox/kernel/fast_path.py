"""Lets the path calls that no handler needs continue, with one Python call for each.

A short command such as `git status` makes about 100 path calls. Nearly all of them are under a
temp directory, or repeat a call that the same test has made.
"""

import ctypes
import errno
import struct
from collections.abc import Mapping
from fcntl import ioctl
from posix import readlink
from termios import FIONREAD

from pytest_sandbox.kernel import linux, notifications, seccomp
from pytest_sandbox.kernel.notifications import AT_FDCWD, Notification

_BUFFER_BYTES, _MAX_HANDLED_CALLS = 512, 10_000
#: Call name -> the index of the argument that holds its flags or its access mode.
FLAG_INDICES = {"open": 1, "access": 1, "newfstatat": 3}
FLAG_INDICES |= dict.fromkeys(("openat", "statx", "faccessat"), 2) | {"faccessat2": 3}
#: A supervisor may emulate calls on these, with a result that depends on the caller.
_EMULATED_PREFIXES = (b"/dev/", b"/proc/")
#: The pid, the call number and the first four arguments, as C ints.
_unpack_call = struct.Struct("8xI4xi12x" + "i4x" * 4).unpack_from
_ARGUMENTS_OFFSET = 32
_CONTINUE = struct.pack("qiI", 0, 0, 1)
_EMPTY_NOTIFICATION, _ZERO_INT = bytes(notifications.NOTIFICATION_BYTES), bytes(4)
_ONE, _BUFFER_SIZE = ctypes.c_long(1), linux.pack_words(_BUFFER_BYTES)
_read_process_memory = ctypes.PyDLL(None).process_vm_readv


class FastPath:
    """Responds to a call whose path is ignored, or that has been handled since `pipe` was empty.

    `path_indices` maps the name of each eligible call to the index of its path argument. It must
    not have a call that a handler refuses because of its other arguments.
    """

    def __init__(self, path_indices: Mapping[str, int]) -> None:
        self.ignored_prefixes: tuple[bytes, ...] = ()
        #: The descriptor of the observer's pipe, which its reader empties after each test.
        self.pipe = -1
        self.handled_calls: set[tuple[str, int, bytes]] = set()
        self._buffer = ctypes.create_string_buffer(_BUFFER_BYTES + 1)
        self._local_vector = linux.pack_words(ctypes.addressof(self._buffer), _BUFFER_BYTES)
        self._layouts = {
            seccomp.NUMBERS[name]: (name, index, FLAG_INDICES.get(name, 0))
            for name, index in path_indices.items()
            if name in seccomp.NUMBERS
        }

    def add_handled_call(self, call: Notification, path: bytes) -> None:
        if len(self.handled_calls) < _MAX_HANDLED_CALLS:
            flags_index = FLAG_INDICES.get(call.name, 0)
            self.handled_calls.add((call.name, flags_index and call.ints[flags_index], path))

    def receive_call(self, listener: int) -> bytes:
        """Return the next notification of `listener`, or b"" after letting that call continue."""
        data = ioctl(listener, notifications.RECEIVE, _EMPTY_NOTIFICATION)
        fields = _unpack_call(data)
        if not (layout := self._layouts.get(fields[1])):
            return data
        name, index, flags_index = layout
        offset = _ARGUMENTS_OFFSET + 8 * index
        remote_vector = data[offset : offset + 8] + _BUFFER_SIZE
        size = _read_process_memory(fields[0], self._local_vector, _ONE, remote_vector, _ONE, None)
        path = self._buffer.value
        if not 0 < len(path) < size:  # empty, truncated or unreadable
            return data
        if path[0] != 0x2F:
            if index and fields[2] != AT_FDCWD:
                return data
            try:
                path = b"%b/%b" % (readlink(b"/proc/%d/cwd" % fields[0]), path)
            except OSError as error:
                is_too_long = error.errno == errno.ENAMETOOLONG  # for every handler too
                return _continue_call(listener, data) if is_too_long else data
        if path.startswith(self.ignored_prefixes):
            if path.startswith(_EMULATED_PREFIXES):
                return data
        elif (name, flags_index and fields[2 + flags_index], path) not in self.handled_calls or (
            ioctl(self.pipe, FIONREAD, _ZERO_INT) == _ZERO_INT
        ):
            return data
        return _continue_call(listener, data)


def _continue_call(listener: int, data: bytes) -> bytes:
    """Return b"" after responding to notification `data`, or `data` if a signal prevented that."""
    try:
        ioctl(listener, notifications.SEND, data[:8] + _CONTINUE)
    except InterruptedError:
        return data
    return b""
