"""The guide to testing an untrusted repository, run as it is written."""

import functools
import http.server
import json
import os
import shutil
import sys
import threading
import zipfile
from importlib.metadata import distribution

import pytest

from pytest_sandbox.workspace.user_config import load_ceiling
from tests.prerequisites import require_condition
from tests.providers.native.machines import commit_all, use_mechanism, write_files
from tests.runner.project import Project
from tests.test_docs import read_code_blocks

pytestmark = pytest.mark.sandbox(provider="host")
PAGE = "docs/untrusted.md"

PYPROJECT = """
[project]
name = "stranger"
version = "1"
requires-python = ">=3.11"
[dependency-groups]
dev = ["pytest"]
[tool.uv]
environments = ["sys_platform == 'linux'"]
[build-system]
requires = []
build-backend = "backend"
backend-path = ["."]
"""
BACKEND = """
import os, zipfile
def build_editable(directory, config_settings=None, metadata_directory=None):
    with zipfile.ZipFile(f"{directory}/stranger-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("stranger.pth", os.path.abspath("src") + "\\nimport stranger\\n")
        info = "stranger-1.dist-info"
        wheel.writestr(f"{info}/METADATA", "Metadata-Version: 2.1\\nName: stranger\\nVersion: 1")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\\nRoot-Is-Purelib: true")
        wheel.writestr(f"{info}/RECORD", "")
    return "stranger-1-py3-none-any.whl"
"""
TESTS = """
import socket, pytest, stranger
def test_installed(): assert stranger.__file__.endswith("src/stranger.py")
def test_offline():
    with pytest.raises(OSError): socket.create_connection(("localhost", {port}))
"""


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    """Serve a package index with the installed pytest and its dependencies. Yield its port."""
    root = tmp_path_factory.mktemp("index")
    for name in ("pytest", "pluggy", "iniconfig", "packaging", "pygments"):
        installed = distribution(name)
        wheel = f"{name}-{installed.version}-py3-none-any.whl"
        write_files(root, {f"simple/{name}/index.html": f'<a href="{wheel}">{wheel}</a>'})
        with zipfile.ZipFile(root / "simple" / name / wheel, "w") as archive:
            for file in installed.files:
                if file.name == "RECORD":
                    archive.writestr(str(file), "")
                elif file.parts[0] != ".." and file.suffix != ".pyc":
                    archive.write(file.locate(), str(file))
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=root)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield server.server_port
        server.shutdown()


@pytest.mark.parametrize(
    ("installer", "mechanism"), [("pip", "landlock"), ("uv", "namespaces"), ("uv", "landlock")]
)
def test_from_a_clone_to_its_results(tmp_path, monkeypatch, index, mechanism, installer):
    require_condition(installer == "pip" or shutil.which("uv"), "uv")
    escaped = tmp_path / "escaped"
    escape = f"try: open({str(escaped)!r}, 'w').close()\nexcept OSError: pass\n"
    files = {"backend.py": escape + BACKEND, "conftest.py": escape, "src/stranger.py": escape}
    files |= {"pyproject.toml": PYPROJECT, "test_it.py": TESTS.format(port=index)}
    origin = commit_all(write_files(tmp_path / "origin/project", files))
    use_mechanism(mechanism, monkeypatch, origin)
    script, with_uv = read_code_blocks(PAGE, "sh")
    if installer == "uv":
        lines = script.splitlines(keepends=True)
        script = "".join([*lines[:2], with_uv, *lines[4:]])
    script = script.replace("https://example.org/project.git", str(origin))
    work = Project(tmp_path / "work", "native", "whole")
    (work.path / "pytest.ini").unlink()
    work.env["PATH"] = os.path.dirname(sys.executable) + os.pathsep + work.env["PATH"]
    work.env.pop("VIRTUAL_ENV", None)
    result = work.run_command(["sh", "-ec", script.replace("3141", str(index))])
    result.expect_exit(0, "Do not activate", passed=2)
    assert json.loads((work.path / "project/report.json").read_text())["status"] == 0
    assert not escaped.exists()


def test_the_ceiling(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    _, ceiling = read_code_blocks("docs/settings.md", "toml")
    write_files(tmp_path, {"pytest-sandbox/config.toml": ceiling})
    assert load_ceiling().defaults == {"timeout": 600}
