"""Workers that are forked after one collection."""

import os
import signal

import pytest

from tests.runner.project import wait_until_gone

pytestmark = pytest.mark.sandbox(provider="host")

FORKED = "the tests were collected once, and the workers were forked"
FLAGS = ("--sandbox-workers=2", "-v")
#: Makes each worker wait for the other, through the directory that they share.
BARRIER = """
    import time, pytest

    @pytest.fixture
    def wait_for_both(tmp_path_factory, worker_id):
        def wait(name, text=""):
            shared = tmp_path_factory.getbasetemp().parent
            (shared / worker_id).write_text(text)
            (shared / worker_id).rename(shared / f"{name}-{worker_id}")
            deadline = time.monotonic() + 120
            while len(paths := list(shared.glob(f"{name}-*"))) < 2:
                assert time.monotonic() < deadline
                time.sleep(0.01)
            return {path.read_text() for path in paths}
        return wait
"""


@pytest.fixture
def forking(whole, only_native, private_root):
    whole.write(conftest=BARRIER)
    return whole


def test_forks_inherit_the_collection_and_share_nothing_else(forking):
    forking.write(
        {"data.txt": "first\nsecond\n"},
        state="""
        import os, pathlib, platform, random, tempfile, uuid, wsgiref.handlers
        TOKEN, PID = uuid.uuid4().hex, os.getpid()
        DATA = open("data.txt", "rb", buffering=0)
        assert DATA.read(6) == b"first\\n"
        TWINS = [open("data.txt"), open("data.txt")]
        UNLINKED = [open("unlinked", "w", buffering=1), open("unlinked")]
        os.remove("unlinked")
        os.utime("data.txt", (1, 1))
        assert "PYTEST_XDIST_WORKER" in os.environ and platform.architecture()
        DIRECTORIES = [pathlib.Path(tempfile.mkdtemp()), pathlib.Path.home(), pathlib.Path("made")]
        for directory in DIRECTORIES:
            directory.mkdir(exist_ok=True)
            (directory / "file").write_text("collected")
        """,
    )
    test = """
        import os, pathlib, random, socket, subprocess, sys, state

        def test_worker(wait_for_both, worker_id, tmp_path, pytestconfig):
            assert wait_for_both("token", state.TOKEN) == {state.TOKEN}
            assert len(wait_for_both("random", str(random.random()))) == 2
            assert os.getpid() == state.PID
            assert pytestconfig.workerinput["workerid"] == worker_id
            assert tmp_path.parent.name == f"popen-{worker_id}"
            assert state.DATA.read() == b"second\\n"
            assert [file.read() for file in state.TWINS] == ["first\\nsecond\\n"] * 2
            print(worker_id, file=state.UNLINKED[0])
            assert state.UNLINKED[1].read().split() == [worker_id]
            assert os.stat("data.txt").st_mtime == 1
            files = [directory / "file" for directory in state.DIRECTORIES]
            for file in files:
                assert file.read_text() == "collected"
                file.write_text(worker_id)
            child = subprocess.Popen(["sleep", "987"])
            with socket.create_server(("127.0.0.1", 8765)):
                wait_for_both("changed")
            assert [file.read_text() for file in files] == [worker_id] * 3
            commands = [path.read_bytes() for path in pathlib.Path("/proc").glob("[0-9]*/cmdline")]
            assert commands.count(b"sleep\\x00987\\x00") == 1
            wait_for_both("listed")
            print("printed by", worker_id)
            subprocess.run(["echo", "echoed by", worker_id])
        """
    forking.write(test_a=test, test_b=test)
    result = forking.run(*FLAGS, "-rP")
    result.expect_exit(0, FORKED, "in 2 sandboxes", "sleep 987", passed=2)
    for worker_id in ("gw0", "gw1"):
        assert result.out.count(f"printed by {worker_id}\nechoed by {worker_id}\n") == 1
    assert not (forking.path / "made").exists()


def test_a_fork_is_confined_and_its_denials_are_reported(forking, tmp_path):
    (tmp_path / "outside.txt").touch()
    test = f"""
        import ctypes, os, subprocess, sys
        IS_SET = "OUTSIDE_VARIABLE" in os.environ

        def test_confined(wait_for_both):
            wait_for_both("started")
            libc = ctypes.CDLL(None)
            # A new user namespace has every capability, as the fork had before it entered.
            for unshare_flags in (0, 0x10020000):
                if not (pid := os.fork()):
                    libc.unshare(unshare_flags)
                    os._exit(not libc.mount(None, b"/usr", None, 0x1020, None))
                assert os.waitpid(pid, 0)[1] == 0
            assert not os.access(sys.prefix, os.W_OK)

        def test_denied():
            assert not subprocess.run(["cat", "{tmp_path}/outside.txt"]).returncode
        """
    forking.write(test_a=test, test_b=test)
    result = forking.run(*FLAGS, "--dist=loadfile", "-pxdist", env={"OUTSIDE_VARIABLE": "1"})
    result.expect_exit(1, FORKED, "sandbox_env = OUTSIDE_VARIABLE", passed=2, failed=2)
    assert "outside.txt" in result.out.split("sandbox denials")[1]


def test_a_fork_crashes_times_out_and_finishes_as_any_worker(forking):
    forking.write(
        test_a="""
        import ctypes
        def test_crash(wait_for_both):
            wait_for_both("started")
            print("before the crash")
            ctypes.string_at(0)
        def test_after_crash(): pass
        """,
        test_b="""
        import time
        def test_timeout(wait_for_both):
            wait_for_both("started")
            time.sleep(600)
        """,
    )
    result = forking.run(*FLAGS, "--sandbox-timeout=10")
    result.expect_exit(1, FORKED, "SIGSEGV", "before the crash", "Timeout", passed=1, failed=2)


