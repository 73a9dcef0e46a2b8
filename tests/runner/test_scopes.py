"""With a narrow scope, each unit behaves as in a new sandbox, although most run in a fork."""

import re

import pytest

pytestmark = pytest.mark.sandbox(provider="host")

POLLUTING = """
    import builtins, os, pytest, subprocess, sys, tempfile
    from pathlib import Path

    @pytest.fixture(scope="session")
    def shared():
        print("<up>")
        yield
        print("<down>")

    def litter():
        directories = [Path(it) for it in (".", "data", tempfile.gettempdir(), Path.home())]
        found = [hasattr(builtins, "litter"), *((path / "litter").exists() for path in directories)]
        builtins.litter = True
        for directory in directories:
            (directory / "litter/deep").mkdir(parents=True, exist_ok=True)
        return found

    def test_first(shared):
        assert not any(litter())

    def test_second(shared, pytestconfig):
        assert set(litter()) == {pytestconfig.getoption("sandbox_scope") == "module"}
"""


@pytest.mark.parametrize(("scope", "setups"), [("function", 4), ("module", 2)])
def test_nothing_of_an_earlier_scope_is_left(project, scope, setups):
    project.write({"data/keep": ""}, test_a=POLLUTING, test_b=POLLUTING)
    result = project.run("-s", f"--sandbox-scope={scope}").expect_exit(0, passed=4)
    assert re.findall("<up>|<down>", result.out) == ["<up>", "<down>"] * setups


@pytest.mark.usefixtures("private_root")
def test_changed_files_processes_and_crashes_under_function_scope(project):
    project.write(
        {"data/keep": "original"},
        test_it="""
        import os, pytest, shutil, socket, subprocess, sys
        from pathlib import Path

        @pytest.mark.parametrize("harm", ["edit", "delete", "serve", "crash", "none"])
        def test_it(harm):
            assert Path("data/keep").read_text() == "original"
            server = socket.create_server(("127.0.0.1", 47321))
            if harm == "edit":
                Path("data/keep").write_text("changed")
            elif harm == "delete":
                shutil.rmtree("data")
            elif harm == "serve":
                sleep = [sys.executable, "-c", "import time; time.sleep(60)"]
                subprocess.Popen(sleep, pass_fds=[server.fileno()], start_new_session=True)
            elif harm == "crash":
                print("LAST" + "WORDS")
                os.abort()
        """,
    )
    project.run("--sandbox-scope=function").expect_exit(
        1, "SIGABRT", "LASTWORDS", passed=4, failed=1
    )


def test_exit_timeout_and_threads_under_function_scope(project):
    project.write(
        test_a="import time\ndef test_slow(): time.sleep(60)\ndef test_next(): ...",
        test_b="import pytest\ndef test_exit(): pytest.exit('enough', 1)\ndef test_no(): 1 / 0",
    )
    flags = ("--sandbox-scope=function", "--sandbox-timeout=3")
    project.run(*flags).expect_exit(1, "timeout of 3 s", "enough", passed=1, failed=1)
    project.write(
        test_b="""
        import threading, time
        thread = threading.Thread(target=time.sleep, args=[60], daemon=True)
        thread.start()
        def test_one(): assert thread.is_alive()
        def test_two(): assert thread.is_alive()
        """
    )
    project.run(*flags, "test_b.py").expect_exit(0, passed=2)


@pytest.mark.parametrize("scope", ["function", "module"])
def test_a_narrow_scope_in_a_process_that_a_project_has_changed(whole, scope):
    whole.write(
        conftest="""
        import os, pytest, resource, socket
        from unittest import mock

        socket.setdefaulttimeout(30)
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
        HELD = [open(os.devnull) for _ in range(min(1100, limit - 100))]

        @pytest.fixture(autouse=True, scope="module")
        def patched():
            with mock.patch("os.write", return_value=3), mock.patch("marshal.dumps"):
                yield
        """,
        test_it="import pytest\n@pytest.mark.parametrize('n', range(4))\ndef test_it(n): ...",
    )
    whole.run(f"--sandbox-scope={scope}").expect_exit(0, passed=4)


def test_the_end_of_the_session_sees_every_scope(whole):
    whole.write(
        conftest="""
        import signal
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        def pytest_terminal_summary(terminalreporter):
            terminalreporter.line(f"{len(terminalreporter.stats['passed'])} seen")
        """,
        test_it="""
        class Cycle:
            def __del__(self): raise OSError("unraisable")
        def test_garbage():
            it = Cycle(); it.itself = it
        def test_property(record_testsuite_property): record_testsuite_property("suite", "wide")
        """,
    )
    flags = ("--sandbox-scope=function", "--junitxml=out.xml", "-Werror")
    whole.run(*flags).expect_exit(1, "unraisable", " seen")
    assert 'value="wide"' in (whole.path / "out.xml").read_text()
    whole.write(
        conftest="failed = []\ndef pytest_sessionfinish(session): session.exitstatus = len(failed)",
        test_it="import conftest\ndef test_a(): conftest.failed += [1] * 9\ndef test_b(): ...",
    )
    whole.run("--sandbox-scope=function").expect_exit(9, passed=2)


