import json
import os
import signal
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.providers.native.machines import MECHANISMS, use_mechanism, write_files
from tests.runner.project import Project, restore_sigint
from tests.terminal import Terminal
from tests.waiting import read_until

pytestmark = pytest.mark.sandbox(provider="host")


@pytest.fixture
def project(tmp_path, request):
    project = Project(tmp_path / "project", request.config.getoption("on"), "whole")
    project.env["PATH"] = os.path.dirname(sys.executable) + os.pathsep + project.env["PATH"]
    project.env.pop("VIRTUAL_ENV", None)
    return project


@pytest.fixture(params=MECHANISMS)
def native(request, project, monkeypatch):
    if project.provider != "native":
        pytest.skip("other providers have an interpreter of their own")
    use_mechanism(request.param, monkeypatch, project.path)
    project.env["PYTEST_SANDBOX_NATIVE"] = request.param
    return project


def build_command(project, *arguments):
    flags = [
        flag.replace("--sandbox-", "--")
        for flag in project.build_command()
        if flag.startswith("--sandbox-")
    ]
    return [sys.executable, "-P", "-m", "pytest_sandbox", "run", *flags, *arguments]


def run(project, *arguments, **options):
    return project.run_command(build_command(project, *arguments), **options)


def test_streams_status_and_discarded_files(project):
    script = "cat; echo $PYTEST_SANDBOX >&2; touch stray; exit 3"
    result = run(project, "--", "sh", "-c", script, input="typed")
    assert result.expect_exit(3, "discarded: stray").out == "typed"
    assert result.err.startswith(project.provider + "\n")
    assert not (project.path / "stray").exists()


def test_much_binary_data_both_ways(project):
    data = os.urandom(12 << 20)
    assert (
        subprocess.check_output(build_command(project, "cat"), input=data, cwd=project.path) == data
    )


def test_closing_stdout_ends_the_command(project):
    with subprocess.Popen(
        build_command(project, "yes"), cwd=project.path, stdout=-1, stderr=-1
    ) as process:
        process.stdout.read(2)
        process.stdout.close()
        assert process.stderr.read() == b""
    assert process.returncode == 128 + signal.SIGPIPE


@pytest.mark.parametrize(
    ("arguments", "status", "phrase"),
    [
        (["--", "sh", "-c", "kill -SEGV $$"], 139, ""),
        (["--", "absent-program"], 127, "cannot run 'absent-program'"),
        (["--timeout=0.3", "--", "sleep", "60"], 124, "timeout of 0.3 s"),
        (["--timeout=soon", "--", "true"], 2, "--timeout='soon'"),
        (["--provider=dokcer", "--", "true"], 2, "Did you mean 'docker'?"),
        ([], 2, "no command was given"),
    ],
)
def test_exit_statuses(project, arguments, status, phrase):
    run(project, *arguments).expect_exit(status, phrase)


def test_write_and_artifacts(project):
    run(
        project,
        "--write=kept",
        "--artifacts=*.log",
        "--",
        "sh",
        "-c",
        "echo a > kept; echo b > it.log",
    )
    assert (project.path / "kept").read_text() == "a\n"
    assert (project.path / ".sandbox-artifacts/it.log").read_text() == "b\n"


def test_an_untrusted_repository_runs_nothing_and_widens_nothing(project, tmp_path):
    trap = tmp_path / "ran"
    project.env["API_TOKEN"] = "secret"
    project.write(
        {"pytest.ini": "[pytest]\naddopts = --sandbox-provider=auto\nsandbox_allow = host env"},
        test_it="""
        import os, pytest
        @pytest.mark.sandbox("host", env=["API_TOKEN"])
        def test_it(): assert "PYTEST_SANDBOX" in os.environ and "API_TOKEN" not in os.environ
        """,
    )
    project.commit_files()
    project.write({".env": ""})
    project.run_git("config", "core.fsmonitor", f"touch {trap}")
    project.write({"bin/git": f"#!/bin/sh\ntouch {trap}"})
    (project.path / "bin/git").chmod(0o755)
    project.env["PATH"] = f"{project.path}/bin:{project.env['PATH']}"
    arguments = ["--", "python", "-m", "pytest", "-p", "sandbox"]
    run(project, *arguments).expect_exit(0, "1 passed")
    assert not trap.exists()


def test_ctrl_c_reaches_the_command(project):
    script = "trap 'echo caught; exit 9' INT; echo ready; while :; do sleep 0.1; done"
    options = {"cwd": project.path, "stdout": -1, "stdin": -3, "text": True}
    with subprocess.Popen(
        build_command(project, "sh", "-c", script), preexec_fn=restore_sigint, **options
    ) as process:
        read_until(process, "ready")
        process.send_signal(signal.SIGINT)
        assert (process.communicate(timeout=120)[0], process.returncode) == ("caught\n", 9)


def test_an_interactive_shell(project):
    with Terminal(build_command(project, "--env=PS1=prompt>", "sh"), project.path) as terminal:
        terminal.expect_output("prompt>")
        terminal.send_input("sh -c 'stty size; exec sleep 600'\n")
        terminal.expect_output("30 100")
        terminal.send_input("\x03")
        terminal.expect_output("prompt>")
        terminal.send_input("exit 5\n")
        assert terminal.wait() == 5


