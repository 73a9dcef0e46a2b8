"""A worker's collected items, and the index of each host test among them."""

from collections.abc import Collection

import pytest

from pytest_sandbox.protocol.to_guest import Assignment
from pytest_sandbox.protocol.to_host import Collected, Items
from pytest_sandbox.runner.denials.tracker import DenialTracker, contains_node
from pytest_sandbox.runner.model import Test
from pytest_sandbox.runner.node.matching import Identity, match_tests
from pytest_sandbox.runner.results.events import NotRun


class WorkerCollection:
    """One worker's collection. `problems` holds its failed and skipped collector reports."""

    def __init__(
        self, collected: Collected, problems: list[pytest.CollectReport], denials: DenialTracker
    ) -> None:
        #: The id, the file and the parameter indices of each test.
        self.items = _to_rows(collected.items)
        self.selection = collected.selection
        self.item_indices: dict[Test, int] = {}
        self._tests_by_index: dict[int, Test] = {}
        self._collected = collected
        self._problems = problems
        self._denials = denials
        self._located: list[Test] | None = None

    def add_items(self, items: Items, origin: Test) -> list[Test]:
        """Return new tests for the `items` that the worker added while running `origin`."""
        tests = [Test(-1, *row, origin.route) for row in _to_rows(items)]
        for test in tests:
            test.display_id = (
                test.nodeid
                if origin.display_id is origin.nodeid
                else origin.add_provider_suffix(test.nodeid)
            )
            self.item_indices[test] = len(self.items)
            self.items.append((test.nodeid, test.file, test.indices))
        return tests

    def locate_tests(self, tests: list[Test], known_ids: Collection[str]) -> None:
        """Record in `item_indices` the index of each of `tests` that the worker collected."""
        if tests is self._located:
            return
        self._located = tests
        tests = [test for test in tests if test not in self.item_indices]
        if self.selection:  # a primary worker: `Test.index` comes from its collection
            self.item_indices |= {
                test: test.index for test in tests if test.index < self._collected.selected
            }
            return
        used = set(self.item_indices.values())
        free = [index for index in range(len(self.items)) if index not in used]
        identities = [Identity(self.items[index][0], self.items[index][2]) for index in free]
        pairs = match_tests(
            [Identity(test.nodeid, test.indices) for test in tests],
            identities,
            # A parameter derived from a blocked variable means a different test, not a new id.
            may_guess=lambda identity: not self._denials.list_collection_denials(identity.nodeid),
            guessable={
                index
                for index, identity in enumerate(identities)
                if free[index] < self._collected.selected and identity.nodeid not in known_ids
            },
        )
        self.item_indices |= {tests[local]: free[remote] for local, remote in pairs.items()}

    def get_test(self, index: int) -> Test | None:
        """Return the test at `index` in the worker's collection."""
        if len(self._tests_by_index) != len(self.item_indices):
            self._tests_by_index = {position: test for test, position in self.item_indices.items()}
        return self._tests_by_index.get(index)

    def make_assignment(self, test: Test) -> Assignment:
        next_test = test.next_test
        while next_test and next_test not in self.item_indices:
            next_test = next_test.next_test if next_test.index > test.index else None
        return (
            self.item_indices[test],
            self.item_indices[next_test] if next_test else -1,
            test.route.requirements.timeout or 0,
        )

    def explain_absence(self, test: Test) -> NotRun:
        """Return the outcome for a test that the worker did not collect."""
        problem = next(
            (report for report in self._problems if contains_node(report.nodeid, test.nodeid)), None
        )
        if problem is None:
            reason = (
                "the sandbox collected no such test. Its existence or its parameters depend on "
                "something that differs there, such as a variable or a file outside the project."
            )
        elif problem.skipped:
            return NotRun(problem.longrepr, is_skipped=True)
        else:
            reason = f"collecting it in the sandbox failed:\n\n{problem.longrepr}"
        if blocked := self._denials.list_collection_denials(test.nodeid):
            reason += f"\nThe sandbox blocked {', '.join(blocked)} during collection."
        return NotRun(reason)


def _to_rows(items: Items) -> list[tuple[str, str, str]]:
    files = [items.files[index] for index in items.file_indices]
    return list(zip(items.ids, files, items.indices, strict=True))
