"""The scheduler that runs one test at a time, in pytest's order."""

from pytest_sandbox.runner.model import Test, TestState
from pytest_sandbox.runner.scheduler.base import Group, Scheduler, Slot, SlotState


class SerialScheduler(Scheduler):
    """With `run_ahead`, assigns consecutive tests together, saving a round trip per test.

    `all_write` is True if every sandbox writes changes back, regardless of its policy.
    """

    def __init__(self, *, run_ahead: bool, all_write: bool = False) -> None:
        super().__init__()
        self._all_write = all_write
        self._run_ahead = run_ahead
        self._by_index: dict[int, Test] = {}

    def add_tests(self, tests: list[Test]) -> None:
        super().add_tests(tests)
        self._by_index |= {test.index: test for test in tests}

    def _dispatch_tests(self, awaited_test: Test) -> None:
        if awaited_test.state is not TestState.WAITING or not (
            sandbox_key := awaited_test.sandbox_key
        ):
            return
        self._stop_slots(
            slot
            for slot in self._list_active_slots(sandbox_key)
            if not _is_collected_by(slot, awaited_test)
        )
        slots = self._list_active_slots(sandbox_key)
        closing = [slot.sandbox_key for slot in self.slots if slot.state is SlotState.CLOSING]
        if any(key.policy.write or self._all_write for key in closing):
            return  # the test may read or modify the files that they write back
        # wait to reuse the released machine
        if not slots and not (closing and sandbox_key.traits.is_paid):
            self.launch_slot(sandbox_key, awaited_test.route)
        elif slots and slots[0].state is not SlotState.STARTING:
            self._assign_tests(slots[0], self._get_consecutive_tests(slots[0], awaited_test))

    def _get_consecutive_tests(self, slot: Slot, first: Test) -> list[Test]:
        tests = [first]
        while self._run_ahead and (next_test := self._by_index.get(tests[-1].index + 1)):
            if (
                next_test.state is not TestState.WAITING
                or next_test.sandbox_key != slot.sandbox_key
            ):
                break
            if not _is_collected_by(slot, next_test):
                break
            tests.append(next_test)
        return tests

    def _select_files(self, slot: Slot, group: Group, can_reset: bool) -> set[str]:
        waiting = group.list_waiting()
        serves_one_unit = slot.sandbox_key.scope != "session" and not can_reset
        if serves_one_unit and self.awaited_test in waiting:
            waiting = [self.awaited_test]
        return {test.file for test in waiting}


def _is_collected_by(slot: Slot, test: Test) -> bool:
    return slot.files is None or test.file in slot.files
