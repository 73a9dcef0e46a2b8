"""The 2.x `daytona` SDK, which talks to Daytona Cloud, as a `CloudAPI`."""

import base64
import contextlib
import re
from collections.abc import Callable, Iterator
from typing import Any

import daytona
from daytona import v2

from pytest_sandbox.errors import Unavailable
from pytest_sandbox.providers.cloud.service import (
    BROKEN,
    PAUSED,
    RUNNING,
    CloudAPI,
    Machine,
    MachineSize,
    MachineSpec,
    RemoteCommand,
)
from pytest_sandbox.providers.daytona.settings import (
    DEFAULT_SIZE,
    PYTHON_IMAGE,
    DaytonaSettings,
    is_registry_image,
)

_STATES = {"started": RUNNING, "stopped": PAUSED, "paused": PAUSED, "error": BROKEN}
_GONE = ("destroying", "destroyed")
_VCPUS_PER_CORE = 2
_PRICED_GPU = "h100"


class DaytonaCloudAPI(CloudAPI):
    """The adapter for Daytona Cloud's API."""

    def __init__(self, settings: DaytonaSettings) -> None:
        self._settings = settings
        self._known: dict[str, v2.Sandbox] = {}
        # The event socket only speeds up waits, and would outlive our use of the client.
        events = v2.SandboxEventsConfig(enabled=False)
        self._api = daytona.Daytona(daytona.DaytonaConfig(api_key=settings.key, events=events)).v2

    def create_machine(self, spec: MachineSpec, labels: dict[str, str], token: str) -> Machine:
        image = spec.image
        name = re.sub(r"[^a-z0-9]+", "-", f"pytest-sandbox-{image.lower()}")
        try:
            return self._create_sandbox(
                name if is_registry_image(image) else image, spec, labels, token
            )
        except v2.ImageNotFoundError:
            if not is_registry_image(image):
                raise Unavailable(
                    f"Daytona has no image {image!r}; on the 2.x SDK a snapshot will not do, "
                    "because it cannot be given a network policy",
                    f"set DAYTONA_IMAGE or `image` to one of its images, or such as {PYTHON_IMAGE}",
                ) from None
        # another run is pulling it; the same pull joins that one
        except v2.ImageNotReadyError:
            if not is_registry_image(image):
                raise
        self._api.images.pull(image, name=name, timeout=self._settings.create_timeout)
        return self._create_sandbox(name, spec, labels, f"{token}-pulled")

    def find_machines(self, labels: dict[str, str]) -> Iterator[Machine]:
        return (
            _parse_machine(sandbox)
            for sandbox in self._api.search_iter(labels=labels)
            if sandbox.state not in _GONE
        )

    def get_machine(self, machine: str) -> Machine:
        return _parse_machine(self._fetch_sandbox(machine))

    def wake_machine(self, machine: str) -> None:
        sandbox = self._fetch_sandbox(machine)
        if sandbox.state != "started":
            wake = sandbox.resume if sandbox.state == "paused" else sandbox.start
            wake(timeout=self._settings.create_timeout)
            self.renew_machine(machine)

    def renew_machine(self, machine: str) -> None:
        self._known[machine].update_lifecycle_policy(timeout_seconds=self._settings.ttl_seconds)

    def run(self, machine: str, command: str) -> RemoteCommand:
        argv = ["/bin/sh", "-c", f"exec {command}"]
        return _DaytonaProcess(self._known[machine].process.start(argv=argv, stdin="open"))

    def pause_machine(self, machine: str) -> None:
        self._known[machine].stop()

    def delete_machine(self, machine: str) -> None:
        self._known[machine].delete()

    def _fetch_sandbox(self, machine: str) -> v2.Sandbox:
        sandbox = self._known[machine] = self._api.get(machine)
        if sandbox.state in _GONE:
            raise v2.NotFoundError(f"{machine} is deleted", status_code=404)
        return sandbox

    def _create_sandbox(
        self, image: str, spec: MachineSpec, labels: dict[str, str], token: str
    ) -> Machine:
        timeout = int(self._settings.create_timeout)
        options: dict[str, Any] = {
            "labels": labels,
            "network_policy": {"block_all": not spec.network},
            # An idle timeout would not work: a killed run's leftover process counts as activity.
            "lifecycle_policy": {
                "timeout_seconds": self._settings.ttl_seconds,
                "on_timeout": "stop" if spec.keep else "delete",
            },
            "idempotency_key": token,
            "create_timeout_seconds": timeout,
        }
        # A request only sets the minimum billed. Without limits, a test may use 32 vCPUs.
        cpus, memory = spec.size or DEFAULT_SIZE
        cores = cpus / _VCPUS_PER_CORE
        options["resources"] = v2.Resources(
            cpu=cores, cpu_max=cores, memory_mib=memory, memory_max_mib=memory
        )
        if spec.gpu:
            sandbox = self._api.create_gpu(image, gpu_type=_PRICED_GPU, **options)
        else:
            sandbox = self._api.create(image, persistent=spec.keep, **options)
        if sandbox.state != "started":
            sandbox.wait(timeout=timeout)
        return self.get_machine(sandbox.id)


class _DaytonaProcess(RemoteCommand):
    """A running command on a Daytona machine."""

    def __init__(self, handle: v2.ProcessHandle) -> None:
        self._handle = handle
        self._cursor: str | None = None

    def stream_output(self, on_text: Callable[[str], None]) -> None:
        events: Any = self._handle.stream_logs(encoding="base64", cursor=self._cursor)
        try:
            with contextlib.closing(events):
                for event in events:
                    if event.type == "log":
                        on_text(base64.b64decode(event.frame.data).decode(errors="replace"))
                        self._cursor = event.cursor
        except v2.CursorExpiredError as error:  # the link replays what the log has dropped
            self._cursor = error.first_available_cursor
            raise

    def write(self, text: str) -> None:
        self._handle.write_stdin(text)


def _parse_machine(sandbox: v2.Sandbox) -> Machine:
    cores, memory = sandbox.cpu, sandbox.memory_mib
    size = MachineSize(cores * _VCPUS_PER_CORE, memory) if cores and memory else None
    stopped = sandbox.stopped_at or sandbox.updated_at
    state = _STATES.get(sandbox.state, sandbox.state)
    idle_since = stopped.timestamp() if stopped else None
    return Machine(sandbox.id, state, sandbox.labels or {}, size, idle_since)
