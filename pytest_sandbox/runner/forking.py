"""Starts sandboxes around forks of the primary worker, so that the project is imported once.

See `guest.forking` for the steps.
"""

from collections import deque
from collections.abc import Callable

from pytest_sandbox.protocol.to_guest import ForkWorker
from pytest_sandbox.protocol.to_host import Forked, ForkRefused
from pytest_sandbox.runner.model import SandboxKey
from pytest_sandbox.runner.node.session import SandboxSession
from pytest_sandbox.runner.node.worker import WorkerNode
from pytest_sandbox.runner.scheduler.base import Slot
from pytest_sandbox.text import escape_unprintable

#: Forks would have the same value for each name that the project generated at import, such as that
#: of a test database. That is harmless only while they can reach nothing in common.
_SHARED_ACCESS = {
    "network": "network",
    "hosts": "network",
    "host_ports": "host_ports",
    "write": "write",
}
_UNSUPPORTED = ("simulate", "memory", "gpu")


def find_fork_blocker(sandbox_key: SandboxKey) -> str | None:
    """Return why the provider or policy of `sandbox_key` rules out forking, or None."""
    if sandbox_key.provider != "native":
        return f"{sandbox_key.provider} cannot fork a worker into another sandbox"
    for field, setting in _SHARED_ACCESS.items():
        if getattr(sandbox_key.policy, field):
            return f"forks could collide on what `{setting}` allows"
    for setting in _UNSUPPORTED:
        if getattr(sandbox_key.policy, setting):
            return f"forking does not support `{setting}`"
    return None


class ForkCoordinator:
    """Requests a fork for each slot. `start_sandbox` gets the fork, or None if there is none."""

    def __init__(self, start_sandbox: Callable[[Slot, Forked | None], None]) -> None:
        #: Why each worker collects for itself.
        self.blocker: str | None = None
        self.session: SandboxSession[WorkerNode] | None = None
        self._slot: Slot | None = None
        self._start_sandbox = start_sandbox
        self._waiting_slots: deque[Slot] = deque()

    def set_primary(self, slot: Slot, session: SandboxSession[WorkerNode]) -> None:
        self._slot, self.session = slot, session
        slot.can_fork, session.node.inherited_messages = True, []

    def describe_start(self) -> list[str]:
        """Return the summary's note on how the workers were started, if there is one."""
        if self.blocker:
            return [f"each worker collected the tests again, because {self.blocker}"]
        is_forked = self.session and self.session.record.is_template
        return ["the tests were collected once, and the workers were forked"] if is_forked else []

    def launch_slot(self, slot: Slot) -> None:
        primary = self._slot
        has_template = primary and primary.can_fork and primary.is_template
        if has_template and self.session and self.session.sandbox_key == slot.sandbox_key:
            self.session.record.is_template = True
            self._waiting_slots.append(slot)
            self.session.node.outbox.append(ForkWorker())
        else:
            self._start_sandbox(slot, None)

    def handle_reply(self, slot: Slot, reply: Forked | ForkRefused) -> None:
        if isinstance(reply, ForkRefused):
            self.stop_forking(escape_unprintable(reply.reason[:300]))
        elif self._waiting_slots and slot is self._slot:
            self._start_sandbox(self._waiting_slots.popleft(), reply)

    def stop_forking(self, reason: str | None = None) -> None:
        """Start the waiting slots, and all later ones, with workers that collect."""
        if self._slot and self._slot.can_fork:
            self._slot.can_fork, self.blocker = False, reason
        while self._waiting_slots:
            self._start_sandbox(self._waiting_slots.popleft(), None)
