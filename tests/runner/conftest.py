import contextlib
import os
import shutil

import pytest

from pytest_sandbox.providers.native import PROVIDER
from pytest_sandbox.providers.protocol import Request
from pytest_sandbox.routing.policy import Policy
from pytest_sandbox.workspace.project import find_project
from tests import standins
from tests.prerequisites import require_condition
from tests.providers.kubernetes import cluster
from tests.runner.preloaded_pytest import PreloadedPytest
from tests.runner.project import Project, create_project_env

#: The mechanism that this run of the suite is for, or None for the default one.
SELECTED_MECHANISM = os.environ.get("PYTEST_SANDBOX_NATIVE")


@pytest.fixture(autouse=True)
def enforce_own_mechanism(request, monkeypatch):
    """Make a test that `--skip-repeats` deselects fail if it uses the selected mechanism."""
    is_marked = request.node.get_closest_marker("own_mechanism")
    if "provider" not in request.fixturenames or (
        is_marked and request.config.option.on == "native"
    ):
        monkeypatch.setenv("PYTEST_SANDBOX_NATIVE", "see-enforce_own_mechanism-in-conftest")


@pytest.fixture(scope="session")
def provider(request):
    """The provider named by `--on`. A cloud uses its mock server, unless `--live` is given."""
    name = request.config.getoption("on")
    if name == "kubernetes":
        with cluster.use_cluster():
            yield name
        return
    if name not in standins.NAMES or request.config.getoption("live"):
        yield name
        return
    with standins.run_server(name) as standin, pytest.MonkeyPatch.context() as patch:
        for variable, value in standin.env.items():
            patch.setenv(variable, value)
        yield name


@pytest.fixture
def project_directory(tmp_path, provider):
    """The project path. On a cloud it is the same for every test, so provisioning is reused."""
    if provider not in (*standins.NAMES, "kubernetes"):
        return tmp_path / "project"
    shutil.rmtree(shared := tmp_path.parent / "shared", ignore_errors=True)
    return shared / "project"


@pytest.fixture(scope="module")
def preloaded_pytest(provider):
    """Scoped to the module, so that tests which count their child processes never see it."""
    with contextlib.closing(PreloadedPytest(create_project_env())) as client:
        yield client


@pytest.fixture(params=["whole", "marked"])
def project(request, project_directory, provider, preloaded_pytest):
    return Project(project_directory, provider, request.param, preloaded_pytest)


@pytest.fixture
def whole(project_directory, provider, preloaded_pytest):
    return Project(project_directory, provider, "whole", preloaded_pytest)


@pytest.fixture
def mixed(project_directory, provider, preloaded_pytest):
    return Project(project_directory, provider, "mixed", preloaded_pytest)


@pytest.fixture
def only_native(provider):
    if provider != "native":
        pytest.skip("this does not depend on the provider, or is about native alone")


@pytest.fixture(scope="session")
def native_mechanism(tmp_path_factory):
    request = Request(find_project(str(tmp_path_factory.mktemp("probe"))), Policy(), {})
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTEST_SANDBOX_NATIVE", SELECTED_MECHANISM or "")
        return PROVIDER.check(request)


@pytest.fixture(scope="session")
def private_root(request, provider):
    """Skip unless the sandbox has its own root. Landlock and Seatbelt deny paths, not hide them."""
    if provider == "kubernetes":
        pytest.skip("a restricted pod refuses namespaces")
    if provider != "native":
        return
    if SELECTED_MECHANISM == "landlock":
        pytest.skip("Landlock has no mount or PID namespace")
    mechanism = request.getfixturevalue("native_mechanism")
    require_condition(mechanism.startswith(("namespaces", "bubblewrap")), "user namespaces")
