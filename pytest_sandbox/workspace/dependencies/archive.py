"""Runs in the sandbox: archives a venv, or extracts one, and serves the archive to peers.

Sent as source before anything is installed, so it may import only the standard library.
"""

import contextlib
import gzip
import hashlib
import hmac
import json
import os
import shutil
import socket
import socketserver
import sys
import tarfile
import tempfile
import threading
from collections.abc import Iterator
from typing import IO, Any

from pytest_sandbox.filesystem.removal import remove_tree

_CONNECT_TIMEOUT = 3
_READ_TIMEOUT = 30


def pack_venv(venv: str, token: str | None) -> None:
    """Write the archive's size, then the archive of `venv`, to stdout."""
    with _open_archive(venv, token) as file:
        with tarfile.open(
            fileobj=file, mode="w:gz", format=tarfile.GNU_FORMAT, compresslevel=1
        ) as tar:
            tar.add(venv, ".")
        sys.stdout.buffer.write(b"%d\n" % file.tell())
        file.seek(0)
        shutil.copyfileobj(file, sys.stdout.buffer)


def unpack_venv(
    venv: str, token: str | None, size: int, digest: str, peer: list[Any] | None
) -> None:
    """Extract an archive read from `peer` (address, port, token), or from stdin if None."""
    remove_tree(venv, ignore_errors=True)
    with _open_archive(venv, token) as file:
        download = _Download(_connect_to_peer(*peer) if peer else sys.stdin.buffer, size, file)
        if not peer:  # only a peer's data must be verified before extraction
            _extract_archive(download, venv)
        while download.read(1 << 20):
            pass
        if download.hash.hexdigest() != digest:
            sys.exit("the archive is damaged")
        if peer:
            file.seek(0)
            _extract_archive(file, venv)


@contextlib.contextmanager
def _open_archive(venv: str, token: str | None) -> Iterator[IO[bytes]]:
    """Yield a temporary file. On exit, serve it if `token` is set, and print the port or 0."""
    os.makedirs(directory := os.path.dirname(venv), exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=directory) as file:
        yield file
        file.flush()
        sys.stdout.buffer.write(b"%d\n" % (_serve_archive(file.name, token) if token else 0))
        sys.stdout.flush()
        if token:
            sys.stdin.buffer.read()


class _Download:
    """Reads `size` bytes from `source`, hashing them and writing them to `copy`."""

    def __init__(self, source: IO[bytes], size: int, copy: IO[bytes]) -> None:
        self._source, self._size, self._copy = source, size, copy
        self.hash = hashlib.sha256()

    def read(self, count: int) -> bytes:
        block = self._source.read(min(count, self._size - self._copy.tell()))
        self._copy.write(block)
        self.hash.update(block)
        return block


def _extract_archive(packed: Any, venv: str) -> None:
    with tarfile.open(fileobj=gzip.GzipFile(fileobj=packed, mode="rb"), mode="r|") as tar:
        # From Python 3.14, the default filter rejects the absolute symlinks in a venv.
        tar.extraction_filter = lambda member, _: member
        tar.extractall(venv)


def _connect_to_peer(address: str, port: int, token: str) -> IO[bytes]:
    with socket.create_connection((address, port), _CONNECT_TIMEOUT) as connection:
        connection.settimeout(_READ_TIMEOUT)
        connection.sendall(token.encode())
        return connection.makefile("rb")


def _serve_archive(path: str, token: str) -> int:
    """Serve `path` in a thread to clients that send `token`. Return the port."""

    class Sender(socketserver.StreamRequestHandler):
        """Sends the archive to one authenticated peer."""

        timeout = _READ_TIMEOUT

        def handle(self) -> None:
            with contextlib.suppress(OSError), open(path, "rb") as file:
                if hmac.compare_digest(self.rfile.read(len(token)), token.encode()):
                    self.connection.sendfile(file)

    is_dual_stack = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if is_dual_stack else socket.AF_INET
    server = socketserver.ThreadingTCPServer(("", 0), Sender, bind_and_activate=False)
    server.daemon_threads = True
    server.socket = socket.create_server(("", 0), family=family, dualstack_ipv6=is_dual_stack)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return int(server.socket.getsockname()[1])


def main() -> None:
    step, *arguments = json.loads(sys.argv[1])
    steps: dict[str, Any] = {"pack": pack_venv, "unpack": unpack_venv}
    steps[step](*arguments)
