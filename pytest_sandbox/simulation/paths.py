"""Normalizes simulated paths to Linux form on every platform.

On Windows, "/etc" is relative to the current drive, which a test may change. The drive is therefore
dropped, so a simulated path exists on every drive.
"""

import os
import posixpath
from typing import Any

DMI_DIRECTORY = "/sys/class/dmi/id"
#: Alias of a directory on Linux -> the canonical path under which its files are stored.
ALIASES = {"/var/run": "/run", "/sys/devices/virtual/dmi/id": DMI_DIRECTORY}


def normalize_path(path: str) -> str:
    """Return the canonical form under which the simulated `path` is stored."""
    path = posixpath.normpath(os.path.splitdrive(path)[1].replace(os.path.sep, "/"))
    if path.startswith("//"):
        path = path[1:]
    if path.startswith(("/var/", "/sys/")):
        for alias, directory in ALIASES.items():
            if f"{path}/".startswith(f"{alias}/"):
                return directory + path[len(alias) :]
    elif path.startswith("/proc/"):
        _, _, process, *rest = path.split("/")
        # keep /proc/1 distinct from /proc/self, even as pid 1
        if process == str(os.getpid()) != "1":
            return "/".join(["/proc/self", *rest])
    return path


def parse_path(argument: Any) -> tuple[str, str] | None:
    """Return the drive and canonical path of an `open` argument, or None if it is not a path."""
    try:
        path = os.fsdecode(argument)
        path = path if path[0] == "/" else os.path.abspath(path)
    except (TypeError, ValueError, IndexError, OSError):  # a descriptor, "", a deleted cwd
        return None
    drive, rest = os.path.splitdrive(path)
    is_device = drive.replace("/", "\\").startswith("\\\\.\\")  # NUL, or a named pipe
    return None if is_device else (drive, normalize_path(rest or "/"))
