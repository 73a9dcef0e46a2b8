"""Parallel sandboxes look like xdist workers, and distribute tests the same way."""

import os
from collections import defaultdict

import pytest

pytestmark = pytest.mark.sandbox(provider="host")

JUNIT = ("--junitxml=junit.xml", "-o", "junit_family=xunit1")
IDENTITY = """
    import os, pytest, xdist

    @pytest.mark.parametrize("n", [0, pytest.param(1, marks=pytest.mark.sandbox)] * 2)
    def test_it(n, request, worker_id, testrun_uid, tmp_path_factory, record_property):
        given = request.config.workerinput
        assert xdist.is_xdist_worker(request) and not xdist.is_xdist_controller(request)
        assert xdist.get_xdist_worker_id(request) == worker_id == os.environ["PYTEST_XDIST_WORKER"]
        assert int(worker_id[2:]) < given["workercount"]
        assert testrun_uid == os.environ["PYTEST_XDIST_TESTRUNUID"]
        assert tmp_path_factory.getbasetemp().name == f"popen-{worker_id}"
        record_property("about", f"{testrun_uid} {worker_id} {'PYTEST_SANDBOX' in os.environ}")
"""


def read_properties(project):
    cases = project.read_junit_cases("junit.xml")
    return {
        f"{case.get('classname')}.{case.get('name')}": case.find(".//property").get("value")
        for case in cases
    }


@pytest.mark.parametrize("flags", [[], ["--sandbox-marked-only"]], ids=["whole", "marked"])
def test_every_process_is_a_worker_of_its_own(whole, flags):
    whole.plugins += ["xdist", "pytest_cov", "rerunfailures", "randomly"]
    whole.write(test_it=IDENTITY)
    whole.run("-n2", "--cov=.", *JUNIT, *flags).expect_exit(0, passed=4)
    identities = {tuple(value.split()) for value in read_properties(whole).values()}
    assert len({run for run, _, _ in identities}) == 1
    assert len({worker for _, worker, _ in identities}) == len(identities)


@pytest.mark.parametrize(
    "flags",
    [["--sandbox-workers=2", "--basetemp=../temp"], ["-n2"], ["-n2", "--sandbox-marked-only"]],
    ids=["workers", "whole", "marked"],
)
def test_local_workers_with_one_policy_share_the_parent_of_basetemp(whole, only_native, flags):
    whole.plugins.append("xdist")
    source = """
        import os, tempfile, time, pytest

        @pytest.mark.sandbox
        def test_shared(tmp_path_factory, record_property):
            shared = tmp_path_factory.getbasetemp().parent
            record_property("shared", shared)
            descriptor, private = tempfile.mkstemp()
            os.close(descriptor), os.replace(private, shared / __name__)
            assert not os.path.exists(private)
            deadline = time.monotonic() + 120
            while not all((shared / name).exists() for name in ("test_a", "test_b")):
                assert time.monotonic() < deadline
                time.sleep(0.02)

        @pytest.mark.sandbox(env={"POLICY": "other"})
        def test_other_policy(tmp_path_factory, record_property):
            record_property("shared", shared := tmp_path_factory.getbasetemp().parent)
            assert not list(shared.glob("test_?"))
        """
    whole.write(test_a=source, test_b=source)
    whole.run(*flags, "--dist=loadfile", *JUNIT).expect_exit(0, passed=4)
    directories = set(read_properties(whole).values())
    assert len(directories) == 2
    assert not any(os.path.exists(os.path.dirname(directory)) for directory in directories)


def test_one_sandbox_for_the_whole_run_is_no_worker_but_a_second_one_is(whole):
    whole.write(
        test_it="""
        import pytest
        def test_first(request): assert not hasattr(request.config, "workerinput")
        @pytest.mark.sandbox(env={"A": "1"})
        def test_second(request): assert request.config.workerinput["workerid"] == "gw0"
        """
    )
    whole.run().expect_exit(0, passed=2)


