"""The host's state machine for a worker that runs trials. It does no I/O."""

from pytest_sandbox.errors import SandboxError
from pytest_sandbox.protocol import to_host
from pytest_sandbox.protocol.structs import Struct
from pytest_sandbox.protocol.to_guest import Assignment, RunTrial
from pytest_sandbox.runner.node import crashes
from pytest_sandbox.runner.node.session import Node


class TrialNode(Node):
    """Runs trials on one worker. `relaunch_messages` start a new worker.

    As in the original run, a crash fails one test, and the rest continue with the same files.
    """

    def __init__(self, relaunch_messages: list[Struct]) -> None:
        super().__init__()
        self.items: to_host.Items | None = None
        #: The reason why no trial can run, if there is one.
        self.error: SandboxError | None = None
        #: Whether the sandbox is in its initial state between trials.
        self.is_reusable = True
        self.is_running = False
        #: For the latest trial: whether its last test failed, and what its tests changed.
        self.has_failed = False
        self.changes: list[to_host.StateChanges | to_host.SideEffects] = []
        self._relaunch_messages = relaunch_messages
        self._remaining: list[Assignment] = []
        self._completed_count = 0
        self._observes_state = False
        self._is_collecting = True

    @property
    def is_closed(self) -> bool:
        return self.error is not None

    @property
    def reads_stdin(self) -> bool:
        """Return True, so that the event loop closes stdin and a prompt does not block."""
        return True

    def start_trial(self, orders: list[Assignment], *, observes_state: bool) -> None:
        self.is_running, self.changes, self._observes_state = True, [], observes_state
        self._send_orders(orders)

    def handle_message(self, message: Struct) -> None:
        match message:
            case to_host.TestDone(failure_count):
                self._completed_count += 1
                self.has_failed = failure_count > 0
            case to_host.StateChanges() | to_host.SideEffects() if self._observes_state:
                self.changes.append(message)
            case to_host.TrialDone(is_reset):
                self.is_running = False
                self.is_reusable &= is_reset
            case to_host.Collected(items):
                self._on_collected(items)
            case to_host.Exited():
                self._on_exit(message)

    def on_sandbox_lost(self, error: SandboxError) -> None:
        self.error, self.is_reusable = self.error or error, False

    def _send_orders(self, orders: list[Assignment]) -> None:
        self._remaining, self._completed_count = orders, 0
        self.outbox.append(RunTrial(orders, self._observes_state))

    def _on_collected(self, items: to_host.Items) -> None:
        if self.items and self.items.ids != items.ids:
            raise SandboxError("after a crash, the new worker collected different tests")
        self.items, self._is_collecting = items, False
        if self.is_running:
            self._send_orders(self._remaining)

    def _on_exit(self, exited: to_host.Exited) -> None:
        if self._is_collecting:
            crash = crashes.describe_crash(exited, timeout=None, memory=None)
            raise SandboxError(f"pytest could not collect: {crash.message.splitlines()[0]}")
        self.is_reusable = False
        if self._completed_count < len(self._remaining):
            self.has_failed = True
        self._remaining = self._remaining[self._completed_count + 1 :]
        self.is_running = self._is_collecting = bool(self._remaining)
        if self.is_running:
            self.outbox += self._relaunch_messages
