"""Whatever a test does to its process, every test is reported once and nothing is left behind."""

import re
import textwrap
import uuid

import pytest

from tests.runner.project import wait_until_gone
from tests.waiting import read_until

pytestmark = pytest.mark.sandbox(provider="host")

HEAD = "import ctypes, os, pytest, signal, subprocess, sys, threading, time, uuid\n"


def write_fault_suite(project, fault):
    body = f"def test_before(): ...\n{textwrap.dedent(fault)}\ndef test_after(): os.getcwd()\n"
    project.write(test_it=HEAD + body)


@pytest.mark.parametrize(
    ("fault", "named"),
    [
        ("ctypes.string_at(0)", "SIGSEGV during the call"),
        ("os._exit(0)", "exit status 0 during the call"),
        ("os.killpg(0, signal.SIGKILL)", "SIGKILL during the call"),
    ],
)
def test_a_crash_fails_that_test_alone(project, fault, named):
    write_fault_suite(project, f"def test_fault():\n    print('LAST' + 'WORDS')\n    {fault}")
    result = project.run("--junitxml=out.xml")
    result.expect_exit(1, named, "LASTWORDS", "FAILED test_it.py::test_fault", passed=2, failed=1)
    assert [case.get("name")[5:] for case in project.read_junit_cases("out.xml")] == [
        "before",
        "fault",
        "after",
    ]
    project.run("--lf", "-v").expect_exit(1, "rerun previous 1 failure")


def test_a_crash_counts_for_maxfail(project):
    write_fault_suite(project, "def test_fault(): os._exit(3)")
    project.run("-x").expect_exit(1, "stopping after 1 failures", passed=1, failed=1)


def test_a_crash_in_a_fixture_names_it(project):
    write_fault_suite(
        project,
        """
        @pytest.fixture
        def early(): os.abort()
        @pytest.fixture(scope="session")
        def late():
            yield
            ctypes.string_at(0)
        def test_setup(early): ...
        def test_teardown(late): ...
        """,
    )
    named = ("SIGABRT during setup of fixture 'early'", "SIGSEGV during teardown of fixture 'late'")
    project.run().expect_exit(1, *named, passed=3, error=2)


def test_a_crash_after_the_last_test_fails_the_run(project):
    write_fault_suite(project, "def test_fault():\n    import atexit; atexit.register(os.abort)")
    project.run().expect_exit(1, "SIGABRT", passed=3, error=1)


def test_a_crash_at_import_is_a_collection_error(whole):
    whole.write(
        test_a=HEAD + "print('DY' + 'ING')\nctypes.string_at(0)", test_b="def test_it(): ..."
    )
    whole.run().expect_exit(2, "ERROR collecting test_a.py", "SIGSEGV", "DYING", error=1)
    whole.run("--continue-on-collection-errors").expect_exit(1, error=1, passed=1)


@pytest.mark.parametrize("fault", ["os._exit(0)", "ctypes.string_at(0)"])
def test_a_worker_that_always_dies_stops_the_run(project, fault):
    project.write(
        conftest=f"{HEAD}if 'PYTEST_SANDBOX' in os.environ: {fault}",
        test_it="def test_a(): ...\ndef test_b(): ...",
    )
    result = project.run()
    assert result.code in (1, 2)
    assert "pytest could not start in the sandbox" in result.text
    assert "passed" not in result.text


def test_killing_the_agent_fails_that_test_alone(project):
    killing = "def test_fault(): input('READY\\n'); os.kill(os.getppid(), 9); time.sleep(30)"
    write_fault_suite(project, killing)
    phrases = ("FAILED test_it.py::test_fault", "the sandbox was lost", "pending downloads")
    with project.start("-s", stdin=-1) as process:
        output = read_until(process, "READY")  # the host has test_before's report by now
        output += process.communicate("\n", timeout=120)[0]
    assert process.returncode == 1, output
    assert all(phrase in output for phrase in (*phrases, "= 1 failed, 2 passed in ")), output


def test_the_rest_run_once_though_ids_and_order_vary(project):
    write_fault_suite(
        project,
        """
        import random
        def test_fault(): os._exit(1)
        @pytest.mark.parametrize("n", range(3), ids=lambda n: uuid.uuid4().hex)
        def test_ids(n): print(f"<ids {n}>")
        @pytest.mark.parametrize("n", random.sample(range(6), 6))
        def test_order(n): print(f"<order {n}>")
        @pytest.mark.parametrize("y", ["c", "b-c"])
        @pytest.mark.parametrize("x", ["a-b", "a"])
        def test_twins(x, y): print(f"<twins {x} {y}>")
        """,
    )
    ran = re.findall(r"<\w+ [^>]*>", project.run("-s").expect_exit(1, passed=15, failed=1).out)
    assert len(ran) == len(set(ran)) == 13


