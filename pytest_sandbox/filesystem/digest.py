"""A short digest of what a path holds, which is comparable between the host and a sandbox."""

import os
import stat
import zlib

ABSENT, DIRECTORY = "", "directory"
#: A larger file is represented by its mtime.
_MAX_READ_BYTES = 4 << 20


def compute_digest(path: str, *, read_content: bool = True) -> str:
    """Return `ABSENT`, `DIRECTORY`, or a digest of the file's type, permissions and content."""
    try:
        status = os.lstat(path)
    except OSError:
        return ABSENT
    if stat.S_ISDIR(status.st_mode):
        return DIRECTORY
    content = status.st_mtime_ns
    try:
        if stat.S_ISLNK(status.st_mode):
            return f"symlink {zlib.crc32(os.fsencode(os.readlink(path)))}"
        if read_content and stat.S_ISREG(status.st_mode) and status.st_size <= _MAX_READ_BYTES:
            with open(path, "rb", buffering=0) as file:
                content = zlib.crc32(file.read(status.st_size))
    except OSError:
        pass
    return f"{status.st_mode:o} {status.st_size} {content}"
