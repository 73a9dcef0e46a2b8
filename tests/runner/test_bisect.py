"""--sandbox-bisect, through real runs."""

import json
import re
import shlex
import signal
import sys

import pytest

from pytest_sandbox.reporting.record import load_record

POLLUTERS = """
import os, pathlib, sys, tempfile
import state

def test_memory(): state.REGISTRY.append(1)
def test_unrelated(): pass
def test_variable(): os.environ["SHOP_MODE"] = "secret-value"
def test_first_half(): state.Flags.first = True
def test_file(): pathlib.Path(__file__).with_name("data.txt").write_text("changed")
def test_temp_file(): pathlib.Path(tempfile.gettempdir(), "shop.lock").touch()
def test_module(): sys.modules["shop_backend"] = sys
def test_fixture(database): database["rows"].append(1)
def test_second_half(): state.Flags.second = True
def test_cwd(): os.chdir("data")
"""
VICTIMS = """
import os, pathlib, sys, tempfile
import state

def test_memory(): assert not state.REGISTRY
def test_variable(): assert "SHOP_MODE" not in os.environ
def test_file(): assert pathlib.Path(__file__).with_name("data.txt").read_text() == "original"
def test_temp_file(): assert not pathlib.Path(tempfile.gettempdir(), "shop.lock").exists()
def test_module(): assert "shop_backend" not in sys.modules
def test_fixture(database): assert not database["rows"]
def test_both(): assert not (state.Flags.first and state.Flags.second)
def test_cwd(): assert os.path.exists("pytest.ini")
def test_broken(): assert False
"""
CONFTEST = """
import pytest

@pytest.fixture(scope="session")
def database(): return {"rows": []}
"""
STATE = "REGISTRY = []\nclass Flags: first = second = False\n"


def run_bisect(project, *arguments):
    """Return the result, and the bisections in the JSON report by test name."""
    result = project.run("-q", "--tb=no", "--sandbox-bisect", "--sandbox-report=r.json", *arguments)
    columns = load_record(str(project.path / "r.json")).columns
    bisections = [bisection for column in columns for bisection in column.bisections]
    return result, {bisection.test.split("::")[1]: bisection for bisection in bisections}


def list_polluters(bisection):
    return [polluter.test.split("::")[-1] for polluter in bisection.polluters]


def run_printed_command(project, result, victim):
    (command,) = re.findall(rf"(?m)^  reproduce: pytest (.*{victim}.*)$", result.out)
    return project.run_command([*project.build_command()[:3], *shlex.split(command)])


def test_each_kind_of_pollution_is_explained(project, provider):
    if provider not in ("native", "docker") or sys.platform != "linux":
        pytest.skip("without a reset in place, each of its 200 trials would start a sandbox")
    files = {"data.txt": "original", "data/keep": ""}
    project.write(files, state=STATE, conftest=CONFTEST, test_a=POLLUTERS, test_b=VICTIMS)
    reports = "--sandbox-report=r.md", "--sandbox-report=r.html"
    result, bisections = run_bisect(project, *reports, ".")
    result.expect_exit(1, "sandbox: bisecting 9 failures", failed=9, passed=10)
    assert bisections.pop("test_broken").verdict == "independent"
    assert list_polluters(bisections.pop("test_both")) == ["test_first_half", "test_second_half"]
    expected_changes = {
        "test_memory": "changed state.REGISTRY",
        "test_variable": "set variable SHOP_MODE",
        "test_file": "modified data.txt",
        "test_temp_file": "created /.*/shop.lock",
        "test_module": "added shop_backend to sys.modules",
        "test_fixture": "changed the value of session fixture 'database';set up .*",
        "test_cwd": "changed the working directory to /.*/data",
    }
    for name, pattern in expected_changes.items():
        assert list_polluters(bisections[name]) == [name], result.text
        assert re.fullmatch(pattern, ";".join(bisections[name].polluters[0].changes)), result.text
    for name in ("r.json", "r.md", "r.html"):
        text = (project.path / name).read_text()
        assert "changed state.Flags.second" in text
    assert "secret-value" not in json.dumps(bisections, default=vars)
    assert (project.path / "data.txt").read_text() == "original"
    run_printed_command(project, result, "test_both").expect_exit(1, failed=1, passed=2)


