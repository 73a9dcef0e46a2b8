"""Explains the failures of a finished run, within a time limit."""

import heapq
import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import pytest

from pytest_sandbox.clock import monotonic
from pytest_sandbox.errors import SandboxError
from pytest_sandbox.protocol.to_host import TestDone
from pytest_sandbox.reporting.run_summary import RunSummary, SandboxRecord
from pytest_sandbox.reporting.side_effects.bisection import Bisection, Polluter
from pytest_sandbox.runner.bisection.command import format_command
from pytest_sandbox.runner.bisection.search import classify_failure
from pytest_sandbox.runner.bisection.trials import TrialSandbox
from pytest_sandbox.runner.model import SandboxKey, Test
from pytest_sandbox.runner.node.factory import WorkerFactory, WorkerHistory
from pytest_sandbox.runner.sandboxes.manager import SandboxManager
from pytest_sandbox.text import escape_unprintable, format_count, to_single_line

#: The time limit is this multiple of the tests' total duration, and at least the minimum.
_TIME_LIMIT_FACTOR, _MIN_TIME_LIMIT_SECONDS = 10, 300
#: A decisive trial is repeated for about this long, within these counts.
_REPEAT_SECONDS, _MIN_REPEAT_COUNT, _MAX_REPEAT_COUNT = 4, 3, 10
_MIN_TEST_TIMEOUT_SECONDS = 10
_PROGRESS_INTERVAL_SECONDS = 5
_MAX_CHANGE_COUNT, _MAX_TEXT_LENGTH = 20, 300


class _TimeLimitError(Exception):
    """Bisection has used all of its time."""


class _Failure(NamedTuple):
    """A failed test, and the entry of the run record that is updated with its explanation."""

    test: Test
    history: WorkerHistory
    #: The tests whose changes it could observe are `history.endings[start:stop]`.
    start: int
    stop: int
    result: Bisection


