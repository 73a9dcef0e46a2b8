"""The real cluster that `.ci/kubernetes.sh` provides."""

import contextlib
import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.waiting import wait_until

GREETER = """
import socket, sys
server = socket.create_server(("", 7000))
print("listening", flush=True)
while True:
    with server.accept()[0] as link:
        link.send(sys.argv[1].encode())
"""


@contextlib.contextmanager
def use_cluster(namespace=None):
    """Configure the provider for the cluster, and yield the namespace."""
    if not (default := os.environ.get("PYTEST_SANDBOX_TEST_NAMESPACE")):
        pytest.skip("this needs a cluster: run it under `.ci/kubernetes.sh run`")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SANDBOX_KUBERNETES_NAMESPACE", namespace or default)
        patch.setenv("SANDBOX_KUBERNETES_IMAGE", os.environ["PYTEST_SANDBOX_TEST_IMAGE"])
        yield namespace or default


def run_kubectl(*arguments, input=None):
    command = ["kubectl", f"--namespace={os.environ['SANDBOX_KUBERNETES_NAMESPACE']}", *arguments]
    result = subprocess.run(command, input=input, capture_output=True, text=True, timeout=240)
    assert result.returncode == 0, result.stderr
    return result.stdout


def list_objects(kind="pods"):
    return json.loads(run_kubectl("get", kind, "--output=json"))["items"]


def list_running_pods():
    return [
        pod["metadata"]["name"] for pod in list_objects() if pod["status"]["phase"] == "Running"
    ]


def restart_api_server():
    Path(os.environ["KUBERNETES_STATE"], "restart-api").write_text("")


@contextlib.contextmanager
def run_greeter_pod(greeting):
    """Yield the address of a pod in another namespace that sends `greeting` to clients."""
    name, namespace_option = f"greeter-{os.urandom(4).hex()}", "--namespace=default"
    image = f"--image={os.environ['PYTEST_SANDBOX_TEST_IMAGE']}"
    run_kubectl(
        "run", namespace_option, name, image, "--command", "--", "python3", "-c", GREETER, greeting
    )
    try:
        run_kubectl(
            "wait", namespace_option, f"pod/{name}", "--for=condition=Ready", "--timeout=120s"
        )
        wait_until(lambda: run_kubectl("logs", namespace_option, name))
        yield (
            run_kubectl(
                "get", namespace_option, f"pod/{name}", "--output=jsonpath={.status.podIP}"
            ),
            7000,
        )
    finally:
        run_kubectl("delete", namespace_option, f"pod/{name}", "--force")
