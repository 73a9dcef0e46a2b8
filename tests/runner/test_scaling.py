"""Several workers, and the matrix."""

import pytest

from tests.runner.event_server import WAIT_FOR_BOTH_WORKERS, serve_events
from tests.runner.project import XDIST_ON_THE_HOST

pytestmark = pytest.mark.sandbox(provider="host")


SLOW_DOWN_TESTS = """
    import pytest, time
    @pytest.fixture(autouse=True)
    def delay(): time.sleep(3)
"""


def run_on_both_workers(project, *arguments):
    """Run `project` so that the first worker cannot finish every test before the second starts."""
    if project.provider not in ("native", "docker"):  # a remote sandbox cannot reach host ports
        project.write(conftest=SLOW_DOWN_TESTS)
        return project.run(*arguments)
    project.write(conftest=WAIT_FOR_BOTH_WORKERS)
    with serve_events(project) as port_flag:
        return project.run(port_flag, *arguments)


def test_workers_share_the_tests(project):
    tests = """
        import os, pytest
        @pytest.mark.parametrize("n", range(6))
        def test_it(n, worker_id, record_property):
            assert worker_id == os.environ["PYTEST_XDIST_WORKER"]
            record_property("worker", worker_id)
            if n == 3 and "_b" in __name__:
                os._exit(1)
    """
    project.write(test_a=tests, test_b=tests)
    flags = ("--sandbox-workers=2", "--junitxml=out.xml", "-o", "junit_family=xunit1")
    result = run_on_both_workers(project, *flags)
    result.expect_exit(1, "12 tests ran on", "in 2 sandboxes", passed=11, failed=1)
    cases = project.read_junit_cases("out.xml")
    assert len({(case.get("classname"), case.get("name")) for case in cases}) == len(cases) == 12
    workers = {
        prop.get("value") for case in cases for prop in case.iterfind(".//*[@name='worker']")
    }
    assert workers == {"gw0", "gw1"}


def test_dash_n_means_workers_in_a_whole_run(whole):
    whole.plugins.append("xdist")
    whole.write(
        test_it="""
        import pytest, time
        @pytest.mark.parametrize("n", range(40))
        def test_it(n, worker_id, pytestconfig):
            if pytestconfig.option.maxfail and n > 5:
                time.sleep(0.5)  # a workload that outlasts the stop request
            assert worker_id != "master" and n != 5
        """
    )
    assert whole.run("-n2", "-x").expect_exit(1).counts["passed"] < 39
    run_on_both_workers(whole, "-n2").expect_exit(1, "in 2 sandboxes", passed=39, failed=1)


def test_a_matrix_runs_each_test_on_each_provider(mixed, only_native):
    mixed.write(
        test_it="""
        import os, pytest
        pytestmark = pytest.mark.sandbox
        @pytest.mark.parametrize("n", [1])
        def test_it(n): assert "PYTEST_SANDBOX" in os.environ
        @pytest.mark.sandbox("native")
        def test_pinned(): ...
        """
    )
    for flags in ([], ["--sandbox-marked-only"]):
        result = mixed.run_bare("--sandbox-provider=native,host", "-v", *flags)
        ids = ("test_it[1-native] PASSED", "test_it[1-host] FAILED", "test_pinned[native] PASSED")
        result.expect_exit(1, *ids, "[100%]", passed=2, failed=1)


def test_a_conftest_may_pass_an_empty_run_with_workers(whole):
    whole.write(conftest="def pytest_sessionfinish(session): session.exitstatus = 0")
    whole.run("--sandbox-workers=2").expect_exit(0)


def test_no_sandbox_is_half_started_while_a_host_test_patches_things(mixed, only_native):
    mixed.write(
        conftest="""
        import threading, time
        from pytest_sandbox.providers.native import PROVIDER

        starting, first_report = [], threading.Event()
        def pytest_runtest_logfinish(): first_report.set()
        def start(request, start=PROVIDER.start):
            starting.append(request)
            if request.policy.env:
                assert first_report.wait(120)
                time.sleep(0.5)  # the interval in which the host test must not start
            return start(starting.pop(starting.index(request)))
        PROVIDER.start = start
        """,
        test_it="""
        import conftest, pytest
        @pytest.mark.sandbox
        def test_quick(): ...
        def test_on_the_host(): assert not conftest.starting
        @pytest.mark.sandbox(env="TZ")
        def test_slow_to_start(): ...
        """,
    )
    mixed.run_bare("--sandbox-workers=2").expect_exit(0, passed=3)


def test_a_timeout_holds_while_the_host_runs_a_test(mixed, only_native):
    mixed.write(
        test_it="""
        import events, pytest, time
        @pytest.mark.sandbox(timeout=120)
        def test_first(): events.wait_for_event("started")
        def test_on_the_host(): events.wait_for_event("killed")
        @pytest.mark.sandbox(timeout=2)
        def test_too_slow():
            with events.set_event_on_close("killed"):
                events.set_event("started")
                time.sleep(600)
        """
    )
    with serve_events(mixed) as port_flag:
        result = mixed.run_bare("--sandbox-workers=2", port_flag)
    result.expect_exit(1, "timeout of 2 s", passed=2, failed=1)


def test_no_sandbox_starts_for_a_module_that_another_has(whole, only_native):
    slow = (
        "import pytest, time\n@pytest.mark.parametrize('n', range(6))\ndef test(n): time.sleep(.4)"
    )
    whole.write(test_a=slow, test_b="def test_it(): ...")
    whole.run("--sandbox-workers=2", "--sandbox-scope=module").expect_exit(
        0, "in 2 sandboxes", passed=7
    )


def test_dash_n_where_the_sandbox_has_no_xdist(whole, only_native):
    whole.write(only_on_the_host=XDIST_ON_THE_HOST, test_it="def test_it(): ...")
    whole.plugins.append("only_on_the_host")
    whole.run("-n", "2", "--dist=load").expect_exit(0, passed=1)


def test_a_test_is_not_late_because_the_host_was_not_listening(mixed, only_native):
    mixed.write(
        conftest="from pytest_sandbox.runner.node import worker\nworker.GRACE_SECONDS = 2",
        test_it="""
        import events, pytest, time
        @pytest.mark.sandbox(timeout=120)
        def test_first(): events.wait_for_event("started")
        def test_on_the_host():
            events.set_event("host is busy")
            time.sleep(6.5)  # longer than the next test's timeout plus GRACE_SECONDS
        @pytest.mark.sandbox(timeout=4)
        def test_large_output():
            events.set_event("started")
            events.wait_for_event("host is busy")
            print("x" * 6_000_000)
        """,
    )
    with serve_events(mixed) as port_flag:
        mixed.run_bare("--sandbox-workers=2", port_flag).expect_exit(0, passed=3)
