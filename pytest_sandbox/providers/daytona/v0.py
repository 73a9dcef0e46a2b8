"""The 0.x `daytona` SDK, which also talks to self-hosted servers, as a `CloudAPI`."""

import asyncio
import contextlib
import functools
import importlib
import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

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
    DaytonaSettings,
    is_registry_image,
)
from pytest_sandbox.threads import start_future

# Both SDK versions have this module name, and the type checker sees 2.x.
daytona: Any = importlib.import_module("daytona")

_STATES = {"started": RUNNING} | dict.fromkeys(("stopped", "paused", "archived"), PAUSED)
_STATES |= dict.fromkeys(("error", "build_failed"), BROKEN)
_GONE = ("destroying", "destroyed")


class LegacyService(CloudAPI):
    """The adapter for Daytona's 0.x API."""

    is_idempotent = False

    def __init__(self, settings: DaytonaSettings) -> None:
        self._settings = settings
        self._known: dict[str, Any] = {}
        # Polling needs no event socket, which a self-hosted server's proxy may not pass.
        config = daytona.DaytonaConfig(
            api_key=settings.key, api_url=settings.endpoint, use_deprecated_polling=True
        )
        self._api = daytona.Daytona(config)

    def create_machine(self, spec: MachineSpec, labels: dict[str, str], token: str) -> Machine:
        settings = self._settings
        options = {
            "labels": dict(labels),
            "network_block_all": not spec.network,
            "auto_stop_interval": settings.ttl_seconds // 60,
            "auto_archive_interval": settings.archive_minutes,
            "auto_delete_interval": settings.delete_minutes if spec.keep else 0,
        }
        create = functools.partial(self._api.create, timeout=settings.create_timeout)
        is_snapshot = not is_registry_image(spec.image)
        # A snapshot comes in one size. Its name may look like an image's, so it is tried first.
        if is_snapshot or not (spec.gpu or spec.size):
            try:
                params = daytona.CreateSandboxFromSnapshotParams(snapshot=spec.image, **options)
                return self._cache_sandbox(create(params))
            except daytona.DaytonaError as error:
                if error.status_code not in (400, 404) or not is_registry_image(spec.image):
                    raise
        size = spec.size or DEFAULT_SIZE
        resources = daytona.Resources(
            cpu=int(size.cpus), memory=size.memory_mb // 1024, gpu=int(spec.gpu) or None
        )
        params = daytona.CreateSandboxFromImageParams(
            image=spec.image, resources=resources, **options
        )
        return self._cache_sandbox(create(params))

    def find_machines(self, labels: dict[str, str]) -> Iterator[Machine]:
        machines = map(_parse_machine, self._api.list(daytona.ListSandboxesQuery(labels=labels)))
        return (machine for machine in machines if machine.state not in _GONE)

    def get_machine(self, machine: str) -> Machine:
        described = self._cache_sandbox(self._api.get(machine))
        if described.state in _GONE:
            raise daytona.DaytonaNotFoundError(f"{machine} is deleted", status_code=404)
        return described

    def wake_machine(self, machine: str) -> None:
        if self.get_machine(machine).state != RUNNING:
            self._known[machine].start(timeout=self._settings.create_timeout)

    def renew_machine(self, machine: str) -> None:
        self._known[machine].refresh_activity()  # a running process is not activity

    def run(self, machine: str, command: str) -> RemoteCommand:
        return _SessionCommand(self._known[machine].process, command)

    def pause_machine(self, machine: str) -> None:
        self._known[machine].stop()

    def delete_machine(self, machine: str) -> None:
        self._known[machine].delete()

    def _cache_sandbox(self, sandbox: Any) -> Machine:
        self._known[sandbox.id] = sandbox
        return _parse_machine(sandbox)


class _SessionCommand(RemoteCommand):
    """A session command. Each attachment replays the whole log; duplicates are dropped later."""

    def __init__(self, process: Any, command: str) -> None:
        self._process = process
        self._cancel: Callable[[], object] = lambda: None
        session = f"pytest-sandbox-{os.urandom(6).hex()}"
        process.create_session(session)
        request = daytona.SessionExecuteRequest(
            command=command, run_async=True, suppress_input_echo=True
        )
        self._name = (session, process.execute_session_command(session, request).cmd_id)

    def stream_output(self, on_text: Callable[[str], None]) -> None:
        with contextlib.closing(asyncio.new_event_loop()) as loop:
            loop.set_default_executor(_DaemonExecutor())
            logs = self._process.get_session_command_logs_async(*self._name, on_text, on_text)
            task = loop.create_task(logs)
            self._cancel = lambda: loop.call_soon_threadsafe(task.cancel)
            with contextlib.suppress(asyncio.CancelledError, daytona.DaytonaError):
                loop.run_until_complete(task)
        # The socket's close shows neither whether the command has exited nor what failed.
        if task.cancelled() or self._process.get_session_command(*self._name).exit_code is None:
            raise ConnectionError("the log ended before the command did")

    def write(self, text: str) -> None:
        self._process.send_session_command_input(*self._name, text)

    def close_stream(self) -> None:
        with contextlib.suppress(RuntimeError):  # the loop is closed
            self._cancel()


class _DaemonExecutor(ThreadPoolExecutor):
    """Runs the SDK's socket reads in daemon threads, so that they do not block exit."""

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        return start_future(fn, *args, **kwargs)


def _parse_machine(sandbox: Any) -> Machine:
    state = getattr(sandbox.state, "value", "unknown")
    size = MachineSize(sandbox.cpu, sandbox.memory * 1024)
    return Machine(sandbox.id, _STATES.get(state, state), sandbox.labels, size)
