"""Each setting that a denial suggests gives plain pytest's result, and can be committed."""

import shutil
import socket
import tempfile
from pathlib import Path

import pytest

from tests.prerequisites import require_condition
from tests.providers.native.machines import use_mechanism
from tests.runner.project import Project, get_suggestion

pytestmark = pytest.mark.sandbox(provider="host")

MAX_ROUNDS = 3
MECHANISMS = ("namespaces", "landlock")
EVERY_KIND = """
import glob, os, pathlib, socket, subprocess, tempfile
HOME = pathlib.Path.home()
def test_variable(): assert os.environ["APP_MODE"]
def test_hidden_file(): assert open(".env").read()
def test_file(): assert (HOME / "my settings.ini").read_text()
def test_directory(): assert glob.glob(f"{{HOME}}/samples/*.txt")
def test_write(): (HOME / "output/result.txt").write_text("done")
def test_update(): open("credentials.json", "r+").close()
def test_program(): subprocess.run([HOME / "tool"], check=True)
def test_port(): socket.create_connection(("127.0.0.1", {port})).close()
def test_socket(): socket.socket(socket.AF_UNIX).connect({socket_path!r})
"""
WRITES_SUMMARY = """
import os
def pytest_sessionfinish():
    if path := os.environ.get("STEP_SUMMARY"):
        with open(path, "a") as file: file.write("done")
"""


@pytest.fixture
def base_directory():
    """Not under /tmp, which Landlock can make writable only if the project is elsewhere."""
    directory = Path(tempfile.mkdtemp(dir="/var/tmp"))
    yield directory
    shutil.rmtree(directory)


@pytest.fixture(params=[pytest.param(name, marks=pytest.mark.own_mechanism) for name in MECHANISMS])
def project(request, provider, base_directory, monkeypatch):
    project = Project(base_directory / "project", provider, "whole")
    project.env["HOME"] = str(base_directory / "home")
    if provider == "native":
        use_mechanism(request.param, monkeypatch, project.path)
        project.env["PYTEST_SANDBOX_NATIVE"] = request.param
    elif provider != "docker" or request.param == "landlock":
        pytest.skip("needs a provider on this machine, once for each of its mechanisms")
    return project


def apply_suggestions(project, launcher=()):
    """Paste each suggested setting into pytest.ini until the run passes. Return that result."""
    settings, command = {}, [*launcher, *project.build_command()]
    for _ in range(MAX_ROUNDS):
        if not (result := project.run_command(command)).code:
            return result
        for setting in get_suggestion(result, "To allow").split("sandbox_")[1:]:
            settings[setting.partition(" ")[0]] = f"sandbox_{setting}"
        project.write({"pytest.ini": "[pytest]\n" + "".join(settings.values())})
    return project.run_command(command)


def test_every_kind_of_denial(project, base_directory):
    socket_path = str(base_directory / "service.sock")
    summary_path = base_directory / "runner/summary-1.md"
    home_files = ("my settings.ini", "samples/a.txt", "output/earlier.txt")
    project.write({f"../home/{name}": "text" for name in home_files})
    project.write({".env": "KEY=secret", "../runner/summary-1.md": ""}, conftest=WRITES_SUMMARY)
    project.write({"credentials.json": "{}", "../home/tool": "#!/bin/sh\n"})
    (base_directory / "home/tool").chmod(0o755)
    project.env |= {"APP_MODE": "strict", "STEP_SUMMARY": str(summary_path)}
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_server(socket_path, family=socket.AF_UNIX),
    ):
        source = EVERY_KIND.format(port=server.getsockname()[1], socket_path=socket_path)
        project.write(test_kinds=source)
        apply_suggestions(project).expect_exit(0, passed=source.count("def test_"))
    assert summary_path.read_text() == "done"
    assert (base_directory / "home/output/result.txt").read_text() == "done"
    settings = (project.path / "pytest.ini").read_text()
    assert "$STEP_SUMMARY" in settings and "summary-1" not in settings


def test_literal_temp_directory(project):
    project.write(test_tmp="import tempfile\ndef test_a(): tempfile.NamedTemporaryFile(dir='/tmp')")
    apply_suggestions(project).expect_exit(0, passed=1)


def test_display_of_xvfb_run(project, only_native):
    require_condition(shutil.which("xvfb-run"), "xvfb-run")
    project.write(
        test_window="""
        import ctypes, pytest
        def test_window():
            open_connection = ctypes.CDLL("libX11.so.6").XOpenDisplay
            open_connection.restype = ctypes.c_void_p
            if not open_connection(None):
                pytest.skip("cannot open display")
        """
    )
    apply_suggestions(project, ["xvfb-run", "--auto-servernum"]).expect_exit(0, passed=1)
    settings = (project.path / "pytest.ini").read_text()
    assert "= $XAUTHORITY\n" in settings and "= /tmp/.X11-unix\n" in settings


def test_downloaded_program_and_engine_socket(project, base_directory):
    """The browser and the engine are mocks."""
    browser_directory = base_directory / "home/.cache/browsers/build-1"
    script = '#!/bin/sh\ncat "${0%/*}/resources"'
    project.write({f"{browser_directory}/browser": script, f"{browser_directory}/resources": ""})
    (browser_directory / "browser").chmod(0o755)
    socket_path = str(base_directory / "docker.sock")
    project.write(
        test_tools=f"""
        import os, socket
        def test_browser(): assert not os.system("~/.cache/browsers/build-1/browser")
        def test_engine(): socket.socket(socket.AF_UNIX).connect({socket_path!r})
        """
    )
    with socket.create_server(socket_path, family=socket.AF_UNIX):
        project.run().expect_exit(1, f"allowing {socket_path} gives the tests control of the host")
        apply_suggestions(project).expect_exit(0, passed=2)
    assert "sandbox_read = ~/.cache/browsers\n" in (project.path / "pytest.ini").read_text()


def test_committed_paths_that_this_machine_lacks(whole, tmp_path):
    whole.env["HOME"] = str(tmp_path / "home[1]")
    whole.write(
        {
            "pytest.ini": """
                [pytest]
                sandbox_read =
                    .env
                    ~/catalogues
                    ~/data/**/*.csv
                    ~/absent/*.csv
                sandbox_write =
                    $UNSET_VARIABLE/output
                    ~/absent/docker.sock
                sandbox_hide = read:~/data/other.txt
                """,
            "../home[1]/data/2026/a.csv": "",
            "../home[1]/data/other.txt": "",
        },
        test_paths="""
        import pathlib
        def test_paths():
            home = pathlib.Path.home()
            (home / "catalogues").mkdir()
            assert (home / "data/2026/a.csv").exists() and not (home / "data/other.txt").exists()
        """,
    )
    whole.run().expect_exit(0, passed=1)
