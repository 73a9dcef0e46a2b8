from contextlib import contextmanager

import pytest

from pytest_sandbox.conformance import Guest
from pytest_sandbox.providers.docker.network.handover import Handover
from tests.providers.native.machines import make_request, use_mechanism, write_files


class UnsharedHandover(Handover):
    """A handover whose directory does not exist on the engine's machine."""

    def __init__(self):
        super().__init__()
        self.mount["Source"] += "-elsewhere"


@pytest.fixture
def project(tmp_path):
    return write_files(tmp_path / "project", {"data.txt": ""})


@pytest.fixture
def start(backend, project, monkeypatch):
    """Starts a sandbox on `backend`: `docker[-other-disk]` or `native-MECHANISM[-LANDLOCK]`."""
    defaults = {}
    if backend.startswith("docker"):
        from pytest_sandbox.providers.docker import PROVIDER
        from tests.providers.docker.engine import make_image_policy

        defaults = make_image_policy()._asdict()
        if backend != "docker":
            monkeypatch.setattr(
                "pytest_sandbox.providers.docker.container.Handover", UnsharedHandover
            )
    else:
        from pytest_sandbox.providers.native import PROVIDER, sandbox

        _, mechanism, *version = backend.split("-")
        use_mechanism(mechanism, monkeypatch, project)
        if version:
            monkeypatch.setattr(sandbox, "NEWEST_LANDLOCK", int(version[0]))

    @contextmanager
    def start_guest(**policy):
        guest = Guest(None)
        request = make_request(project, **defaults | policy)
        guest.sandbox = PROVIDER.start(
            request._replace(refused=lambda *endpoint: guest.refusals.put(endpoint))
        )
        try:
            yield guest
        finally:
            guest.sandbox.stop()

    return start_guest
