"""End-to-end pytest runs on a real cluster. Each test has its own namespace."""

import json
import os
import random
import signal
import sys
import textwrap
import time
from collections import Counter
from pathlib import Path

import pytest

from tests.providers.kubernetes import cluster
from tests.providers.kubernetes.cluster import list_objects, list_running_pods, run_kubectl
from tests.runner.project import Project
from tests.waiting import read_until, wait_until

pytestmark = pytest.mark.sandbox(provider="host")

THREE_TESTS = """
    import time

    def test_before():
        pass

    def test_during():
        print("under way", flush=True)
        {}

    def test_after():
        pass
"""
SLEEP_TESTS = """
    import time, pytest

    @pytest.mark.parametrize("number", range({}))
    def test_nap(number):
        time.sleep({})
"""
LOGGED = """
    import logging, os

    if "PYTEST_SANDBOX" not in os.environ:
        logging.getLogger("pytest_sandbox").setLevel("INFO")
        logging.getLogger("pytest_sandbox").addHandler(logging.FileHandler("../log"))
"""


@pytest.fixture
def user(tmp_path):
    with cluster.use_cluster(f"test-{os.urandom(4).hex()}") as name:
        run_kubectl("create", "namespace", name)
        run_kubectl("label", "namespace", name, "pod-security.kubernetes.io/enforce=restricted")
        wait_until(lambda: list_objects("serviceaccounts"))
        project = Project(tmp_path / "project", "kubernetes", "whole")
        project.write({"pytest.ini": "[pytest]\nsandbox_install = none\n"})
        project.write(test_it="def test_it(): pass")
        yield project
        run_kubectl("delete", "namespace", name, "--wait=false")


def use_template(user, text):
    (path := user.path.parent / "pod.yaml").write_text(textwrap.dedent(text))
    user.env["SANDBOX_KUBERNETES_POD_TEMPLATE"] = str(path)


def run_cli(user, *arguments):
    return user.run_command([sys.executable, "-m", "pytest_sandbox", *arguments])


def run_with_fault(user, fault, body="time.sleep(600)"):
    user.write(test_it=THREE_TESTS.format(body))
    with user.start("-s") as process:
        printed = read_until(process, "under way")
        fault(*list_running_pods())
        return printed + process.communicate(timeout=240)[0], process.returncode


def test_the_pod_has_no_token_logs_nothing_and_is_gone_afterwards(user):
    use_template(
        user,
        """
        metadata: {labels: {team: data}}
        spec:
          automountServiceAccountToken: true
          tolerations: [{key: spot, operator: Exists}]
          containers: [{name: main, env: [{name: FROM_TEMPLATE, value: "yes"}]}]
        """,
    )
    user.write(
        test_it=THREE_TESTS.format("import os; os.environ['FROM_TEMPLATE']; time.sleep(600)")
    )
    with user.start("-s", "--sandbox-memory=256M") as process:
        read_until(process, "under way")
        (pod,) = list_objects()
        name, spec = pod["metadata"]["name"], pod["spec"]
        assert pod["metadata"]["labels"]["team"] == "data"
        assert spec["tolerations"][0]["key"] == "spot"
        assert all("emptyDir" in volume for volume in spec["volumes"])
        assert spec["containers"][0]["resources"]["limits"] == {"memory": "1Gi"}
        assert run_kubectl("logs", name) == ""
        (listed,) = json.loads(run_cli(user, "ls", "--provider=kubernetes", "--json").out)["items"]
        assert (listed["id"], listed["state"], listed["in_use"]) == (name, "running", True)
        run_cli(user, "clean", "--provider=kubernetes").expect_exit(0, "kept")
        process.send_signal(signal.SIGINT)
        assert "1 passed" in process.communicate(timeout=240)[0]
    assert list_objects("pods,jobs") == []


def test_workers_install_once_and_the_next_run_not_at_all(user, tmp_path):
    user.env["XDG_CACHE_HOME"] = str(tmp_path / "cache")
    user.write(test_it=SLEEP_TESTS.format(30, 0.5), logged=LOGGED)

    def run_and_count_sources():
        result = user.run("-p", "logged", "--sandbox-workers=3").expect_exit(0, passed=30)
        lines = (log := tmp_path / "log").read_text().splitlines()
        log.unlink()
        unpacked = (line.rpartition(" from ")[2] for line in lines if line.startswith("unpacked"))
        return result.err.count("installing dependencies"), Counter(unpacked)

    assert run_and_count_sources() == (1, {"a peer": 2})
    assert run_and_count_sources() == (0, {"the host": 1, "a peer": 2})
    assert list_objects("pods,jobs") == []


