"""Builds the run's record from its reports."""

import contextlib
import os
import platform
import sys
from collections import Counter
from collections.abc import Generator, Sequence

import pytest

from pytest_sandbox.clock import monotonic
from pytest_sandbox.compat import xdist
from pytest_sandbox.errors import SandboxError
from pytest_sandbox.reporting import files, grid
from pytest_sandbox.reporting.denials import merge_denials
from pytest_sandbox.reporting.provenance import get_commit, get_timestamp
from pytest_sandbox.reporting.record import FAILURES, Column, Record, Result
from pytest_sandbox.reporting.results import update_result
from pytest_sandbox.reporting.run_summary import RunSummary, SandboxRecord
from pytest_sandbox.reporting.side_effects.model import merge_side_effects
from pytest_sandbox.reporting.terminal import format_grid
from pytest_sandbox.routing.settings import HOST, Settings
from pytest_sandbox.runner.model import Test

_LAST_FAILED = "cache/lastfailed"
_RUN_NO_TEST = (
    *("cacheshow", "collectonly", "help", "markers", "version"),
    *("showfixtures", "show_fixtures_per_test"),
)
_UNMARKED = "not sent to a sandbox"


def register_recorder(
    config: pytest.Config, settings: Settings, run_summary: RunSummary, tests: Sequence["Test"]
) -> None:
    """Register plugins for a matrix, --sandbox-report and --junitxml. Collection fills `tests`."""
    flags = config.known_args_namespace
    paths = settings.defaults.get("report", ())
    files.check_paths(
        paths, "--sandbox-report" if flags.sandbox_report else "ini key sandbox_report"
    )
    if getattr(flags, "xmlpath", None):
        config.pluginmanager.register(JUnitLabels())
    runs_no_test = settings.defaults.get("plan") or any(map(vars(flags).get, _RUN_NO_TEST))
    if runs_no_test or xdist.is_worker(config) or not (paths or len(settings.named) > 1):
        return
    for path in paths:  # if this run is killed, a stale report must not remain
        with contextlib.suppress(OSError):
            if os.path.islink(path):
                os.truncate(path, 0)
            else:
                os.unlink(path)
    config.pluginmanager.register(Recorder(settings, run_summary, tests))


class JUnitLabels:
    """A plugin that names each test's sandbox in JUnit XML."""

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        label = ("sandbox_provider", getattr(report, "sandbox_provider", None))
        # Under xdist, a worker has added it already.
        if label[1] and label not in map(tuple, report.user_properties):
            report.user_properties = [*report.user_properties, label]


