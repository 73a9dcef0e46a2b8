"""Verifies a container's memory limit and GPU from inside; Podman silently drops some."""

import json

from pytest_sandbox.errors import Unavailable
from pytest_sandbox.providers.docker.confinement import NO_GPU
from pytest_sandbox.providers.docker.container import Container
from pytest_sandbox.routing.policy import Policy

# A container sees either its own cgroup as the root, or the machine's whole tree.
_PROBE_CODE = """
import json, os
cgroups = [line.strip().split(":", 2)[2] for line in open("/proc/self/cgroup")]
files = [
    f"/sys/fs/cgroup/{controller}{cgroup}/{name}"
    for cgroup in ("", *cgroups)
    for controller, name in (("", "memory.max"), ("memory", "memory.limit_in_bytes"))
]
limits = [open(path).read().strip() for path in files if os.path.exists(path)]
gpus = [name for name in os.listdir("/dev") if name.startswith(("nvidia", "dxg", "kfd", "dri"))]
print(json.dumps([limits, gpus]))
"""


def verify_limits(container: Container, python: str, policy: Policy) -> None:
    """Raise Unavailable if the container lacks the policy's memory limit or GPU."""
    if not (policy.memory or policy.gpu):
        return
    process = container.spawn([python, "-I", "-S", "-c", _PROBE_CODE], env={}, cwd="/")
    with process.stdin, process.stdout, process.stderr:
        limits, gpus = json.loads(process.stdout.read() or "[[], []]")
    if policy.gpu and not gpus:
        raise Unavailable(*NO_GPU)
    if not policy.memory:
        return
    warned = (
        warning
        for warning in container.warnings
        if "memory" in warning.lower() and "swap" not in warning.lower()
    )
    is_enforced = any(limit.isdecimal() and int(limit) <= policy.memory for limit in limits)
    # A runtime with its own kernel may expose no cgroup, and enforces the limit externally.
    if reason := next(
        warned, "" if is_enforced or not limits else "the container has no such limit"
    ):
        raise Unavailable(
            f"the Docker engine cannot limit memory ({reason})",
            "enable the memory cgroup for it (a rootless one needs cgroup v2), or drop `memory`",
        )
