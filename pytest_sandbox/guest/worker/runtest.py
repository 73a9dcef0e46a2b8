"""The worker's test loop: runs the tests that the host assigns, and streams their reports."""

import contextlib
import faulthandler
import os
import traceback
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterator
from functools import partial
from typing import Any

import pytest

from pytest_sandbox.clock import monotonic
from pytest_sandbox.compat import coverage_py, plugins, pytest_private
from pytest_sandbox.guest import postmortem
from pytest_sandbox.guest.channel import Channel, copy_to_private_fd
from pytest_sandbox.guest.encoding import is_bare_pass, serialize_report, serialize_warning
from pytest_sandbox.guest.monitor import client
from pytest_sandbox.guest.status import CALL, IDLE, SETUP, TEARDOWN, Status
from pytest_sandbox.guest.worker.collection import Collection
from pytest_sandbox.guest.worker.other_loops import refuse_other_loops
from pytest_sandbox.guest.worker.plugins import WorkerPlugins
from pytest_sandbox.protocol import to_host
from pytest_sandbox.protocol.to_guest import Assignment, EndSession, Job, RunTests, ToWorker

_getcwd, _fstat = os.getcwd, os.fstat


class Worker:
    """The plugin that replaces pytest's test loop."""

    session: pytest.Session

    def __init__(
        self,
        config: pytest.Config,
        job: Job,
        channel: Channel,
        status: Status,
        collection: Collection,
        worker_plugins: WorkerPlugins,
        files: list[int],
        on_collected: Callable[[Callable[[], None]], None],
    ) -> None:
        """`on_collected` calls its argument to report the collection. It may return in a fork."""
        self._on_collected = on_collected
        self.config = config
        self.channel = channel
        self.status = status
        #: Descriptors of the crash stack file, and of pytest's stdout and stderr capture files.
        self.files = files
        self._job = job
        self._collection = collection
        self._plugins = worker_plugins
        #: The primary's worker id. Its first fork takes that over, and reports the final warnings.
        self._primary_id = self._get_worker_id() if job.role == "primary" else None
        self._index = -1
        self._timeout = 0.0
        self._previous: pytest.Item | None = None
        self._expected: pytest.Item | None = None
        self._failures_seen = self._tests_run = 0
        self.stats: dict[str, list[Any]] = {}
        #: Returns True if a worker-only plugin gives a report a custom status.
        self._has_custom_status: Callable[[pytest.TestReport], bool] | None = None
        self._junit_cases: object = None
        self._may_abbreviate = self._has_only_passes = False
        self._host_reads_output = True
        #: The sections of the running test's last report. Each phase repeats the earlier phases'.
        self._sections: list[tuple[str, str]] = []
        #: The location and keywords last sent to the host.
        self._metadata: tuple[Any, Any] | None = None
        #: True if the terminal may show output between a test's start and its outcome.
        self._is_live = True
        self._standard_streams: dict[int, int] = {}
        self._save_coverage: Callable[[], object] = lambda: None

    @pytest.hookimpl(trylast=True)
    def pytest_configure(self, config: pytest.Config) -> None:
        if reporter := config.pluginmanager.get_plugin("terminalreporter"):
            self.stats = reporter.stats
        if config.getoption("capture", "no") != "fd":
            self._standard_streams = {fd: copy_to_private_fd(fd) for fd in range(3)}
        faulthandler.enable(self.files[0])
        faulthandler.register(postmortem.DUMP_SIGNAL, self.files[0], chain=True)

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        self.session = session

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> Generator[None, object, object]:
        with self.report_exits():
            try:
                return (yield)
            except (session.Failed, session.Interrupted):
                self._collection.send_collected(session, complete=False)
                raise

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        with self.report_exits():
            if self._job.role == "primary":
                refuse_other_loops(session, self)
            self._on_collected(partial(self._collection.send_collected, session, complete=True))
        self._save_coverage = coverage_py.get_save_function()
        self._plugins.suppress_duplicate_output()
        self._has_custom_status = self._plugins.make_status_predicate()
        self._junit_cases = getattr(
            pytest_private.get_junit_writer(self.config), "node_reporters", None
        )
        self._may_abbreviate = not pytest_private.list_implementers(
            self.config, "pytest_report_to_serializable", builtin=False
        )
        option = vars(self.config.option)
        self._is_live = bool(
            self._standard_streams or option.get("verbose", 0) > 0 or option.get("setupshow")
        )
        if self._job.role != "primary":
            session.testsfailed = 0
            session.testscollected = len(self._collection.items)
        collection_failed = bool(session.testsfailed)
        with self.report_exits():
            if self._job.reset is None:
                for assignment in self.iter_assignments():
                    self.run_test(*assignment)
                self.tear_down_for(None)
            elif self._job.is_replay:
                from pytest_sandbox.guest.isolation.trials import TrialLoop

                TrialLoop(self, self._job.reset).serve_trials()
            else:
                from pytest_sandbox.guest.isolation.scopes import Scopes

                Scopes(self, self._job.reset).run(self.iter_assignments())
        if collection_failed and not self.config.option.continue_on_collection_errors:
            raise session.Interrupted("errors during collection")  # for a conftest's exitstatus
        return True

    @pytest.hookimpl(wrapper=True)
    def pytest_sessionfinish(self) -> Generator[None]:
        if self._job.role != "primary" or self._tests_run < len(self._collection.items):
            plugins.on_partial_run(self.config)
        return (yield)

    def iter_assignments(self) -> Iterator[Assignment]:
        queue: deque[Assignment] = deque()
        session = self.session
        while True:
            while not queue or self.channel.has_input():
                message = self.channel.receive_message(ToWorker)
                assert isinstance(message, RunTests | EndSession)
                # --maxfail counts the failures of the whole run.
                if isinstance(message, EndSession) or not queue:
                    session.testsfailed = max(message.failures, session.testsfailed)
                    self._failures_seen = session.testsfailed
                if isinstance(message, EndSession):
                    return
                queue += message.assignments
                self._host_reads_output = message.reads_output
                client.connection.is_exact |= message.has_fail_on
            yield queue.popleft()
            if session.shouldfail or session.shouldstop:
                return

    def run_test(self, index: int, next_index: int, timeout: float) -> None:
        items, session = self._collection.items, self.session
        item = items[index]
        if self._expected is not item:
            self.tear_down_for(item)
        self._expected = items[next_index] if next_index >= 0 else None
        self._index = index
        self._has_only_passes, self._sections = self._may_abbreviate, []
        failures = self._failures_seen = session.testsfailed
        self._timeout = timeout
        try:
            self._begin_attempt()
            self.config.hook.pytest_runtest_protocol(item=item, nextitem=self._expected)
        finally:
            self.status.deadline = self._timeout = 0
        self._previous = item
        self._tests_run += 1
        self._save_coverage()
        self._restore_process_state()
        self.status.enter_phase(IDLE, index)
        self._collection.send_added_items(session)
        stops = str(session.shouldfail or ""), str(session.shouldstop or "")
        self.channel.send(to_host.TestDone(session.testsfailed - failures, *stops))

    def _begin_attempt(self) -> None:
        self.status.deadline = self._timeout and monotonic() + self._timeout
        self.status.enter_phase(SETUP, self._index)

    def tear_down_for(self, item: pytest.Item | None) -> None:
        """If `item` is not the predicted next test, tear down the fixtures that it does not use."""
        if self._previous and self._expected:
            self.status.enter_phase(TEARDOWN)
            if report := pytest_private.tear_down_for(self._previous, item):
                self.session.testsfailed += 1
                self.channel.send(to_host.LateReportData(serialize_report(self.config, report)))
            self.status.enter_phase(IDLE)
        self._expected = item

    def _restore_process_state(self) -> None:
        """Restore a deleted working directory and closed standard streams for later tests."""
        try:
            _getcwd()
        except OSError:
            with contextlib.suppress(OSError):
                os.chdir(self.config.invocation_params.dir)
        self._reopen_streams()

    def _reopen_streams(self) -> None:
        for fd, backup in self._standard_streams.items():
            try:
                _fstat(fd)
            except OSError:
                os.dup2(backup, fd)

    @contextlib.contextmanager
    def report_exits(self) -> Iterator[None]:
        try:
            yield
        except pytest.UsageError as error:
            self.channel.send(to_host.UsageFailure([str(argument) for argument in error.args]))
            raise
        except pytest.exit.Exception as error:
            status = None if error.returncode is None else int(error.returncode)
            self.channel.send(to_host.ExitCalled(str(error.msg), status))
            raise
        except KeyboardInterrupt as error:
            if not isinstance(error, self.session.Interrupted):
                frames = traceback.extract_tb(error.__traceback__)
                self.channel.send(to_host.Interrupted(frames[-1].filename, frames[-1].lineno or 0))
            raise

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_call(self) -> None:
        self.status.enter_phase(CALL, self._index)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_teardown(self) -> None:
        self.status.enter_phase(TEARDOWN, self._index)

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, request: pytest.FixtureRequest) -> Generator[None, Any, Any]:
        __tracebackhide__ = True
        previous = self.status.read()
        name = request.fixturename or ""
        self.status.enter_phase(previous[0], previous[1], name)
        try:
            return (yield)
        finally:
            self.status.enter_phase(*previous)
            # Added last, so it runs just before the fixture's own teardown.
            request.addfinalizer(partial(self._set_fixture_name, name))

    def _set_fixture_name(self, name: str) -> None:
        phase, index, _ = self.status.read()
        self.status.enter_phase(phase, index, name)

    def pytest_fixture_post_finalizer(self) -> None:
        self._set_fixture_name("")

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logstart(self, location: tuple[str, int | None, str]) -> None:
        self._begin_attempt()  # again, because a rerun starts here
        is_new_file = not self._metadata or self._metadata[0][0] != location[0]
        self._metadata = (location, None)
        deliver = self.channel.send if self._is_live or is_new_file else self.channel.queue_message
        deliver(to_host.LogStart(location))

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        has_custom_status = self._has_custom_status and self._has_custom_status(report)
        if (
            self._has_only_passes
            and is_bare_pass(report, with_output=self._host_reads_output)
            and not (self._junit_cases or has_custom_status)
        ):
            self._send_pass(report)
            return
        self._has_only_passes = False
        config = self.config
        # This hook also fails a test whose subtests failed, after the session has counted.
        status = config.hook.pytest_report_teststatus(report=report, config=config)
        self.stats.setdefault(status[0] if status else "", []).append(report)
        shared_count = len(self._sections) * (
            report.sections[: len(self._sections)] == self._sections
        )
        self._sections = [*report.sections]
        message = to_host.ReportData(
            serialize_report(config, report, shared_count), shared_section_count=shared_count
        )
        if has_custom_status and status:
            message.status = str(status[0]), str(status[1]), status[2]
        if not report.passed:
            message.is_uncounted = self.session.testsfailed == self._failures_seen
            self._failures_seen = self.session.testsfailed
        if report.when == "teardown":
            message.junit_attributes = pytest_private.pop_junit_attributes(config, report)
        if self._standard_streams:
            self._reopen_streams()
        self.channel.send(message)

    def _send_pass(self, report: pytest.TestReport) -> None:
        """Send `report` in compact form. Full serialization costs more than a fast test."""
        self.stats.setdefault("passed" if report.when == "call" else "", []).append(report)
        metadata = (report.location, report.keywords)
        changed: Any = None if metadata == self._metadata else metadata
        self._metadata = metadata
        # After a crash the host can infer that setup passed, but not that the call did.
        deliver = (
            self.channel.send
            if self._is_live or report.when == "call"
            else self.channel.queue_message
        )
        deliver(to_host.Passed(report.when, report.duration, report.start, report.stop, changed))

    def pytest_runtest_logfinish(self) -> None:
        self.channel.queue_message(to_host.LogFinish())

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self.stats.setdefault("error" if report.failed else "skipped", []).append(report)

    def pytest_deselected(self, items: list[pytest.Item]) -> None:
        self.stats.setdefault("deselected", []).extend(items)

    def pytest_warning_recorded(
        self, warning_message: warnings.WarningMessage, when: str, nodeid: str
    ) -> None:
        if when == "runtest" or self._get_worker_id() == self._primary_id:
            self.channel.queue_message(serialize_warning(warning_message, when, nodeid))

    def _get_worker_id(self) -> str:
        return str((self._job.plugins.workerinput or {}).get("workerid", ""))

    def pytest_internalerror(self, excrepr: object) -> bool:
        self.channel.send(to_host.InternalFailure(str(excrepr)))
        return True

    def pytest_enter_pdb(self) -> None:
        self.status.deadline = 0
        self.status.enter_phase(*self.status.read())
        self.channel.send(to_host.DebuggerEntered())
