"""Tests that need no cluster: when the provider is offered, bad settings, pod statuses."""

import json
import re
import socket
import sys
from pathlib import Path

import pytest

from pytest_sandbox.errors import InvalidValueError, Unavailable
from pytest_sandbox.providers.kubernetes import manifest, settings, status
from pytest_sandbox.providers.kubernetes.provider import KubernetesProvider
from tests.providers.cloud.support import make_request
from tests.runner.project import Project

pytestmark = pytest.mark.sandbox(provider="host")

DOCS = (Path(__file__).parents[3] / "docs" / "providers.md").read_text()
KUBECONFIG = """
clusters: [{{name: c, cluster: {{server: "http://127.0.0.1:{}"}}}}]
users: [{{name: u, user: {{token: hunter2}}}}]
contexts:
- {{name: production, context: {{cluster: c, user: u}}}}
- {{name: ci, context: {{cluster: c, user: u, namespace: builds}}}}
current-context: production
"""


@pytest.fixture
def kubeconfig(tmp_path, monkeypatch):
    (path := tmp_path / "kubeconfig").write_text(KUBECONFIG.format(9))
    monkeypatch.setenv("KUBECONFIG", str(path))
    return path


@pytest.fixture
def pod(tmp_path, monkeypatch):
    def build_pod(template="{}", **policy):
        (path := tmp_path / "pod.yaml").write_bytes(template.encode())
        monkeypatch.setenv(settings.TEMPLATE, str(path))
        provider, request = KubernetesProvider(), make_request(tmp_path / "project", **policy)
        spec = provider.build_spec(request, provider.load_settings())
        return manifest.build_pod("name", spec, {"ours": "1"}, provider.load_settings())

    return build_pod


def test_a_kubeconfig_alone_never_offers_it(tmp_path, kubeconfig):
    user = Project(tmp_path / "project", "kubernetes", "whole")
    user.write(test_it="import pytest\n@pytest.mark.sandbox(auto=True)\ndef test_it(): pass")
    user.env |= {"DOCKER_HOST": "unix:///absent.sock", "ENABLE_SANDBOX": "true"}
    cli = [sys.executable, "-m", "pytest_sandbox"]
    with socket.create_server(("127.0.0.1", 0)) as api:
        api.setblocking(False)
        kubeconfig.write_text(KUBECONFIG.format(api.getsockname()[1]))
        user.run_bare().expect_exit(0, passed=1)
        user.run_bare("--sandbox-provider=all").expect_exit(0, f"{settings.NAMESPACE} is not set")
        for words in ("doctor", "ls", "clean", "select --auto"):
            user.run_command([*cli, *words.split()]).expect_exit(
                0, f"{settings.NAMESPACE} is not set"
            )
        with pytest.raises(BlockingIOError):
            api.accept()
    refused = "the Kubernetes API at http://127.0.0.1:"
    assert refused in user.run().text
    for variable in (settings.NAMESPACE, "SANDBOX_PLATFORM"):
        assert (
            refused
            in user.run_command([*cli, "select", "--auto"], env={variable: "kubernetes"}).text
        )


def test_the_namespace_is_the_variables_or_else_the_contexts(kubeconfig, monkeypatch):
    assert KubernetesProvider().get_pool().pods.namespace == "default"
    monkeypatch.setenv(settings.CONTEXT, "ci")
    assert KubernetesProvider().get_pool().pods.namespace == "builds"
    monkeypatch.setenv(settings.NAMESPACE, " Tests\n")
    assert KubernetesProvider().get_pool().pods.namespace == "tests"
    monkeypatch.setenv(settings.NAMESPACE, "../secrets")
    with pytest.raises(InvalidValueError, match=f"{settings.NAMESPACE} is '../secrets'"):
        KubernetesProvider().load_settings()


