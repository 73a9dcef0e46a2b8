"""The manifests for one sandbox: a pod, and a Job that enforces its deadline."""

from pathlib import Path
from typing import Any

from pytest_sandbox.errors import InvalidValueError
from pytest_sandbox.paths import is_within
from pytest_sandbox.providers.cloud.service import MachineSpec
from pytest_sandbox.providers.kubernetes.settings import (
    TEMPLATE,
    KubernetesSettings,
    get_default_image,
)

KubernetesObject = dict[str, Any]

CONTAINER = "sandbox"
_HOME = "/home/sandbox"
_WRITABLE = (_HOME, "/tmp", "/var/tmp")
_NOBODY = 65534
_EXAMPLE = "It must hold one Pod, or its `metadata` and `spec`. See docs/providers.md."


def build_pod_command(*arguments: str) -> list[str]:
    """Return the argv that checks the image's Python version and runs `pod_init`."""
    from pytest_sandbox.workspace.upload.remote import REQUIRE_PYTHON

    source = Path(__file__).with_name("pod_init.py").read_text()
    return ["python3", "-I", "-S", "-c", f"{REQUIRE_PYTHON}exec({source!r})", *arguments]


def read_template(path: str) -> KubernetesObject:
    """Return the template's `metadata`, `spec`, main `container` and `sidecars`."""
    import yaml

    try:
        document = yaml.safe_load(Path(path).read_bytes()) if path else {}
        if not isinstance(document, dict) or document.get("kind", "Pod") != "Pod":
            raise ValueError("it is not a Pod")
        if unknown := document.keys() - {"apiVersion", "kind", "metadata", "spec", "status"}:
            raise ValueError(f"a Pod has no {min(map(str, unknown))!r} at its top")
        metadata, spec = _get_typed(document, "metadata", dict), _get_typed(document, "spec", dict)
        containers = _get_typed(spec, "containers", list)
        if not all(isinstance(entry, dict) for entry in containers):
            raise ValueError("each of `containers` must be a mapping")
        named = [entry for entry in containers if entry.get("name", CONTAINER) == CONTAINER]
        if len(named) != 1 and len(containers) > 1:
            raise ValueError(f"exactly one of its containers must be named {CONTAINER!r}")
        main_container = (named or containers or [{}])[0]
        for parent, name in (
            (spec, "volumes"),
            (main_container, "env"),
            (main_container, "volumeMounts"),
        ):
            parent[name] = _get_typed(parent, name, list)
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        detail = " ".join(str(getattr(error, "strerror", None) or error).split())
        raise InvalidValueError(f"{TEMPLATE}={path} cannot be used: {detail}. {_EXAMPLE}") from None
    sidecars = [entry for entry in containers if entry is not main_container]
    return {"metadata": metadata, "spec": spec, "container": main_container, "sidecars": sidecars}


def get_image(template: KubernetesObject) -> str:
    return str(template["container"].get("image") or get_default_image())


def build_pod(
    name: str, machine_spec: MachineSpec, labels: dict[str, str], settings: KubernetesSettings
) -> KubernetesObject:
    """Merge the defaults, then the template, then the fields that the provider requires."""
    template = read_template(settings.template)
    spec, container = template["spec"], template["container"]
    directories = list(_WRITABLE)
    for directory in machine_spec.directories:  # parents come first
        if not any(is_within(directory, parent) for parent in directories):
            directories.append(directory)
    volumes: KubernetesObject = {directory: {} for directory in directories} | {
        "/dev/shm": {"medium": "Memory"}
    }
    for mount in container["volumeMounts"]:
        volumes.pop(isinstance(mount, dict) and mount.get("mountPath"), None)  # type: ignore[arg-type]
    for number, (directory, kind) in enumerate(volumes.items()):
        spec["volumes"].append({"name": f"sandbox-{number}", "emptyDir": kind})
        container["volumeMounts"].append({"name": f"sandbox-{number}", "mountPath": directory})
    restricted = {
        "allowPrivilegeEscalation": False,
        "capabilities": {"drop": ["ALL"]},
        "readOnlyRootFilesystem": True,
    }
    container = _merge_layers(
        {"securityContext": restricted},
        container,
        {
            "name": CONTAINER,
            "image": machine_spec.image,
            "command": build_pod_command("serve", str(settings.lease_timeout)),
            "args": None,
            "env": [*container["env"], {"name": "HOME", "value": _HOME}],
            "resources": _build_resources(machine_spec),
            "terminationMessagePolicy": "FallbackToLogsOnError",
        },
    )
    user = {"runAsNonRoot": True, "runAsUser": _NOBODY, "runAsGroup": _NOBODY}
    defaults = {
        "enableServiceLinks": False,
        "securityContext": user | {"seccompProfile": {"type": "RuntimeDefault"}},
        "terminationGracePeriodSeconds": 1,
    }
    fixed = {
        "automountServiceAccountToken": False,
        "containers": [container, *template["sidecars"]],
        "restartPolicy": "Never",
    }
    identity = {"name": name, "generateName": None, "namespace": None, "labels": labels}
    metadata = _merge_layers(template["metadata"], identity)
    return {"metadata": metadata, "spec": _merge_layers(defaults, spec, fixed)}


def build_deadline_job(pod: KubernetesObject, seconds: int) -> KubernetesObject:
    """Return a Job that runs nothing, but owns `pod` and deletes it after `seconds`.

    A pod's own deadline cannot be extended, and does not count time spent waiting for a node.
    """
    return {
        "metadata": {key: pod["metadata"][key] for key in ("name", "labels")},
        "spec": {
            "activeDeadlineSeconds": seconds,
            "parallelism": 0,
            "template": {"spec": pod["spec"]},
            "ttlSecondsAfterFinished": 0,
        },
    }


def _build_resources(machine_spec: MachineSpec) -> KubernetesObject:
    requests, limits = {}, {}
    if machine_spec.size:
        requests["memory"] = limits["memory"] = f"{machine_spec.size.memory_mb}Mi"
    if machine_spec.size and machine_spec.size.cpus:
        requests["cpu"] = limits["cpu"] = str(machine_spec.size.cpus)
    if machine_spec.gpu:
        limits["nvidia.com/gpu"] = "1"
    return {"requests": requests, "limits": limits}


def _merge_layers(*layers: KubernetesObject) -> KubernetesObject:
    """Merge like JSON merge patches: mappings merge, other values replace, None removes."""
    result: KubernetesObject = {}
    for key, value in (item for layer in layers for item in layer.items()):
        if isinstance(value, dict):
            before = result.get(key)
            value = _merge_layers(before if isinstance(before, dict) else {}, value)
        result[key] = value
    return {key: value for key, value in result.items() if value is not None}


def _get_typed(parent: KubernetesObject, name: str, kind: type) -> Any:
    if not isinstance(value := parent.get(name) or kind(), kind):
        raise ValueError(f"`{name}` must be a {'mapping' if kind is dict else 'list'}")
    return value
