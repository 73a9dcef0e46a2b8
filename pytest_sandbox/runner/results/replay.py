"""Replays a sandbox's events through the host's reporting hooks."""

from typing import Any, Literal

import pytest

from pytest_sandbox.compat import pytest_private
from pytest_sandbox.protocol import to_host
from pytest_sandbox.protocol.to_host import Location, Phase
from pytest_sandbox.runner import console
from pytest_sandbox.runner.model import Test
from pytest_sandbox.runner.results.events import Crash, NotRun, Report, TestEvent, Warned

Outcome = Literal["passed", "failed", "skipped"]

# Add these attributes early to the class's key-sharing dict (PEP 412), halving a report's size.
_EXTRA_ATTRIBUTES: Any = dict.fromkeys(("sandbox_provider", "sandbox_test", "sandbox_reason"))
pytest.TestReport("", ("", 0, ""), {}, "passed", None, "call", **_EXTRA_ATTRIBUTES)


class InternalError(Exception):
    """pytest itself failed in a sandbox."""


class Replay:
    """Replays the events of `test` (or of no test), adding the reports that a crash omitted."""

    def __init__(
        self, session: pytest.Session, hook: Any, test: Test | None, *, is_reported: bool = False
    ) -> None:
        """`is_reported` is True for events that occurred after `test` was reported."""
        self._session = session
        self._hook = hook
        self._test = test
        self._nodeid = test.display_id if test else ""
        self._location: Location | None = None
        self._is_open = False
        self._is_reported = is_reported
        self._phases: dict[str, pytest.TestReport] = {}
        self._failed: list[pytest.TestReport] = []
        self._counted = 0
        self._initial_failures = session.testsfailed

    def replay_event(self, event: TestEvent) -> None:
        __tracebackhide__ = True
        match event:
            case Report():
                self._log_report(event)
            case to_host.LogStart():
                self._log_start(event.location)
            case to_host.LogFinish():
                self._log_finish()
            case to_host.TestDone():
                self._finish_test(event)
            case to_host.Output():
                console.show_output(event)
            case Warned():
                self._record_warning(event)
            case Crash():
                self._report_crash(event)
            case NotRun():
                self._report_not_run("skipped" if event.is_skipped else "failed", event.reason)
            case to_host.ExitCalled():
                pytest.exit(event.reason, event.status)
            case to_host.Interrupted():
                raise KeyboardInterrupt
            case to_host.UsageFailure():
                raise pytest.UsageError(*event.lines)
            case to_host.InternalFailure():
                raise InternalError(f"in the sandbox:\n{event.text}")

    def _log_start(self, location: Location) -> None:
        self._location, self._is_open = location, True
        self._phases.clear()
        self._hook.pytest_runtest_logstart(
            nodeid=self._nodeid, location=self._format_location(location)
        )

    def _log_finish(self) -> None:
        self._is_open = False
        self._hook.pytest_runtest_logfinish(
            nodeid=self._nodeid, location=self._format_location(self._get_location())
        )

    def _log_report(self, event: Report) -> None:
        session, test, report = self._session, self._test, event.report
        if test:
            report.location = self._format_location(report.location)
            if self._is_reported:
                report.nodeid = self._nodeid
            # As attributes, these reach xdist's controller and other plugins too.
            attributes = vars(report)
            attributes["sandbox_provider"] = test.provider
            attributes["sandbox_test"] = test.nodeid
            attributes["sandbox_reason"] = test.route.reason
        if type(report) is pytest.TestReport:
            self._phases[report.when] = report
        if event.status:
            vars(report)["sandbox_status"] = event.status
        if event.junit_attributes:
            pytest_private.set_junit_attributes(session.config, report, event.junit_attributes)
        if report.failed and not hasattr(report, "wasxfail"):
            self._failed.append(report)
            if event.is_uncounted and self._counted:
                session.testsfailed -= 1  # failed by its subtests, which are counted already
            else:
                self._counted += 1
        self._hook.pytest_runtest_logreport(report=report)

    def _finish_test(self, done: to_host.TestDone) -> None:
        session = self._session
        if done.failures < self._counted:
            # pytest-rerunfailures retracts the failed subtests of an attempt that it reruns.
            subtests = [report for report in self._failed if type(report) is not pytest.TestReport]
            for report in subtests[: self._counted - done.failures]:
                pytest_private.undo_failure(session, report)
        # A conftest in the sandbox may have counted more failures than there are reports of.
        session.testsfailed = max(session.testsfailed, self._initial_failures + done.failures)
        if not self._phases and not self._location:
            self._report_not_run(
                "failed", "a plugin in the sandbox ended this test without a report"
            )
        session.shouldfail = session.shouldfail or done.shouldfail or False
        session.shouldstop = session.shouldstop or done.shouldstop or False

    def _report_crash(self, crash: Crash) -> None:
        if not self._is_open and not self._is_reported:
            if "teardown" in self._phases:
                self._is_reported = True
            else:
                self._log_start(self._get_location())
        phase = self._get_crash_phase(crash)
        earlier = list(self._phases.values())[-1].sections if self._phases else []
        captured = {
            f"Captured stdout {phase}": crash.stdout,
            f"Captured stderr {phase}": crash.stderr,
        }
        sections = [*earlier, *((title, text) for title, text in captured.items() if text)]
        if phase != "setup" and not self._phases and not self._is_reported:
            self._emit_report("setup", "passed")
        self._emit_report(phase, "failed", crash.message, sections)
        if phase != "teardown":
            self._emit_report("teardown", "passed")
        if self._is_open:
            self._log_finish()

    def _get_crash_phase(self, crash: Crash) -> Phase:
        setup = self._phases.get("setup")
        if self._is_reported or "call" in self._phases or (setup and not setup.passed):
            return "teardown"
        if crash.activity == "teardown":
            return "teardown"
        return "call" if setup or crash.activity == "call" else "setup"

    def _report_not_run(self, outcome: Outcome, reason: Any) -> None:
        self._log_start(self._get_location())
        if outcome == "skipped" and isinstance(reason, str):
            file, line, _ = self._get_location()
            path = str(self._session.config.rootpath / file)
            reason = (path, None if line is None else line + 1, f"Skipped: {reason}")
        self._emit_report("setup", outcome, reason)
        self._emit_report("teardown", "passed")
        self._log_finish()

    def _emit_report(
        self, when: Phase, outcome: Outcome, reason: Any = None, sections: Any = ()
    ) -> None:
        report = pytest.TestReport(
            self._nodeid, self._get_location(), {}, outcome, reason, when, sections
        )
        self._log_report(Report(report))

    def _get_location(self) -> Location:
        file, _, name = (self._test.nodeid if self._test else "").partition("::")
        return self._location or (file, 0, name.replace("::", "."))

    def _format_location(self, location: Location) -> Location:
        test = self._test
        if not test or test.display_id is test.nodeid:
            return location
        return *location[:2], test.add_provider_suffix(location[2])

    def _record_warning(self, event: Warned) -> None:
        is_same_test = self._test and event.nodeid == self._test.nodeid
        arguments = {"warning_message": event.warning, "when": event.when, "location": None}
        arguments["nodeid"] = self._nodeid if is_same_test else event.nodeid
        self._hook.pytest_warning_recorded.call_historic(kwargs=arguments)
