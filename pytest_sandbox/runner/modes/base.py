"""The base class of whole runs and marked runs."""

import argparse
import contextlib
import io
import os
import sys
from collections.abc import Generator, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import pytest

from pytest_sandbox.compat import debuggers, known, pytest_private, split, xdist
from pytest_sandbox.protocol.to_guest import PluginPlan
from pytest_sandbox.protocol.to_host import Output
from pytest_sandbox.reporting.denial_summary import format_denial_summary
from pytest_sandbox.reporting.denials import Denial
from pytest_sandbox.reporting.run_summary import SandboxRecord
from pytest_sandbox.reporting.side_effects.bisection import format_bisections
from pytest_sandbox.reporting.side_effects.formatting import format_side_effects
from pytest_sandbox.reporting.summary import format_errors, format_summary
from pytest_sandbox.routing.routes import Route
from pytest_sandbox.runner import console
from pytest_sandbox.runner.controller import Controller
from pytest_sandbox.runner.model import Test, TestState
from pytest_sandbox.runner.modes import debugging, durations, host_plugins
from pytest_sandbox.runner.node.factory import WorkerFactory
from pytest_sandbox.runner.node.loop import EventLoop
from pytest_sandbox.runner.node.transfer import record_write_back
from pytest_sandbox.runner.results.events import NotRun
from pytest_sandbox.runner.results.replay import Replay
from pytest_sandbox.runner.results.summaries import Summaries
from pytest_sandbox.runner.sandboxes.manager import SandboxManager
from pytest_sandbox.runner.scheduler.base import Scheduler
from pytest_sandbox.runner.scheduler.serial import SerialScheduler
from pytest_sandbox.text import escape_unprintable

_NO_FAILURE = (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED)


