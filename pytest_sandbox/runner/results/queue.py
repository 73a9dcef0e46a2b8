"""Buffers each test's events until pytest's test loop reaches that test."""

from collections import deque

from pytest_sandbox.protocol.to_host import Interrupted, Output
from pytest_sandbox.runner import console
from pytest_sandbox.runner.model import Test
from pytest_sandbox.runner.results.events import RunStop, TestEvent


class ResultQueue:
    """Per-test event queues. With `is_live`, output is printed on arrival, not in order."""

    def __init__(self, *, is_live: bool) -> None:
        self.is_live = is_live
        self.pending: dict[Test, deque[TestEvent]] = {}
        #: Tests that have ended or will stop the run, in order of arrival.
        self.complete: deque[Test] = deque()
        #: Events that belong to no running test, each with the preceding test.
        self.between_tests: deque[tuple[Test | None, TestEvent]] = deque()
        #: The source location at which Ctrl-C interrupted a test.
        self.interrupted_at: Interrupted | None = None

    def add_event(self, test: Test, event: TestEvent, *, is_last: bool) -> None:
        if self.is_live and isinstance(event, Output):
            console.show_output(event)
            return
        if isinstance(event, Interrupted):
            self.interrupted_at = event
        self.pending.setdefault(test, deque()).append(event)
        if is_last or isinstance(event, RunStop):
            self.complete.append(test)

    def pop_event(self, test: Test) -> TestEvent | None:
        if not (events := self.pending.get(test)):
            return None
        if len(events) == 1:
            del self.pending[test]
        return events.popleft()
