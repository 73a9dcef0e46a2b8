"""Maintains a `ReliableStream` to the relay across broken, stalled or throttled streams."""

import base64
import functools
import json
import logging
import shlex
import threading
import time
import zlib
from collections.abc import Mapping

from pytest_sandbox.clock import monotonic
from pytest_sandbox.errors import SandboxError
from pytest_sandbox.protocol.bundle import bundle_module
from pytest_sandbox.providers.cloud.reliable_stream import LineBuffer, ReliableStream
from pytest_sandbox.providers.cloud.service import (
    CloudClient,
    CloudError,
    ErrorCategory,
    MachineStoppedError,
    RemoteCommand,
)
from pytest_sandbox.threads import start_thread
from pytest_sandbox.workspace.upload.remote import REQUIRE_PYTHON

log = logging.getLogger("pytest_sandbox")

_SLOWEST_UPLINK = 20_000  # bytes a second
_BOOTSTRAP = (
    REQUIRE_PYTHON + "import base64,zlib;exec(zlib.decompress(base64.b64decode(sys.argv[2])))"
)


def build_relay_command(options: Mapping[str, object]) -> str:
    argv = ["python3", "-I", "-S", "-c", _BOOTSTRAP, json.dumps(options), _get_relay_source()]
    return shlex.join(argv)


@functools.cache
def _get_relay_source() -> str:
    return base64.b64encode(zlib.compress(bundle_module("providers.cloud.relay"))).decode()


class _Attachment:
    """One attempt to stream the relay's output."""

    def __init__(self, client: CloudClient, command: RemoteCommand, link: ReliableStream) -> None:
        self._link, self._lines = link, LineBuffer()
        #: Replayed lines update `last_output` too: a service may resend a long log before new
        #: lines.
        self.began = self.last_output = monotonic()
        self.ended = threading.Event()
        self.abandoned = self.exited = False
        self.error: SandboxError | None = None
        #: The tail of the non-protocol output, from the shell or a failing relay.
        self.output_tail = ""
        start_thread(self._stream_output, client, command)

    def _stream_output(self, client: CloudClient, command: RemoteCommand) -> None:
        try:
            command.stream_output(self._on_text)
            self.exited = True
        except Exception as error:
            self.error = client.translate_error(error)
        self.ended.set()

    def _on_text(self, text: str) -> None:
        if self.abandoned:
            raise ConnectionAbortedError
        self.last_output = monotonic()
        for line in self._lines.feed_text(text):
            if not self._link.process_line(line) and not line.startswith("~"):
                self.output_tail = f"{self.output_tail} {line}"[-250:]


class CloudChannel:
    """A connection to the relay that is opened again when it breaks."""

    def __init__(self, client: CloudClient, machine: str, command: RemoteCommand) -> None:
        self._client, self._settings = client, client.settings
        self._machine, self._command = machine, command
        self._closing = threading.Event()
        self._delivered = monotonic()
        self.link = ReliableStream(client.settings.heartbeat)
        #: Why the machine is permanently unreachable.
        self.loss_reason: str | None = None
        #: Whether the relay ended by itself.
        self.exited = False
        #: The latest error, and the latest authorization error, which explains the ones after it.
        self.last_error: SandboxError | None = None
        self.auth_error: CloudError | None = None
        start_thread(self._send_lines)
        start_thread(self._receive_lines)

    @property
    def idle_seconds(self) -> float:
        """Seconds since data was last both sent and received."""
        return monotonic() - min(self.link.last_received, self._delivered)

    def stop_reconnecting(self) -> None:
        """Stop reconnecting, but keep receiving the remaining output."""
        self._closing.set()

    def close(self) -> None:
        self._closing.set()
        self.link.close()
        self._command.close_stream()

    def record_error(self, error: SandboxError) -> None:
        log.debug("%s sandbox %s: %s", self._settings.title, self._machine, error)
        self.last_error = error
        if isinstance(error, CloudError) and error.category is ErrorCategory.DENIED:
            self.auth_error = error

    def _send_lines(self) -> None:
        failures = 0
        while (text := self.link.wait_for_lines()) and not self.link.closed:
            timeout = self._settings.stall_timeout + len(text) / _SLOWEST_UPLINK
            try:
                self._client.call_once(self._command.write, text, timeout=timeout)
                self._delivered, failures = monotonic(), 0
            except SandboxError as error:
                self.record_error(error)
                self.link.reset_send_offset()
                failures += 1
                time.sleep(self._client.get_backoff(failures))

    def _receive_lines(self) -> None:
        try:
            reason = self._reconnect_until_lost()
            if not self._closing.is_set():
                reason = f"{reason}. {self.auth_error}" if self.auth_error else reason
                self.loss_reason = (
                    f"the {self._settings.title} sandbox {self._machine} was lost: {reason}"
                )
        finally:
            self.close()

    def _reconnect_until_lost(self) -> str:
        failures, was_woken = 0, False
        while True:
            attachment = _Attachment(self._client, self._command, self.link)
            self._watch_attachment(attachment, is_first=not failures)
            attachment.abandoned = True
            self._command.close_stream()
            if attachment.error:
                self.record_error(attachment.error)
            if self.link.last_received > attachment.began:
                failures, was_woken = 0, False
            if attachment.exited or (was_woken and _is_not_found(attachment.error)):
                self.exited = True
                detail = self._client.redact_key(attachment.output_tail)
                return detail or "its processes ended; it was restarted or ran out of memory"
            if self._closing.is_set() or self.idle_seconds > self._settings.reconnect_timeout:
                reason = getattr(self.last_error, "reason", "it fell silent")
                return (
                    f"out of reach for {self._settings.reconnect_timeout:g} s ({reason}); "
                    "SANDBOX_RECONNECT_TIMEOUT sets how long to wait"
                )
            self._closing.wait(self._client.get_backoff(failures) if failures else 0)
            failures += 1
            try:  # a plan's time limit may have paused it
                wake = self._client.service.wake_machine
                self._client.call_once(wake, self._machine, timeout=self._settings.stall_timeout)
                was_woken = True
            except MachineStoppedError as error:
                self.exited = True
                return self._client.redact_key(attachment.output_tail) or str(error)
            except SandboxError as error:
                if _is_not_found(error):
                    return "it no longer exists; it was deleted or reached a time limit"
                self.record_error(error)

    def _watch_attachment(self, attachment: _Attachment, *, is_first: bool) -> None:
        """Return when the stream has ended or stalled."""
        delay = 0.1
        while not attachment.ended.wait(delay) and not self.link.closed:
            idle_seconds = monotonic() - attachment.last_output
            if (
                idle_seconds > self._settings.stall_timeout
                or self.idle_seconds > self._settings.reconnect_timeout
            ):
                return
            # No service signals when a stream is ready, and anything replayed earlier is dropped.
            if self.link.last_received < attachment.began and not is_first:
                self.link.request_replay()
            delay = min(2 * delay, self._settings.heartbeat)


def _is_not_found(error: SandboxError | None) -> bool:
    return isinstance(error, CloudError) and error.category is ErrorCategory.NOT_FOUND
