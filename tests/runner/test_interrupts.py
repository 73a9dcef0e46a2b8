"""After Ctrl-C at any point, fixtures are torn down, no test fails and no process remains."""

import os
import re
import signal

import pytest

from tests.runner.project import find_processes, wait_until_gone
from tests.waiting import read_until

pytestmark = pytest.mark.sandbox(provider="host")

# It sleeps in steps, because Python misses a signal that comes just before a sleep.
WAITING = """
import os, pytest, time

def wait(seconds):
    for _ in range(seconds * 20):
        time.sleep(0.05)

@pytest.fixture
def ready():
    yield
    print("TORN" + "DOWN", flush=True)
    wait(int(os.environ.get("TEARDOWN", 0)))

def test_before(record_property):
    record_property("reported", "in full")

def test_waits(ready):
    print("REA" + "DY", flush=True)
    wait(90)
    print("NOT " + "STOPPED", flush=True)
"""
SLOW_TEARDOWN = """
import pytest, time

@pytest.fixture(scope="session", autouse=True)
def resource():
    yield
    time.sleep(0.5)
    print("TORN" + "DOWN", flush=True)
"""


def assert_clean_stop(code, output):
    assert code == 2, output
    assert "KeyboardInterrupt" in output and "NOT STOPPED" not in output
    assert "= 1 passed in " in output, output


@pytest.mark.parametrize("twice", [False, True])
def test_ctrl_c(project, twice):
    token = project.mark_processes()
    project.write(test_it=WAITING)
    with project.start("-s", f"--sandbox-env=TEARDOWN={90 * twice}") as process:
        read_until(process, "READY")
        os.killpg(process.pid, signal.SIGINT)
        output = read_until(process, "TORNDOWN")
        if twice:
            os.killpg(process.pid, signal.SIGINT)
        output += process.communicate(timeout=60)[0]
    assert_clean_stop(process.returncode, output)
    assert re.search(r"test_it.py:\d+: KeyboardInterrupt", output)
    wait_until_gone(token)


def test_a_signal_that_does_not_wake_the_host(project):
    """The kernel may deliver it to any thread, and Docker and cloud providers run several."""
    on_a_thread = """
        import os, signal, threading, time

        def interrupt():
            while not os.path.exists(os.environ["TRIGGER"]):
                time.sleep(0.01)
            signal.pthread_kill(threading.get_ident(), signal.SIGINT)

        if "TRIGGER" in os.environ:
            threading.Thread(target=interrupt, daemon=True).start()
    """
    trigger = project.path.parent / "trigger"
    project.write(test_it=WAITING, on_a_thread=on_a_thread)
    project.plugins.append("on_a_thread")
    project.env["TRIGGER"] = str(trigger)
    with project.start("-s") as process:
        read_until(process, "READY")
        trigger.touch()
        output = process.communicate(timeout=60)[0]
    assert_clean_stop(process.returncode, output)
    assert "TORNDOWN" in output


@pytest.mark.parametrize("hook", ["report_from_serializable", "runtest_logfinish"])
def test_ctrl_c_while_the_host_reads_or_replays(project, hook):
    project.write(
        conftest=SLOW_TEARDOWN,
        test_it="""
        import time

        def test_before(record_property):
            record_property("reported", "in full")

        def test_waits():
            for _ in range(1800):
                time.sleep(0.05)
        """,
        in_a_hook=f"""
        import os, pytest, signal, time

        @pytest.hookimpl(wrapper=True)
        def pytest_{hook}():
            result = yield
            if getattr(result, "when", "call") == "call" and os.environ.pop("ON_HOST", None):
                time.sleep(0.5)
                signal.raise_signal(signal.SIGINT)
            return result
        """,
    )
    project.plugins.append("in_a_hook")
    project.env["ON_HOST"] = "1"
    with project.start("--capture=tee-sys") as process:
        output = process.communicate(timeout=80)[0]
    assert_clean_stop(process.returncode, output)
    assert "TORNDOWN" in output


def test_ctrl_c_while_the_worker_writes_a_report(whole):
    whole.write(
        conftest=SLOW_TEARDOWN,
        test_it="""
        import os
        from pytest_sandbox.guest import channel

        def write_half(fd, data):
            channel._write = os.write
            os.write(fd, data[: len(data) // 2])
            raise KeyboardInterrupt

        def test_before(): ...
        def test_cut_short():
            channel._write = write_half
        """,
    )
    result = whole.run("-s")
    assert_clean_stop(result.code, result.text)
    assert "TORNDOWN" in result.text


def test_nothing_outlives_a_killed_host(project):
    token = project.mark_processes()
    project.env["SANDBOX_RECONNECT_TIMEOUT"] = "4"  # a cloud first waits for us to come back
    project.write(test_it=WAITING)
    with project.start("-s") as process:
        read_until(process, "READY")
        assert len(find_processes(token)) > 1
        process.kill()
    wait_until_gone(token)
