"""Translates a pod's status into errors and messages."""

import re
from typing import Any

from pytest_sandbox.providers.cloud.service import MachineStoppedError
from pytest_sandbox.providers.kubernetes.manifest import CONTAINER, KubernetesObject
from pytest_sandbox.providers.kubernetes.settings import IMAGE, TEMPLATE
from pytest_sandbox.text import to_single_line

# A pull that has failed once may yet succeed, so ErrImagePull is not among these.
_NO_IMAGE = ("ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull")
_NO_CONTAINER = ("CreateContainerConfigError", "CreateContainerError", "RunContainerError")
_PYTHON_FIX = f"choose an image with Python 3.11 or later as python3 (`image` or {IMAGE})"
_DELETED, _EVICTED = "the pod was deleted", "the pod was evicted"


def is_disruption(reason: str) -> bool:
    """Return True if `reason` is an eviction or deletion, so that a new pod may succeed."""
    return _DELETED in reason or _EVICTED in reason


def build_deleted_error() -> MachineStoppedError:
    return MachineStoppedError(_DELETED, "run again")


def get_stop_error(pod: KubernetesObject) -> MachineStoppedError | None:
    """Return the error for a pod that has stopped or can never start, else None."""
    status, state = pod.get("status", {}), _get_container_state(pod)
    terminated, waiting_state = state.get("terminated", {}), state.get("waiting", {})
    if terminated.get("reason") == "OOMKilled":
        return MachineStoppedError(
            "the pod ran out of memory", f"raise `memory`, or the limit in {TEMPLATE}"
        )
    disruption = _find_condition(pod, "DisruptionTarget", "True")
    if disruption or status.get("reason") == "Evicted":
        detail = _get_message(status if status.get("message") else disruption)
        return MachineStoppedError(f"{_EVICTED} ({detail})", "run again")
    if pod["metadata"].get("deletionTimestamp"):
        return build_deleted_error()
    if waiting_state.get("reason") in _NO_IMAGE:
        fix = f"correct `image` or {IMAGE}, or add imagePullSecrets in {TEMPLATE}"
        return MachineStoppedError(
            f"the cluster cannot get the image ({_get_message(waiting_state)})", fix
        )
    if waiting_state.get("reason") in _NO_CONTAINER:
        return MachineStoppedError(
            f"the pod cannot start ({_get_message(waiting_state)})",
            f"check the image and {TEMPLATE}",
        )
    if terminated.get("message"):
        return MachineStoppedError(
            f"the pod's image cannot be used ({_get_message(terminated)})", _PYTHON_FIX
        )
    if terminated or status.get("phase") in ("Failed", "Succeeded"):
        detail = _get_message(status) or f"exit status {terminated.get('exitCode')}"
        return MachineStoppedError(f"the pod has stopped ({detail})", "run again")
    return None


def get_pending_reason(pod: KubernetesObject) -> str | None:
    """Return why the pod is pending, "" if its status gives no reason, or None if it runs."""
    if "running" in (state := _get_container_state(pod)):
        return None
    return _get_message(
        _find_condition(pod, "PodScheduled", "False") or state.get("waiting", {}), "message"
    )


def get_latest_event(events: list[KubernetesObject]) -> str:
    events = [event for event in events if event["involvedObject"].get("kind") == "Pod"]
    return _get_message(max(events, key=lambda event: event.get("lastTimestamp") or "", default={}))


def _get_container_state(pod: KubernetesObject) -> Any:
    containers = pod.get("status", {}).get("containerStatuses", ())
    return next(
        (container.get("state", {}) for container in containers if container["name"] == CONTAINER),
        {},
    )


def _find_condition(pod: KubernetesObject, kind: str, value: str) -> Any:
    conditions = pod.get("status", {}).get("conditions", ())
    return next(
        (entry for entry in conditions if (entry["type"], entry["status"]) == (kind, value)), {}
    )


def _get_message(part: KubernetesObject, fallback_key: str = "reason") -> str:
    """Return the message of `part` without the pod's name, so that duplicates can be merged."""
    text = re.sub(
        r"pytest-sandbox-\w{12}", "the pod", part.get("message") or part.get(fallback_key, "")
    )
    return to_single_line(text, 500)