@pytest.mark.parametrize("text", ["", "[]", "users: [{token: hunter2", "current-context: none"])
def test_a_bad_kubeconfig_is_named_and_not_quoted(kubeconfig, text):
    kubeconfig.write_text(text)
    with pytest.raises(Unavailable, match=f"credentials in {kubeconfig}") as refusal:
        KubernetesProvider().get_pool()
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("echo 'the SSO session has expired' >&2; exit 255", "255. the SSO session has expired"),
        ("echo '{}'", "missing key 'apiVersion'"),
        (None, "No such file"),
    ],
)
def test_failing_credential_plugin_is_reported(kubeconfig, tmp_path, script, expected):
    plugin = tmp_path / "login"
    if script:
        plugin.write_text(f"#!/bin/sh\n{script}\n")
        plugin.chmod(0o755)
    user = json.dumps({"apiVersion": "client.authentication.k8s.io/v1", "command": str(plugin)})
    kubeconfig.write_text(kubeconfig.read_text().replace("token: hunter2", f"exec: {user}"))
    with pytest.raises(Unavailable, match=f"plugin `{plugin}` .*{expected}.*log in again"):
        KubernetesProvider().get_pool()


def test_the_template_in_the_docs(pod):
    result = pod(
        DOCS.partition("```yaml\n# pod.yaml\n")[2].partition("```")[0], resources="high", gpu=True
    )
    (container,) = result["spec"]["containers"]
    assert result["spec"]["imagePullSecrets"] == [{"name": "registry"}]
    assert result["metadata"]["labels"] == {"team": "data", "ours": "1"}
    assert container["resources"]["limits"] == {
        "cpu": "4",
        "memory": "8192Mi",
        "nvidia.com/gpu": "1",
    }


def test_null_in_a_template_removes_a_default(pod):
    result = pod("\ufeffspec:\r\n  securityContext: {runAsUser: null}\r\n")
    assert result["spec"]["securityContext"].keys() == {
        "runAsNonRoot",
        "runAsGroup",
        "seccompProfile",
    }


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("kind: Deployment", "it is not a Pod"),
        ("tolerations: []", "a Pod has no 'tolerations' at its top"),
        ("spec: [1]", "`spec` must be a mapping"),
        ("spec: {containers: [a]}", "must be a mapping"),
        ("spec: {containers: [{name: a}, {name: b}]}", "must be named 'sandbox'"),
        ("spec: {volumes: {a: b}}", "`volumes` must be a list"),
        ("spec: {", "line 1"),
    ],
)
def test_a_bad_template_is_named(pod, text, reason):
    with pytest.raises(
        InvalidValueError, match=f"{settings.TEMPLATE}=.*pod.yaml.*{re.escape(reason)}"
    ):
        pod(text)


def test_a_read_path_gets_a_volume_unless_that_would_hide_the_image(pod):
    (container,) = pod(read=("/srv/data/a", "/srv/data/b/c", "/tmp/x/y"))["spec"]["containers"]
    mounts = [mount["mountPath"] for mount in container["volumeMounts"]]
    assert mounts == ["/home/sandbox", "/tmp", "/var/tmp", "/srv/data", "/dev/shm"]
    with pytest.raises(Unavailable, match="without hiding the image's /etc"):
        pod(read=("/etc/shells",))


@pytest.mark.parametrize(
    ("pod_status", "message"),
    [
        (
            {
                "containerStatuses": [
                    {"name": "sandbox", "state": {"terminated": {"reason": "OOMKilled"}}}
                ]
            },
            "the pod ran out of memory",
        ),
        (
            {"phase": "Failed", "reason": "Evicted", "message": "The node was low on\nmemory."},
            "the pod was evicted (The node was low on memory.)",
        ),
    ],
)
def test_what_only_other_nodes_report(pod_status, message):
    """With cgroup v2 the whole container is killed, and a node under pressure evicts by itself."""
    assert status.get_stop_error({"metadata": {}, "status": pod_status}).reason == message


def test_the_docs_have_every_variable_and_the_role(kubeconfig):
    names = [
        value for value in vars(settings).values() if str(value).startswith("SANDBOX_KUBERNETES_")
    ]
    assert [
        name for name in (*names, KubernetesProvider.rate_variable) if f"| `{name}`" not in DOCS
    ] == []
    from pytest_sandbox.providers.kubernetes.cluster import Cluster

    role = Cluster(settings.from_environment()).build_rbac_error("").fix.splitlines()[1:]
    assert "\n".join(map(str.strip, role)).replace(json.dumps("default"), '"ci"') in DOCS