class Run:
    """The pytest plugin that constructs the runner and manages a run's sandboxes."""

    def __init__(
        self,
        config: pytest.Config,
        flags: argparse.Namespace,
        sandboxes: SandboxManager,
        *,
        is_whole_run: bool,
        workers: int,
        run_ahead: bool,
    ) -> None:
        self.config = config
        self.sandboxes = sandboxes
        sandboxes.workers = int(workers)
        self.settings = settings = sandboxes.settings
        self.is_matrix = len(settings.named) > 1
        self.is_plan: bool = settings.defaults.get("plan", False)
        self.is_parallel = workers > 1 or self.is_matrix
        #: True if each worker appears to its plugins and tests as one of several.
        self.is_distributed = (
            not is_whole_run or self.is_parallel or bool(xdist.get_requested_workers(flags))
        )
        plan = PluginPlan(
            on_host=split.list_installed(config),
            configured=host_plugins.get_configured_sides(config, settings),
            is_distributed=self.is_distributed,
            needs_outline=any(
                known.get_quirks(package).is_host_only for package in split.list_installed(config)
            ),
            workerinput=None,
            is_parallel=self.is_parallel
            or xdist.is_worker(config)
            or (is_whole_run and self.is_distributed),
        )
        self.workers = WorkerFactory(
            config, flags, sandboxes, is_whole_run=is_whole_run, workers=workers, plan=plan
        )
        mode = (
            xdist.get_dist_mode(flags)
            if self.is_parallel or (is_whole_run and self.is_distributed)
            else "load"
        )
        updates_snapshots = bool(self.workers.outputs.snapshots)
        if updates_snapshots and mode != "loadgroup":
            mode = "loadfile"  # a module's snapshots may share a file
        self.scheduler: Scheduler = SerialScheduler(
            run_ahead=run_ahead, all_write=updates_snapshots
        )
        has_durations = self.is_parallel and not getattr(flags, "cacheclear", False)
        self.durations = durations.read_durations(config) if has_durations else {}
        if self.is_parallel:
            from pytest_sandbox.runner.scheduler.load import LoadScheduler

            self.scheduler = LoadScheduler(workers, self.durations, mode)
        self.summaries = Summaries(config, is_whole_run=is_whole_run)
        loop = EventLoop(sandboxes, None if self.is_parallel else self._stop_capturing_input)
        self.controller = Controller(
            self.scheduler,
            sandboxes,
            self.workers,
            loop,
            self.summaries,
            in_threads=self.is_parallel,
        )
        self.results, self.run_summary = self.controller.results, self.controller.run_summary
        self._routes: dict[str, list[Route]] = {}
        #: Replays in progress. One that Ctrl-C interrupts resumes where it stopped.
        self._replays: dict[Test, Replay] = {}
        config.add_cleanup(sandboxes.close)
        config.add_cleanup(self.controller.close)
        if self.is_matrix or getattr(flags, "xmlpath", None) or settings.defaults.get("report"):
            from pytest_sandbox.runner.results.recorder import register_recorder

            register_recorder(config, settings, self.run_summary, self.scheduler.tests)

    def get_routes(self, arguments: Mapping[str, object], nodeid: str) -> list[Route]:
        """Return the routes for a marker's `arguments`, cached by value.

        Raises InvalidValueError.
        """
        key = repr(arguments)
        if key not in self._routes:
            self._routes[key] = self.sandboxes.build_routes(
                self.settings.get_requirements(arguments, nodeid)
            )
            if debuggers.is_attached():
                self._routes[key] = [*map(debugging.allow_debugger, self._routes[key])]
        return self._routes[key]

    def create_tests(
        self, index: int, nodeid: str, file: str, indices: str, routes: list[Route]
    ) -> list[Test]:
        tests = [Test(index, nodeid, file, indices, route) for route in routes]
        for test in tests if self.is_matrix else ():
            test.display_id = test.add_provider_suffix(nodeid)
        return tests

    def schedule_tests(self, session: pytest.Session, tests: list[Test]) -> None:
        """Add `tests` to the scheduler, and resolve the sandbox key of each."""
        self.workers.failures = lambda: session.testsfailed
        self.scheduler.add_tests(tests)
        while self.controller.run_pending():
            pass

    def refuse_options(self, flags: argparse.Namespace, *, is_whole_run: bool) -> None:
        may_write = bool(self.settings.defaults.get("write"))
        if refusals := [
            *known.iter_option_errors(
                flags,
                is_whole_run=is_whole_run,
                is_distributed=self.is_distributed,
                may_write=may_write,
            )
        ]:
            raise pytest.UsageError(*refusals)

    def get_host_sides(self) -> dict[str, known.Side]:
        return host_plugins.compute_host_sides(
            self.config, self.settings, is_distributed=self.is_distributed
        )

    def attach_reporters(self, session: pytest.Session) -> host_plugins.HostReporters:
        reporters = host_plugins.HostReporters(session, self.get_host_sides())
        self.config.pluginmanager.register(reporters)
        return reporters

    def get_hook_relay(self, test: Test | None) -> Any:
        return self.config.hook

    def replay_test(self, session: pytest.Session, test: Test) -> None:
        """Run `test` if it has not run yet, and report its events as they arrive."""
        if test not in self._replays:
            self._replays[test] = Replay(session, self.get_hook_relay(test), test)
        self.scheduler.awaited_test, replay, pending = (
            test,
            self._replays[test],
            self.results.pending,
        )
        is_over = False
        while not is_over:
            self.controller.run_until(lambda: test in pending)
            while event := self.results.pop_event(test):
                replay.replay_event(event)
            is_over = test.state is TestState.ENDED
        del self._replays[test]

    def replay_between_tests(self, session: pytest.Session, owner: Test | None = None) -> None:
        events = self.results.between_tests
        while events and events[0][0] not in self.results.pending:  # a test's own events come first
            last, event = events.popleft()
            Replay(
                session, self.get_hook_relay(owner or last), owner or last, is_reported=True
            ).replay_event(event)

    @contextlib.contextmanager
    def wrap_test_loop(self, session: pytest.Session) -> Iterator[None]:
        """Stop the sandboxes gracefully however the test loop exits."""
        try:
            yield
        except BaseException as error:
            is_ctrl_c = type(error) is KeyboardInterrupt
            if is_ctrl_c:
                self.workers.histories.clear()
            self.controller.stop(interrupted=is_ctrl_c)
            with contextlib.suppress(KeyboardInterrupt, pytest.exit.Exception, pytest.UsageError):
                self._replay_remaining(session, include_between_tests=not is_ctrl_c)
            raise
        self.controller.stop(interrupted=False)
        self._replay_remaining(session, include_between_tests=True)
        if self.durations and hasattr(self.config, "cache"):
            self.config.cache.set(durations.CACHE_KEY, self.durations)

    def bisect_failures(self) -> None:
        """With --sandbox-bisect, explain the failures. Call it after the sandboxes have ended."""
        if self.workers.histories:
            from pytest_sandbox.runner.bisection.bisector import Bisector

            bisector = Bisector(self.config, self.sandboxes, self.workers, self.is_parallel)
            self.workers.histories.clear()
            bisector.explain_failures(self.run_summary)

    def show_plan(self, on_host: list[str]) -> None:
        from pytest_sandbox.runner.modes.plan import format_plan

        self.controller.stop(interrupted=False)
        self.run_summary.sandboxes.clear()
        lines = list(format_plan(self.sandboxes, self.scheduler.tests, self.results, on_host))
        if reporter := self.config.pluginmanager.get_plugin("terminalreporter"):
            reporter.write_sep("=", "sandbox plan")
            for line in lines:
                reporter.write_line(line)

    @pytest.hookimpl(trylast=True)
    def pytest_keyboard_interrupt(self) -> None:
        if location := self.results.interrupted_at:
            pytest_private.set_interrupt_location(self.config, location.file, location.line)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        self.controller.stop(interrupted=False)
        self.bisect_failures()
        one_worker = self.controller.had_one_worker
        status = self.summaries.merge_exit_status(session.exitstatus, one_worker=one_worker)
        session.exitstatus = status or int(any(format_errors(self.run_summary.sandboxes)))
        if session.exitstatus and not status:
            pytest_private.append_failure_to_last_line(self.config, "changes not written back")
        self.config.add_cleanup(partial(self._commit_deferred_outputs, session))
        if self.run_summary.has_fatal_denial and session.exitstatus in _NO_FAILURE:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
            pytest_private.append_failure_to_last_line(self.config, "run failed by sandbox denials")

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> Generator[None]:
        terminal = _Tee(pytest_private.get_terminal_file(self.config))
        stdout = _Tee(sys.stdout, terminal.copy)
        with (
            pytest_private.redirect_terminal(self.config, terminal),
            contextlib.redirect_stdout(stdout),
        ):
            result = yield
        self.summaries.write(terminalreporter, terminal.copy.getvalue())
        is_partial = self.is_distributed or not self.controller.had_one_worker
        self.run_summary.notes += (
            *self.summaries.notes,
            *self.workers.outputs.iter_notes(is_partial),
        )
        for plugin in self.summaries.plugins if is_partial and not self.is_distributed else ():
            self.run_summary.notes.append(f"the summary of {plugin} holds only part of the run")
        has_several = self.is_parallel and len(self.run_summary.sandboxes) > 1
        if self.config.option.verbose > 0 and has_several:
            self.run_summary.notes += self.controller.forks.describe_start()
        excluded = self.sandboxes.excluded_providers.items()
        self.run_summary.notes += (f"{name} not used: {refusal}" for name, refusal in excluded)
        lines = list(format_summary(self.run_summary, verbose=self.config.option.verbose > 0))
        if len(lines) == 1 and not terminalreporter.no_summary:
            terminalreporter.write_line(f"sandbox: {lines[0]}")
        elif lines and not terminalreporter.no_summary:
            terminalreporter.write_sep("=", "sandbox summary")
            for line in lines:
                terminalreporter.write_line(line)
        self._print_write_back_errors(self.run_summary.sandboxes)
        audit = self.settings.defaults.get("audit", False)
        lines = list(format_side_effects(self.run_summary.list_side_effects(), audit=audit))
        if lines and not terminalreporter.no_summary:
            terminalreporter.write_sep("=", "sandbox side effects")
            for line in lines:
                terminalreporter.write_line(line)
        if any(record.bisections for record in self.run_summary.sandboxes):
            self._print_bisections(terminalreporter)
        if lines := self.format_denials():
            terminalreporter.write_sep("=", "sandbox denials")
            for line in lines:
                terminalreporter.write_line(line, red=line.startswith("ERROR"))
        return result

    def _print_bisections(self, reporter: pytest.TerminalReporter) -> None:
        from pytest_sandbox.runner.bisection.command import format_user_options

        titled = [
            (bisection.test + f" on {record.provider}" * self.is_matrix, bisection)
            for record in self.run_summary.sandboxes
            for bisection in record.bisections
        ]
        options = format_user_options(self.config, whole=self.workers.jobs.is_whole_run)
        reporter.write_sep("=", "sandbox bisect")
        for line in format_bisections(titled, options):
            reporter.write_line(line)

    def _commit_deferred_outputs(self, session: pytest.Session) -> None:
        """Runs after `pytest_unconfigure`, the last hook in which a plugin may write its report."""
        record = SandboxRecord("", "", 0, [])
        for write_back in self.workers.outputs.commit_deferred(self.sandboxes.journal):
            record_write_back(record, write_back, os.path.realpath(self.config.rootpath))
        self._print_write_back_errors([record])
        if record.unwritten and session.exitstatus in _NO_FAILURE:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def _print_write_back_errors(self, records: Sequence[SandboxRecord]) -> None:
        if reporter := self.config.pluginmanager.get_plugin("terminalreporter"):
            for line in format_errors(records):
                reporter.write_line(line, red=True)
            paths = (path for record in records for path in record.required_writes)
            denials = [Denial("write", path, "file", "failed") for path in paths]
            for line in self.workers.syntax.suggest_allow(denials):
                reporter.write_line(escape_unprintable(line))

    def format_denials(self) -> list[str]:
        audit = self.settings.defaults.get("audit", False)
        return list(
            format_denial_summary(
                self.run_summary.collect_denials(), self.workers.syntax, audit=audit
            )
        )

    def _stop_capturing_input(self) -> None:
        if capture := self.config.pluginmanager.get_plugin("capturemanager"):
            capture.suspend_global_capture(in_=True)

    def _replay_remaining(self, session: pytest.Session, *, include_between_tests: bool) -> None:
        """Report the tests that finished but were not yet replayed when the run stopped."""
        results = self.results
        for test in sorted(results.pending, key=lambda test: test.index):
            if test.state is TestState.ENDED and type(results.pending[test][0]) is not NotRun:
                self.replay_test(session, test)
                continue
            for event in results.pending.pop(test):
                if isinstance(event, Output):
                    console.show_output(event)
        if not include_between_tests:  # errors caused by Ctrl-C are not attributed to a test
            outputs = [entry for entry in results.between_tests if isinstance(entry[1], Output)]
            results.between_tests.clear()
            results.between_tests += outputs
        self.replay_between_tests(session)


class _Tee:
    """A text stream that keeps a copy of what is written to it."""

    def __init__(self, file: Any, copy: io.StringIO | None = None) -> None:
        self.copy = copy or io.StringIO()
        self._file = file

    def write(self, text: str) -> int:
        self.copy.write(text)
        return int(self._file.write(text))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)
