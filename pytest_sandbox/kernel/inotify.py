"""Linux's inotify interface."""

import os
import struct
import sys
from collections.abc import Iterator

_MODIFY, _ATTRIB, _CLOSE_WRITE, _MOVED_FROM, _MOVED_TO = 0x2, 0x4, 0x8, 0x40, 0x80
_CREATE, _DELETE, _ONLY_DIRECTORY, _DONT_FOLLOW = 0x100, 0x200, 1 << 24, 1 << 25
NEW_ENTRIES = _CREATE | _MOVED_TO
#: A write through a memory mapping produces only `_CLOSE_WRITE`.
ALL_CHANGES = NEW_ENTRIES | _MODIFY | _ATTRIB | _CLOSE_WRITE | _MOVED_FROM | _DELETE
#: The watch descriptor of the event that reports a queue overflow.
OVERFLOW = -1
_EVENT_HEADER = struct.Struct("iIII")


def create_instance() -> int | None:
    """Return a non-blocking inotify descriptor, or None if the system provides none."""
    if sys.platform != "linux":
        return None
    try:
        from pytest_sandbox.kernel import linux  # an image's Python may lack ctypes

        return linux.call_libc("inotify_init1", os.O_NONBLOCK | os.O_CLOEXEC)
    except (ImportError, OSError):
        return None


def add_watch(instance: int, directory: str, mask: int) -> int:
    """Return the watch descriptor, which is the same for every call on one inode."""
    from pytest_sandbox.kernel import linux

    flags = mask | _ONLY_DIRECTORY | _DONT_FOLLOW
    return linux.call_libc("inotify_add_watch", instance, directory, flags)


def read_events(instance: int, max_reads: int = 64) -> Iterator[tuple[int, str]]:
    """Yield the watch descriptor and entry name of each queued event.

    The name is empty for the watched directory itself. `max_reads` bounds the time spent on a
    process that never stops writing.
    """
    for _ in range(max_reads):
        try:
            data = os.read(instance, 1 << 16)
        except BlockingIOError:
            return
        offset = 0
        while offset < len(data):
            watch, _, _, name_length = _EVENT_HEADER.unpack_from(data, offset)
            offset += _EVENT_HEADER.size + name_length
            yield watch, os.fsdecode(data[offset - name_length : offset].rstrip(b"\0"))
