import contextlib
import os

import pytest

from tests.prerequisites import require_mock_server
from tests.providers.cloud.support import CloudRun
from tests.standins import run_server

PREFIXES = ("E2B_", "DAYTONA_", "CUBE_", "SANDBOX_")


@pytest.fixture(scope="session")
def servers():
    """Starts each mock server when it is first needed."""
    running = {}
    with contextlib.ExitStack() as stack:

        def get_server(name):
            require_mock_server(name)
            if name not in running:
                running[name] = stack.enter_context(run_server(name))
                running[name].name = name
            return running[name]

        yield get_server


@pytest.fixture
def no_account(request, monkeypatch):
    """`--live` leaves real keys in the environment, and only the conformance suite may use them."""
    if request.config.getoption("live"):
        for name in [variable for variable in os.environ if variable.startswith(PREFIXES)]:
            monkeypatch.delenv(name)


@pytest.fixture
def standin(request, servers, no_account, monkeypatch, create_cache):
    standin = servers(request.param)
    for name, value in (standin.env | {"XDG_CACHE_HOME": create_cache()}).items():
        monkeypatch.setenv(name, value)
    yield standin
    standin.reset_state()


@pytest.fixture
def project(tmp_path):
    (tmp_path / "project").mkdir()
    (tmp_path / "project" / "data.txt").write_text("original")
    return tmp_path / "project"


@pytest.fixture
def new_run(standin, project):
    runs = []

    def create_run():
        runs.append(CloudRun(standin.name, project))
        return runs[-1]

    yield create_run
    standin.failures.clear()
    standin.key_is_valid = True
    for run in runs:
        for lease in run.leases:
            run.pool.discard_lease(lease)
        run.provider.close()


@pytest.fixture
def another_computer(monkeypatch, create_cache):
    """Switches to an empty cache, so that later runs know only what the service reports."""
    return lambda: monkeypatch.setenv("XDG_CACHE_HOME", create_cache())
