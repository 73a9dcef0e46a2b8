"""The waiting tests of one sandbox key, distributed among parallel sandboxes."""

from collections import deque
from collections.abc import Hashable, Iterable, Mapping

from pytest_sandbox.runner.model import Test
from pytest_sandbox.runner.scheduler.base import link_tests

#: Per-test overhead in seconds, beyond the reported durations.
_OVERHEAD = 0.0003


class Batch(deque[Test]):
    """Tests that one worker should run: a module, or a group defined by --dist."""

    def __init__(self, tests: Iterable[Test] = (), *, may_split: bool = True) -> None:
        super().__init__(tests)
        self.may_split = may_split


def get_batch_key(test: Test, mode: str) -> tuple[str, bool]:
    """Return (batch name, whether it may be split) for `test` under xdist's --dist=MODE."""
    if mode == "loadscope":
        return test.nodeid.partition("[")[0].rsplit("::", 1)[0], False
    if mode == "loadgroup" and test.group:
        return f"@{test.group}", False
    return test.file, mode != "loadfile"


class Backlog:
    """The queue of unassigned batches, longest first. An idle worker steals half of another's."""

    def __init__(self, scope: str, mode: str, recorded: Mapping[str, float]) -> None:
        #: True if no more sandboxes can be started for these tests.
        self.is_capped = False
        self._is_by_module = scope == "module"
        # Module scope also keeps a module's classes together.
        self._mode = "loadfile" if self._is_by_module and mode != "loadgroup" else mode
        self._recorded = recorded
        self._observed = [0.0, 0]
        self._batches: list[Batch] = []
        self._owned: dict[Hashable, Batch] = {}

    def add_tests(self, tests: Iterable[Test]) -> None:
        """Queue `tests`. Released tests rejoin the rest of their batch if it cannot be split."""
        unsplittable = (
            batch
            for batch in (*self._batches, *self._owned.values())
            if batch and not batch.may_split
        )
        by_name = {get_batch_key(batch[0], self._mode)[0]: batch for batch in unsplittable}
        new, rejoined = [], {}
        for test in tests:
            name, may_split = get_batch_key(test, self._mode)
            if name not in by_name:
                new.append(Batch(may_split=may_split and not self._is_by_module))
                by_name[name] = new[-1]
            if by_name[name] and by_name[name][-1].index > test.index:
                rejoined[name] = by_name[name]
            by_name[name].append(test)
        for batch in rejoined.values():
            in_order = sorted(batch, key=lambda test: test.index)
            batch.clear()
            batch += in_order
        self._batches = sorted([*reversed(new), *self._batches], key=self.estimate_seconds)

    def has_work_for(self, worker_count: int) -> bool:
        """Return True if there is work for more than `worker_count` additional workers."""
        owned = (batch for batch in self._owned.values() if batch.may_split)
        for batch in (*self._batches[-worker_count - 1 :], *owned):
            worker_count -= len(batch) if batch.may_split else 1
        return worker_count < 0

    def record_duration(self, seconds: float) -> None:
        self._observed[0] += seconds
        self._observed[1] += 1

    def estimate_seconds(self, tests: Iterable[Test]) -> float:
        total, count = self._observed
        mean = total / count if count else 1.0
        return sum(self._recorded.get(test.nodeid, mean) + _OVERHEAD for test in tests)

    def take_tests(self, worker: Hashable, seconds: float, *, may_steal: bool) -> list[Test]:
        """Return about `seconds` of tests for `worker`, and at least one if any remain."""
        tests: list[Test] = []
        # Tests with no recorded duration may be far slower than those seen so far.
        max_count = 1 + self._observed[1]
        while (
            seconds > 0
            and len(tests) < max_count
            and (batch := self._acquire_batch(worker, may_steal and not tests))
        ):
            tests.append(batch.popleft())
            seconds -= self.estimate_seconds(tests[-1:])
        link_tests(tests, self._estimate_next_test(worker))
        return tests

    def release_batch(self, worker: Hashable) -> None:
        if batch := self._owned.pop(worker, None):
            self._batches.append(batch)

    def _acquire_batch(self, worker: Hashable, may_steal: bool) -> Batch | None:
        if not self._owned.get(worker):
            victims = (batch for batch in self._owned.values() if batch.may_split)
            if self._batches:
                self._owned[worker] = self._batches.pop()
            elif may_steal and (victim := max(victims, key=len, default=None)):
                stolen = [victim.pop() for _ in range((len(victim) + 1) // 2)]
                self._owned[worker] = Batch(reversed(stolen))
        return self._owned.get(worker)

    def _estimate_next_test(self, worker: Hashable) -> Test | None:
        shared = (batch for batch in self._owned.values() if batch.may_split)
        candidates = (self._owned.get(worker), *self._batches[-1:], *shared)
        if self._is_by_module:
            candidates = candidates[:1]
        return next((tests[0] for tests in candidates if tests), None)
