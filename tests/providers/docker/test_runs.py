"""Whole pytest runs on a real engine."""

import glob
import json
import os
import shutil
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from pytest_sandbox.providers.docker import PROVIDER
from tests.prerequisites import require_condition
from tests.providers.docker.engine import (
    build_modified_image,
    get_test_image,
    list_project_leftovers,
)
from tests.workspace.machine import read_example, run_git, write_files

pytestmark = pytest.mark.sandbox(provider="host")


def get_docker_options(image=None):
    image = image or get_test_image()
    return ["--sandbox-provider=docker", f"--sandbox-image={image}", "--sandbox-install=none"]


def find_other_python():
    """Return a Python whose version differs from the test image's, or skip."""
    pyenv = os.environ.get("PYENV_ROOT", os.path.expanduser("~/.pyenv"))
    for minor in range(12, 16):
        name = f"python3.{minor}"
        for python in (*glob.glob(f"{pyenv}/versions/*/bin/{name}"), shutil.which(name)):
            if python and subprocess.run([python, "-V"], capture_output=True).returncode == 0:
                return python
    return require_condition(False, "Python 3.12 or later")


def test_an_editable_project_with_a_compiled_dependency_on_another_python(tmp_path, pytestconfig):
    image, project, venv = get_test_image(), tmp_path / "project", tmp_path / "venv"
    tests = """
import sys, markupsafe._speedups, app

def test_escapes():
    assert (sys.version_info[:2], app.safe("<")) == ((3, 11), "&lt;")

def test_fails():
    app.fail()
"""
    files = {
        "pyproject.toml": '[project]\nname = "app"\nversion = "1"\ndependencies = ["markupsafe"]',
        "src/app/__init__.py": "from markupsafe import escape as safe\ndef fail():\n    1 / 0\n",
        "tests/test_app.py": tests,
    }
    write_files(project, files)
    subprocess.run([find_other_python(), "-m", "venv", "--without-pip", venv], check=True)
    requirements = [f"{pytestconfig.rootpath}[docker]", "pytest-cov", "-e", project]
    pip = [sys.executable, "-m", "pip", "--python", venv, "install", "-q", "--no-compile"]
    subprocess.run([*pip, *requirements], check=True)

    def run():
        reports = ["--cov=app", "--cov-report=json", "--junitxml=junit.xml", "--tb=native"]
        command = [venv / "bin/pytest", *get_docker_options(image)[:2], *reports]
        return subprocess.run(command, cwd=project, capture_output=True, text=True)

    first = run()
    assert "1 failed, 1 passed" in first.stdout, first.stdout + first.stderr
    assert "markupsafe==" in first.stderr
    frame = f'File "{project}/src/app/__init__.py", line 3'
    assert frame in first.stdout
    assert frame in ElementTree.parse(project / "junit.xml").find(".//failure").text
    measured = json.loads((project / "coverage.json").read_text())["files"]
    assert measured["src/app/__init__.py"]["executed_lines"] == [1, 2, 3]

    write_files(
        project, {"src/app/__init__.py": files["src/app/__init__.py"].replace("1 / 0", "pass")}
    )
    second = run()
    assert "2 passed" in second.stdout
    assert "installing" in first.stderr
    assert "installing" not in second.stderr
    for leftover in PROVIDER.leftovers():
        if leftover.project == str(project):
            PROVIDER.remove(leftover)


def test_one_run_mixes_host_native_and_docker(pytester):
    image = get_test_image()
    pytester.makepyfile(
        f"""
        import os, pytest

        @pytest.mark.parametrize("where", [
            None,
            pytest.param("native", marks=pytest.mark.sandbox("native")),
            pytest.param("docker", marks=pytest.mark.sandbox("docker", image={image!r})),
        ])
        def test_place(where):
            assert os.environ.get("PYTEST_SANDBOX") == where
        """
    )
    pytester.runpytest_subprocess("--sandbox-install=none").assert_outcomes(passed=3)
    assert list_project_leftovers(pytester.path) == []


def test_conftest_imports_what_only_the_image_has(pytester):
    pytester.makeconftest("import only_here")
    pytester.makepyfile("def test_it(): pass")
    with build_modified_image("touch /usr/lib/python3/dist-packages/only_here.py") as image:
        pytester.runpytest_subprocess(*get_docker_options(image)).assert_outcomes(passed=1)


def test_running_out_of_memory_is_named_and_the_run_goes_on(pytester):
    pytester.makepyfile("def test_greedy(): b'x' * (1 << 30)\ndef test_next(): pass")
    result = pytester.runpytest_subprocess(*get_docker_options(), "--sandbox-memory=200M")
    result.assert_outcomes(failed=1, passed=1)
    assert "out of memory" in result.stdout.str()


def test_auto_moves_on_when_docker_cannot_start(pytester, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", "unix:///absent.sock")
    pytester.makepyfile(
        """
        import os, pytest

        @pytest.mark.sandbox("docker", auto=True)
        def test_it():
            assert os.environ["PYTEST_SANDBOX"] == "native"
        """
    )
    result = pytester.runpytest_subprocess()
    result.assert_outcomes(passed=1)
    assert "unix:///absent.sock does not answer" in result.stdout.str()


def test_the_fixtures_example(pytester):
    pytester.makepyfile(test_script=read_example("fixture.md", "test_script.py"))
    result = pytester.runpytest_subprocess(*get_docker_options(), "--sandbox-marked-only")
    result.assert_outcomes(passed=1)
    assert not (pytester.path / "out").exists()


def test_a_narrow_scope_leaves_nothing_for_the_next_test(pytester):
    pytester.makepyfile(
        """
        import os, pytest

        @pytest.mark.parametrize("turn", range(3))
        def test_it(turn):
            for directory in (".", "/tmp", "/var/tmp", "/dev/shm", os.environ["HOME"]):
                open(f"{directory}/mine", "x").close()
        """
    )
    result = pytester.runpytest_subprocess(*get_docker_options(), "--sandbox-scope=function")
    result.assert_outcomes(passed=3)


def test_a_rootdir_behind_a_link_and_below_the_repository(pytester):
    files = {"sub/pytest.ini": "", "sub/test_it.py": "def test_it(): open('../top').close()"}
    write_files(pytester.path / "real", {**files, "top": ""})
    run_git(pytester.path / "real", "init")
    run_git(pytester.path / "real", "add", ".")
    (pytester.path / "link").symlink_to("real")
    os.chdir("link/sub")  # pytester changes back
    result = pytester.runpytest_subprocess(
        *get_docker_options(), pytester.path / "link/sub/test_it.py"
    )
    result.assert_outcomes(passed=1)
