"""Common operating system features work inside a sandbox."""

import os
import shutil
import subprocess

import pytest

from tests import standins
from tests.prerequisites import require_condition
from tests.providers.native.machines import MECHANISMS, use_mechanism, write_files
from tests.runner.project import Project

pytestmark = [pytest.mark.sandbox(provider="host"), pytest.mark.own_mechanism]


def pytest_generate_tests(metafunc):
    is_native = metafunc.config.getoption("on") == "native"
    metafunc.parametrize("mechanism", MECHANISMS if is_native else [None])


@pytest.fixture
def home(tmp_path):
    return write_files(tmp_path / "home", {".profile": ""})


@pytest.fixture
def project(project_directory, provider, mechanism, monkeypatch, home):
    if mechanism:
        project_directory.mkdir(parents=True)
        use_mechanism(mechanism, monkeypatch, project_directory)
    project = Project(project_directory, provider, "whole")
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    project.env |= {"HOME": str(home), "XDG_CACHE_HOME": cache, "XDG_CONFIG_HOME": ""}
    project.env.pop("GIT_CONFIG_GLOBAL", None)
    return project


def test_named_paths_in_the_home_directory_are_under_the_tilde(project, home):
    write_files(home, {".cache/models/small": "weights", ".cache/other": "", "notes": "note"})
    project.write(
        test_it="""
        from pathlib import Path
        def test_it():
            assert (Path.home() / ".cache/models/small").read_text() == "weights"
            assert Path("~/notes").expanduser().read_text() == "note"
            assert [it.name for it in (Path.home() / ".cache").iterdir()] == ["models"]
            (Path.home() / ".cache/mine").write_text("")
        """
    )
    flags = ("--sandbox-read=~/.cache/models", "--sandbox-read=~/notes")
    project.run(*flags, "--sandbox-hide=read:~/.cache/other").expect_exit(0, passed=1)
    assert not (home / ".cache/mine").exists()


def test_git_knows_the_user_but_none_of_their_credentials(project, home, only_native):
    config = """[include]\npath = more\n[credential]\nhelper = store\n[core]\nhooksPath = /hooks
[http]\nextraHeader = hunter2\n[safe]\ndirectory = /a\ndirectory = /b\n[alias]\nx = !true"""
    identity = '[user]\nname = "A \\"B\\" #c"\nemail = a@example.invalid'
    write_files(home, {".gitconfig": config, "more": identity})
    project.write(
        test_it="""
        from subprocess import getoutput
        def test_commit(tmp_path, monkeypatch):
            monkeypatch.chdir(tmp_path)
            getoutput("git init -q; git commit -qm x --allow-empty")
            assert getoutput("git log --format=%an") == 'A "B" #c'
        def test_settings():
            keys = getoutput("git config --global --list --name-only").split()
            assert keys == ["user.name", "user.email", "safe.directory", "safe.directory"]
        def test_another_home(tmp_path, monkeypatch):
            monkeypatch.setenv("HOME", str(tmp_path))
            assert getoutput("git config user.name") == ""
            (tmp_path / ".gitconfig").write_text("[user]\\nname = other")
            assert getoutput("git config user.name") == "other"
        """
    )
    project.run().expect_exit(0, passed=3)


def test_search_paths_lead_to_what_the_test_has_built(project, only_native):
    require_condition(shutil.which("cc"), "a C compiler")
    build = "echo 'int f(void) { return %d; }' | cc -shared -fPIC -x c - -o lib/libf.so"
    project.write(
        {"lib/keep": "", "bin/keep": "", "relative/keep": ""},
        test_it=f"""
        import ctypes, os, pathlib, subprocess
        def test_library():
            subprocess.run({build % 2!r}, shell=True, check=True)
            assert ctypes.CDLL("libf.so").f() == 2
        def test_programs():
            for name in ("bin/one", "relative/two"):
                pathlib.Path(name).write_text("#!/bin/sh\\necho new")
                os.chmod(name, 0o755)
            assert subprocess.getoutput("one; two") == "new\\nnew"
        def test_a_variable_that_was_passed_in():
            pathlib.Path(os.environ["OUTPUT"]).write_text("new")
            assert pathlib.Path("lib/keep").read_text() == "new"
        """,
    )
    subprocess.run(build % 1, shell=True, check=True, cwd=project.path)
    env = {
        "PATH": f"{project.path}/bin:relative:{os.environ['PATH']}",
        "LD_LIBRARY_PATH": f"{project.path}/lib",
        "OUTPUT": f"{project.path}/lib/keep",
    }
    project.run("--sandbox-env=OUTPUT", env=env).expect_exit(0, passed=3)


def test_files_are_not_memory(project):
    project.write(
        test_it="""
        import pathlib, pytest
        @pytest.mark.parametrize("place", ["temp", "home"])
        def test_it(place, tmp_path):
            with open((tmp_path if place == "temp" else pathlib.Path.home()) / "big", "wb") as file:
                for _ in range(200):
                    file.write(bytes(1 << 20))
                    file.flush()
        """
    )
    project.run("--sandbox-memory=160M").expect_exit(0, passed=2)


