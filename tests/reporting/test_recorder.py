"""End-to-end runs. `host` serves as a second provider, because every machine has it."""

import json
import platform
import signal
import sys
from datetime import UTC, datetime

import pytest

from tests.prerequisites import require_package
from tests.runner.project import Project
from tests.waiting import read_until

pytestmark = pytest.mark.sandbox(provider="host")

OUTCOMES = """
import os, pytest

NATIVE = os.environ.get("PYTEST_SANDBOX") == "native"

@pytest.fixture
def bad_teardown():
    yield
    raise OSError("teardown broke")

def test_passes(): pass
def test_teardown(bad_teardown): pass
def test_skips(): pytest.skip("not today")
@pytest.mark.xfail(reason="known")
def test_xfails(): assert False
@pytest.mark.xfail
def test_xpasses(): pass
def test_crashes(): os._exit(0)
@pytest.mark.parametrize("n", [1])
def test_differs(n):
    print("some output")
    assert not NATIVE, "only here"
"""


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path / "project", "native,host", "whole")


def read_record(project):
    return json.loads((project.path / "r.json").read_text())


def read_outcomes(project):
    return {
        column["name"]: {
            test.split("::")[-1]: result["outcome"] for test, result in results.items()
        }
        for column in read_record(project)["columns"]
        if (results := column["results"])
    }


def test_a_matrix_in_every_format(project):
    project.write(test_a=OUTCOMES)
    reports = [f"--sandbox-report={name}" for name in ("r.json", "new/r.md", "r.HTML")]
    run = project.run(*reports).expect_exit(1, "7 tests: 1 with different outcomes, 2 failing")
    grid = run.out.split("= sandbox matrix =")[1].splitlines()[1:3]
    assert grid == ["native   host     test", "FAILED   passed   test_a.py::test_differs[1]"]
    common = {
        "test_passes": "passed",
        "test_teardown": "error",
        "test_skips": "skipped",
        "test_xfails": "xfailed",
        "test_xpasses": "xpassed",
        "test_crashes": "failed",
    }
    assert read_outcomes(project) == {
        "native": common | {"test_differs[1]": "failed"},
        "host": common | {"test_differs[1]": "passed"},
    }
    native = read_record(project)["columns"][0]
    assert native["state"] == "complete" and native["startup_seconds"] > 0
    assert [column["pythons"] for column in read_record(project)["columns"]] == [
        [platform.python_version()]
    ] * 2
    age = datetime.now(UTC) - datetime.fromisoformat(native["started"])
    assert 0 < native["seconds"] < age.total_seconds() < 600
    assert native["results"]["test_a.py::test_skips"]["message"] == "not today"
    failure = native["results"]["test_a.py::test_differs[1]"]
    assert failure["message"] == "AssertionError: only here"
    assert failure["reason"] == "named by the run"
    assert failure["text"].count("Captured stdout call ---\nsome output") == 1
    for name in ("new/r.md", "r.HTML"):
        assert "only here" in (project.path / name).read_text()


def test_a_merge_of_two_commits_says_so(project):
    project.provider, commits = "native", []
    for name in ("old", "new"):
        project.write(test_a=f"def test_a(): '{name}'")
        project.commit_files()
        commits.append(project.run_git("rev-parse", "--short=8", "HEAD").strip())
        project.run(f"--sandbox-report={name}.json").expect_exit(0)
    merge = [sys.executable, "-m", "pytest_sandbox", "matrix", "--merge", "old.json", "new.json"]
    warning = "different commits: {} (old); {} (new)".format(*commits)
    assert warning in project.run_command(merge).expect_exit(0).out
    assert warning in project.run_command([*merge, "--json"]).expect_exit(0).err


def test_last_failed_after_a_matrix(project):
    project.write(test_a="def test_ok(): pass\ndef test_bad(): assert 0")
    project.run().expect_exit(1, failed=2, passed=2)
    project.run("--lf").expect_exit(1, failed=2)
    project.write(test_a="def test_ok(): pass\ndef test_bad(): assert True")
    project.run("--lf").expect_exit(0, passed=2)
    assert json.loads((project.path / ".pytest_cache/v/cache/lastfailed").read_text()) == {}