def test_an_sdk_dependency_is_uploaded_when_a_subprocess_imports_it(user):
    user.write(
        test_it="""
        import pathlib, subprocess, sys, sysconfig

        def test_it():
            site = pathlib.Path(sysconfig.get_path("purelib"))
            assert not (site / "oauthlib/common.py").exists()
            subprocess.run([sys.executable, "-c", "import oauthlib.common"], check=True)
            assert not (site / "kubernetes/client").exists()
        """
    )
    user.run("--sandbox-install=auto").expect_exit(0, passed=1)


def test_a_pod_that_cannot_confine_is_declined(user):
    use_template(user, "spec: {containers: [{env: [{name: PYTEST_SANDBOX_NATIVE, value: 'off'}]}]}")
    result = user.run()
    assert result.code and "nothing in this Kubernetes sandbox can hold the policy" in result.text
    assert "passed" not in result.out and list_objects("pods,jobs") == []


def test_a_pending_pod_says_why_it_waits(user):
    use_template(user, "spec: {nodeSelector: {disk: none}}")
    user.env["SANDBOX_KUBERNETES_START_TIMEOUT"] = "5"
    result = user.run()
    assert "sandbox: a pod is pending: 0/1 nodes are available" in result.err
    assert result.code and "raise SANDBOX_KUBERNETES_START_TIMEOUT" in result.text
    assert list_objects("pods,jobs") == []


def test_a_run_does_not_wait_for_pods_that_find_no_room(user):
    use_template(
        user,
        """
        spec:
          affinity:
            podAntiAffinity:
              requiredDuringSchedulingIgnoredDuringExecution:
              - {topologyKey: kubernetes.io/hostname, labelSelector: {}}
        """,
    )
    user.write(test_it=SLEEP_TESTS.format(6, 0))
    user.run("--sandbox-workers=3").expect_exit(0, passed=6)
    assert list_objects("pods,jobs") == []


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("spec: {containers: [{image: '127.0.0.1:9/none:1'}]}", "cannot get the image"),
        ("spec: {containers: [{image: 'No Such Name'}]}", "cannot get the image"),
        ("spec: {containers: [{env: [{name: PATH, value: /none}]}]}", "Python 3.11 or later"),
        ("spec: {toleration: []}", "unknown field"),
        ("spec: {hostNetwork: true}", "violates PodSecurity"),
        ("spec: {runtimeClassName: none}", 'RuntimeClass "none" not found'),
    ],
)
def test_what_the_cluster_refuses_is_one_message(user, template, message):
    use_template(user, template)
    if "image" in template:
        del user.env["SANDBOX_KUBERNETES_IMAGE"]
    result = user.run()
    assert result.code and message in result.text and "Traceback" not in result.text
    assert list_objects("pods,jobs") == []


def test_a_missing_namespace_is_named(user):
    user.env["SANDBOX_KUBERNETES_NAMESPACE"] = "none"
    assert 'namespaces "none" not found. Fix: create it' in user.run().text


def test_under_a_quota_the_pods_that_fit_run_every_test(user):
    run_kubectl("create", "quota", "few", "--hard=pods=1")
    wait_until(lambda: list_objects("quota")[0].get("status"))
    user.write(test_it=SLEEP_TESTS.format(6, 1))
    result = user.run("--sandbox-workers=3").expect_exit(0, passed=6)
    assert result.text.count("exceeded quota: few") == 1
    assert list_objects("pods,jobs") == []


def test_the_printed_role_is_enough_for_a_run_from_inside_the_cluster(user, tmp_path):
    run_kubectl("create", "serviceaccount", "ci")
    namespace = user.env.pop("SANDBOX_KUBERNETES_NAMESPACE")
    server = json.loads(run_kubectl("config", "view", "--output=json"))["clusters"][0]["cluster"]
    (account := tmp_path / "run/secrets/kubernetes.io/serviceaccount").mkdir(parents=True)
    (account / "token").write_text(run_kubectl("create", "token", "ci").strip())
    (account / "ca.crt").write_text(Path(server["certificate-authority"]).read_text())
    (account / "namespace").write_text(namespace)
    del user.env["KUBECONFIG"]
    user.env["HOME"] = str(tmp_path)
    user.env["KUBERNETES_SERVICE_HOST"] = "127.0.0.1"
    user.env["KUBERNETES_SERVICE_PORT"] = server["server"].rpartition(":")[2]
    as_in_a_pod = ["unshare", "--mount", "sh", "-c", 'mount --bind "$0" /run && exec "$@"']
    run = [*as_in_a_pod, tmp_path / "run", *user.build_command()]

    refused = user.run_command(run)
    assert refused.code and "this account may not create pods" in refused.text
    role = refused.text.partition("to the account:\n")[2].splitlines()[:8]
    run_kubectl("apply", "--filename=-", input=textwrap.dedent("\n".join(role)))
    account = f"{namespace}:ci"
    run_kubectl(
        "create", "rolebinding", "ci", "--role=pytest-sandbox", f"--serviceaccount={account}"
    )
    run_kubectl("auth", "can-i", "get", "pods", f"--as=system:serviceaccount:{account}")
    user.run_command(run).expect_exit(0, passed=1)