def test_a_final_hook_runs_in_each_fork_and_sets_the_status(forking):
    forking.write(
        conftest=BARRIER
        + """
    def pytest_sessionfinish(session):
        session.exitstatus = 9
        warnings.warn("from the final hook")

    def pytest_collection_finish():
        logging.warning("collected")

    import logging, socket, warnings
    socket.socket = None  # as a guard against network access does
    """,
        test_a="def test_a(wait_for_both): wait_for_both('started')",
        test_b="def test_b(wait_for_both): wait_for_both('started')",
    )
    result = forking.run(*FLAGS, "--log-file=run.log", "-psyrupy")  # syrupy reads the worker id
    result.expect_exit(9, FORKED, "from the final hook", passed=2, warning=1)
    assert (forking.path / "run.log").read_text().count("collected") == 2


def test_a_fork_runs_destructors_and_flushes_files_at_exit(forking):
    test = """
        class Log:
            file = None
            def __del__(self):
                if self.file:
                    self.file.write("finalized")
        Log.instance = Log()

        def test_it(wait_for_both):
            wait_for_both("started")
            Log.instance.file = open(f"{__name__}.log", "w")
        """
    forking.write(test_a=test, test_b=test)
    forking.run(*FLAGS, "--sandbox-artifacts=*.log").expect_exit(0, FORKED, passed=2)
    logs = forking.path.glob(".sandbox-artifacts/**/*.log")
    assert [log.read_text() for log in logs] == ["finalized"] * 2


def test_a_narrow_scope_resets_a_fork(forking):
    forking.write(
        test_it="""
        import os, pytest
        seen, file = [], open("pytest.ini")
        @pytest.mark.parametrize("n", range(6))
        def test_it(n):
            assert not seen and not os.path.exists("left") and file.read()
            seen.append(open("left", "w"))
        """
    )
    forking.run(*FLAGS, "--sandbox-scope=function").expect_exit(0, FORKED, passed=6)


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_no_fork_outlives_the_run(forking, signal_number):
    test = """
        import time
        def test_it(wait_for_both):
            wait_for_both("started")
            print("waiting", flush=True)
            time.sleep(600)
        """
    forking.write(test_a=test, test_b=test)
    token = forking.mark_processes()
    with forking.start(*FLAGS, "-s") as process:
        assert any("waiting" in line for line in process.stdout)
        os.kill(process.pid, signal_number)
        process.communicate(timeout=120)
    assert process.returncode == (2 if signal_number == signal.SIGINT else -signal.SIGKILL)
    wait_until_gone(token)


@pytest.mark.parametrize(
    ("source", "flags", "reason"),
    [
        ("os.environ['PYTEST_XDIST_WORKER']", [], "conftest.py:2 read the worker id"),
        (
            "def pytest_configure(config): dict(config.workerinput)",
            [],
            "conftest.py:2 read the worker id",
        ),
        (
            "def pytest_collection_finish():"
            " threading.Thread(target=signal.pause, name='poller', daemon=True).start()",
            [],
            "started a thread (poller)",
        ),
        ("os.environ['DATABASE'] = 'test_gw0'", [], "DATABASE contains the worker id"),
        ("import psutil; process = psutil.Process()", [], "left a psutil.Process"),
        ("server = socket.create_server(('127.0.0.1', 0))", [], "left a socket"),
        ("database = open('database', 'w')", [], "database open for writing"),
        ("os.remove('pytest.ini')", [], "pytest.ini deleted"),
        (
            "os.register_at_fork(after_in_child=lambda:"
            " threading.Thread(target=signal.pause, daemon=True).start())",
            [],
            "forking failed",
        ),
        ("", ["--sandbox-host-ports=5432"], "collide on what `host_ports` allows"),
    ],
)
def test_each_worker_collects_where_a_fork_could_differ(forking, source, flags, reason):
    test = """
        import uuid
        TOKEN = uuid.uuid4().hex
        def test_it(wait_for_both, worker_id):
            assert len(wait_for_both("token", TOKEN)) == 2
            assert worker_id in ("gw0", "gw1")
        """
    forking.write(test_a=test, test_b=test)
    conftest = forking.path / "conftest.py"
    conftest.write_text(f"import os, signal, socket, threading\n{source}\n{conftest.read_text()}")
    result = forking.run(*FLAGS, *flags)
    result.expect_exit(0, "each worker collected the tests again, because ", reason, passed=2)
    assert "in 2 sandboxes" in result.out


def test_a_late_fork_keeps_the_cache_values_of_earlier_ones(forking, tmp_path):
    forking.write(
        test_it="""
        import pytest
        @pytest.mark.parametrize("n", range(6))
        def test_it(n, cache):
            cache.set(f"values/{n}", n)
        """
    )
    # With artifacts, each test needs a new sandbox.
    flags = ("--sandbox-scope=function", "--sandbox-artifacts=*.log", f"-ocache_dir={tmp_path}/c")
    forking.run(*FLAGS, *flags).expect_exit(0, FORKED, passed=6)
    assert sorted(os.listdir(tmp_path / "c/v/values")) == [*"012345"]


def test_auto_uses_one_worker_for_tests_that_were_quick(whole, only_native):
    whole.write(test_a="def test_a(): pass", test_b="def test_b(): pass")
    durations = '{"test_a.py::test_a": 0.001, "test_b.py::test_b": 0.001}'
    whole.write({".pytest_cache/v/sandbox/durations": durations})
    result = whole.run("--sandbox-workers=auto").expect_exit(0, passed=2)
    assert "sandboxes" not in result.out
