"""Runs trials in a sandbox that is configured like one of the run's. No file is written back."""

import os
from collections.abc import Callable, Mapping, Sequence

from pytest_sandbox.errors import SandboxError
from pytest_sandbox.protocol import framing
from pytest_sandbox.protocol.to_host import StateChanges
from pytest_sandbox.reporting.side_effects.model import SideEffect
from pytest_sandbox.runner.bisection.node import TrialNode
from pytest_sandbox.runner.model import Test
from pytest_sandbox.runner.node.factory import WorkerFactory, WorkerHistory
from pytest_sandbox.runner.node.loop import EventLoop
from pytest_sandbox.runner.node.matching import Identity, match_tests
from pytest_sandbox.runner.node.session import SandboxSession
from pytest_sandbox.runner.sandboxes.manager import SandboxManager
from pytest_sandbox.runner.side_effects import SideEffectTracker


class TrialSandbox:
    """Starts a sandbox on demand, and another after each trial that could not be reset in place.

    Its worker collects only `files`, unless that is None. `on_wait` is called periodically.
    """

    def __init__(
        self,
        sandboxes: SandboxManager,
        workers: WorkerFactory,
        history: WorkerHistory,
        files: set[str] | None,
        on_wait: Callable[[], None],
    ) -> None:
        self.files = files
        #: The files in which the worker found tests, in the order of collection.
        self.collected_files: list[str] = []
        #: The cost in US dollars of the sandboxes that have been closed.
        self.cost = 0.0
        self._sandboxes, self._workers, self._history = sandboxes, workers, history
        self._on_wait = on_wait
        self._loop = EventLoop(sandboxes, None)
        self._session: SandboxSession[TrialNode] | None = None
        self._indices: dict[Test, int] = {}

    def run_trial(
        self, tests: Sequence[Test], timeouts: Mapping[Test, float], *, observes_state: bool = False
    ) -> bool:
        """Return True if the last of `tests` fails. Raises SandboxError."""
        if not (self._session and self._session.node.is_reusable):
            self.close()
            self._start_sandbox(tests[-1])
        assert self._session
        node, indices = self._session.node, self._indices
        if missing := next((test for test in tests if test not in indices), None):
            raise SandboxError(f"the replay did not collect {missing.nodeid}")
        # As in the run, the last test's teardown excludes the fixtures that its successor uses.
        successors = [*tests[1:], tests[-1].next_test]
        orders = [
            (indices[test], indices.get(successor, -1) if successor else -1, timeouts[test])
            for test, successor in zip(tests, successors, strict=True)
        ]
        node.start_trial(orders, observes_state=observes_state)
        self._wait_until(lambda: not node.is_running)
        return node.has_failed

    def list_changes(self, test: Test) -> list[str]:
        """Describe what `test` changed in the last trial, which had `observes_state`."""
        assert self._session
        descriptions: list[str] = []
        effects: list[SideEffect] = []
        tracker = SideEffectTracker(self._sandboxes.project, effects)
        for message in self._session.node.changes:
            if message.index != self._indices[test]:
                continue
            if isinstance(message, StateChanges):
                descriptions += message.descriptions
            else:
                with framing.wrap_decode_errors():
                    tracker.add_effects(message, test)
        return [*(effect.description for effect in effects), *descriptions]

    def close(self) -> None:
        if session := self._session:
            self._session = None
            try:
                session.transfer.close()
            finally:
                session.connection.close()
            self.cost += session.sandbox.cost()

    def _start_sandbox(self, test: Test) -> None:
        history = self._history
        started = self._sandboxes.start(history.sandbox_key, test.route, is_replay=True)
        try:
            session, relaunch_messages = self._workers.open_replay(
                started, self.files, history.plan
            )
        except BaseException:
            started.sandbox.stop()
            raise
        self._session = session
        session.node = node = TrialNode(relaunch_messages)
        self._wait_until(lambda: node.items is not None)
        assert node.items
        self.collected_files = [*filter(os.path.isfile, node.items.files)]
        ran = [ending.test for ending in history.endings]
        tests = list(dict.fromkeys([*ran, *filter(None, (test.next_test for test in ran))]))
        collected = [*map(Identity, node.items.ids, node.items.indices)]
        identities = [Identity(test.nodeid, test.indices) for test in tests]
        pairs = match_tests(identities, collected, lambda identity: True, range(len(collected)))
        self._indices = {tests[test_index]: index for test_index, index in pairs.items()}

    def _wait_until(self, is_done: Callable[[], bool]) -> None:
        session = self._session
        assert session
        while not is_done():
            self._on_wait()
            self._loop.run_once([session])
            if session.node.error:
                raise session.node.error
