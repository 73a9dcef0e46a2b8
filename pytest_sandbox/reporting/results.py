"""Reduces pytest's reports to one result per test."""

import pytest

from pytest_sandbox.reporting.grid import truncate_middle
from pytest_sandbox.reporting.record import OUTCOMES, Outcome, Result

TEXT_LIMIT = 20_000
_MESSAGE_LIMIT = 300

Report = pytest.TestReport | pytest.CollectReport


def update_result(result: Result, report: Report) -> None:
    if report.outcome not in ("passed", "failed", "skipped"):  # another attempt will follow
        result.outcome, result.message, result.text = "not run", "", ""
        return
    is_subtest = hasattr(report, "context")
    if not is_subtest:
        result.seconds = round(result.seconds + getattr(report, "duration", 0), 4)
    elif not report.failed:
        return
    outcome = _get_outcome(report)
    message, text = _get_explanation(report)
    if OUTCOMES.index(outcome) > OUTCOMES.index(result.outcome):
        result.outcome = outcome
        result.message = truncate_middle(message.strip().partition("\n")[0], _MESSAGE_LIMIT)
    if text:
        result.text = truncate_middle(
            f"{result.text}\n\n{text}" if result.text else text, TEXT_LIMIT
        )


def _get_outcome(report: Report) -> Outcome:
    if report.failed:
        return "failed" if report.when == "call" else "error"
    if hasattr(report, "wasxfail"):
        return "xfailed" if report.skipped else "xpassed"
    if report.skipped:
        return "skipped"
    return "passed" if report.when == "call" else "not run"


def _get_explanation(report: Report) -> tuple[str, str]:
    if report.failed:
        text = report.longreprtext
        crash = getattr(report.longrepr, "reprcrash", None)
        sections = (
            f"\n\n--- {title} ---\n{content.rstrip()}" for title, content in report.sections
        )
        return str(crash.message) if crash else text, text + "".join(sections)
    reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else ""
    reason = str(getattr(report, "wasxfail", reason)).removeprefix("Skipped: ")
    return reason, reason