class Bisector:
    """Replays the failures in `workers.histories`, in one sandbox at a time."""

    def __init__(
        self,
        config: pytest.Config,
        sandboxes: SandboxManager,
        workers: WorkerFactory,
        is_parallel: bool,
    ) -> None:
        self._config, self._sandboxes, self._workers = config, sandboxes, workers
        self._is_parallel = is_parallel
        self._histories = list(workers.histories)
        seconds = sum(ending.seconds for history in self._histories for ending in history.endings)
        self._time_limit = max(_MIN_TIME_LIMIT_SECONDS, _TIME_LIMIT_FACTOR * seconds)
        self._deadline = monotonic() + self._time_limit
        self._progress, self._next_progress_time = "", monotonic() + _PROGRESS_INTERVAL_SECONDS
        self._trial_seconds = 0.0
        self._suspects: set[Test] = set()
        #: The one open sandbox, the worker that it reproduces, and that worker's tests' timeouts.
        self._sandbox: TrialSandbox | None = None
        self._history: WorkerHistory | None = None
        self._timeouts: dict[Test, float] = {}
        self._costs: dict[str, float] = {}

    def explain_failures(self, run_summary: RunSummary) -> None:
        """Add a result for each failure to its sandbox's record. Ctrl-C keeps those so far."""
        failures = [failure for history in self._histories for failure in _list_failures(history)]
        for failure in failures:
            failure.history.record.bisections.append(failure.result)
        failures = [failure for failure in failures if failure.result.verdict == "unknown"]
        try:
            self._explain_each(failures)
        except (KeyboardInterrupt, _TimeLimitError) as error:
            is_timeout = isinstance(error, _TimeLimitError)
            cause = (
                f"reached its limit of {self._time_limit:.0f} s"
                if is_timeout
                else "was interrupted"
            )
            for *_, result in failures:
                if result.verdict == "unknown":
                    result.note = "; ".join(filter(None, [f"bisection {cause}", result.note]))
        finally:
            self._close_sandbox()
            run_summary.sandboxes += (
                SandboxRecord(provider, "bisection", 0, [], cost=cost)
                for provider, cost in self._costs.items()
                if cost
            )

    def _explain_each(self, failures: list[_Failure]) -> None:
        if failures:
            self._print_progress(f"{format_count(len(failures), 'failure')} (Ctrl-C stops it)")
        to_check = []
        for number, failure in enumerate(failures, 1):
            self._progress = f"{failure.test.display_id} ({number} of {len(failures)})"
            try:
                files = self._bisect_tests(failure)
            except SandboxError as error:
                failure.result.note = to_single_line(str(error), _MAX_TEXT_LENGTH)
                continue
            if failure.result.verdict == "independent" and len(files) > 1:
                to_check.append((failure, files))
        for failure, files in to_check:  # last, because each file takes a new sandbox
            self._progress = f"the imports before {failure.test.display_id}"
            try:
                self._bisect_imports(failure, files)
            except SandboxError as error:
                note = f"with all files collected; with fewer, {error}"
                failure.result.note = to_single_line(note, _MAX_TEXT_LENGTH)

    def _bisect_tests(self, failure: _Failure) -> list[str]:
        """Search among the earlier tests. Return the files that were collected."""
        victim, history, start, stop, result = failure
        sandbox = self._get_sandbox(history, history.files)
        predecessors = [ending.test for ending in history.endings[start:stop]]
        label, suspect_count = self._progress, len(predecessors) + 1

        def run_trial(subset: list[Test]) -> bool:
            nonlocal suspect_count
            self._progress = f"{label}, after {format_count(len(subset), 'test')}"
            start_time = monotonic()
            has_failed = sandbox.run_trial([*subset, victim], self._timeouts)
            self._trial_seconds = monotonic() - start_time
            if has_failed and 0 < len(subset) < suspect_count:
                suspect_count = len(subset)
                first, last = subset[0].nodeid, subset[-1].nodeid
                result.note = (
                    f"it fails after {format_count(suspect_count, 'test')}, {first} to {last}"
                )
            return has_failed

        result.verdict, polluters = classify_failure(
            predecessors, run_trial, self._get_repeat_count, self._suspects
        )
        result.note = ""
        if polluters:
            self._suspects.update(polluters)
            result.polluters = [Polluter(test.nodeid) for test in polluters]
            result.command = self._format_command(victim, [test.nodeid for test in polluters])
            sandbox.run_trial([*polluters, victim], self._timeouts, observes_state=True)
            for polluter, test in zip(result.polluters, polluters, strict=True):
                changes = sandbox.list_changes(test)[:_MAX_CHANGE_COUNT]
                polluter.changes = [to_single_line(change, _MAX_TEXT_LENGTH) for change in changes]
        return sandbox.collected_files

    def _bisect_imports(self, failure: _Failure, files: list[str]) -> None:
        """For a test that fails alone, search `files` for those whose collection pollutes it."""
        victim, history, _, _, result = failure

        def run_trial(subset: list[str]) -> bool:
            sandbox = self._get_sandbox(history, {*subset, victim.file})
            try:
                return sandbox.run_trial([victim], self._timeouts)
            finally:
                sandbox.close()  # so that a repetition imports again

        if self._get_sandbox(history, {victim.file}).run_trial([victim], self._timeouts):
            return
        result.verdict, result.note = "unknown", "it passes when only its own file is collected"
        others = [file for file in files if file != victim.file]
        _, polluters = classify_failure(others, run_trial, lambda: 1)
        result.verdict, result.note = "order-dependent" if polluters else "flaky", ""
        if not polluters:
            return
        rootdir = os.path.realpath(self._config.rootpath)
        names = {file: os.path.relpath(os.path.realpath(file), rootdir) for file in polluters}
        result.polluters = [Polluter(name, ["was imported"]) for name in names.values()]
        deselected = [f"--deselect={name}::" for name in names.values()]
        ids = [names.get(file, victim.nodeid) for file in files if file in (*names, victim.file)]
        result.command = self._format_command(victim, ids, deselected)

    def _format_command(self, victim: Test, ids: list[str], options: Sequence[str] = ()) -> str:
        ids = ids if victim.nodeid in ids else [*ids, victim.nodeid]
        arguments = [*options, *map(self._make_relative_to_cwd, ids)]
        provider = victim.provider if self._workers.jobs.is_whole_run else None
        return format_command(self._config, provider, arguments, is_parallel=self._is_parallel)

    def _make_relative_to_cwd(self, nodeid: str) -> str:
        file, *rest = nodeid.partition("::")
        path = os.path.relpath(self._config.rootpath / file, self._config.invocation_params.dir)
        return "".join([path, *rest])

    def _get_sandbox(self, history: WorkerHistory, files: set[str] | None) -> TrialSandbox:
        if self._sandbox and self._history is history and self._sandbox.files == files:
            return self._sandbox
        self._close_sandbox()
        self._history, self._timeouts = history, _compute_timeouts(history)
        self._sandbox = TrialSandbox(self._sandboxes, self._workers, history, files, self._on_wait)
        return self._sandbox

    def _close_sandbox(self) -> None:
        sandbox, self._sandbox = self._sandbox, None
        if sandbox and self._history:
            sandbox.close()
            provider = self._history.sandbox_key.provider
            self._costs[provider] = self._costs.get(provider, 0) + sandbox.cost

    def _get_repeat_count(self) -> int:
        count = int(_REPEAT_SECONDS / max(self._trial_seconds, 0.001))
        return max(_MIN_REPEAT_COUNT, min(_MAX_REPEAT_COUNT, count))

    def _on_wait(self) -> None:
        if (now := monotonic()) > self._deadline:
            raise _TimeLimitError
        if now > self._next_progress_time:
            self._next_progress_time = now + _PROGRESS_INTERVAL_SECONDS
            self._print_progress(self._progress)

    def _print_progress(self, text: str) -> None:
        if self._config.pluginmanager.has_plugin("terminalreporter"):
            writer = self._config.get_terminal_writer()
            line_break = "\n" * bool(writer.width_of_current_line)
            writer.write(f"{line_break}sandbox: bisecting {escape_unprintable(text)}", flush=True)


