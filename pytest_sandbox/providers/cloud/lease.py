"""One run's exclusive use of a machine: a relay connection and periodic TTL renewal."""

import contextlib
import threading

from pytest_sandbox.clock import monotonic
from pytest_sandbox.errors import SandboxError, Unavailable
from pytest_sandbox.providers.cloud.bindings import LocalLock
from pytest_sandbox.providers.cloud.reconnect import CloudChannel, build_relay_command
from pytest_sandbox.providers.cloud.service import CloudClient, Machine
from pytest_sandbox.providers.transport.client import Spawner
from pytest_sandbox.providers.transport.mux import Mux
from pytest_sandbox.threads import start_thread


class LeaseConflictError(Exception):
    """Another run holds the machine."""


class Lease:
    """The exclusive use of a machine, until it is released or no longer renewed."""

    def __init__(
        self,
        client: CloudClient,
        machine: Machine,
        lock: LocalLock,
        *,
        idle: bool,
        probe_only: bool = False,
    ) -> None:
        """Connect to `machine`. Raise LeaseConflictError, or Unavailable if it runs no command.

        `idle` means that it was paused or was created by this run. With `probe_only`, no lease is
        held.
        """
        settings = client.settings
        self._client, self.machine, self.lock = client, machine, lock
        self._ended = threading.Event()
        #: Whether an earlier sandbox has used the machine.
        self.is_reused = True
        #: True if the machine is deleted instead of paused when this process is done with it.
        self.is_single_run = False
        #: The start of the time that has not yet been attributed to a sandbox's cost.
        self.unbilled_since = monotonic()
        options = {
            "holder": None if probe_only else lock.holder,
            "predecessor": lock.holder,
            "idle": idle,
            "heartbeat": settings.heartbeat,
            "lease": settings.lease_timeout,
        }
        terminal = client.call_with_retry(
            client.service.run, machine.id, build_relay_command(options)
        )
        self._channel = channel = CloudChannel(client, machine.id, terminal)
        self.spawner = Spawner(Mux(channel.link.read, channel.link.write), self._get_loss_reason)
        try:
            handshake = self._read_handshake()
        except BaseException:
            channel.close()
            raise
        self.directory, self.python, self.path = (
            str(handshake.get(key)) for key in ("directory", "python", "path")
        )
        if probe_only:
            channel.close()
        else:
            lock.is_resolved = True
            start_thread(self._renew_periodically)

    @property
    def loss_reason(self) -> str | None:
        return self._channel.loss_reason

    @property
    def is_owned(self) -> bool:
        """True if no other run can have claimed the machine, even while it is unreachable."""
        return (
            not self._channel.exited
            and self._channel.idle_seconds < self._client.settings.lease_timeout
        )

    def is_healthy(self) -> bool:
        with contextlib.suppress(SandboxError):
            process = self.spawner.spawn(["true"], env={}, cwd="/")
            with process.stdin, process.stdout, process.stderr:
                return (
                    process.ended.wait(self._client.settings.stall_timeout) and process.wait() == 0
                )
        return False

    def stop_relay(self) -> None:
        """Stop the relay, which reserves the machine for long enough to pause it."""
        self._channel.stop_reconnecting()
        self.spawner.mux.send_message(shutdown=True)
        self.spawner.ended.wait(self._client.settings.stall_timeout)

    def close_channel(self) -> None:
        self._ended.set()
        self._channel.close()

    def _read_handshake(self) -> dict[str, object]:
        settings = self._client.settings
        name = f"the {settings.title} sandbox {self.machine.id}"
        try:
            handshake = self.spawner.receive_reply(
                min(settings.request_timeout, settings.reconnect_timeout)
            )
        except SandboxError as error:
            reason = str(error).rpartition(" was lost: ")[2]
            fix = (
                f"choose an image with Python 3.11 or later as python3 ({settings.image_variable})"
            )
            fix = fix if self._channel.exited else f"check that {settings.title} is up"
            raise Unavailable(f"{name} runs no command: {reason}", fix) from None
        if "broken" in handshake:
            raise Unavailable(
                f"{name} cannot write to its home directory: {handshake['broken']}",
                f"choose an image with a writable home and room ({settings.image_variable})",
            )
        if not handshake.get("free"):
            raise LeaseConflictError
        return handshake

    def _get_loss_reason(self) -> str | None:
        if self._channel.link.closed:
            return self.loss_reason
        self._channel.loss_reason = f"the sandbox {self.machine.id} was lost: it sent garbage"
        self._channel.close()
        return self.loss_reason

    def _renew_periodically(self) -> None:
        settings = self._client.settings
        delay = interval = min(settings.ttl_seconds / 4, settings.reconnect_timeout / 2)
        while not self._ended.wait(delay) and not self._channel.link.closed:
            try:
                self._client.call_once(
                    self._client.service.renew_machine, self.machine.id, timeout=interval
                )
                delay, self._channel.auth_error = interval, None
            except SandboxError as error:
                self._channel.record_error(error)
                delay = min(interval, settings.heartbeat)
