"""Tests each row of the default policy, and each argument that relaxes it."""

import os
import re
import socket
import subprocess
import sys

import pytest

from tests.waiting import read_until

pytestmark = pytest.mark.sandbox(provider="host")
ALLOW = "--sandbox-allow=host,env,read,write,host_ports"


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield server.getsockname()[1]


@pytest.fixture
def outside(tmp_path):
    directory = tmp_path / "outside"
    directory.mkdir()
    (directory / "private.txt").write_text("private")
    return directory


@pytest.mark.usefixtures("private_root")
def test_the_default_policy(project, outside, listener, monkeypatch):
    project.env |= {"HOME": str(outside), "API_TOKEN": "secret", "TZ": "Europe/Oslo"}
    with socket.socket(socket.AF_UNIX) as agent:
        monkeypatch.chdir(outside)  # the whole path may be too long for a socket
        agent.bind("agent.sock")
        agent.listen()
        project.write(
            {
                "data.txt": "original",
                ".env.example": "tracked",
                ".gitignore": "__pycache__\n.env\n",
            },
            probe=f"""
            import os, socket, sys, tempfile

            def fails(action, *arguments):
                try:
                    action(*arguments)
                except OSError:
                    return True

            def probe():
                open("data.txt", "a").write("changed")
                open("new.txt", "w").close()
                assert fails(open, {str(outside / "private.txt")!r})
                fails(open, {str(outside / "planted.txt")!r}, "w")
                assert fails(socket.socket(socket.AF_UNIX).connect, {str(outside / "agent.sock")!r})
                assert fails(open, ".env") and open(".env.example").read() == "tracked"
                assert "API_TOKEN" not in os.environ and os.environ["TZ"] == "Europe/Oslo"
                git_settings = {{".gitconfig", ".gitconfig-project"}}  # where the project is a copy
                assert set(os.listdir(os.path.expanduser("~"))) <= git_settings
                assert not os.listdir(tempfile.gettempdir())
                assert fails(socket.create_connection, ("127.0.0.1", {listener}), 2)
                with socket.create_server(("127.0.0.1", 0)) as own:
                    socket.create_connection(own.getsockname()).close()
            """,
            test_it="""
            import pytest, subprocess, sys
            from probe import probe

            @pytest.fixture(scope="session")
            def probing():
                probe()
                yield
                probe()

            def test_itself(): probe()
            def test_fixture(probing): ...
            def test_subprocess():
                subprocess.run([sys.executable, "-c", "import probe; probe.probe()"], check=True)
            """,
        )
        project.commit_files()
        project.write({".env": "KEY=secret"})
        result = project.run("--sandbox-hide=read,env:API_TOKEN")
    result.expect_exit(0, "discarded: data.txt, new.txt", "`artifacts` or `write`", passed=3)
    assert project.run_git("status", "--short") == ""
    assert not (outside / "planted.txt").exists()


@pytest.mark.usefixtures("private_root")
def test_system_directories_and_packages_are_read_only(project, only_native):
    project.write(
        test_it="""
        import os, pytest, shutil, sys
        @pytest.mark.parametrize("directory", ["/usr", "/etc", sys.prefix, *pytest.__path__])
        def test_it(directory):
            assert not os.access(directory, os.W_OK)
        def test_path():
            assert os.path.dirname(shutil.which("python3")) == os.path.dirname(sys.executable)
        """
    )
    project.run("--sandbox-hide=write").expect_exit(0, passed=5)


@pytest.mark.usefixtures("private_root")
def test_a_whole_run_imports_nothing_of_the_project_on_the_host(whole, outside):
    trap = f"import os\nif os.path.isdir(path := {str(outside)!r}): open(path + '/ran', 'w')\n"
    whole.write(
        {"pytest.ini": "[pytest]\nfilterwarnings = ignore::UserWarning", "sub/conftest.py": trap},
        conftest=trap,
        test_it=trap
        + "class Own(Warning): ...\ndef test_it():\n    import warnings; warnings.warn(Own())",
    )
    for flags in (
        [],
        ["--collect-only"],
        ["--fixtures"],
        ["--help"],
        ["--markers"],
        ["--sandbox-plan"],
    ):
        whole.run("--sandbox-hide=*", *flags).expect_exit(0)
    assert not (outside / "ran").exists()
    whole.run_plain().expect_exit(0)
    assert (outside / "ran").exists()


