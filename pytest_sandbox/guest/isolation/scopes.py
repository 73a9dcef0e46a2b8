"""scope="module" and "function": each unit of tests starts from a clean state.

A unit runs in a fork of the worker after collection, and its changes are then removed. If that
cannot restore everything, the worker sends `ResetFailed` and the host starts a new sandbox.
"""

import json
import os
import signal
import traceback
from collections.abc import Generator, Iterator
from contextlib import AbstractContextManager
from typing import Any, Protocol

import pytest

from pytest_sandbox.compat import plugins, pytest_private
from pytest_sandbox.guest import postmortem
from pytest_sandbox.guest.channel import Channel
from pytest_sandbox.guest.encoding import serialize_report
from pytest_sandbox.guest.isolation import fork_exit
from pytest_sandbox.guest.isolation.fork_safety import BASELINE, ProcessBaseline
from pytest_sandbox.guest.isolation.forks import Fork, ForkPool, Pipe
from pytest_sandbox.guest.isolation.reset import Checkpoint
from pytest_sandbox.guest.monitor import client
from pytest_sandbox.guest.status import EXIT, IDLE, Status
from pytest_sandbox.protocol.to_guest import Assignment, ResetPlan
from pytest_sandbox.protocol.to_host import Abandoned, ResetFailed


class TestRunner(Protocol):
    """The parts of the worker's test loop that are used here."""

    config: pytest.Config
    session: pytest.Session
    channel: Channel
    status: Status
    files: list[int]
    stats: dict[str, list[Any]]

    def run_test(self, index: int, next_index: int, timeout: float) -> None: ...
    def tear_down_for(self, item: pytest.Item | None) -> None: ...
    def report_exits(self) -> AbstractContextManager[None]: ...


class Scopes:
    """Runs the host's test assignments, one scope unit at a time."""

    def __init__(self, worker: TestRunner, plan: ResetPlan) -> None:
        self._worker = worker
        self._plan = plan
        self._fork: Fork | None = None
        self._forks = ForkPool(self._serve_assignments)

    def run(self, assignments: Iterator[Assignment]) -> None:
        worker = self._worker
        baseline = worker.config.stash.get(BASELINE, None)
        blocker = baseline and self._find_fork_blocker(baseline)
        if not baseline or blocker:
            for index, next_index, timeout in assignments:
                worker.run_test(index, next_index, timeout)
                if next_index < 0:
                    worker.channel.send(ResetFailed(blocker or None))
                    return
            worker.tear_down_for(None)
            return
        self._shares_stats = self._has_conftest_summary()
        # Forks cannot be waited for while SIGCHLD is ignored. Each fork restores the handler.
        self._sigchld_handler = signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        worker.config.pluginmanager.register(self)
        for item in worker.session.items:
            _ = item.location  # computing it reads the source, so cache it before forking
        self._exit = fork_exit.ForkExit()
        self._checkpoint = Checkpoint(self._plan, baseline)
        try:
            for index, next_index, timeout in assignments:
                alive = self._run_in_fork(index, next_index, timeout)
                if (next_index < 0 or not alive) and (error := self._end_unit(index)):
                    worker.channel.send(ResetFailed(error))
                    return
        except KeyboardInterrupt:  # the fork received it too, and is tearing down
            self._end_fork()
            raise
        else:
            self._end_fork()
        finally:
            self._forks.close()

    def _find_fork_blocker(self, baseline: ProcessBaseline) -> str | None:
        if plugin := plugins.find_stateful_plugin(self._worker.session):
            return f"{plugin} has a pytest_sessionfinish"
        return baseline.find_fork_blocker(self._worker.config)

    def _has_conftest_summary(self) -> bool:
        config = self._worker.config
        plugins = pytest_private.list_implementers(config, "pytest_terminal_summary", builtin=False)
        return any(pytest_private.is_conftest(config, plugin) for plugin in plugins)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_teardown(self, nextitem: pytest.Item | None) -> Generator[None]:
        yield
        if nextitem is None:
            pytest_private.report_unraisable_garbage(self._worker.config)

    def _get_progress(self, stop: str = "") -> tuple[object, ...]:
        """Return the session state that the parent needs after each of the fork's tests."""
        worker, config = self._worker, self._worker.config
        session = worker.session
        stats = {}
        if self._shares_stats:
            stats = {
                name: [serialize_report(config, report) for report in reports]
                for name, reports in worker.stats.items()
            }
            worker.stats.clear()
        properties = pytest_private.get_junit_suite_properties(config)
        payload = (stats or properties) and json.dumps(
            [stats, properties], default=str, skipkeys=True
        )
        stops = (
            reason and str(reason) for reason in (session.shouldfail, session.shouldstop or stop)
        )
        return session.testsfailed, *stops, payload

    def _merge_progress(self, payload: str) -> None:
        config = self._worker.config
        stats, properties = json.loads(payload)
        for name, reports in stats.items():
            decoded = (
                config.hook.pytest_report_from_serializable(config=config, data=data)
                for data in reports
            )
            self._worker.stats.setdefault(name, []).extend(decoded)
        pytest_private.add_junit_suite_properties(config, properties)

    def _run_in_fork(self, index: int, next_index: int, timeout: float) -> bool:
        session = self._worker.session
        assignment = index, next_index, timeout, session.testsfailed
        try:
            if self._fork:
                self._fork.send(assignment)
            else:
                self._fork = self._forks.start(assignment)
            session.testsfailed, session.shouldfail, session.shouldstop, payload = (
                self._fork.receive_reply()
            )
        except (EOFError, ConnectionError):
            return False
        if payload:
            self._merge_progress(payload)
        return True

    def _serve_assignments(self, parent: Pipe, assignment: tuple[int, int, float, int]) -> None:
        worker, session = self._worker, self._worker.session
        worker.channel.claim_ownership()
        client.connection.adopt_fork()
        self._exit.clear_inherited_handlers()
        if self._shares_stats:
            worker.stats.clear()
        signal.signal(signal.SIGCHLD, self._sigchld_handler)
        try:
            with worker.report_exits():
                while True:
                    index, next_index, timeout, session.testsfailed = assignment
                    worker.run_test(index, next_index, timeout)
                    parent.send(self._get_progress())
                    if next_index < 0:
                        break
                    assignment = parent.receive_value()
        except EOFError:
            worker.tear_down_for(None)
        except (KeyboardInterrupt, pytest.exit.Exception, pytest.UsageError):
            pytest_private.tear_down_all(session)
            worker.status.enter_phase(IDLE)
            parent.send(self._get_progress("the run was stopped"))
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        worker.status.enter_phase(EXIT)
        if abandoned := self._exit.run_exit_handlers():
            worker.channel.send(Abandoned(abandoned, fork_exit.TIMEOUT_SECONDS))
        self._exit.finalize_objects()
        worker.status.enter_phase(IDLE)

    def _end_fork(self) -> None:
        if not self._fork:
            return
        fork, self._fork = self._fork, None
        worker, status = self._worker, self._forks.end_fork(fork)
        if status or worker.status.read()[0] != IDLE:
            exited = postmortem.describe_exit(status, worker.status, worker.files)
            exited.is_fork = True
            worker.channel.send(exited)
            worker.status.enter_phase(IDLE)
            worker.session.testsfailed += 1
            if 0 < (worker.config.option.maxfail or 0) <= worker.session.testsfailed:
                worker.session.shouldfail = "too many failures"

    def _end_unit(self, test_index: int) -> str | None:
        """Reset the sandbox. Return the reason if that fails."""
        self._end_fork()
        return self._checkpoint.restore(self._forks.idle_pids, test_index).error
