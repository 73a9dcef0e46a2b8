"""The test events that `Replay` consumes."""

import warnings
from typing import Any

import pytest

from pytest_sandbox.protocol import to_host
from pytest_sandbox.protocol.structs import Struct


class Report(Struct):
    """A decoded report. See `ReportData` for the other fields."""

    report: pytest.TestReport
    status: object = None
    junit_attributes: dict[str, str] | None = None
    is_uncounted: bool = False


class CollectorReport(Struct):
    """A decoded report of one collector, and the ids of its tests."""

    report: pytest.CollectReport
    tests: list[str]


class Warned(Struct):
    """A decoded warning."""

    warning: warnings.WarningMessage
    when: str
    nodeid: str


class Crash(Struct):
    """The test's process died, or its sandbox was lost."""

    activity: to_host.Activity
    message: str
    stdout: str = ""
    stderr: str = ""


class NotRun(Struct):
    """The outcome of a test that was never run."""

    #: Text, or the `longrepr` of a collector that was skipped.
    reason: Any
    is_skipped: bool = False


#: Replaying one of these events raises an exception that ends the run.
RunStop = to_host.ExitCalled | to_host.Interrupted | to_host.UsageFailure | to_host.InternalFailure
TestEvent = (
    to_host.LogStart | to_host.LogFinish | to_host.TestDone | to_host.Output | RunStop
    | Report | CollectorReport | Warned | Crash | NotRun
)  # fmt: skip
