"""Deserializes worker messages into pytest objects, without importing or calling any name."""

import warnings
from functools import cache
from typing import Any, get_args

import pytest

from pytest_sandbox.compat import pytest_private
from pytest_sandbox.protocol import to_host
from pytest_sandbox.runner.denials.tracker import DenialTracker
from pytest_sandbox.runner.model import Test
from pytest_sandbox.runner.node import warning_classes
from pytest_sandbox.runner.node.collection import WorkerCollection
from pytest_sandbox.runner.results.events import CollectorReport, Report, Warned

_PHASES = {phase: phase for phase in get_args(to_host.Phase)}
_PHASES["???"] = "call"  # pytest-forked's phase for a crashed test
_OUTCOME_LIMIT = 40
_COLOURS = ("black", "red", "green", "yellow", "blue", "purple", "cyan", "white")
_MARKUP = {*_COLOURS, *map(str.title, _COLOURS), "bold", "light", "blink", "invert"}


class Decoder:
    """Decodes one sandbox's messages. Call inside `framing.wrap_decode_errors`."""

    def __init__(
        self, config: pytest.Config, denials: DenialTracker, *, is_whole_run: bool
    ) -> None:
        self.host_has_conftests = not is_whole_run
        self._config = config
        self.denials = denials
        self._metadata: tuple[to_host.Location, dict[str, Any]] = ("", None, ""), {}
        #: The running test, and the id that its reports share.
        self._current: tuple[Test | None, Any] = None, None
        self._problems: list[pytest.CollectReport] = []
        self._sections: list[tuple[str, str]] = []

    def reset_worker_state(self) -> None:
        self._problems = []
        self.denials.begin_collection()

    def decode_report(self, message: to_host.Passed | to_host.ReportData, test: Test) -> Report:
        event = self._build_report(message, test)
        if self.denials.process_report(event.report, test):
            event.status = None  # the conftest's status described the original skip
        return event

    def _build_report(self, message: to_host.Passed | to_host.ReportData, test: Test) -> Report:
        if isinstance(message, to_host.Passed):
            self._metadata = message.metadata or self._metadata
            if self._current[0] is not test:
                self._current = test, pytest_private.parse_node_id(test.display_id)
            rest: Any = message.when, (), message.duration, message.start, message.stop
            return Report(
                pytest.TestReport(self._current[1], *self._metadata, "passed", None, *rest)
            )
        report = deserialize_report(self._config, message.report, test.display_id)
        report.sections[:0] = self._sections[: message.shared_section_count]
        self._sections = [*report.sections]
        status = message.status and (*message.status[:2], _sanitize_status_word(message.status[2]))
        return Report(report, status, message.junit_attributes, message.is_uncounted)

    def decode_collect_report(self, message: to_host.CollectReportData) -> CollectorReport:
        report = deserialize_report(self._config, message.report, None)
        if not report.passed:
            self._problems.append(report)
            self.denials.process_collect_report(report)
        return CollectorReport(report, message.tests)

    def decode_collection(
        self, message: to_host.Collected, *, is_primary: bool
    ) -> WorkerCollection:
        if is_primary != bool(message.selection):
            raise ValueError("only a primary worker may send a selection")
        self.denials.end_collection()
        return WorkerCollection(message, self._problems, self.denials)

    def decode_warning(self, data: to_host.WarningData) -> Warned:
        kind = warning_classes._get_class(data.category)
        warning = warnings.WarningMessage(
            kind(data.text), kind, data.filename, data.lineno, line=data.line
        )
        return Warned(warning, data.when, data.nodeid)


def deserialize_report(config: pytest.Config, data: dict[str, Any], nodeid: str | None) -> Any:
    """Return a TestReport with the host's `nodeid`, or a CollectReport if `nodeid` is None."""
    # Unknown keys become attributes, which must not replace a report's methods and properties.
    for name in _get_reserved_names().intersection(data):
        del data[name]
    data["nodeid"] = str(data["nodeid"]) if nodeid is None else nodeid
    if type(data["outcome"]) is not str or len(data["outcome"]) > _OUTCOME_LIMIT:
        raise ValueError("a report has no outcome")
    data["sections"] = [(str(title), str(text)) for title, text in data["sections"]]
    if type(longrepr := data["longrepr"]) is list:
        path, line, reason = longrepr
        data["longrepr"] = (str(path), line and int(line), str(reason))
    if nodeid is not None:
        path, line, title = data["location"]
        data["location"] = str(path), None if line is None else int(line), str(title)
        data["duration"] = float(data["duration"])
        data["when"] = _PHASES[data["when"]]
        data["user_properties"] = [(name, value) for name, value in data["user_properties"]]
    # pytest runs `in` tests for dict keys on longrepr, which would also match a string.
    text = data.pop("longrepr") if type(longrepr) is str else None
    data.setdefault("longrepr", None)
    report = config.hook.pytest_report_from_serializable(config=config, data=data)
    if not isinstance(report, pytest.CollectReport if nodeid is None else pytest.TestReport):
        raise TypeError("a report is of no known type")
    pytest_private.restore_subtest_arguments(report, data)
    if text is not None:
        report.longrepr = text
    elif type(longrepr) is dict:
        str(report.longrepr)  # if it cannot be rendered, raise now instead of in the summary
    return report


def _sanitize_status_word(word: Any) -> object:
    if type(word) is not list:
        return str(word)
    text, markup = word
    return str(text), {name: bool(on) for name, on in markup.items() if name in _MARKUP}


@cache
def _get_reserved_names() -> frozenset[str]:
    # `node` is where xdist keeps a live object.
    fields = {"nodeid", "location", "when"}
    return frozenset({*dir(pytest.TestReport), "node", "self", "_id"} - fields)
