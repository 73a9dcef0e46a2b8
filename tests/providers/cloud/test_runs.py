"""End-to-end pytest runs against a mock server."""

import os
import re
import signal
import subprocess

import pytest

from tests.providers.cloud.support import on_one, on_service, slow
from tests.runner.project import XDIST_ON_THE_HOST, Project
from tests.waiting import read_until, wait_until

pytestmark = pytest.mark.sandbox(provider="host")

THREE_TESTS = """
    def test_before():
        pass

    def test_during():
        with open("runs", "a") as file:
            file.write("ran")
        print("under way", flush=True)
        input()
        assert open("runs").read() == "ran"

    def test_after():
        pass
"""


@pytest.fixture
def user(standin, tmp_path):
    project = Project(tmp_path / "project", standin.name, "whole")
    project.write({"pytest.ini": "[pytest]\nsandbox_install = none\n"})
    return project


def run_with_fault(user, fault):
    user.write(test_it=THREE_TESTS)
    with user.start("-s", "-rA", stdin=subprocess.PIPE) as process:
        printed = read_until(process, "under way")
        fault()
        return printed + process.communicate("\n", timeout=240)[0], process.returncode


@on_service("e2b")
def test_a_long_test_goes_to_e2b_by_itself_and_the_key_goes_nowhere(standin, user):
    user.write(
        test_it="""
        import os, pytest
        from pytest_sandbox import detect

        @pytest.mark.sandbox(auto=True, duration=45)
        def test_long():
            assert (os.environ["PYTEST_SANDBOX"], detect().provider) == ("e2b", "e2b")
            print(dict(os.environ))
        """
    )
    assert "$0.08" in user.run_bare("--sandbox-plan").expect_exit(0).text
    assert standin.log == []
    reports = ("--sandbox-report=report.json", "--junitxml=report.xml", "--log-file=report.log")
    result = user.run_bare("-rA", "--log-level=DEBUG", *reports).expect_exit(
        0, "E2B_SANDBOX", passed=1
    )
    written = [path.read_text() for path in user.path.glob("report.*")]
    assert all(written) and len(written) >= 2
    assert standin.key not in f"{result.text}{written}"
    assert [machine.state for machine in standin.machines.values()] == ["paused"]


@slow
@on_one
def test_a_stream_cut_mid_test_changes_nothing(standin, user):
    printed, status = run_with_fault(user, standin.abort_streams)
    assert (status, printed.count("under way"), printed.count("PASSED")) == (0, 1, 3), printed
    assert "attach_stream" in standin.get_actions()


@on_one
def test_a_machine_that_vanishes_fails_the_running_test_alone(standin, user):
    printed, status = run_with_fault(user, lambda: standin.destroy_machine(*standin.machines))
    assert (status, printed.count("under way")) == (1, 1), printed
    assert "1 failed, 2 passed" in printed
    assert "was lost: it no longer exists" in printed
    assert "Traceback" not in printed


@slow
@on_one
@pytest.mark.parametrize("confines", [True, False])
def test_a_disk_that_fills_mid_test_loses_no_test(standin, user, confines):
    standin.disk_bytes, standin.confines = 128 << 20, confines
    printed, status = run_with_fault(user, lambda: standin.fill_disk(*standin.machines))
    assert (status, printed.count("under way"), printed.count("PASSED")) == (0, 1, 3), printed
    assert "Traceback" not in printed


@slow
@on_one
def test_requests_do_not_grow_with_the_tests(standin, user):
    requests = []
    for count in (1, 1, 500):
        parametrized = f"@pytest.mark.parametrize('n', range({count}))\ndef test_it(n): pass"
        user.write(test_it=f"import pytest\n{parametrized}")
        standin.log.clear()
        user.run("-q").expect_exit(0, passed=count)
        requests.append(len(standin.log))
    assert requests[2] < requests[1] + 25
    assert len(standin.machines) == 1


@on_service("e2b")
def test_a_test_too_long_for_the_plan_is_rerouted(standin, user):
    user.write(
        test_it="""
        import os, pytest

        @pytest.mark.sandbox(auto=True, duration=120)
        def test_long():
            assert os.environ["PYTEST_SANDBOX"] != "e2b"
        """
    )
    user.run_bare().expect_exit(0, "stops a sandbox after 60 min", passed=1)
    assert [machine.state for machine in standin.machines.values()] == ["paused"]