@pytest.mark.parametrize("flags", [[], ["-n1", "--sandbox-report=r.json"]], ids=["alone", "xdist"])
def test_junit_gets_the_provider_after_the_users_properties(project, flags):
    if flags:
        require_package("xdist")
        flags = ["-p", "xdist", *flags]
    project.write(
        test_a="""
        import pytest

        @pytest.mark.sandbox("native")
        def test_marked(record_property):
            record_property("z", 1)
            record_property("a", 2)

        def test_plain(): pass
        """
    )
    project.run_bare("--junitxml=j.xml", "-o", "junit_family=xunit1", *flags).expect_exit(
        0, passed=2
    )
    cases = project.read_junit_cases("j.xml")
    assert [
        [tuple(element.attrib.values()) for element in case.iter("property")] for case in cases
    ] == [
        [("z", "1"), ("a", "2"), ("sandbox_provider", "native")],
        [],
    ]
    if flags:
        assert read_outcomes(project) == {
            "native": {"test_marked": "passed"},
            "host": {"test_plain": "passed"},
        }


@pytest.mark.parametrize(
    ("files", "expected", "note"),
    [
        (
            {"test_a": "def test_a(): assert 0\ndef test_b(): pass"},
            {"test_a": "failed", "test_b": "not run"},
            "the run stopped early",
        ),
        ({"test_a": "import nowhere"}, {"test_a.py": "error"}, "exit status"),
        (
            {
                "test_a": "def test_a(): pass",
                "conftest": "def pytest_sessionfinish(session): session.exitstatus = 1",
            },
            {"test_a": "passed"},
            "exit status 1",
        ),
    ],
    ids=["stopped", "collection", "conftest"],
)
def test_a_run_that_went_wrong_is_not_recorded_as_passed(project, files, expected, note):
    project.provider = "native"
    project.write(**files)
    stop = ["-x"] if "not run" in expected.values() else []
    assert project.run("--sandbox-report=r.json", *stop).code != 0
    assert read_outcomes(project) == {"native": expected}
    (column,) = read_record(project)["columns"]
    assert column["state"] == "incomplete" and note in column["note"]
    assert read_record(project)["passed"] is False


def test_reruns_and_subtests(project):
    require_package("pytest_rerunfailures")
    pytest.importorskip("pytest", minversion="9")
    project.provider, project.plugins = "native", ["rerunfailures"]
    project.write(
        test_a="""
        import pytest

        tries = []

        @pytest.mark.flaky(reruns=1)
        def test_flaky():
            tries.append(1)
            assert len(tries) == 2

        def test_part_skips(subtests):
            with subtests.test(): pytest.skip()

        def test_part_fails(subtests):
            with subtests.test(): assert 0
        """
    )
    project.run("--sandbox-report=r.json").expect_exit(1)
    assert read_outcomes(project)["native"] == {
        "test_flaky": "passed",
        "test_part_skips": "passed",
        "test_part_fails": "failed",
    }


def test_a_killed_run_leaves_no_earlier_report(project):
    project.provider = "native"
    project.write({"r.json": "{}"}, test_a="def test_a(): print('begun', flush=True); input()")
    project.run("--sandbox-report=r.json", "--collect-only").expect_exit(0)
    assert read_record(project) == {}
    with project.start("--sandbox-report=r.json", "-s", stdin=-1) as process:
        read_until(process, "begun")
        process.send_signal(signal.SIGKILL)
    assert not (project.path / "r.json").exists()


@pytest.mark.parametrize(
    ("name", "advice"), [("r.txt", ".json, .md, .html"), ("test_a.py/r.md", "not a directory")]
)
def test_a_bad_report_path_fails_before_any_test(project, name, advice):
    project.write(test_a="def test_a(): open('ran', 'w').close()")
    project.run_bare(f"--sandbox-report={name}").expect_exit(4, "--sandbox-report=", name, advice)
    assert not (project.path / "ran").exists()
