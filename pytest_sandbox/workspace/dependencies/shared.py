"""A venv that one sandbox builds and the others extract from an archive.

The archive is created before any test runs, and cached on the host. Sandboxes that can reach each
other transfer it directly, so the host uploads it only once.
"""

import contextlib
import hashlib
import io
import json
import logging
import os
import tempfile
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

from pytest_sandbox.filesystem.cache import CacheDirectory
from pytest_sandbox.paths import ensure_cache_directory
from pytest_sandbox.protocol.bundle import bundle_module
from pytest_sandbox.protocol.codec import write_all
from pytest_sandbox.protocol.process import Process
from pytest_sandbox.workspace.request import Request
from pytest_sandbox.workspace.upload.remote import Spawn, build_bootstrap_command

log = logging.getLogger("pytest_sandbox")

_MAX_ARCHIVES = 8
_PROGRESS_MIN_BYTES = 20 << 20
_BLOCK_SIZE = 1 << 20
_build_locks: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)
#: For each archive, the address, port and token of a sandbox that serves it.
_peers: dict[Path, tuple[str, int, str]] = {}
#: The serving processes. Each runs until its stdin is closed.
_servers: list[Process] = []


class SharedEnvironment:
    """One sandbox's shared venv. `key` identifies its contents; each `slot` keeps one archive."""

    def __init__(
        self, spawn: Spawn, python: str, venv: str, request: Request, *, slot: str, key: str
    ) -> None:
        self._spawn, self._python, self._venv, self._request = spawn, python, venv, request
        self._slot, self._name = slot, f"{slot}-{key}"
        self._directory = Path(ensure_cache_directory("environments"))

    def restore_or_install(
        self, install: Callable[[], None], *, keep: bool, address: str | None
    ) -> None:
        """Extract the cached archive, or call `install` and, if `keep`, archive the result.

        `address` is where peers can reach this sandbox.
        """
        address = address if self._request.workers > 1 else None
        with _build_locks[self._name]:
            archive = next(self._directory.glob(f"{self._name}-*"), None)
            if archive is None and keep:
                install()
                self._pack_venv(address)
                return
            if (
                archive
                and address
                and archive not in _peers
                and self._unpack_venv(archive, address)
            ):
                return
        peer = _peers.get(archive) if archive and address else None
        if archive and (
            (peer and self._unpack_venv(archive, None, peer)) or self._unpack_venv(archive, address)
        ):
            return
        if archive:
            archive.unlink(missing_ok=True)
        install()

    def _pack_venv(self, address: str | None) -> None:
        digest = hashlib.sha256()
        with (
            self._run_step("pack", address) as (_, output, finish),
            tempfile.TemporaryDirectory(dir=ensure_cache_directory("staging")) as staging,
        ):
            size = int(output.readline(32))
            with (temp_path := Path(staging, "archive")).open("wb") as file:
                while block := output.read(min(size - file.tell(), _BLOCK_SIZE)):
                    digest.update(block)
                    file.write(block)
            finish(archive := self._directory / f"{self._name}-{digest.hexdigest()}")
            for superseded in self._directory.glob(f"{self._slot}-*"):
                superseded.unlink()
            temp_path.replace(archive)
            CacheDirectory(str(self._directory), max_entries=_MAX_ARCHIVES).remove_expired()

    def _unpack_venv(
        self, archive: Path, address: str | None, peer: tuple[str, int, str] | None = None
    ) -> bool:
        """Extract `archive` from `peer`, or from the host if None. Return True on success."""
        with contextlib.suppress(OSError), archive.open("rb") as file:
            os.utime(archive)
            size, digest = os.fstat(file.fileno()).st_size, archive.name.rpartition("-")[2]
            with self._run_step("unpack", address, size, digest, peer) as (process, _, finish):
                if size > _PROGRESS_MIN_BYTES and not peer:
                    self._request.progress(f"sending the dependencies ({size / 1e6:.0f} MB)")
                while not peer and (block := file.read(_BLOCK_SIZE)):
                    write_all(process.stdin, block)
                finish(archive)
                log.info("unpacked the dependencies from %s", "a peer" if peer else "the host")
                return True
        return False

    @contextlib.contextmanager
    def _run_step(
        self, name: str, address: str | None, *arguments: object
    ) -> Iterator[tuple[Process, IO[bytes], Callable[[Path], None]]]:
        """Run step `name` of archive.py, which then serves its archive at `address`, if set.

        A failed step only costs time, so it is logged. A lost sandbox raises.
        """
        source, token = bundle_module("workspace.dependencies.archive"), os.urandom(16).hex()
        step = json.dumps([name, self._venv, address and token, *arguments])
        process = self._spawn(
            [*build_bootstrap_command(self._python, source), step], env={}, cwd="/"
        )

        def finish_step(archive: Path) -> None:
            port = int(output.readline(32))
            if address:
                _peers[archive] = (address, port, token)
                _servers.append(process)

        with io.BufferedReader(process.stdout) as output, process.stderr:  # type: ignore[type-var]
            try:
                write_all(process.stdin, source)
                yield process, output, finish_step
            except (OSError, ValueError) as error:
                process.kill()
                log.info("the %s step failed: %s %r", name, error, process.stderr.read(4096))
                process.wait()
            finally:
                if process not in _servers:
                    process.stdin.close()