def evict_pod(pod):
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}}
    path = f"/api/v1/namespaces/{os.environ['SANDBOX_KUBERNETES_NAMESPACE']}/pods/{pod}/eviction"
    run_kubectl("create", "--raw", path, "--filename=-", input=json.dumps(eviction))


def delete_pod(pod):
    run_kubectl("delete", "pod", pod, "--force")


@pytest.mark.parametrize(("fault", "word"), [(evict_pod, "evicted"), (delete_pod, "deleted")])
def test_a_lost_pod_fails_the_running_test_alone(user, fault, word):
    printed, status = run_with_fault(user, fault)
    assert status == 1 and "1 failed, 2 passed" in printed, printed
    assert word in printed.partition("was lost: the pod was ")[2].partition("\n")[0]
    assert list_objects("pods,jobs") == []


def test_a_pod_that_is_evicted_while_it_starts_is_replaced(user):
    with user.start("--sandbox-setup=sleep 5") as process:
        read_until(process, "running the setup command")
        evict_pod(*list_running_pods())
        assert "1 passed" in process.communicate(timeout=240)[0]


def test_running_out_of_memory_fails_that_test_alone(user):
    use_template(user, "spec: {containers: [{resources: {limits: {memory: 200Mi}}}]}")
    user.write(test_it=THREE_TESTS.format("held = [b'x' * 2**24 for _ in range(2**5)]"))
    user.run().expect_exit(1, "out of memory", failed=1, passed=2)


def test_with_pods_deleted_and_the_api_restarted_every_test_is_reported_once(user):
    user.write(test_it=SLEEP_TESTS.format(60, 1))
    with user.start("-v", "--sandbox-workers=3", "--junitxml=report.xml") as process:
        read_until(process, "PASSED")
        wait_until(lambda: len(list_running_pods()) == 3)
        delete_pod(list_running_pods()[0])
        read_until(process, "PASSED")
        delete_pod(list_running_pods()[0])
        cluster.restart_api_server()
        printed = process.communicate(timeout=240)[0]
    cases = user.read_junit_cases("report.xml")
    assert sorted(case.get("name") for case in cases) == sorted(f"test_nap[{n}]" for n in range(60))
    failures = [failure.get("message") for case in cases for failure in case.iter("failure")]
    assert f"{60 - len(failures)} passed" in printed
    assert len(failures) <= 2 and all("the pod was deleted" in message for message in failures), (
        printed
    )
    assert list_objects("pods,jobs") == []


def test_runs_killed_at_any_moment_leave_nothing(user):
    user.env["SANDBOX_RECONNECT_TIMEOUT"] = "10"  # which shortens every deadline
    user.write(test_it=SLEEP_TESTS.format(2, 600))
    moments = random.Random(0)
    for number in range(20):
        use_template(user, "spec: {nodeSelector: {disk: none}}" if number == 10 else "{}")
        with user.start() as process:
            read_until(process, "creating a sandbox")
            time.sleep(moments.uniform(0, 3) ** 2 / 3)
            process.kill()
    assert list_objects()
    wait_until(lambda: list_objects("pods,jobs") == [])


def test_clean_removes_the_pod_of_a_killed_run_at_once(user):
    user.write(test_it=THREE_TESTS.format("time.sleep(600)"))
    with user.start("-s") as process:
        read_until(process, "under way")
        process.kill()
    run_cli(user, "clean", "--provider=kubernetes").expect_exit(0, "removed")
    assert list_objects("pods,jobs") == []


def test_doctor_asks_the_cluster_and_starts_nothing(user):
    run_cli(user, "doctor", "--provider=kubernetes").expect_exit(
        0, "kubernetes: works (pod of local/"
    )
    assert list_objects("events") == []
