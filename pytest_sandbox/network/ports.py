"""Checks whether the host listens on a TCP port, without connecting to it."""

import re
import subprocess
import sys

from pytest_sandbox.kernel import socket_table


def is_host_listening(port: int) -> bool:
    """Return True if `port` has a listener outside every sandbox, or if that is unknown."""
    try:
        if sys.platform == "linux":
            inodes = (inode for _, inode in socket_table.list_receivers(port))
            return not all(map(socket_table.is_sandbox_socket, inodes))
        table = subprocess.run(["netstat", "-an"], capture_output=True, errors="replace").stdout
    except OSError:
        return True
    return bool(re.search(rf"[.:]{port} +\S+ +LISTEN", table))
