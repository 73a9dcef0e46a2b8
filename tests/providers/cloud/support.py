"""Helpers for the cloud tests."""

import base64
import contextlib
import os
import struct
import zlib

import pytest

from pytest_sandbox.conformance.guest import finish_process
from pytest_sandbox.providers.protocol import Request
from pytest_sandbox.providers.registry import Registry
from pytest_sandbox.routing.policy import Policy
from pytest_sandbox.workspace.project import Project
from tests.standins import NAMES

THOROUGH = bool(os.environ.get("ALL_STANDINS"))
slow = pytest.mark.skipif(not THOROUGH, reason="set ALL_STANDINS=1, or run `nox -t standin`")
#: For behaviour that each SDK adapter implements separately.
on_each = pytest.mark.parametrize("standin", NAMES, indirect=True)
#: For the shared code. `nox -t standin` runs these on every mock server too.
on_one = pytest.mark.parametrize("standin", NAMES if THOROUGH else NAMES[:1], indirect=True)


def on_service(name):
    return pytest.mark.parametrize("standin", [name], indirect=True)


def make_request(project, duration=None, **policy):
    """Return a request that installs no packages, to save time."""
    policy = Policy(**{"install": "none", **policy})
    return Request(Project(str(project), str(project)), policy, {}, duration)


class CloudRun:
    """A new provider instance with no in-memory state, as in a new pytest process."""

    def __init__(self, name, project):
        self.provider = type(Registry()[name])()
        self.project = project
        self.leases = []

    def acquire_lease(self, project=None, **policy):
        """Lease an unprovisioned machine, which is faster than starting a sandbox."""
        request = make_request(project or self.project, **policy)
        spec = self.provider.build_spec(request, self.provider.load_settings())
        self.pool = self.provider.get_pool()
        self.leases.append(self.pool.acquire_lease(request.project.root, spec, request.progress))
        return self.leases[-1]

    @contextlib.contextmanager
    def start_sandbox(self, **options):
        sandbox = self.provider.start(make_request(self.project, **options))
        try:
            yield sandbox
        finally:
            sandbox.stop()

    def release_leases(self):
        while self.leases:
            self.pool.release_lease(self.leases.pop())

    def close(self):
        self.release_leases()
        self.provider.close()

    def use_machine_once(self, **options):
        """Lease a machine, close the run, and return the machine's id."""
        name = self.acquire_lease(**options).machine.id
        self.close()
        return name


def spawn_shell(lease, script):
    return lease.spawner.spawn(["sh", "-c", script], env={}, cwd="/")


def get_output(lease, script):
    return finish_process(spawn_shell(lease, script)).stdout.decode().strip()


def get_uploaded_bytes(standin):
    """Return all data sent to any machine, decoded and decompressed where possible."""
    result = b"".join(entry.body for entry in standin.log)
    for text in standin.inputs.values():
        stream = bytearray()
        for line in filter(None, bytes(text).splitlines()):
            _, _, offset, _, _, packed, _ = line.split()
            data = zlib.decompress(base64.b64decode(packed))
            stream[int(offset) : int(offset) + len(data)] = data
        pipes, position = {}, 0
        while position < len(stream):
            _, pipe, size = struct.unpack_from("!BII", stream, position)
            pipes[pipe] = pipes.get(pipe, b"") + stream[position + 9 : position + 9 + size]
            position += 9 + size
        for data in pipes.values():
            result += data + b"".join(_iter_decompressed(data))
    return result


def _iter_decompressed(data):
    position = -1
    while (position := data.find(b"\x78\x01", position + 1)) >= 0:
        with contextlib.suppress(zlib.error):
            yield zlib.decompressobj().decompress(memoryview(data)[position:])