def test_crashes_and_timeouts_in_replays(whole):
    whole.write(
        test_a="""
        import os, pathlib, threading
        import pytest

        READY, POISON = threading.Event(), []

        def test_crashes_before_cleanup(): pathlib.Path("lock").touch(); os._exit(3)
        def test_prepares(): READY.set()
        @pytest.mark.sandbox(timeout=1)
        def test_hangs_without_preparation(): READY.wait()
        def test_locked(): assert not os.path.exists("lock")
        def test_poisons(): POISON.append(1)
        def test_crashes_if_poisoned(): POISON and os._exit(3)
        """
    )
    result, bisections = run_bisect(whole)
    result.expect_exit(1, failed=3, passed=3)
    assert bisections["test_crashes_before_cleanup"].verdict == "independent"
    assert list_polluters(bisections["test_locked"]) == ["test_crashes_before_cleanup"]
    assert list_polluters(bisections["test_crashes_if_poisoned"]) == ["test_poisons"]


def test_import_is_named_as_the_polluter(whole):
    whole.write(
        test_a="import os\ndef test_victim(): assert 'SHOP_MODE' not in os.environ",
        test_b="import os\nos.environ['SHOP_MODE'] = '1'\ndef test_other(): pass",
    )
    result, bisections = run_bisect(whole)
    assert list_polluters(bisections["test_victim"]) == ["test_b.py"], result.text
    run_printed_command(whole, result, "test_victim").expect_exit(1, failed=1, deselected=1)


def test_several_workers_and_tests_that_are_not_replayed(whole):
    module = """
        import pytest

        SEEN = []
        def test_pollutes(): SEEN.append(1)
        def test_victim_NAME(): assert not SEEN
        """
    whole.write(
        test_a=module.replace("NAME", "a"),
        test_b=module.replace("NAME", "b"),
        test_c="""
        import pytest

        @pytest.mark.sandbox(write="log")
        def test_writes():
            print("once", file=open("log/out", "a"), flush=True)
            assert False
        """,
    )
    (whole.path / "log").mkdir()
    whole.plugins.append("xdist.plugin")
    result, bisections = run_bisect(whole, "-n2", "--dist=loadfile", "--sandbox-allow=write:log")
    for name in "ab":
        (polluter,) = bisections[f"test_victim_{name}"].polluters
        assert polluter.test == f"test_{name}.py::test_pollutes"
    result.expect_exit(1, "not replayed: it has `write`")
    assert (whole.path / "log/out").read_text() == "once\n"


def test_failure_on_the_host_says_how_to_bisect_it(mixed):
    mixed.write(test_a="def test_broken(): assert False")
    mixed.run_bare("--sandbox-bisect").expect_exit(
        1, "ran on the host: add --sandbox-provider=auto"
    )


def test_interrupt_keeps_the_results_and_the_exit_status(whole):
    whole.write(
        test_a="""
        import threading

        READY = threading.Event()
        def test_broken(): assert False
        def test_prepares(): READY.set()
        def test_hangs_alone(): READY.wait(); assert False
        """
    )
    with whole.start("-q", "--tb=no", "--sandbox-bisect", "--sandbox-timeout=100") as process:
        assert any("bisecting test_a.py::test_hangs_alone" in line for line in process.stdout)
        process.send_signal(signal.SIGINT)
        output = process.communicate(timeout=60)[0]
    assert process.returncode == 1 and "2 failed, 1 passed" in output, output
    assert "test_broken\n  independent: it fails alone too" in output
    assert "test_hangs_alone\n  unknown: bisection was interrupted" in output
