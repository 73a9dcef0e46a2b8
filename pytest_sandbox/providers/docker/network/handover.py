"""A unix socket over which a local container passes connection descriptors to the host.

The host then splices the two sockets in the kernel, which is several times as fast as the engine's
attach stream. An engine in a virtual machine cannot share the socket, and uses the stream.
"""

import os
import socket
from contextlib import suppress

from pytest_sandbox.filesystem.scratch import (
    ScratchDirectory,
    generate_scratch_path,
    remove_abandoned_directories,
)
from pytest_sandbox.paths import ensure_cache_directory

_INSIDE = "/run/pytest-sandbox-handover"
PATH_INSIDE = f"{_INSIDE}/socket"


class Handover:
    """The host's end of the socket.

    Only the supervisor connects: it is unlinked before tests run.
    """

    def __init__(self) -> None:
        remove_abandoned_directories([parent := ensure_cache_directory("docker-handover")])
        self._scratch = ScratchDirectory(generate_scratch_path(parent))
        self._scratch.create()
        os.mkdir(shared := os.path.join(self._scratch.path, "shared"))
        os.chmod(shared, 0o755)
        self.mount = {"Type": "bind", "Source": shared, "Target": _INSIDE, "ReadOnly": True}
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.setblocking(False)
        self._connection: socket.socket | None = None
        directory = os.open(shared, os.O_RDONLY)
        with suppress(OSError):  # such as a file system without sockets
            self._listener.bind(short := f"/proc/self/fd/{directory}/socket")
            os.chmod(short, 0o666)
            self._listener.listen()
        os.close(directory)

    def accept_supervisor(self) -> None:
        """Accept the supervisor's connection and remove the path. Call after its attempt."""
        with suppress(OSError), self._listener:
            self._connection = self._listener.accept()[0]
            self._connection.setblocking(False)
        with suppress(OSError):
            self._scratch.remove()

    def receive_socket(self) -> socket.socket | None:
        """Return the socket that the supervisor has just sent, or None."""
        with suppress(OSError):
            for descriptor in (
                socket.recv_fds(self._connection, 1, 1)[1] if self._connection else ()
            ):
                os.set_inheritable(descriptor, False)
                return socket.socket(fileno=descriptor)
        return None

    def close(self) -> None:
        self.accept_supervisor()
        if self._connection:
            self._connection.close()
