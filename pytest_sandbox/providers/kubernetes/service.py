"""A namespace's pods as a `CloudAPI`."""

import contextlib
import socket
from collections.abc import Callable
from typing import Any

import websocket

from pytest_sandbox.clock import monotonic
from pytest_sandbox.providers.cloud.service import (
    BROKEN,
    RUNNING,
    CloudAPI,
    CloudError,
    ErrorCategory,
    Machine,
    MachineSpec,
    RemoteCommand,
)
from pytest_sandbox.providers.kubernetes import manifest, status
from pytest_sandbox.providers.kubernetes.cluster import RIGHTS, AlreadyExistsError, Cluster
from pytest_sandbox.providers.kubernetes.settings import KubernetesSettings

_STDIN, _OUTPUTS = b"\0", (b"\1", b"\2")


class PodService(CloudAPI):
    """The adapter for Kubernetes. A pod cannot be paused."""

    def __init__(self, settings: KubernetesSettings) -> None:
        self.settings = settings
        self._cluster = Cluster(settings)
        self._request, self.namespace = self._cluster.send_request, self._cluster.namespace
        self._created: dict[str, float] = {}
        self._has_rights = False

    def check_rights(self) -> None:
        """Check RBAC permissions first, so that nothing unusable or undeletable is created."""
        if not self._has_rights:
            required = ((*resource, verb) for resource, verbs in RIGHTS.items() for verb in verbs)
            if missing := [
                f"{right[2]} {right[1]}"
                for right in required
                if not self._cluster.is_allowed(*right)
            ]:
                reason = f"in the namespace {self.namespace}, this account may not "
                raise self._cluster.build_rbac_error(reason + ", ".join(missing))
            self._has_rights = True

    def create_machine(self, spec: MachineSpec, labels: dict[str, str], token: str) -> Machine:
        name = f"pytest-sandbox-{token[:12]}"
        pod = manifest.build_pod(name, spec, labels, self.settings)
        try:
            job = self._create_object(
                "jobs", manifest.build_deadline_job(pod, self.settings.ttl_seconds)
            )
            self._created[name] = monotonic()
            owner = {"apiVersion": "batch/v1", "kind": "Job", "uid": job["metadata"]["uid"]}
            pod["metadata"]["ownerReferences"] = [owner | {"name": name}]
            return _parse_machine(self._create_object("pods", pod))
        except CloudError:
            with contextlib.suppress(CloudError):
                self._request("DELETE", f"jobs/{name}", propagationPolicy="Background")
            raise

    def find_machines(self, labels: dict[str, str]) -> list[Machine]:
        selector = ",".join(f"{name}={value}" for name, value in labels.items())
        return [
            _parse_machine(pod)
            for pod in self._request("GET", "pods", labelSelector=selector)["items"]
        ]

    def get_machine(self, machine: str) -> Machine:
        return _parse_machine(self._request("GET", f"pods/{machine}"))

    def get_live_machine(self, machine: str) -> Machine:
        """Return a running or pending pod, or raise MachineStoppedError with the reason."""
        try:
            pod = self._request("GET", f"pods/{machine}")
        except CloudError as fault:
            raise (
                status.build_deleted_error() if fault.category is ErrorCategory.NOT_FOUND else fault
            ) from None
        if error := status.get_stop_error(pod):
            raise error
        return _parse_machine(pod)

    def get_latest_event(self, machine: str) -> str:
        events = self._request("GET", "events", fieldSelector=f"involvedObject.name={machine}")
        return status.get_latest_event(events["items"])

    def wake_machine(self, machine: str) -> None:
        self.get_live_machine(machine)

    def renew_machine(self, machine: str) -> None:
        seconds = int(monotonic() - self._created[machine]) + self.settings.ttl_seconds
        self._request("PATCH", f"jobs/{machine}", {"spec": {"activeDeadlineSeconds": seconds}})

    def run(self, machine: str, command: str) -> RemoteCommand:
        def open_exec() -> websocket.WebSocket:
            return self._cluster.open_exec_stream(
                machine, manifest.CONTAINER, manifest.build_pod_command("attach")
            )

        try:
            return _PodCommand(open_exec, f"exec {command}")
        except CloudError:
            self.get_live_machine(machine)
            raise

    def pause_machine(self, machine: str) -> None:
        self.delete_machine(machine)

    def delete_machine(self, machine: str) -> None:
        try:
            self._request("DELETE", f"pods/{machine}", gracePeriodSeconds="0")
        finally:
            self._request("DELETE", f"jobs/{machine}", propagationPolicy="Background")

    def _create_object(self, resource: str, body: manifest.KubernetesObject) -> Any:
        try:  # strict, so that a typo in the template is not silently dropped
            return self._request("POST", resource, body, fieldValidation="Strict")
        except AlreadyExistsError:
            return self._request("GET", f"{resource}/{body['metadata']['name']}")


class _PodCommand(RemoteCommand):
    """A command run by a pod's PID 1, attached through `exec`."""

    def __init__(self, attach: Callable[[], websocket.WebSocket], command: str) -> None:
        self._attach = attach
        self._socket = attach()
        self._unread = [self._socket]
        self.write(f"{command}\n")

    def stream_output(self, on_text: Callable[[str], None]) -> None:
        stream = self._socket = self._unread.pop() if self._unread else self._attach()
        try:
            while isinstance(message := stream.recv(), bytes):
                if message[:1] in _OUTPUTS:
                    on_text(message[1:].decode(errors="replace"))
        finally:
            stream.shutdown()  # type: ignore[no-untyped-call]
        raise ConnectionError("the stream was cut")  # only the pod's status shows an exit

    def write(self, text: str) -> None:
        self._socket.send_binary(_STDIN + text.encode())

    def close_stream(self) -> None:
        # Bypass TLS, whose state the reading thread is using.
        with contextlib.suppress(OSError, TypeError):
            socket.socket.shutdown(self._socket.sock, socket.SHUT_RDWR)  # type: ignore[arg-type]


def _parse_machine(pod: manifest.KubernetesObject) -> Machine:
    metadata, pending_reason = pod["metadata"], status.get_pending_reason(pod)
    state = (
        BROKEN
        if status.get_stop_error(pod)
        else "pending"
        if pending_reason is not None
        else RUNNING
    )
    labels, address = metadata.get("labels", {}), pod.get("status", {}).get("podIP")
    return Machine(metadata["name"], state, labels, address=address, pending_reason=pending_reason)