def _list_failures(history: WorkerHistory) -> Iterator[_Failure]:
    is_narrow, start = history.sandbox_key.scope != "session", 0
    obstacle = _find_replay_obstacle(history.sandbox_key)
    for index, ending in enumerate(history.endings):
        test, event = ending.test, ending.event
        if not isinstance(event, TestDone) or event.failures > 0:
            result = Bisection(test.nodeid, "not replayed" if obstacle else "unknown", obstacle)
            yield _Failure(test, history, start, index, result)
        if is_narrow and not (isinstance(event, TestDone) and test.next_test):
            start = index + 1  # the sandbox was reset here


def _find_replay_obstacle(sandbox_key: SandboxKey) -> str:
    policy = sandbox_key.policy
    permissions = {
        "write": policy.write,
        "network": policy.network or policy.hosts,
        "host_ports": policy.host_ports,
    }
    if names := [f"`{name}`" for name, value in permissions.items() if value]:
        return f"it has {' and '.join(names)}, whose effects cannot be undone"
    return (
        ""
        if sandbox_key.traits.confines
        else f"{sandbox_key.provider} does not confine its effects"
    )


def _compute_timeouts(history: WorkerHistory) -> dict[Test, float]:
    """Return the timeout of each test in a trial, where it may hang without its predecessors.

    The default allows for the slowest fixture setups, which those predecessors may have run.
    """
    setup_seconds = sum(heapq.nlargest(5, (ending.seconds for ending in history.endings)))
    return {
        ending.test: ending.test.route.requirements.timeout
        or _MIN_TEST_TIMEOUT_SECONDS + 3 * (ending.seconds + setup_seconds)
        for ending in history.endings
    }