class Recorder:
    """A plugin that keeps the record, and writes the reports."""

    def __init__(
        self, settings: Settings, run_summary: RunSummary, tests: Sequence["Test"]
    ) -> None:
        self._paths: Sequence[str] = settings.defaults.get("report", ())
        self._is_matrix = len(settings.named) > 1
        self._named = () if settings.every_provider else settings.named
        self._commit = get_commit(settings.rootdir) if self._paths else ""
        self._started, self._start_time = get_timestamp(), monotonic()
        self._run_summary = run_summary
        self._tests = tests
        self._results: dict[tuple[str, str], Result] = {}
        self._collectors: list[pytest.CollectReport] = []
        self._has_deselected = False
        self._session: pytest.Session

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        self._session = session

    def pytest_deselected(self, items: Sequence[pytest.Item]) -> None:
        self._has_deselected |= bool(items)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._collectors.append(report)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        test = str(getattr(report, "sandbox_test", report.nodeid))
        provider = str(getattr(report, "sandbox_provider", HOST))
        blank = Result("not run", provider, str(getattr(report, "sandbox_reason", _UNMARKED)))
        update_result(self._results.setdefault((provider, test), blank), report)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> Generator[None]:
        result = yield
        if terminalreporter.no_summary:
            return result
        config = terminalreporter.config
        if self._is_matrix:
            markup = config.get_terminal_writer().markup
            terminalreporter.write_sep("=", "sandbox matrix")
            for line in format_grid(
                self._build_record(),
                show_all=config.get_verbosity() > 0,
                colorize=lambda text, colour: markup(text, **{colour: True}),
            ):
                terminalreporter.write_line(line)
        for path in self._paths:
            terminalreporter.write_line(f"sandbox report: {grid.escape_controls(path)}")
        return result

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None]:
        """Run outermost, so that the exit status is final and pytest has saved its cache."""
        result = yield
        record = self._build_record()
        if self._is_matrix and (cache := getattr(session.config, "cache", None)):
            self._save_failures(cache, record)
        try:
            files.write_reports(record, self._paths)
        except SandboxError as error:
            print(f"ERROR: {error}", file=sys.stderr)
            session.exitstatus = session.exitstatus or pytest.ExitCode.INTERNAL_ERROR
        return result

    def _save_failures(self, cache: pytest.Cache, record: Record) -> None:
        """Save failures under their collected ids, without the provider suffix, for --lf."""
        saved = cache.get(_LAST_FAILED, {})
        earlier = {
            test.nodeid for test in self._tests if test.display_id in saved or test.nodeid in saved
        }
        run_ids = {nodeid for test in self._tests for nodeid in (test.display_id, test.nodeid)}
        failed = {nodeid: True for nodeid in saved if nodeid not in run_ids}
        for row in grid.build_rows(record):
            if row.test in run_ids and (
                row.fails or (row.test in earlier and "not run" in row.cells)
            ):
                failed[row.test] = True
        if failed != saved:
            cache.set(_LAST_FAILED, failed)

    def _build_record(self) -> Record:
        columns = {name: Column(name) for name in self._named}
        for (provider, test), result in (self._list_selected() | self._results).items():
            columns.setdefault(provider, Column(provider)).results[test] = result
        columns = columns or {HOST: Column(HOST)}
        for report in self._collectors:
            # Tests are collected once, for all the providers of a matrix.
            for column in list(columns.values())[: None if self._is_matrix else 1]:
                result = Result("not run", column.name)
                update_result(
                    column.results.setdefault(report.nodeid or "(collection)", result), report
                )
        for column in columns.values():
            used = [entry for entry in self._run_summary.sandboxes if entry.provider == column.name]
            self._describe_sandboxes(column, used)
            self._describe_provenance(column, [entry for entry in used if entry.python])
        self._set_column_states(list(columns.values()))
        return Record(list(columns.values()), self._is_matrix)

    def _list_selected(self) -> dict[tuple[str, str], Result]:
        """Return a "not run" result for every selected test, in order, so that none is omitted."""
        selected = [(test.provider, test.nodeid, test.route.reason) for test in self._tests]
        sent = {nodeid for test in self._tests for nodeid in (test.nodeid, test.display_id)}
        items = getattr(self._session, "items", ())
        selected += [(HOST, item.nodeid, _UNMARKED) for item in items if item.nodeid not in sent]
        return {
            (provider, test): Result("not run", provider, reason)
            for provider, test, reason in selected
        }

    def _describe_sandboxes(self, column: Column, used: list[SandboxRecord]) -> None:
        column.sandboxes = list(
            {f"{sandbox.provider} ({sandbox.mechanism})": None for sandbox in used}
        )
        column.startup_seconds = round(
            max((sandbox.startup_seconds for sandbox in used), default=0.0), 4
        )
        column.denials = merge_denials(denial for sandbox in used for denial in sandbox.denials)
        column.side_effects = merge_side_effects(record.side_effects for record in used)
        column.bisections = [bisection for record in used for bisection in record.bisections]
        column.cost = sum(sandbox.cost for sandbox in used)
        skipped = {
            name: reason for record in used for name, reason in record.skipped_providers.items()
        }
        column.remarks = [f"passed over {name}: {reason}" for name, reason in skipped.items()]
        column.remarks += {f"opened {name}": None for record in used for name in record.permissions}
        gaps = (gap for record in used for gap in record.observation_gaps)
        column.remarks += {f"denials were not observed for {gap}": None for gap in gaps}

    def _describe_provenance(self, column: Column, used: list[SandboxRecord]) -> None:
        # Use the version of a collection-only sandbox if no sandbox ran a test.
        pythons = {sandbox.python for sandbox in used if sandbox.reasons} or {
            sandbox.python for sandbox in used
        }
        column.pythons = [platform.python_version()] if column.name == HOST else sorted(pythons)
        column.commit, column.started = self._commit, self._started
        column.seconds = round(monotonic() - self._start_time, 2)
        tests = [test for test in self._tests if test.provider == column.name != HOST]
        profiles = {
            test.nodeid: "+".join(test.route.requirements.policy.simulate) for test in tests
        }
        column.simulated = dict(Counter(filter(None, profiles.values())))

    def _set_column_states(self, columns: list[Column]) -> None:
        """Mark `columns` skipped or incomplete where test outcomes do not explain the status."""
        status = int(self._session.exitstatus)
        has_failures = any(
            outcome in FAILURES for column in columns for outcome in column.count_outcomes()
        )
        has_failures |= self._run_summary.has_fatal_denial
        is_explained = status == 0 or (status == pytest.ExitCode.TESTS_FAILED and has_failures)
        for column in columns:
            if status == pytest.ExitCode.NO_TESTS_COLLECTED and self._has_deselected:
                column.state, column.note = "skipped", "every test was deselected"
            elif not is_explained:
                column.state, column.note = "incomplete", f"pytest ended with exit status {status}"
            elif "not run" in column.count_outcomes():
                column.state, column.note = "incomplete", "the run stopped early"