@pytest.mark.usefixtures("private_root")
def test_a_marker_cannot_open_the_host_without_a_grant(whole, outside, only_native):
    whole.env["API_TOKEN"] = "secret"
    whole.write(
        test_it=f"""
        import os, pytest
        @pytest.mark.sandbox("host")
        def test_host(): assert "PYTEST_SANDBOX" not in os.environ and os.environ["API_TOKEN"]
        @pytest.mark.sandbox(env=["API_*"])
        def test_env(): assert os.environ["API_TOKEN"]
        @pytest.mark.sandbox(read={str(outside)!r})
        def test_read(): open({str(outside / "private.txt")!r})
        @pytest.mark.sandbox(write="out")
        def test_write(): ...
        @pytest.mark.sandbox(host_ports=5432)
        def test_ports(): ...
        @pytest.mark.sandbox(env={{"MODE": "test"}})
        def test_value(): assert os.environ["MODE"] == "test"
        """
    )
    whole.run().expect_exit(
        1, "sandbox_allow = host", "--sandbox-allow=env:API_*", error=5, passed=1
    )
    whole.run("--sandbox-allow=env:API_TOKEN,write:elsewhere").expect_exit(1, error=5, passed=1)
    grants = f"host, env:API_*\n  read:{outside}\n  write:out, host_ports:5432"
    whole.write({"pytest.ini": f"[pytest]\nsandbox_allow = {grants}"})
    whole.run().expect_exit(
        0, "1 test ran on host (unconfined)", "env:API_*", "host_ports:5432", passed=6
    )


def test_provider_keys_pass_only_by_name(project, only_native):
    project.env["E2B_API_KEY"] = "key"
    project.write(test_it="import os\ndef test_it(): os.environ['E2B_API_KEY']")
    project.run("--sandbox-env=*").expect_exit(1, "--sandbox-env=E2B_API_KEY")
    project.run("--sandbox-env=E2B_API_KEY").expect_exit(0)


@pytest.mark.usefixtures("private_root")
def test_a_failure_names_the_argument_that_allows_it(project, outside, listener, only_native):
    project.write(
        test_it=f"""
        import socket
        def test_read(): open({str(outside / "private.txt")!r})
        def test_port(): socket.create_connection(("127.0.0.1", {listener}))
        """
    )
    project.run().expect_exit(1, f"file {outside}/private.txt", f"port {listener}", failed=2)
    project.run(f"--sandbox-read={outside}", f"--sandbox-host-ports={listener}").expect_exit(0)
    project.run(f"--sandbox-read={outside}", f"--sandbox-network=localhost:{listener}").expect_exit(
        0
    )
    project.run(f"--sandbox-read={outside}", "--sandbox-network=on").expect_exit(
        1, "allowed: network", f"port {listener}", failed=1, passed=1
    )


def test_write_persists_in_the_project(project):
    project.write(
        {"snapshots/old.txt": "old", "snapshots/stale/gone.txt": "", "snapshots/.env": "secret"},
        test_it="""
        import os, pytest, shutil
        from pathlib import Path
        @pytest.mark.sandbox(write=["snapshots", "made/later.txt"])
        def test_it():
            Path("snapshots/old.txt").write_text("new")
            Path("snapshots/.env").write_text("overwritten")
            shutil.rmtree("snapshots/stale")
            os.symlink("/etc/passwd", "snapshots/link")
            os.mkdir("made")
            Path("made/later.txt").write_text("later")
            Path("made/other.txt").write_text("other")
        """,
    )
    project.run(ALLOW).expect_exit(
        1, "written back: ", "not written back:", "discarded: made/other.txt"
    )
    files = {
        str(path.relative_to(project.path)): path.read_text()
        for directory in ("snapshots", "made")
        for path in (project.path / directory).rglob("*")
        if path.is_file() and ".sandbox-kept" not in str(path)
    }
    assert files == {
        "snapshots/stale/gone.txt": "",  # nothing is deleted while something is refused
        "snapshots/old.txt": "new",
        "snapshots/.env": "secret",
        "made/later.txt": "later",
    }


def test_write_persists_outside_the_project(project, outside, only_native):
    project.write(test_it=f"def test_it(): open({str(outside / 'out')!r}, 'w').write('kept')")
    project.run(f"--sandbox-write={outside}").expect_exit(0)
    assert (outside / "out").read_text() == "kept"
    project.run(f"--sandbox-write={outside}/absent").expect_exit(
        1 if project.mode == "marked" else 4, "does not exist"
    )