def test_a_test_that_the_sandbox_does_not_collect_is_an_error(mixed):
    mixed.env["DATABASE"] = "postgres"
    mixed.write(
        test_it="""
        import os, pytest
        @pytest.mark.sandbox
        @pytest.mark.parametrize("database", [os.getenv("DATABASE", "sqlite")])
        def test_it(database): ...
        """
    )
    mixed.run().expect_exit(1, "collected no such test", "env=['DATABASE']", error=1)
    mixed.run("--sandbox-env=DATABASE").expect_exit(0, passed=1)


def test_a_hang_that_holds_the_gil_is_killed_from_outside(project):
    write_fault_suite(
        project,
        """
        @pytest.mark.sandbox(timeout=0.5)
        def test_fault():
            libc, mutex = ctypes.PyDLL(None), ctypes.create_string_buffer(128)
            libc.pthread_mutex_lock(mutex)
            libc.pthread_mutex_lock(mutex)
        """,
    )
    project.run().expect_exit(1, "timeout of 0.5 s", "in test_fault", passed=2, failed=1)


def test_the_timeout_does_not_count_start_up(project):
    project.write(conftest="import time; time.sleep(1.2)", test_it="def test_it(): ...")
    project.run("--sandbox-timeout=1").expect_exit(0, passed=1)


@pytest.mark.parametrize("flags", [[], ["-s"]])
def test_faults_that_harm_no_other_test(project, flags):
    token = uuid.uuid4().hex
    write_fault_suite(
        project,
        f"""
        def test_background_child():
            sleep = [sys.executable, "-c", "import time; time.sleep(90)", "{token}"]
            subprocess.Popen(sleep, start_new_session=True)
        def test_leftover_thread():
            threading.Thread(target=time.sleep, args=[900]).start()
        def test_closed_streams():
            os.closerange(0, 3)
        def test_garbage():
            os.write(1, b'GARBAGE["report"\\x00\\x01\\xff\\n' * 20)
        def test_removed_directory(tmp_path):
            os.chdir(tmp_path); os.rmdir(tmp_path)
        def test_patched_modules(monkeypatch):
            for name in ("os.write", "os.getpid", "json.dumps", "select.select"):
                monkeypatch.setattr(name, None)
        def test_odd_properties(record_property):
            loop = []; loop.append(loop)
            for value in (threading.Lock(), loop, {{(1, 2): 3}}, float("nan")):
                record_property("odd", value)
        """,
    )
    result = project.run(*flags).expect_exit(0, passed=9)
    assert result.out.count("GARBAGE") == (20 if flags else 0)
    wait_until_gone(token)


def test_faults_that_fail_as_they_do_in_plain_pytest(project):
    write_fault_suite(
        project,
        """
        def test_fork():
            if os.fork() == 0:
                return
            os.wait()
            assert False, "only the parent reports"
        def test_stdin():
            assert os.read(0, 1) == b""
            input()
        def test_surrogates():
            assert False, "lone \\ud800 \\udcff"
        def test_big_output():
            sys.stdout.write(("x," * 499 + "\\n") * 10_000 + "TAIL" + "MARK")
            assert False
        """,
    )
    project.run().expect_exit(
        1, "TAILMARK", "reading from stdin", r"lone \ud800", passed=2, failed=4
    )


@pytest.mark.parametrize(
    "garbage",
    [
        r'b"not json\n"',
        r'b"[" * 100_000 + b"\n"',
        r'b"[\"report\",{},{}]\n"',
        r'b"[\"os.system\"]\n"',
    ],
)
def test_garbage_on_the_channel_fails_that_test(whole, garbage):
    write_fault_suite(
        whole,
        f"""
        def test_fault(request):
            plugins = request.config.pluginmanager.get_plugins()
            (worker,) = [it for it in plugins if hasattr(it, "channel")]
            os.write(worker.channel.fd, {garbage})
            time.sleep(30)
        """,
    )
    whole.run().expect_exit(1, "no longer trusted", passed=2, failed=1)


@pytest.mark.parametrize("scope", ["session", "function"])
def test_pools_that_are_never_shut_down(whole, scope):
    whole.write(
        test_it="""
        import time
        pools = []
        def test_processes():
            from concurrent.futures import ProcessPoolExecutor
            pools.append(ProcessPoolExecutor(1))
            assert pools[-1].submit(abs, -1).result() == 1
        def test_threads():
            from concurrent.futures import ThreadPoolExecutor
            pools.append(ThreadPoolExecutor(1))
            pools[-1].submit(time.sleep, 600)
        """
    )
    whole.run(f"--sandbox-scope={scope}").expect_exit(0, passed=2)
