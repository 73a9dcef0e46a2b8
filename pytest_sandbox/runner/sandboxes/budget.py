"""Tracks the cost of cloud sandboxes, and stops them at the cost cap."""

import contextlib
import threading

from pytest_sandbox.errors import SandboxError, Unavailable
from pytest_sandbox.providers.protocol import Sandbox
from pytest_sandbox.threads import start_thread
from pytest_sandbox.workspace.download.journal import Journal

DEFAULT_CAP = 5.0
_CHECK_SECONDS = 0.25


class Budget:
    """The cap on a run's cost. A thread enforces it, also during host tests."""

    def __init__(self, cap: float, journal: Journal) -> None:
        self.cap = cap
        self._journal = journal
        self._sandboxes: list[Sandbox] = []
        self._counted = 0.0
        self._is_exhausted = False
        self._closed = threading.Event()

    def check_estimate(self, estimate: float) -> None:
        """Raise Unavailable if spending `estimate` more dollars would exceed the cap."""
        if (total := self._sync_total_cost() + estimate) > self.cap:
            raise Unavailable(
                f"it would bring the cost to ${total:.2f}, over the cap of ${self.cap:.2f}",
                "raise --sandbox-max-cost",
            )

    def add_sandbox(self, sandbox: Sandbox) -> None:
        self._sandboxes.append(sandbox)
        if self._sandboxes[0] is sandbox:
            start_thread(self._enforce_cap)

    def check_exhausted(self) -> None:
        """Raise SandboxError if the sandboxes were stopped at the cap."""
        if self._is_exhausted:
            raise SandboxError(
                f"the cost reached the cap of ${self.cap:.2f}, so the sandbox was stopped. "
                "Raise --sandbox-max-cost to go further."
            )

    def close(self) -> None:
        self._closed.set()
        if self._sandboxes:
            self._sync_total_cost()

    def _sync_total_cost(self) -> float:
        """Add this process's cost to the journal, and return the whole run's cost."""
        with self._journal.lock_entries() as entries:
            local_cost = sum(sandbox.cost() for sandbox in self._sandboxes)
            if local_cost != self._counted:
                entries["cost"] = entries.get("cost", 0) + local_cost - self._counted
                self._counted = local_cost
            return entries.get("cost", 0)

    def _enforce_cap(self) -> None:
        while not self._closed.wait(_CHECK_SECONDS):
            with contextlib.suppress(Exception):  # a host test may have patched what this uses
                if self._sync_total_cost() > self.cap:
                    self._is_exhausted = True
                    for sandbox in self._sandboxes:
                        start_thread(sandbox.stop)
                    return
