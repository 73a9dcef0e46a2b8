"""A project, and sandboxes of it on the real engine."""

import contextlib

import pytest

from pytest_sandbox.conformance import Guest
from pytest_sandbox.providers.docker import PROVIDER
from pytest_sandbox.providers.protocol import Request
from pytest_sandbox.workspace.project import find_project
from tests.providers.docker.engine import get_test_image, list_project_leftovers, make_image_policy
from tests.workspace.machine import write_files


@pytest.fixture
def project(tmp_path):
    get_test_image()  # skips if there is no engine
    write_files(tmp_path / "my projéct", {"package/module.py": ""})
    yield tmp_path / "my projéct"
    for leftover in list_project_leftovers(tmp_path / "my projéct"):
        PROVIDER.remove(leftover)


@pytest.fixture
def start(project):
    @contextlib.contextmanager
    def start_guest(**changes):
        sandbox = PROVIDER.start(
            Request(find_project(str(project)), make_image_policy(**changes), {})
        )
        try:
            yield Guest(sandbox)
        finally:
            sandbox.stop()

    get_test_image()
    return start_guest
