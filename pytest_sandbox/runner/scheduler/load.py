"""The load-balancing scheduler for parallel sandboxes."""

import math

from pytest_sandbox.routing.traits import Traits
from pytest_sandbox.routing.values import WorkerLimit
from pytest_sandbox.runner.model import SandboxKey, Test
from pytest_sandbox.runner.scheduler.backlog import Backlog
from pytest_sandbox.runner.scheduler.base import Scheduler, Slot, SlotState

#: Seconds of work queued per sandbox, to hide the latency of requesting more.
_LOCAL_SECONDS, _CLOUD_SECONDS = 0.05, 1.0
#: The seconds of work that justify one more worker: about twice what its start adds to a run.
_FORK_WORK_SECONDS, _LOCAL_WORK_SECONDS, _REMOTE_WORK_SECONDS = 0.2, 0.5, 5.0


def choose_worker_count(
    workers: int, durations: list[float], traits: Traits, *, can_fork: bool = False
) -> int:
    """Return `workers`, or for a `WorkerLimit` the number that shortens tests of `durations`."""
    if not isinstance(workers, WorkerLimit) or not (total := sum(durations)):
        return workers
    work_seconds = _LOCAL_WORK_SECONDS if traits.is_local else _REMOTE_WORK_SECONDS
    work_seconds = _FORK_WORK_SECONDS if can_fork else work_seconds
    longest = max(durations)
    if total - longest < work_seconds / 2:
        return 1
    # No run is shorter than its longest test.
    return min(workers, 1 + int(total / work_seconds), math.ceil(total / longest))


class LoadScheduler(Scheduler):
    """Runs up to `workers` sandboxes per provider. Reads and updates `durations`, by test id.

    `mode` is an xdist --dist mode. `load` also steals work, so it implements `worksteal` too.
    """

    def __init__(self, workers: int, durations: dict[str, float], mode: str = "load") -> None:
        super().__init__()
        self._mode = mode
        self._durations = durations
        self._workers = workers
        self._backlogs: dict[SandboxKey, Backlog] = {}
        self._worker_counts: dict[SandboxKey, int] = {}

    def on_test_ended(self, slot: Slot, test: Test, seconds: float) -> None:
        super().on_test_ended(slot, test, seconds)
        self._backlogs[slot.sandbox_key].record_duration(seconds)
        if seconds:
            self._durations[test.nodeid] = round(seconds, 4)

    def on_slot_closing(self, slot: Slot) -> None:
        super().on_slot_closing(slot)
        if backlog := self._backlogs.get(slot.sandbox_key):
            backlog.release_batch(slot)

    def _enqueue_tests(self, sandbox_key: SandboxKey, tests: list[Test]) -> None:
        super()._enqueue_tests(sandbox_key, tests)
        self._backlogs.setdefault(sandbox_key, self._create_backlog(sandbox_key)).add_tests(tests)

    def _create_backlog(self, sandbox_key: SandboxKey) -> Backlog:
        return Backlog(sandbox_key.scope, self._mode, self._durations)

    def _dispatch_tests(self, awaited_test: Test) -> None:
        for slot in self._list_workers():
            if slot.state is SlotState.READY and (backlog := self._backlogs.get(slot.sandbox_key)):
                is_parallel = self._get_worker_count(slot.sandbox_key) > 1
                slot.is_template = slot.can_fork and is_parallel and backlog.has_work_for(1)
                if not slot.is_template:
                    slot.can_fork = False
                    self._fill_slot(slot, backlog)
        for sandbox_key, backlog in self._backlogs.items():
            while self._needs_more_slots(sandbox_key, backlog):
                self.launch_slot(sandbox_key, self.groups[sandbox_key].tests[0].route)

    def _fill_slot(self, slot: Slot, backlog: Backlog) -> None:
        seconds = _CLOUD_SECONDS if slot.sandbox_key.traits.is_paid else _LOCAL_SECONDS
        is_low = backlog.estimate_seconds(slot.tests) < seconds
        if is_low and (tests := backlog.take_tests(slot, seconds, may_steal=not slot.tests)):
            self._assign_tests(slot, tests)
        elif not slot.tests:
            self._stop_slots([slot])

    def _needs_more_slots(self, sandbox_key: SandboxKey, backlog: Backlog) -> bool:
        own_slots = self._list_workers(sandbox_key)
        unready = [slot for slot in own_slots if slot.state is not SlotState.READY]
        working = (slot for slot in self._list_workers() if slot.sandbox_key in self._backlogs)
        count = sum(slot.sandbox_key.provider == sandbox_key.provider for slot in working)
        limit = 1 if backlog.is_capped else self._workers
        is_useful = len(own_slots) < self._get_worker_count(sandbox_key)
        return count < limit and is_useful and backlog.has_work_for(len(unready))

    def _get_worker_count(self, sandbox_key: SandboxKey) -> int:
        if sandbox_key not in self._worker_counts:
            tests = self.groups[sandbox_key].tests
            self._worker_counts[sandbox_key] = choose_worker_count(
                self._workers,
                [self._backlogs[sandbox_key].estimate_seconds([test]) for test in tests],
                sandbox_key.traits,
                can_fork=any(slot.can_fork for slot in self._list_active_slots(sandbox_key)),
            )
        return self._worker_counts[sandbox_key]

    def _list_workers(self, sandbox_key: SandboxKey | None = None) -> list[Slot]:
        return [slot for slot in self._list_active_slots(sandbox_key) if not slot.is_template]

    def _try_remaining_slots(self, sandbox_key: SandboxKey) -> bool:
        if self._list_workers(sandbox_key):
            self._backlogs[sandbox_key].is_capped = True
            return True
        # its tests are rerouted or rejected
        self._backlogs[sandbox_key] = self._create_backlog(sandbox_key)
        return False