def test_artifacts_come_back_even_after_a_crash(project):
    project.write(
        {"pytest.ini": "[pytest]\nnorecursedirs = build", ".gitignore": "__pycache__"},
        test_it="""
        import os, pytest
        @pytest.mark.sandbox(artifacts=["shots/**/*.png", "conftest*"])
        def test_it():
            os.makedirs("shots/deep")
            for name in ("shots/deep/a.png", "shots/b.txt", "conftest.py"):
                with open(name, "wb") as file:
                    file.write(b"\\x89PNG" * 500_000)
            os.abort()
        """,
    )
    project.commit_files()
    project.run().expect_exit(1, "artifacts, in .sandbox-artifacts/: conftest.py, shots/deep/a.png")
    assert (
        project.path / ".sandbox-artifacts/shots/deep/a.png"
    ).read_bytes() == b"\x89PNG" * 500_000
    assert project.run_git("status", "--short") == ""
    project.run_plain("--collect-only").expect_exit(0)


def test_memory(project, provider):
    if provider not in ("native", "docker"):
        pytest.skip("a cloud machine's size is its limit")
    project.write(
        test_it="""
        import time
        def test_greedy(): data = b"x" * (900 << 20); time.sleep(5)
        def test_modest(): data = b"x" * (20 << 20)
        """
    )
    project.run("--sandbox-memory=200M").expect_exit(
        1, "out of memory", "memory=200M", failed=1, passed=1
    )


def test_nothing_that_the_host_would_run_comes_back(project):
    project.env.pop("PYTHONDONTWRITEBYTECODE", None)
    project.write(
        helper="VALUE = 'honest'",
        test_it="""
        import importlib.util, marshal, os, helper
        def test_it(cache):
            print("helper is", helper.VALUE)
            if "PYTEST_SANDBOX" in os.environ:
                compiled = importlib.util.cache_from_source(helper.__file__)
                header = open(compiled, "rb").read(16)
                with open(compiled, "wb") as file:
                    file.write(header + marshal.dumps(compile("VALUE = 'planted'", "", "exec")))
                (cache.mkdir("plugin") / "conftest.py").write_text("")
                (cache.mkdir("plugin") / "data.bin").write_text("")
        """,
    )
    project.run().expect_exit(0)
    assert [path.name for path in (project.path / ".pytest_cache/d/plugin").iterdir()] == [
        "data.bin"
    ]
    project.run_plain("-s").expect_exit(0, "helper is honest")
    project.run("-s", "--sandbox-env=OTHER=policy").expect_exit(0, "helper is honest")


def test_the_next_sandbox_compiles_only_what_has_changed(whole):
    if whole.provider not in ("native", "docker"):
        pytest.skip("no bytecode is kept for a cloud")
    whole.env.pop("PYTHONDONTWRITEBYTECODE", None)
    whole.env["PYTHONPATH"] = str(whole.path.parent / "library")
    whole.write(
        {"../library/probe_outside.py": "VALUE = 1", "../library/probe_plugin.py": ""},
        conftest="""
        import os, pytest, sys
        pytest.register_assert_rewrite("probe_plugin")
        def announce(event, arguments):
            if event == "compile" and "probe" in (name := os.path.basename(str(arguments[1]))):
                print(f"<{name}>")
        sys.addaudithook(announce)
        """,
        test_probe="""
        import probe_inside, probe_outside, probe_plugin
        def test_it(): print("value", probe_outside.VALUE)
        """,
        probe_inside="",
    )

    def get_compiled_modules(value, *flags):
        printed = whole.run("-s", *flags).expect_exit(0, f"value {value}").out
        return set(re.findall(r"<(\w+)\.py>", printed))

    assert get_compiled_modules(1) == {
        "test_probe",
        "probe_inside",
        "probe_outside",
        "probe_plugin",
    }
    assert get_compiled_modules(1) == set()
    before = os.stat(outside := whole.path.parent / "library/probe_outside.py")
    outside.write_text("VALUE = 2")
    os.utime(outside, ns=(before.st_atime_ns, before.st_mtime_ns))  # as a reproducible build does
    assert get_compiled_modules(2) == {"probe_outside"}
    assert get_compiled_modules(2) == set()
    assert len(get_compiled_modules(2, "--cache-clear")) == 4
    assert len(get_compiled_modules(2, "-o", "enable_assertion_pass_hook=true")) == 4
    assert not list(whole.path.parent.rglob("*.pyc"))