@pytest.mark.parametrize(
    ("mode", "batch_of"),
    [
        ("loadfile", lambda name: name.partition(".")[0]),
        ("loadscope", lambda name: name.rpartition(".")[0]),
        ("loadgroup", lambda name: "db" if "TestA" in name else name),
        ("worksteal", lambda name: name),
    ],
)
def test_a_mode_keeps_its_batches_on_one_worker(whole, only_native, mode, batch_of):
    whole.plugins.append("xdist")
    tests = """
        import pytest
        class Base:
            @pytest.mark.parametrize("n", range(5))
            def test_it(self, n, worker_id, record_property): record_property("on", worker_id)
        @pytest.mark.xdist_group("db")
        class TestA(Base): ...
        class TestB(Base): ...
    """
    whole.write(test_a=tests, test_b=tests)
    whole.run("-n3", f"--dist={mode}", *JUNIT).expect_exit(0, passed=20)
    workers = defaultdict(set)
    for name, worker in read_properties(whole).items():
        workers[batch_of(name)].add(worker)
    assert {len(ids) for ids in workers.values()} == {1}


def test_what_cannot_be_followed_is_refused(whole, only_native):
    whole.plugins.append("xdist")
    whole.write(test_it="def test_it(): ...")
    whole.run("-n2", "--dist=each").expect_exit(4, "--dist=each is not supported")
    whole.run("--tx=2*popen", "--dist=load").expect_exit(4, "--tx would start workers outside")
    whole.write(conftest="def pytest_xdist_make_scheduler(): ...")
    whole.run("-n2").expect_exit(4, "its own pytest_xdist_make_scheduler")


def test_a_plugin_that_relies_on_its_controller_is_not_in_a_worker(mixed, only_native):
    mixed.plugins += ["xdist", "gatherer"]
    mixed.write(
        gatherer="""
        import os
        from xdist import is_xdist_controller, is_xdist_worker
        def pytest_sessionstart(session): is_xdist_controller(session) and os.mkdir("parts")
        def pytest_sessionfinish(session): is_xdist_worker(session) and open("parts/one", "w")
        """,
        test_it="import pytest\n@pytest.mark.sandbox\ndef test_it(): ...",
    )
    mixed.run().expect_exit(0, passed=1)


def test_a_conftest_configures_its_own_node(whole, only_native):
    whole.plugins.append("xdist")
    whole.write(
        conftest="""
        def pytest_configure(config):
            if not hasattr(config, "workerinput"): config.token = "made"
        def pytest_configure_node(node): node.workerinput["token"] = node.config.token
        """,
        test_it="def test_it(request): assert request.config.workerinput['token'] == 'made'",
    )
    whole.run("-n2").expect_exit(0, passed=1)


def test_a_conftest_that_judges_as_the_controller_can_fail_the_run(whole, only_native):
    whole.plugins.append("xdist")
    whole.write(
        conftest="""
        skipped = []
        def pytest_runtest_logreport(report): skipped.extend([report] * report.skipped)
        def pytest_sessionfinish(session):
            if skipped and not hasattr(session.config, "workerinput"): session.exitstatus = 1
        """,
        test_it="import pytest\ndef test_a(): ...\ndef test_b(): pytest.skip()",
    )
    whole.run_plain("-n2").expect_exit(1)
    whole.run("-n2").expect_exit(1, "no copy of it saw the whole run", passed=1, skipped=1)
    whole.run("-n2", "-k", "test_a").expect_exit(0)


@pytest.mark.parametrize(
    "role_check", ["hasattr(session.config, 'workerinput')", "os.getenv('PYTEST_XDIST_WORKER')"]
)
def test_a_controllers_verdict_counts_from_a_helper_module(whole, only_native, role_check):
    whole.write(
        conftest="import gate\ndef pytest_sessionfinish(session): gate.check(session)",
        gate=f"import os\ndef check(session):\n    if not {role_check}: session.exitstatus = 1",
        test_it="def test_a(): ...\ndef test_b(): ...",
    )
    whole.run("--sandbox-workers=2").expect_exit(1, passed=2)
