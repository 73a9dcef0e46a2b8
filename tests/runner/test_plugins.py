"""Other plugins work with sandboxed tests."""

import json
import re
import sys

import pytest

pytestmark = pytest.mark.sandbox(provider="host")

LIBRARY = {
    "lib/__init__.py": "",
    "lib/unused.py": "x = 1\n",
    "lib/signs.py": """
        def sign(n):
            if n > 0:
                return 1
            if n < 0:
                return -1
            return 0
    """,
}


def extract_coverage_rows(result):
    return re.findall(r"(?m)^(?:lib/|TOTAL).*$", result.out)


@pytest.mark.parametrize("floor", [50, 90])
def test_coverage_totals_and_floor(project, floor):
    project.plugins.append("pytest_cov")
    project.write(LIBRARY, test_it="from lib.signs import sign\ndef test_it(): sign(1); sign(0)")
    flags = ("--cov=lib", "--cov-branch", "--cov-report=term-missing", f"--cov-fail-under={floor}")
    sandboxed = project.run(*flags, "--cov-report=json")
    assert "lib/signs.py" in json.loads((project.path / "coverage.json").read_text())["files"]
    plain = project.run_plain(*flags)
    assert extract_coverage_rows(sandboxed) == extract_coverage_rows(plain) != []
    assert sandboxed.code == plain.code == int(floor == 90)
    assert "Warning" not in sandboxed.text
    assert [path.name for path in project.path.glob(".coverage*")] == [".coverage"]


def test_coverage_before_a_crash_is_kept(project):
    project.plugins.append("pytest_cov")
    project.write(
        LIBRARY,
        test_it="""
        import os
        from lib.signs import sign
        def test_a(): sign(1)
        def test_b(): os._exit(1)
        def test_c(): sign(-1); sign(0)
        """,
    )
    result = project.run("--cov=lib").expect_exit(1, passed=2, failed=1)
    assert re.search(r"lib/signs.py +6 +0 +100%", result.out)


def test_coverage_run(project):
    project.write(LIBRARY, test_it="from lib.signs import sign\ndef test_it(): sign(-1)")
    python, *arguments = project.build_command()
    project.run_command([python, "-m", "coverage", "run", "--source=lib", *arguments]).expect_exit(
        0
    )
    report = project.run_command([sys.executable, "-m", "coverage", "report"])
    assert re.search(r"lib/signs.py +6 +2 ", report.out), report.text


def test_timeout(project):
    project.plugins.append("timeout")
    project.write(test_it="import time\ndef test_slow(): time.sleep(60)\ndef test_next(): ...")
    project.run("--timeout=0.5").expect_exit(1, "Timeout", failed=1, passed=1)


def test_reruns(project):
    project.plugins.append("rerunfailures")
    project.write(
        test_it="""
        attempts = []
        def test_flaky():
            attempts.append(1)
            assert len(attempts) == 3
        def test_hopeless(): assert 0
        """
    )
    project.assert_same_as_plain("--reruns=2", "-v", "-rR").expect_exit(
        1, passed=1, failed=1, rerun=4
    )


def test_randomly(project):
    project.plugins.append("randomly")
    project.write(
        test_it="""
        import random, pytest
        @pytest.mark.parametrize("n", range(8))
        def test_it(n): print(n, random.random())
        """
    )
    first = project.run("-sv").expect_exit(0, passed=8)
    seed = re.search(r"--randomly-seed=\d+", first.out)[0]
    assert project.run_plain("-sv", "--randomly-seed=last").comparable == first.comparable
    assert project.run_plain("-sv", seed).comparable == first.comparable


def test_hypothesis_keeps_its_failing_example(project):
    project.plugins.append("hypothesispytest")
    project.env.pop("CI", None)  # where it keeps no database
    project.write(
        test_it="""
        import os
        from hypothesis import HealthCheck, Phase, given, settings, strategies
        phases = [Phase.reuse] if os.path.exists("replay") else list(Phase)[:5]
        @settings(phases=phases, deadline=None, suppress_health_check=list(HealthCheck))
        @given(strategies.integers())
        def test_it(n): assert n < 1000
        """
    )
    project.commit_files()
    first = project.run("--hypothesis-show-statistics").expect_exit(1, "n=1000")
    assert first.out.count("Hypothesis Statistics") == 1
    assert "hypothesis" not in project.run_git("status", "--short")
    project.write({"replay": ""})
    project.run().expect_exit(1, "n=1000")
    project.run_plain().expect_exit(1, "n=1000")


