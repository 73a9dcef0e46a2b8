"""Packages that only the plugin's extras require. The sandbox is a directory and processes here."""

import contextlib
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from pytest_sandbox.routing.policy import Policy
from pytest_sandbox.workspace.dependencies.import_server import ImportServer
from pytest_sandbox.workspace.project import find_project
from pytest_sandbox.workspace.provision import provision
from pytest_sandbox.workspace.request import Request
from tests.workspace.machine import Machine

pytestmark = pytest.mark.sandbox(provider="host")

#: Each package's requirements.
PACKAGES = {
    "pytest_sandbox": ["runtime", "sdk; extra == 'cloud'"],
    "sdk": ["transport", "shared", "plugin", "removed"],
    "app": ["shared"],
    "plugin": ["helper"],
    **{name: [] for name in ("runtime", "transport", "shared", "helper", "removed")},
}
DEFERRED = {"sdk", "transport", "removed"}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    machine = Machine(tmp_path, monkeypatch)
    for name, requirements in PACKAGES.items():
        files = {f"{name}/__init__.py": "'Its docstring.'\nfrom .core import NAME"}
        machine.install_package(
            name,
            files | {f"{name}/core.py": f"NAME = {name!r}"},
            headers=["Provides-Extra: cloud", *(f"Requires-Dist: {line}" for line in requirements)],
            extra_files={"entry_points.txt": "[pytest11]\nx = plugin" * (name == "plugin")},
        )
    return machine


@contextlib.contextmanager
def run_sandbox(machine):
    def spawn(argv, *, env, cwd):
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        return stack.enter_context(subprocess.Popen(argv, cwd=cwd, bufsize=0, **pipes))

    shutil.rmtree(machine.store.parent, ignore_errors=True)
    machine.progress = []
    project, python = (
        find_project(str(machine.project)),
        str(machine.directory / "image/bin/python"),
    )
    request = Request(project, Policy(), {}, progress=machine.progress.append)
    options = {"store": str(machine.store), "root": str(machine.root), "python": python}
    with contextlib.ExitStack() as stack:
        machine.result = provision(
            spawn, request, **options, cloud=True, is_single_run=True, defers_packages=True
        )
        venv = machine.result.env["VIRTUAL_ENV"]
        with contextlib.closing(ImportServer(spawn, python, venv, request.progress)):
            yield


def list_missing_packages(machine):
    paths = machine.store.glob("venv/lib/*/site-packages/*/core.py")
    return PACKAGES.keys() - {path.parent.name for path in paths}


def test_an_sdk_is_uploaded_only_when_it_is_imported(machine):
    with run_sandbox(machine):
        assert (
            machine.run_python("import importlib.metadata as m; print(m.version('sdk'))") == "1.0"
        )
        assert list_missing_packages(machine) == DEFERRED
    with run_sandbox(machine), ThreadPoolExecutor() as pool:
        assert not machine.installed_anything
        code = "import sdk; print(sdk.NAME, sdk.__doc__, [n for n in vars(sdk) if n[:2] != '__'])"
        outputs = set(pool.map(machine.run_python, [code] * 3))
        assert outputs == {"sdk Its docstring. ['core', 'NAME']"}
        assert list_missing_packages(machine) == DEFERRED - {"sdk"}

        for path in machine.site.glob("removed*"):
            shutil.rmtree(path)
        assert machine.run_python("import removed") == (
            "RuntimeError: pytest-sandbox failed to upload the package removed to the sandbox"
        )
        assert machine.progress[-1].startswith("the package 'removed' cannot be uploaded")
        assert machine.run_python("import transport; print(transport.NAME)") == "transport"
