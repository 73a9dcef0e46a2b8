"""The interface of a cloud SDK adapter, and the client that calls it with retries."""

import enum
import time
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple, Protocol, TypeVar

from pytest_sandbox.clock import monotonic
from pytest_sandbox.errors import SandboxError, Unavailable
from pytest_sandbox.providers.cloud.settings import CloudSettings
from pytest_sandbox.text import to_single_line
from pytest_sandbox.threads import start_future

T = TypeVar("T")
RUNNING, PAUSED, BROKEN = "running", "paused", "broken"
_MAX_ATTEMPTS = 4


class MachineSize(NamedTuple):
    """The CPU count and memory of a machine."""

    cpus: float
    memory_mb: int


class MachineSpec(NamedTuple):
    """The properties fixed at creation. A machine is reused only for an equal spec."""

    image: str
    network: bool
    gpu: bool
    #: None uses the image's default.
    size: MachineSize | None
    keep: bool
    #: A setup command may change the whole machine.
    setup: str | None
    #: The directories that receive `read` paths, for services where each needs a writable mount.
    directories: tuple[str, ...] = ()


class Machine(NamedTuple):
    """A machine as the service lists it."""

    id: str
    #: RUNNING, PAUSED (also stopped or archived), BROKEN, or the service's transitional state.
    state: str
    labels: Mapping[str, str]
    size: MachineSize | None = None
    #: When a paused machine last ran, if this plugin is responsible for expiring it.
    idle_since: float | None = None
    #: The address at which the run's other machines may be able to reach this one.
    address: str | None = None
    #: Why a machine that has been created is not running yet.
    pending_reason: str | None = None


class RemoteCommand(Protocol):
    """The text streams of one command in a machine."""

    def stream_output(self, on_text: Callable[[str], None]) -> None:
        """Pass output to `on_text` until the command exits. On an error, call again to resume."""

    def write(self, text: str) -> None: ...

    def close_stream(self) -> None:
        """Interrupt `stream_output`, if the SDK supports that."""
        return


class CloudAPI(Protocol):
    """One account at one service. Methods raise the SDK's errors, and may block indefinitely."""

    #: True if repeating `create_machine` with the same token returns the same machine.
    is_idempotent: bool = True

    def create_machine(self, spec: MachineSpec, labels: dict[str, str], token: str) -> Machine: ...

    def find_machines(self, labels: dict[str, str]) -> Iterable[Machine]: ...

    def get_machine(self, machine: str) -> Machine: ...

    def wake_machine(self, machine: str) -> None:
        """Prepare `machine` to run commands, resuming it if it is paused."""

    def renew_machine(self, machine: str) -> None:
        """Extend the machine's lifetime to `CloudSettings.ttl_seconds` from now."""

    def run(self, machine: str, command: str) -> RemoteCommand:
        """Start a shell command that has no time limit."""

    def pause_machine(self, machine: str) -> None: ...

    def delete_machine(self, machine: str) -> None: ...

    def can_run_for(self, machine: str, seconds: float) -> bool:
        """Return True if `machine` can run `seconds` longer, or False if it must be paused first.

        Raise Unavailable if the account allows no machine to run that long.
        """
        return True

    def get_http_status(self, error: Exception) -> int | None:
        """Return the HTTP status that corresponds to the SDK exception `error`."""
        return getattr(error, "status_code", None)


class ErrorCategory(enum.Enum):
    """The category of a failure, which determines whether the call is retried."""

    NOT_FOUND = enum.auto()
    DENIED = enum.auto()
    REFUSED = enum.auto()
    THROTTLED = enum.auto()
    TRANSIENT = enum.auto()
    TIMEOUT = enum.auto()


_CATEGORIES = {
    401: ErrorCategory.DENIED,
    403: ErrorCategory.DENIED,
    404: ErrorCategory.NOT_FOUND,
    410: ErrorCategory.NOT_FOUND,
    429: ErrorCategory.THROTTLED,
}
_CATEGORIES |= dict.fromkeys((400, 402, 405, 413, 422), ErrorCategory.REFUSED)


