"""Reads the mount table of the current process."""

import os

_MEMORY_FILE_SYSTEMS = ("tmpfs", "ramfs")
_is_memory_device: dict[int, bool] = {}


def list_mounts() -> list[tuple[str, int, str]]:
    """Return the mount point, device number and file system type of each mount; none off Linux."""
    try:
        with open("/proc/self/mountinfo", "rb") as file:
            rows = [line.split(b" ") for line in file]
    except OSError:
        return []
    mounts = []
    for fields in rows:
        device = os.makedev(*map(int, fields[2].split(b":")))
        mounts.append((_unescape_path(fields[4]), device, fields[fields.index(b"-") + 1].decode()))
    return mounts


def is_memory_backed(device: int) -> bool:
    """Return True if the `st_dev` value `device` belongs to a file system that is held in RAM."""
    if device not in _is_memory_device:
        types = (type_name for _, number, type_name in list_mounts() if number == device)
        _is_memory_device[device] = next(types, "") in _MEMORY_FILE_SYSTEMS
    return _is_memory_device[device]


def _unescape_path(field: bytes) -> str:
    """Decode the three-digit octal escapes that the kernel writes for whitespace and `\\`."""
    prefix, *escaped_parts = field.split(b"\\")
    parts = (bytes([int(part[:3], 8)]) + part[3:] for part in escaped_parts)
    return os.fsdecode(prefix + b"".join(parts))