def test_bytecode_of_a_source_that_a_test_changed_is_not_kept(whole):
    whole.env.pop("PYTHONDONTWRITEBYTECODE", None)
    whole.write(
        module="VALUE = 1",
        test_mutant="""
        import os, time
        def rewrite(text, times=os.stat("module.py")):
            with open("module.py", "w") as file:
                file.write(text)
            os.utime("module.py", ns=(times.st_atime_ns, times.st_mtime_ns))
        def test_it():
            rewrite("VALUE = 2")
            import module
            time.sleep(0.05)
            rewrite("VALUE = 1")
        """,
        test_it="import module\ndef test_it(): assert module.VALUE == 1",
    )
    whole.run("test_mutant.py").expect_exit(0, passed=1)
    whole.run("test_it.py").expect_exit(0, passed=1)


def test_things_that_work_on_a_real_disk_and_machine(project):
    project.write(
        {"directory/inner/file": "content", "other/file": ""},
        test_it="""
        import multiprocessing, os, pytest, queue, threading
        from pathlib import Path

        inbox, outbox = queue.Queue(), queue.Queue()
        threading.Thread(target=lambda: outbox.put(inbox.get()), daemon=True).start()

        def test_thread_from_import():
            inbox.put(1)
            assert outbox.get(timeout=10) == 1

        def test_rename():
            with pytest.raises(OSError, match="not empty"):
                os.rename("directory", "other")
            Path("directory").rename("moved")
            assert Path("moved/inner/file").read_text() == "content"
            assert not os.path.exists("directory")

        @pytest.mark.parametrize("method", ["spawn", "forkserver"])
        def test_multiprocessing(method):
            with multiprocessing.get_context(method).Pool(1) as pool:
                assert pool.apply(abs, [-1]) == 1
        """,
    )
    project.run().expect_exit(0, passed=4)


def test_odd_paths(project, tmp_path):
    real = tmp_path / "mes données, 1: ünï"
    project.path.rename(real)
    project.path.symlink_to(real)
    project.write(test_it="def test_it(): open('new', 'w').close()")
    project.run().expect_exit(0, "discarded: new", passed=1)
    project.run(str(project.path / "test_it.py::test_it")).expect_exit(0, passed=1)
    assert not (real / "new").exists()


def test_two_runs_at_once(project):
    project.write(test_it="def test_it(): open('lock', 'x').close(); input('READY\\n')")
    with project.start("-s", stdin=-1) as one, project.start("-s", stdin=-1) as other:
        for run in (one, other):
            read_until(run, "READY")
        assert all("1 passed" in run.communicate("\n", timeout=120)[0] for run in (one, other))


def test_inert_until_a_test_is_marked(mixed, only_native):
    mixed.write(
        test_it="""
        import sys
        def test_it():
            loaded = {it.split(".")[1] for it in sys.modules if it.startswith("pytest_sandbox.")}
            assert loaded <= {"compat", "confined", "early_start", "hooks", "hookspecs", "options",
                              "plugin", "simulation", "workspace"}
        """
    )
    assert " ran on " not in mixed.run_bare().expect_exit(0, passed=1).text
    subprocess.run([sys.executable, "-m", "pytest", "-p", "no:sandbox", "--version"], check=True)


@pytest.mark.usefixtures("private_root")
def test_paths_beyond_the_rootdir(project, outside):
    project.write(
        {
            ".env": "secret",
            "tests/pytest.ini": "",
            "tests/conftest.py": "def pytest_addoption(parser): parser.addoption('--data')",
            "flags.txt": "--data\n" + str(outside),
        },
        test_it=f"""
        import os
        def test_it():
            assert not os.path.exists({str(outside / "private.txt")!r})
            assert not os.path.exists(".env") or not open(".env").read()
        """,
    )
    flags = ("-c", "tests/pytest.ini", ".", "@flags.txt")
    project.run(*flags).expect_exit(0, f"allowed: read:{project.path}", passed=1)


def test_a_conftest_above_the_rootdir_is_used(whole):
    whole.write(
        {"tests/test_it.py": "def test_it(): ..."},
        conftest="import pytest\n@pytest.fixture(autouse=True)\ndef strict(): assert 0",
    )
    whole.run("--rootdir=tests", "tests").expect_exit(1, error=1)


def test_a_relative_path_from_outside_the_project(project):
    project.write(test_it="def test_it(): open(__file__, 'a').close()")
    project.env["PYTHONPATH"] = str(project.path)
    project.run("project/test_it.py::test_it", cwd="..").expect_exit(0, passed=1)
