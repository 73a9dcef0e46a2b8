"""The run record: results by test and column.

It is the JSON report, and the source of the others.
"""

import json
import math
import os
from collections import Counter
from dataclasses import dataclass, field, fields, is_dataclass
from functools import cache
from typing import Any, Literal, get_args, get_origin, get_type_hints

from pytest_sandbox.errors import InvalidValueError
from pytest_sandbox.reporting.denials import Denial
from pytest_sandbox.reporting.side_effects.bisection import Bisection
from pytest_sandbox.reporting.side_effects.model import SideEffect
from pytest_sandbox.text import format_count

FORMAT = "pytest-sandbox-report"
FORMAT_VERSION = 1
SIZE_LIMIT = 256 << 20
SHORT_HASH = 8

#: In increasing precedence, for a test that has several reports.
Outcome = Literal["not run", "passed", "xpassed", "xfailed", "skipped", "error", "failed"]
OUTCOMES: tuple[Outcome, ...] = get_args(Outcome)
FAILURES = ("failed", "error")
#: Marks a field that early reports of this format version lack.
_ADDED = {"added": True}


@dataclass
class Result:
    """One test's outcome in one column."""

    outcome: Outcome
    #: The provider that ran the test, and the reason for selecting it.
    provider: str = ""
    reason: str = ""
    seconds: float = 0.0
    #: The failure or skip reason, as one line and in full.
    message: str = ""
    text: str = ""


@dataclass
class Column:
    """A provider in one run, or a job among merged ones."""

    name: str
    state: Literal["complete", "incomplete", "skipped", "missing"] = "complete"
    #: The reason for a state other than "complete".
    note: str = ""
    #: The sandboxes that were used, each as "provider (mechanism)".
    sandboxes: list[str] = field(default_factory=list)
    #: The startup time of the slowest sandbox.
    startup_seconds: float = 0.0
    #: The cost in US dollars.
    cost: float = 0.0
    #: The skipped providers, and the permissions granted.
    remarks: list[str] = field(default_factory=list)
    #: The result of each test, by test id.
    results: dict[str, Result] = field(default_factory=dict)
    #: The versions of Python that ran its tests.
    pythons: list[str] = field(default_factory=list, metadata=_ADDED)
    #: The project's HEAD when the run began.
    commit: str = field(default="", metadata=_ADDED)
    #: When the run began, such as "2026-01-31T09:30:00Z", and how long it took.
    started: str = field(default="", metadata=_ADDED)
    seconds: float = field(default=0.0, metadata=_ADDED)
    #: How many of its tests were to run under each simulated profile.
    simulated: dict[str, int] = field(default_factory=dict, metadata=_ADDED)
    #: The resources that its sandboxes blocked, and the permissions that its tests used.
    denials: list[Denial] = field(default_factory=list, metadata=_ADDED)
    #: The side effects of its tests.
    side_effects: list[SideEffect] = field(default_factory=list, metadata=_ADDED)
    #: What --sandbox-bisect found for each failure.
    bisections: list[Bisection] = field(default_factory=list, metadata=_ADDED)

    @property
    def is_broken(self) -> bool:
        return self.state in ("incomplete", "missing")

    def count_outcomes(self) -> dict[str, int]:
        counts = Counter(result.outcome for result in self.results.values())
        return {outcome: counts[outcome] for outcome in reversed(OUTCOMES) if counts[outcome]}


@dataclass
class Record:
    """The results of one run, or of several that were merged."""

    columns: list[Column]
    #: True if the columns ran the same tests. Otherwise they partition one run's tests.
    matrix: bool = False

    def describe_failure(self) -> str | None:
        """Return why CI should fail, or None."""
        outcomes = [
            (test, result.outcome) for c in self.columns for test, result in c.results.items()
        ]
        problems = [
            f"{column.name} is {column.state}" for column in self.columns if column.is_broken
        ]
        if failing := {test for test, outcome in outcomes if outcome in FAILURES}:
            problems.insert(0, f"{format_count(len(failing), 'test')} failed")
        if blocked := {
            denial.name: None for c in self.columns for denial in c.denials if denial.is_fatal
        }:
            problems.append(f"the sandbox blocked {', '.join(blocked)}")
        if not problems and all(outcome == "not run" for _, outcome in outcomes):
            return "no test ran"
        return ", ".join(problems) or None

    def list_warnings(self) -> list[str]:
        """Return a warning if the columns tested different commits."""
        names: dict[str, list[str]] = {}
        for column in self.columns:
            if column.commit:
                names.setdefault(column.commit, []).append(column.name)
        if len(names) < 2:
            return []
        descriptions = (
            f"{commit[:SHORT_HASH]} ({', '.join(columns)})" for commit, columns in names.items()
        )
        return [f"these reports are from different commits: {'; '.join(descriptions)}"]


def as_json(record: Record) -> str:
    header = {"format": FORMAT, "version": FORMAT_VERSION, "passed": not record.describe_failure()}
    return (
        json.dumps(header | {"warnings": record.list_warnings()} | vars(record), default=vars)
        + "\n"
    )


def load_record(path: str) -> Record:
    try:
        if os.path.getsize(path) > SIZE_LIMIT:
            raise ValueError(f"it is over the limit of {SIZE_LIMIT >> 20} MB")
        with open(path, "rb") as file:
            data = json.loads(file.read(SIZE_LIMIT))
        if not isinstance(data, dict) or data.get("format") != FORMAT:
            raise ValueError("pytest-sandbox did not write it")
        if (version := data.get("version")) != FORMAT_VERSION:
            raise ValueError(
                f"its format version is {version!r:.20}, and this release reads {FORMAT_VERSION}"
            )
        record: Record = _parse_value(Record, data, "the report")
        if not record.columns:
            raise ValueError("it has no columns")
        return record
    except (json.JSONDecodeError, UnicodeError, RecursionError) as error:
        problem = f"it is cut short, or is not JSON ({error})"
    except OSError as error:
        problem = error.strerror or str(error)
    except (ValueError, OverflowError) as error:
        problem = str(error)
    raise InvalidValueError(
        f"cannot read the report {path!r}: {problem}. "
        "Leave it out, or write it again with --sandbox-report=FILE.json."
    )


@cache
def _get_fields(kind: Any) -> list[tuple[str, Any, bool]]:
    """Return (name, type, is required) for each field of the dataclass `kind`."""
    types = get_type_hints(kind)
    return [(entry.name, types[entry.name], entry.metadata != _ADDED) for entry in fields(kind)]


def _parse_value(kind: Any, value: Any, name: str) -> Any:
    """Validate `value` and convert it to type `kind`, ignoring keys from later releases."""
    if kind is float:
        if type(value) in (int, float) and math.isfinite(value):
            return float(value)
    elif kind is type(value):
        return value
    elif is_dataclass(kind) and isinstance(kind, type) and type(value) is dict:
        expected = (
            (key, hint) for key, hint, required in _get_fields(kind) if required or key in value
        )
        return kind(**{key: _parse_value(hint, value.get(key), key) for key, hint in expected})
    elif get_origin(kind) is Literal and value in get_args(kind):
        return value
    elif get_origin(kind) is type(value):
        inner = get_args(kind)[-1]
        if type(value) is dict:
            return {key: _parse_value(inner, item, name) for key, item in value.items()}
        return [_parse_value(inner, item, name) for item in value]
    raise ValueError(f"{name} is missing or damaged")