PRINTS_RANDOM = """
    import pytest, random
    random.gauss(), random.randbytes(10_000)
    @pytest.mark.parametrize("n", range(3))
    def test_it(n): print(f"<{random.random()}>")
"""


def test_each_unit_draws_anew_unless_the_project_set_a_seed(whole):
    def collect_random_values(run):
        return re.findall("<.*?>", run("-s", "--sandbox-scope=function").expect_exit(0).out)

    whole.write(test_it=PRINTS_RANDOM)
    assert len(set(collect_random_values(whole.run))) == 3
    whole.write(conftest="import random\nrandom.seed(7)")
    assert collect_random_values(whole.run) == collect_random_values(whole.run_plain)[:1] * 3


@pytest.mark.parametrize(
    ("loading", "check", "reason"),
    [
        (
            "asks, answers = queue.Queue(), queue.Queue()\n"
            "_thread.start_new_thread(lambda: answers.put(asks.get()), ())",
            "asks.put(1); assert answers.get(timeout=30)",
            "started a thread",
        ),
        (
            "child = subprocess.Popen(['sh', '-c', 'exit 3'])",
            "assert child.wait() == 3",
            "started a process",
        ),
        (
            "shared = multiprocessing.RawValue('i')",
            "shared.value += 1; assert shared.value == 1",
            "memory that processes share",
        ),
        (
            "lock = multiprocessing.get_context('fork').Lock()",
            "assert lock.acquire(block=False)",
            "made a lock",
        ),
        ("file = open('pytest.ini')", "assert file.read()", None),
        ("import logging; logging.basicConfig(filename='/dev/null')", "pass", None),
    ],
    ids=["native thread", "process", "shared memory", "lock", "file", "device"],
)
@pytest.mark.usefixtures("only_native", "private_root")
def test_what_forks_would_share_or_lack(whole, loading, check, reason):
    whole.plugins += ["xdist", "rerunfailures"]  # together they keep a thread and a socket
    imports = "import _thread, multiprocessing, queue, subprocess"
    whole.write(test_it=f"{imports}\n{loading}\ndef test_a(): {check}\ndef test_b(): {check}")
    result = whole.run("--sandbox-scope=function").expect_exit(0, reason or "2 tests ran", passed=2)
    assert ("in 2 sandboxes" in result.out) == bool(reason)


def test_an_installed_plugin_judges_what_the_tests_left(whole):
    whole.plugins.append("rerunfailures")
    whole.write(
        test_it="""
        import pytest
        tries = []
        @pytest.mark.flaky(reruns=1)
        def test_it(): tries.append(1); assert len(tries) == 2
        """
    )
    whole.run("--sandbox-scope=module", "--fail-on-flaky").expect_exit(7)


def test_exit_handlers_run_once_each(whole):
    whole.write(
        test_it="""
        import atexit
        def test_a(): atexit.register(print, "<a>", flush=True)
        def test_b(): atexit.register(print, "<b>", flush=True)
        """
    )
    result = whole.run("-s", "--sandbox-scope=function").expect_exit(0, passed=2)
    assert re.findall("<.>", result.out) == ["<a>", "<b>"]


@pytest.mark.parametrize(
    "harm", ["shutil.rmtree('out'); os.mkdir('out')", "os.chmod('out', 0o700)"]
)
@pytest.mark.parametrize("earlier", ["open('out/new', 'w').close()", "pass"])
@pytest.mark.usefixtures("only_native")
def test_a_directory_that_a_unit_changed_is_restored(whole, earlier, harm):
    whole.write(
        {"out/keep": ""},
        test_it=f"""
        import os, shutil
        def test_a(): {earlier}
        def test_b(): {harm}
        def test_c():
            assert os.listdir("out") == ["keep"]
            assert os.stat("out").st_mode == 0o40755
        """,
    )
    (whole.path / "out").chmod(0o755)
    whole.run("--sandbox-scope=function").expect_exit(0, passed=3)


@pytest.mark.usefixtures("only_native")
def test_the_next_tests_timeout_does_not_hurry_the_last_sandbox(whole):
    whole.write(
        conftest="import time\ndef pytest_sessionfinish(): time.sleep(2.5)",
        test_it="def test_a(): ...\ndef test_b(): ...",
    )
    whole.run("--sandbox-scope=function", "--sandbox-timeout=2").expect_exit(0, passed=2)


@pytest.mark.usefixtures("only_native", "private_root")
def test_a_process_that_a_unit_leaves_is_not_waited_for(whole):
    whole.write(
        test_it="""
        def test_a():
            import multiprocessing, time
            multiprocessing.Process(target=time.sleep, args=[600]).start()
        def test_b(): ...
        """
    )
    whole.run("--sandbox-scope=function").expect_exit(0, passed=2)


def test_a_file_that_a_unit_changed_is_not_said_to_be_deleted(whole):
    whole.write(
        {"data.txt": "old"},
        test_it="def test_a(): open('data.txt', 'w').close(), open('new', 'w')\ndef test_b(): ...",
    )
    result = whole.run("--sandbox-scope=function").expect_exit(0, "data.txt", "new", passed=2)
    assert "deleted only in the sandbox" not in result.text
