"""The file signature, which detects a modification without reading the file's content."""

import os
import stat
import sys
import time

from pytest_sandbox.filesystem.mounts import is_memory_backed

#: `st_mode`, `st_size`, `st_mtime_ns`, `st_ctime_ns` and `st_ino`. No process can set a ctime, so
#: restoring the mtime does not conceal an edit. A directory's signature holds only its mode.
Signature = tuple[int, int, int, int, int]
#: Upper bounds of the timestamp resolution, on current file systems and on those such as FAT.
_FINE_RESOLUTION_NS, _COARSE_RESOLUTION_NS = 50 * 10**6, 2 * 10**9
#: Linux writes a dirty page to disk after about 35 s by default.
_WRITEBACK_DELAY_NS = 600 * 10**9
_HAS_LEASES = sys.platform == "linux"
_SIGURG = 23  # importing `signal` would import `enum`


def get_signature(status: os.stat_result) -> Signature:
    if stat.S_ISDIR(status.st_mode):  # the size and timestamps change with every entry
        return status.st_mode, 0, 0, 0, 0
    return status.st_mode, status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


def read_signature(path: str) -> Signature | None:
    """Return the signature of `path` without following a symlink, or None if it does not exist."""
    try:
        return get_signature(os.lstat(path))
    except (FileNotFoundError, NotADirectoryError):
        return None


def is_cacheable(path: str) -> bool:
    """Return True if every later write to the file at `path` will change its signature.

    Call this before reading content that is to be cached under the signature. The ctime stays the
    same for a second write within one timestamp tick, for a write to an already dirty page of a
    shared mapping, and for a write to a mapping on a tmpfs.
    """
    try:
        status = os.stat(path)
        age_ns = time.time_ns() - status.st_ctime_ns
        resolution_ns = _FINE_RESOLUTION_NS if status.st_ctime_ns % 10**7 else _COARSE_RESOLUTION_NS
        if age_ns <= resolution_ns or is_memory_backed(status.st_dev):
            return False
        if age_ns <= _WRITEBACK_DELAY_NS and stat.S_ISREG(status.st_mode) and _HAS_LEASES:
            _probe_read_lease(path)
    except OSError:
        return False
    return True


def _probe_read_lease(path: str) -> None:
    """Raise OSError if any process has `path` open or mapped for writing, or if that is unknown."""
    import fcntl

    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        # A conflicting `open` signals the lease holder, and the default, SIGIO, is fatal.
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, _SIGURG)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)  # a fork may share the descriptor
    finally:
        os.close(descriptor)


def wait_for_timestamp_tick(probe_path: str) -> None:
    """Return once a new write gets a later ctime than every earlier write on the file system.

    `probe_path` is an existing path on that file system, whose timestamps are overwritten.
    """
    ctimes: set[int] = set()
    while len(ctimes) < 2:
        time.sleep(0.001 * len(ctimes))
        os.utime(probe_path)
        ctimes.add(os.stat(probe_path).st_ctime_ns)