def test_the_active_venv_and_its_editable_sources(native, tmp_path):
    venv.create(active := tmp_path / "active", symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": active}))
    write_files(tmp_path, {"source/module.py": "", packages / "it.pth": f"{tmp_path}/source"})
    env = {"VIRTUAL_ENV": str(active), "PATH": f"{active}/bin:/usr/bin:/bin"}
    code = "import module, os, sys; print(sys.prefix, os.environ['PATH'])"
    assert run(native, "python", "-c", code, env=env).out == f"{active} {env['PATH']}\n"


def test_a_venv_that_was_made_inside_serves_the_next_run(native):
    script = """python -m venv --without-pip .venv; cd .venv
        printf '#!%s/bin/python\\nimport sys, own; print(sys.prefix, own.__file__)' "$PWD" > bin/it
        chmod +x bin/it; dirname "$PWD" > "$(echo lib/*/site-packages)/own.pth"
    """
    native.write(own="")
    run(native, "--write=.venv", "sh", "-c", script).expect_exit(0, "Do not activate")
    assert (native.path / ".venv/bin/it").read_text().startswith(f"#!{native.path}/.venv/bin/")
    again = run(native, "sh", "-c", "pwd; it", env={"PATH": "/usr/bin:/bin"}).expect_exit(0)
    root, *paths = again.out.split()
    assert (paths, again.err) == ([f"{root}/.venv", f"{root}/own.py"], "")


def test_a_projects_venv_opens_nothing(native, tmp_path):
    private = write_files(tmp_path / "private", {"bin/python": "secret", "lib/notes": "secret"})
    (private / "bin/python").chmod(0o755)
    files = {"pyvenv.cfg": f"home = {private}/bin", "lib/python3/site-packages/a.pth": str(private)}
    (write_files(native.path / ".venv", files | {"bin/a": ""}) / "bin/python").symlink_to(
        private / "bin/python"
    )
    for env in ({}, {"VIRTUAL_ENV": f"{native.path}/.venv"}):
        assert (
            run(native, "cat", f"{private}/bin/python", f"{private}/lib/notes", env=env).out == ""
        )


def test_no_other_link_comes_back_with_a_venv(project):
    script = "mkdir -p v/bin; touch v/pyvenv.cfg; ln -s /bin/sh v/bin/python; ln -s /etc v/lib"
    run(project, "--write=v", "sh", "-c", script).expect_exit(125, "outside the written directory")
    assert not any(path.is_symlink() for path in project.path.rglob("*"))


@pytest.mark.parametrize("flag", ["--read=link", "--write=link", "--report=link/report.json"])
def test_a_link_in_the_project_does_not_redirect_a_flag(project, tmp_path, flag):
    (tmp_path / "private").mkdir()
    (project.path / "link").symlink_to(tmp_path / "private")
    run(project, flag, "touch", "link/new").expect_exit(2, "through a link in the project")
    assert list((tmp_path / "private").iterdir()) == []


def test_last_failed(project):
    project.write(test_it="def test_good(): pass\ndef test_bad(): assert 0")
    run(project, "python", "-m", "pytest").expect_exit(1, failed=1, passed=1)
    assert "passed" not in run(project, "python", "-m", "pytest", "--lf").expect_exit(1).counts


def test_report(project):
    def run_with_report(*arguments):
        result = run(project, "--report=out/report.json", *arguments)
        data = json.loads(text := (project.path / "out/report.json").read_text())
        assert (data["status"], "hunter2" in text) == (result.code, False)
        return data

    data = run_with_report(
        "--env=KEY=hunter2", "--timeout=1m", "--network=a.test", "sh", "-c", "touch stray; exit 3"
    )
    assert (data["status"], data["discarded"], data["provider"]) == (
        3,
        ["stray"],
        project.provider,
    )
    assert (data["policy"]["env"], data["policy"]["timeout"]) == (["KEY"], 60)
    assert (data["policy"]["network"], data["policy"]["hosts"]) == (False, ["a.test"])
    assert data["mechanism"] and data["seconds"] > 0
    assert run_with_report("--timeout=0.2", "sleep", "60")["timed_out"]
    project.env |= {"PYTEST_SANDBOX_NATIVE": "off"}
    refused = run_with_report("--provider=native", "true")
    assert refused.keys() == data.keys() and "is off" in refused["error"]


def test_files_that_a_command_was_denied_are_listed(native, tmp_path):
    native.env["HOME"] = str(tmp_path / "home")
    native.write({".env": "KEY=1", "../home/samples/a.txt": "", "../home/.gitconfig": ""})
    script = "cat .env ~/absent; ls ~/samples; git config user.name; exit 3"
    result = native.run_command(build_command(native, "--report=r.json", "sh", "-c", script))
    result.expect_exit(3, "blocked: ", "--read=.env")
    denials = json.loads((native.path / "r.json").read_text())["denials"]
    assert {denial["name"] for denial in denials} == {".env", "~/samples"}