class CloudError(Unavailable):
    """A failed request to a cloud service."""

    def __init__(self, category: ErrorCategory, reason: str, fix: str) -> None:
        super().__init__(reason, fix)
        self.category = category


class MachineStoppedError(CloudError):
    """A machine has stopped permanently, for a reason that the service reports."""

    def __init__(self, reason: str, fix: str) -> None:
        super().__init__(ErrorCategory.NOT_FOUND, reason, fix)


class CloudClient:
    """Calls a service with timeouts and retries, and redacts keys from its errors."""

    def __init__(self, service: CloudAPI, settings: CloudSettings) -> None:
        self.service, self.settings = service, settings

    def call_with_retry(
        self, function: Callable[..., T], *arguments: object, timeout: float = 0
    ) -> T:
        deadline = monotonic() + self.settings.reconnect_timeout / 2
        failures = 0
        while True:
            try:
                return self.call_once(function, *arguments, timeout=timeout)
            except CloudError as fault:
                failures += 1
                is_retryable = (
                    fault.category is ErrorCategory.TRANSIENT and failures < _MAX_ATTEMPTS
                )
                if (
                    not (is_retryable or fault.category is ErrorCategory.THROTTLED)
                    or monotonic() > deadline
                ):
                    raise
            time.sleep(self.get_backoff(failures))

    def call_once(self, function: Callable[..., T], *arguments: object, timeout: float = 0) -> T:
        """Call `function` in a thread, as SDKs may lack timeouts, use SIGALRM or reject asyncio."""
        from concurrent.futures import wait

        def call_function() -> T:
            try:
                return function(*arguments)
            except Exception as error:
                translated = self.translate_error(error)
            raise translated  # outside the handler, so that the SDK's error is not its context

        future = start_future(call_function)
        if not wait([future], timeout := timeout or self.settings.request_timeout).done:
            reason = f"{self.settings.title} did not answer within {timeout:g} s"
            raise CloudError(ErrorCategory.TIMEOUT, reason, self._connectivity_fix)
        return future.result()

    def get_backoff(self, failures: int) -> float:
        return min(0.1 * 2.0 ** min(failures, 8), self.settings.heartbeat)

    def translate_error(self, error: Exception) -> SandboxError:
        """Return a new error, whose traceback lacks the SDK's frames, which hold the API key."""
        if isinstance(error, SandboxError):
            return error
        settings, status = self.settings, self.service.get_http_status(error)
        category = _CATEGORIES.get(status or 0, ErrorCategory.TRANSIENT)
        detail = self.redact_key(str(error) or type(error).__name__)
        if status == 403:  # the key may be valid, but the plan may lack the feature
            fix = f"check what the account and {settings.key_variable} are allowed to use"
            return CloudError(category, f"{settings.title} does not allow this ({detail})", fix)
        if category is ErrorCategory.DENIED:
            reason = f"{settings.title} rejected {settings.key_variable} ({detail})"
            return CloudError(category, reason, f"set {settings.key_variable} to a valid key")
        if category is ErrorCategory.THROTTLED:
            reason = f"{settings.title} is limiting this account ({detail})"
            return CloudError(
                category, reason, "run fewer sandboxes at once, or `pytest-sandbox clean`"
            )
        if category is ErrorCategory.TRANSIENT:
            return CloudError(
                category, f"{settings.title} failed ({detail})", self._connectivity_fix
            )
        fix = f"check {settings.image_variable} or `image`, and what the account allows"
        return CloudError(category, f"{settings.title} refused ({detail})", fix)

    def redact_key(self, text: str) -> str:
        hidden = text.replace(self.settings.key, "***") if self.settings.key else text
        return to_single_line(hidden, 300)

    @property
    def _connectivity_fix(self) -> str:
        return f"check the network and that {self.settings.title} is up, then run again"
