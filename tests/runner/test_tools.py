"""Everyday tools give in a sandbox what they give on the host."""

import os
import re
import shutil

import pytest

from tests.prerequisites import require_condition
from tests.providers.native.machines import use_mechanism
from tests.runner.project import Project

pytestmark = [pytest.mark.sandbox(provider="host"), pytest.mark.own_mechanism]


@pytest.fixture
def project(provider, only_native, tmp_path, monkeypatch):
    """Under Landlock, where the project is a copy at another path."""
    project = Project(tmp_path / "user's project", provider, "whole")
    use_mechanism("landlock", monkeypatch, project.path)
    (tmp_path / "home").mkdir()
    project.env |= {"HOME": str(tmp_path / "home"), "PYTEST_SANDBOX_NATIVE": "landlock"}
    project.env.pop("XDG_CONFIG_HOME", None)
    return project


def test_git_sees_a_clean_work_tree(project):
    require_condition(shutil.which("git-lfs"), "git-lfs")
    project.write(
        {
            ".gitattributes": "*.bin filter=lfs -text\n",
            "model.bin": "weights",
            "real_home.txt": project.env["HOME"],
            "../home/.config/git/ignore": "*.swp\n__pycache__\n",
        },
        test_git="""
        import subprocess
        def run_git(command): return subprocess.getoutput(f"git {command}")
        def test_index(): assert run_git("diff-files --name-only -- model.bin") == ""
        def test_status(): assert run_git("status --porcelain") == ""
        def test_settings():
            assert "git-lfs" in run_git("config --global filter.lfs.process")
            assert "passphrase" not in run_git("config --list")
        def test_real_home():
            real_home = open("real_home.txt").read()
            assert not subprocess.call(["env", f"HOME={real_home}", "git", "log", "-1"])
        def test_change():
            open("model.bin", "w").write("changed")
            assert run_git("status --porcelain") == " M model.bin"
        """,
    )
    os.utime(project.path / "model.bin", (1e9, 1e9))
    commands = """git lfs install --skip-repo && git config --global filter.crypt.clean passphrase
        git init -q && git add -A && git -c user.name=a -c user.email=a@b.invalid commit -qm a"""
    project.run_command(["sh", "-ec", commands]).expect_exit(0)
    project.write({"notes.swp": ""})
    result = project.run().expect_exit(1, "sandbox_read = ~/.gitconfig", passed=5)
    assert re.findall(r"test_git.py::\w+", result.out.split("sandbox denials")[1]) == [
        "test_git.py::test_real_home"
    ]


def test_server_that_retries_a_refused_bind(project, tmp_path):
    """A mock of Xvfb as pytest-xvfb starts it, which tries one socket name after another."""
    project.write(
        server=f"""
        import itertools, socket
        for number in itertools.count():
            try: socket.socket(socket.AF_UNIX).bind(f"/tmp/{tmp_path.name}/{{number}}")
            except OSError: continue
        """,
        conftest="""
        import subprocess, sys
        def pytest_configure():
            subprocess.run([sys.executable, "server.py"], check=True, timeout=60)
        """,
    )
    project.run().expect_exit(3, "SIGKILL", "sandbox_write = /tmp\n")
