"""Serializes pytest's reports and warnings."""

import linecache
import warnings
from typing import Any

import pytest

from pytest_sandbox.guest.channel import as_text
from pytest_sandbox.protocol.to_host import WarningData

#: The maximum characters of captured output per report. Longer output loses its middle.
MAX_OUTPUT = 64 << 20


_FIELDS = len(vars(pytest.TestReport("", ("", 0, ""), {}, "passed", None, "call")))


def is_bare_pass(report: pytest.TestReport, *, with_output: bool) -> bool:
    return (
        report.outcome == "passed"
        and type(report) is pytest.TestReport
        and len(vars(report)) == _FIELDS
        and not (report.user_properties or report.longrepr or (with_output and report.sections))
    )


def serialize_report(
    config: pytest.Config, report: pytest.TestReport | pytest.CollectReport, skip_count: int = 0
) -> Any:
    """Serialize `report`, omitting its first `skip_count` sections."""
    data = config.hook.pytest_report_to_serializable(config=config, report=report)
    if properties := data.get("user_properties"):
        data["user_properties"] = [(name, _as_json_or_text(value)) for name, value in properties]
    if sections := data["sections"]:
        share = MAX_OUTPUT // len(sections)
        data["sections"] = [
            (title, _truncate_middle(text, share)) for title, text in sections[skip_count:]
        ]
    return data


def serialize_warning(warning: warnings.WarningMessage, when: str, nodeid: str) -> WarningData:
    line = warning.line or linecache.getline(warning.filename, warning.lineno)
    category, text = warning.category.__name__, as_text(warning.message)
    return WarningData(category, text, warning.filename, warning.lineno or 0, line, when, nodeid)


def _as_json_or_text(value: object) -> object:
    """Return `value` if JSON preserves `str(value)`, which JUnit prints, or else that string."""
    try:
        return value if _is_json_safe(value) else as_text(value)
    except RecursionError:
        return as_text(value)


def _is_json_safe(value: object) -> bool:
    if type(value) is list:
        return all(map(_is_json_safe, value))
    if type(value) is dict:
        return all(type(key) is str and _is_json_safe(item) for key, item in value.items())
    return value is None or type(value) in (str, int, float, bool)


def _truncate_middle(text: str, limit: int) -> str:
    if len(text) > limit // 6 and not (text.isascii() and text.replace("\n", "").isprintable()):
        limit //= 6  # JSON may spend six bytes on each character
    if len(text) <= limit:
        return text
    gap = f"\n[pytest-sandbox left out {len(text) - limit:,} characters]\n"
    return text[: limit // 2] + gap + text[-limit // 2 :]
