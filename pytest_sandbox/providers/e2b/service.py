"""The `e2b` SDK as a `CloudAPI`."""

import contextlib
import functools
import logging
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import e2b

from pytest_sandbox.providers.cloud.service import (
    CloudAPI,
    Machine,
    MachineSize,
    MachineSpec,
    RemoteCommand,
)
from pytest_sandbox.providers.cloud.settings import DAY
from pytest_sandbox.providers.e2b.settings import (
    PYTHON,
    PYTHON_TEMPLATE,
    E2BSettings,
    build_duration_error,
)

_MIN_PLAN_SECONDS = 3600
_CLOCK_SKEW = 30
_STATUSES = {
    e2b.AuthenticationException: 401,
    e2b.NotFoundException: 404,
    e2b.RateLimitException: 429,
    e2b.InvalidArgumentException: 400,
}


class E2BService(CloudAPI):
    """The adapter for E2B's API."""

    def __init__(self, settings: E2BSettings) -> None:
        self._settings = settings
        self._connected: dict[str, e2b.Sandbox] = {}
        self._build_lock = threading.Lock()
        self._has_built = False
        self._account: dict[str, Any] = {
            "api_key": settings.key,
            "api_url": settings.endpoint,
            "sandbox_url": settings.sandbox_url or None,
            "domain": settings.domain,
            "debug": False,  # E2B_DEBUG would run the tests through an agent on this computer
            "retries": 0,
        }

    def create_machine(self, spec: MachineSpec, labels: dict[str, str], token: str) -> Machine:
        try:
            return self._create_sandbox(spec, labels, token)
        except e2b.SandboxException as error:
            if self.get_http_status(error) != 404 or spec.image != PYTHON_TEMPLATE:
                raise
        with self._build_lock:
            if not self._has_built:
                recipe = e2b.Template().from_python_image(PYTHON)
                e2b.Template.build(
                    recipe, PYTHON_TEMPLATE, cpu_count=2, memory_mb=512, **self._account
                )
                self._has_built = True
        return self._create_sandbox(spec, labels, f"{token}-built")

    def _create_sandbox(self, spec: MachineSpec, labels: dict[str, str], token: str) -> Machine:
        lifecycle: e2b.SandboxLifecycle = {"on_timeout": "kill"}
        if spec.keep:
            resume = self._settings.auto_resume
            lifecycle = {"on_timeout": "pause", "auto_resume": resume, "paused_retention": DAY}
        create = functools.partial(
            e2b.Sandbox.create,
            spec.image,
            timeout=self._settings.ttl_seconds,
            metadata=labels,
            allow_internet_access=spec.network,
            lifecycle=lifecycle,
            **self._account,
        )
        sandbox = None
        if size := spec.size:
            try:
                cpus, memory = int(size.cpus), size.memory_mb
                sandbox = create(cpu_count=cpus, memory_mb=memory, idempotency_key=f"{token}-sized")
            except e2b.SandboxException as error:
                if self.get_http_status(error) != 400:
                    raise
                logging.getLogger("pytest_sandbox").warning(
                    "the E2B template %s does not come in that size; using its own", spec.image
                )
        sandbox = sandbox or create(idempotency_key=token)
        self._connected[sandbox.sandbox_id] = sandbox
        return self.get_machine(sandbox.sandbox_id)

    def find_machines(self, labels: dict[str, str]) -> Iterator[Machine]:
        pages = e2b.Sandbox.list(e2b.SandboxQuery(metadata=labels), **self._account)
        while pages.has_next:
            yield from map(_parse_machine, pages.next_items())

    def get_machine(self, machine: str) -> Machine:
        return _parse_machine(e2b.Sandbox.get_info(machine, **self._account))

    def wake_machine(self, machine: str) -> None:
        ttl = self._settings.ttl_seconds
        self._connected[machine] = e2b.Sandbox.connect(machine, timeout=ttl, **self._account)

    def renew_machine(self, machine: str) -> None:
        e2b.Sandbox.set_timeout(machine, self._settings.ttl_seconds, **self._account)

    def run(self, machine: str, command: str) -> RemoteCommand:
        return _E2BCommand(lambda: self._connected[machine], command)

    def pause_machine(self, machine: str) -> None:
        e2b.Sandbox.pause(machine, **self._account)

    def delete_machine(self, machine: str) -> None:
        e2b.Sandbox.kill(machine, **self._account)

    def can_run_for(self, machine: str, seconds: float) -> bool:
        limit, age = self._get_plan_limit(machine, seconds)
        if limit is not None and seconds > limit:
            raise build_duration_error(seconds, limit)
        return limit is None or age <= _CLOCK_SKEW  # the plan's clock restarts with the machine

    def get_http_status(self, error: Exception) -> int | None:
        known = (status for kind, status in _STATUSES.items() if isinstance(error, kind))
        return next(known, getattr(error, "status_code", None))

    def _get_plan_limit(self, machine: str, seconds: float) -> tuple[float | None, float]:
        """Return the plan's limit (None if `seconds` more fit in it), and the machine's age."""
        started = e2b.Sandbox.get_info(machine, **self._account).started_at.timestamp()
        age = max(time.time() - started, 0)
        if age + seconds <= _MIN_PLAN_SECONDS - _CLOCK_SKEW:
            return None, age
        # No call returns the limit, but E2B silently clamps an extension to it.
        try:
            e2b.Sandbox.set_timeout(machine, int(seconds) + 2 * _CLOCK_SKEW, **self._account)
            info = e2b.Sandbox.get_info(machine, **self._account)
        finally:
            self.renew_machine(machine)
        limit = (info.end_at - info.started_at).total_seconds()
        return (limit if limit < age + seconds + _CLOCK_SKEW else None), age


class _E2BCommand(RemoteCommand):
    """A running command on an E2B machine."""

    def __init__(self, sandbox: Callable[[], e2b.Sandbox], command: str) -> None:
        self._sandbox = sandbox
        # Without `timeout=0`, the machine's agent kills the command after a minute.
        first = sandbox().commands.run(
            f"exec {command}", background=True, stdin=True, timeout=0, retain_output=False
        )
        self._pid, self._unread = first.pid, [first]

    def stream_output(self, on_text: Callable[[str], None]) -> None:
        if self._unread:
            handle = self._unread.pop()
        else:
            handle = self._sandbox().commands.connect(self._pid, timeout=0, retain_output=False)
        try:
            with contextlib.suppress(e2b.CommandExitException):
                handle.wait(on_stdout=on_text, on_stderr=on_text)
        finally:
            handle.disconnect()

    def write(self, text: str) -> None:
        self._sandbox().commands.send_stdin(self._pid, text)


def _parse_machine(info: e2b.SandboxInfo) -> Machine:
    size = MachineSize(info.cpu_count, info.memory_mb)
    return Machine(info.sandbox_id, info.state.value, info.metadata, size)