def test_leftover_children_do_not_hold_the_results_back(project):
    project.write(
        test_it="""
        import multiprocessing, signal, time
        def stubborn(ready):
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            ready.set()
            time.sleep(3600)
        def test_it():
            context = multiprocessing.get_context("fork")
            context.Process(target=stubborn, args=[ready := context.Event()]).start()
            ready.wait()
        """
    )
    project.run("--sandbox-scope=function", "--sandbox-artifacts=none").expect_exit(0, passed=1)


def test_few_open_files(project, only_native):
    project.write(test_it="def test_one(): pass\ndef test_two(): pass")
    limited = ["sh", "-c", 'ulimit -n 64; exec "$@"', "-"]
    project.run_command([*limited, *project.build_command("--sandbox-scope=function")]).expect_exit(
        0, passed=2
    )


def test_everyday_questions_and_tools(project):
    project.env["USER"] = "someone"
    project.write(
        test_it="""
        import getpass, io, os, pathlib, pytest, subprocess, sys, tarfile
        def test_proc_describes_this_process():
            words = pathlib.Path("/proc/self/cmdline").read_text().split("\\0")[:-1]
            assert words == [sys.executable, *sys.argv]
            assert "PYTEST_SANDBOX=" in pathlib.Path("/proc/self/environ").read_text()
        def test_we_hold_no_socket():
            links = (it for it in pathlib.Path("/proc/self/fd").iterdir() if it.exists())
            assert not [it for it in links if it.is_socket()]
        def test_the_home_directory_without_its_variable(monkeypatch):
            home = pathlib.Path.home()
            monkeypatch.delenv("HOME")
            assert pathlib.Path.home() == home
        @pytest.mark.parametrize("path", ["/dev/stderr", "/dev/fd/1", "$(tty)", "/proc/self/fd/1"])
        def test_a_terminal_can_be_opened_again(path):
            master, slave = os.openpty()
            streams = dict.fromkeys(["stdin", "stdout", "stderr"], slave)
            subprocess.run(f"echo again > {path}", shell=True, check=True, **streams)
            assert os.read(master, 5) == b"again"
        def test_a_childs_priorities():
            with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
                subprocess.run(["ionice", "-c3", f"-p{child.pid}"], check=True)
        def test_the_user_has_a_name():
            assert getpass.getuser()
        def test_tar_unpacks_another_users_files(tmp_path):
            with tarfile.open(tmp_path / "it.tar", "w") as archive:
                for name, kind in (("d", tarfile.DIRTYPE), ("d/f", tarfile.REGTYPE)):
                    entry = tarfile.TarInfo(name)
                    entry.type, entry.uid, entry.gid, entry.mode = kind, 1234, 1234, 0o755
                    archive.addfile(entry, io.BytesIO())
            subprocess.run("tar xf it.tar && rm -r d", shell=True, cwd=tmp_path, check=True)
        def test_a_write_follows_a_renamed_directory(monkeypatch):
            top = os.getcwd()
            with open("logs/day/log", "w") as log:
                monkeypatch.chdir("logs/day")
                os.rename(f"{top}/logs", f"{top}/old")
                log.write("later")
            assert pathlib.Path(top, "old/day/log").read_text() == open("log").read() == "later"
            assert not os.path.exists(f"{top}/logs")
        """
    )
    project.write({"logs/day/log": ""})
    project.run().expect_exit(0, passed=11)


def test_a_runaway_meets_a_cap_or_the_header_says_that_there_is_none(project, provider):
    if provider in standins.NAMES and os.geteuid() == 0:
        pytest.skip("a mock server's user is root under another id, whom the kernel does not limit")
    project.write(
        test_it="""
        import threading, pytest
        def test_it():
            threading.stack_size(1 << 16)
            stop = threading.Event()
            others = int(open("/proc/loadavg").read().split()[3].split("/")[1])
            with pytest.raises(RuntimeError, match="can't start new thread"):
                for _ in range(4500 + others):
                    threading.Thread(target=stop.wait, daemon=True).start()
        """
    )
    result = project.run()
    assert result.counts == {"failed" if "no process cap" in result.out else "passed": 1}


def test_a_terminal_of_the_host_stays_closed(project, only_native):
    master, slave = os.openpty()
    project.write(
        test_it=f"""
        import os, pytest
        def test_it():
            with pytest.raises(OSError):
                open({os.ttyname(slave)!r}, "r+b", buffering=0)
            with pytest.raises(OSError):
                open("/dev/fd/%d" % os.open({os.ttyname(slave)!r}, os.O_PATH), "wb")
        """
    )
    with open(master), open(slave):
        project.run().expect_exit(0, passed=1)


def test_the_longest_socket_path_of_plain_pytest_fits(project):
    project.env.pop("TMPDIR", None)
    project.write(
        test_it="""
        import getpass, socket
        def test_it(tmp_path):
            room = 107 - len(f"/tmp/pytest-of-{getpass.getuser()}/pytest-0/test_it0/")
            socket.socket(socket.AF_UNIX).bind(str(tmp_path / ("s" * room)))
        """
    )
    project.run().expect_exit(0, passed=1)
