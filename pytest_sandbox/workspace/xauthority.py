"""Adapts the host's X authority file to a sandbox, which has a different host name.

A client picks the cookie for a local display by its own host name.
"""

import os

from pytest_sandbox.paths import get_home_directory

_FAMILY_LOCAL = b"\x01\x00"
_FIELD_COUNT = 4  # the address, the display number, the scheme and the cookie


def find_authority_file() -> str | None:
    """Return the unresolved path of the host's X authority file, or None if it is unreadable."""
    path = os.path.abspath(os.environ.get("XAUTHORITY") or f"{get_home_directory()}/.Xauthority")
    return path if os.path.isfile(path) and os.access(path, os.R_OK) else None


def add_hostname(path: str, hostname: str) -> bytes:
    """Return the file at `path`, preceded by a copy for `hostname` of each entry for this host."""
    with open(path, "rb") as file:
        content = file.read()
    local_name, copies, offset = os.fsencode(os.uname().nodename), b"", 0
    while offset < len(content):
        family, offset, fields = content[offset : offset + 2], offset + 2, []
        for _ in range(_FIELD_COUNT):
            end = offset + 2 + int.from_bytes(content[offset : offset + 2])
            fields.append(content[offset + 2 : end])
            offset = end
        if family == _FAMILY_LOCAL and fields[0] == local_name and offset <= len(content):
            fields[0] = os.fsencode(hostname)
            copies += family + b"".join(len(field).to_bytes(2) + field for field in fields)
    return copies + content