def test_marked_tests_under_xdist(mixed):
    mixed.plugins += ["xdist", "pytest_cov"]
    mixed.write(
        LIBRARY,
        test_it="""
        import os, pytest
        from lib.signs import sign

        @pytest.fixture(scope="session")
        def shared(): yield

        @pytest.mark.parametrize("n", [-1, 0, 1] * 2)
        @pytest.mark.sandbox
        def test_inside(n, shared, worker_id):
            assert "PYTEST_SANDBOX" in os.environ and worker_id.startswith("gw") and sign(n) == n

        @pytest.mark.parametrize("n", range(4))
        def test_outside(n, shared):
            assert "PYTEST_SANDBOX" not in os.environ

        @pytest.mark.sandbox
        def test_crash(): os.abort()
        """,
    )
    result = mixed.run("-n2", "--cov=lib").expect_exit(
        1, "SIGABRT", "7 tests ran on", passed=10, failed=1
    )
    assert re.search(r"lib/signs.py +6 +0 +100%", result.out)


def test_a_plugin_that_runs_tests_itself_cannot_run_them_on_the_host(mixed):
    mixed.write(
        conftest="""
        from _pytest.runner import runtestprotocol
        def pytest_runtestloop(session):
            for item in session.items:
                runtestprotocol(item)
            return True
        """,
        test_it="import pytest\n@pytest.mark.sandbox\ndef test_it(): open('ran', 'w')",
    )
    mixed.run().expect_exit(1, "was about to run on the host", error=1)
    assert not (mixed.path / "ran").exists()


def test_a_marker_added_too_late_fails_the_test(mixed):
    mixed.write(
        test_it="""
        import pytest
        @pytest.fixture
        def late(request): request.applymarker("sandbox")
        def test_it(late): open("ran", "w")
        """
    )
    mixed.run_bare().expect_exit(1, "was about to run on the host", failed=1)
    assert not (mixed.path / "ran").exists()


def test_syrupy_keeps_the_snapshots_of_tests_that_ran_elsewhere(mixed):
    mixed.plugins.append("syrupy")
    tests = """
        import pytest
        @pytest.mark.sandbox
        def test_inside(snapshot): assert snapshot == "one"
        def test_outside(snapshot): assert snapshot == "two"
    """
    mixed.write(test_a=tests, test_b=tests.replace("@pytest.mark.sandbox", ""))
    mixed.run("--snapshot-update", "--sandbox-write=__snapshots__").expect_exit(0)
    for flags in (
        [],
        ["--snapshot-update"],
        ["--snapshot-update", "--sandbox-write=__snapshots__"],
    ):
        mixed.run(*flags).expect_exit(0, passed=4)
        mixed.run_plain().expect_exit(0, "4 snapshots passed")


def test_json_report(project):
    project.plugins += ["pytest_jsonreport", "metadata"]
    project.write(test_it="def test_it(json_metadata): json_metadata['a'] = 1; print('out')")
    project.run("--json-report").expect_exit(0)
    (test,) = json.loads((project.path / ".report.json").read_text())["tests"]
    assert (test["metadata"], test["call"]["stdout"]) == ({"a": 1}, "out\n")


def test_a_loop_that_repeats_tests(project):
    project.write(
        conftest="""
        def pytest_runtestloop(session):
            for item in session.items * 2:
                item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
            return True
        """,
        test_it="def test_it(): ...",
    )
    if project.mode == "whole":
        project.run().expect_exit(4, "its own pytest_runtestloop")
    else:
        project.run().expect_exit(0, "2 tests ran on", passed=2)


def test_plugin_objects_that_cannot_be_sent_are_refused(project):
    project.write(
        test_it="def test_it(): ...",
        start="""
        import pytest, sys
        class Reporter:
            def pytest_runtest_logreport(self, report): print(f"<{report.when}>")
        class Strict:
            @pytest.fixture(autouse=True)
            def check(self): assert 0
        sys.exit(pytest.main(sys.argv[2:], plugins=[globals()[sys.argv[1]]()]))
        """,
    )
    python, _, _, *flags = project.build_command()
    project.run_command([python, "start.py", "Reporter", *flags]).expect_exit(0, "<call>")
    project.run_command([python, "start.py", "Strict", *flags]).expect_exit(4, "cannot be sent")


def test_each_rerun_gets_the_whole_timeout(whole, only_native):
    whole.plugins.append("rerunfailures")
    whole.write(
        test_it="""
        import pytest, time
        tries = []
        @pytest.mark.flaky(reruns=4)
        def test_it(): time.sleep(0.7); tries.append(1); assert len(tries) == 5
        """
    )
    whole.run("--sandbox-timeout=3").expect_exit(0, passed=1, rerun=4)