@on_service("e2b")
def test_the_cost_cap_stops_the_run_and_the_machine(standin, user):
    user.write(test_it="import time\ndef test_it(): time.sleep(600)")
    user.env["E2B_HOURLY_RATE"] = "3600"
    result = user.run("--sandbox-max-cost=1")
    assert (result.code != 0, "cap of $1.00" in result.text) == (True, True), result.text
    assert "running" not in [machine.state for machine in standin.machines.values()]


@slow
@on_service("daytona")
def test_daytona_timeout_bounds_the_fixtures_commands_and_no_test(user):
    user.write(
        test_it="""
        import subprocess, time, pytest

        def test_warm_up(sandbox):
            pass

        def test_fixture(sandbox):
            with pytest.raises(subprocess.TimeoutExpired):
                sandbox.run("sleep 600")

        @pytest.mark.sandbox
        def test_worker():
            time.sleep(4)
        """
    )
    user.mode = "mixed"
    user.run("-k", "warm_up").expect_exit(0)
    user.env["DAYTONA_TIMEOUT"] = "3"
    user.run("-k", "not warm_up").expect_exit(0, "daytona (", passed=2, deselected=1)


@on_service("e2b")
def test_the_cost_cap_holds_while_a_host_test_runs_with_its_clock_frozen(standin, user):
    user.write(
        test_it="""
        import pytest, time
        from unittest import mock
        @pytest.mark.sandbox("e2b")
        def test_first(): ...
        def test_on_the_host():
            with mock.patch("time.monotonic", return_value=0):
                print("under way", flush=True)
                input()
        @pytest.mark.sandbox("e2b")
        def test_last(): ...
        """
    )
    user.mode = "mixed"
    user.env["E2B_HOURLY_RATE"] = "3600"
    with user.start("-s", "--sandbox-max-cost=12", stdin=subprocess.PIPE) as process:
        read_until(process, "under way")
        wait_until(
            lambda: "running" not in [machine.state for machine in standin.machines.values()]
        )
        printed = process.communicate("\n", timeout=60)[0]
    assert process.returncode == 1 and "cap of $12.00" in printed, printed


@on_service("e2b")
def test_xdists_workers_share_the_cost_cap(standin, user):
    user.write(
        test_it="""
        import pytest, time
        @pytest.mark.sandbox("e2b")
        @pytest.mark.parametrize("n", range(2))
        def test_it(n): time.sleep(600)
        """
    )
    user.env["E2B_HOURLY_RATE"] = "3600"
    user.write(only_on_the_host=XDIST_ON_THE_HOST)
    result = user.run_bare("-p", "only_on_the_host", "-n2", "--sandbox-max-cost=60")
    result.expect_exit(1, "cap of $60.00")
    assert float(re.search(r"about \$([\d.]+)", result.out)[1]) < 118  # each alone would spend 60


@on_service("e2b")
@pytest.mark.parametrize("workers", [1, 2])
def test_ctrl_c_while_machines_are_created_leaves_none_running(standin, user, workers):
    user.write(test_it="import time\ndef test_it(): time.sleep(600)")
    standin.latency = 0.5
    with user.start(f"--sandbox-workers={workers}") as process:
        wait_until(lambda: len(standin.machines) == workers)
        process.send_signal(signal.SIGINT)
        printed = process.communicate(timeout=120)[0]
    assert process.returncode == 2 and "Traceback" not in printed, printed
    assert "running" not in [machine.state for machine in standin.machines.values()]


@on_service("e2b")
def test_one_machine_is_enough_for_several_workers(standin, user):
    user.write(
        test_it="def test_it(): ...",
    )
    user.run().expect_exit(0, passed=1)
    standin.inject_failure(400, on="create_sandbox")
    user.run("--sandbox-workers=2").expect_exit(0, passed=1)


@on_one
def test_a_project_that_is_named_from_another_directory(user, tmp_path):
    user.write(test_it="def test_it(): pass")
    (tmp_path / "elsewhere").mkdir()
    for directory in ("..", "../elsewhere", "/", os.path.dirname(__file__)):
        user.run(str(user.path), cwd=directory).expect_exit(0, passed=1)
