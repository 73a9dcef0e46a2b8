"""A pool of pods. Pods are not reused across runs, and the cluster deletes expired ones."""

import contextlib
import time
from collections.abc import Callable
from typing import cast

from pytest_sandbox.clock import monotonic
from pytest_sandbox.errors import Unavailable
from pytest_sandbox.providers.cloud.lease import Lease, LeaseConflictError
from pytest_sandbox.providers.cloud.pool import Pool
from pytest_sandbox.providers.cloud.service import BROKEN, Machine
from pytest_sandbox.providers.kubernetes.service import PodService
from pytest_sandbox.providers.kubernetes.settings import START_TIMEOUT

_USUAL_START_SECONDS = 3


class PodPool(Pool):
    """One user's pods in one namespace."""

    @property
    def pods(self) -> PodService:
        return cast(PodService, self.client.service)

    def is_in_use(self, machine: Machine) -> bool:
        """Return True unless the pod is broken or a local lock shows that its run was killed."""
        with contextlib.suppress(LeaseConflictError), self._lock_machine(machine.id) as lock:
            return machine.state != BROKEN and lock.is_resolved
        return True

    def remove_machine(self, name: str, *, even_if_unresponsive: bool = False) -> bool:
        with contextlib.suppress(LeaseConflictError), self._lock_machine(name) as lock:
            self._delete_machine(name)
            lock.is_resolved = True
            return True
        return False

    def _claim_existing(self, labels: dict[str, str]) -> Lease | None:
        return None

    def _delete_surplus(self, used: dict[str, dict[str, str]]) -> None:
        return

    def _wait_until_running(self, machine: Machine, progress: Callable[[str], None]) -> Machine:
        pods, call = self.pods, self.client.call_with_retry
        began = renewed = monotonic()
        while (reason := machine.pending_reason) is not None:
            if (waited := monotonic() - began) > _USUAL_START_SECONDS:
                reason = (
                    reason or call(pods.get_latest_event, machine.id) or "no node has taken it yet"
                )
                progress(f"a pod is pending: {reason}")
            if waited > pods.settings.start_timeout:
                raise Unavailable(
                    f"a pod was still pending after {pods.settings.start_timeout} s ({reason})",
                    f"ask for less, make room in the cluster, or raise {START_TIMEOUT}",
                )
            if self._is_shutting_down:
                raise Unavailable("the run is over", "run again")
            if monotonic() - renewed > pods.settings.ttl_seconds / 4:
                call(pods.renew_machine, machine.id)
                renewed = monotonic()
            time.sleep(min(0.05 + waited / 20, 1))
            machine = call(pods.get_live_machine, machine.id)
        call(pods.renew_machine, machine.id)
        return machine
