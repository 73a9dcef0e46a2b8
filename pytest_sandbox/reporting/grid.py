"""Converts a record to sorted rows, and formats the text that all report formats share."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from pytest_sandbox.reporting.record import FAILURES, SHORT_HASH, Column, Record, Result
from pytest_sandbox.text import escape_unprintable

#: The cell of a test that a complete column was not meant to run.
ABSENT = "-"
_NOT_PLAIN = re.compile(r"[^ -~]")


class GridRow(NamedTuple):
    """One test, with its result in each column."""

    test: str
    cells: list[str]
    differs: bool
    fails: bool

    @property
    def is_notable(self) -> bool:
        return self.differs or self.fails


def build_rows(record: Record) -> list[GridRow]:
    """Return the rows: differing outcomes first, and failures first within each group."""
    rows = []
    for test in {test: None for column in record.columns for test in column.results}:
        cells = [_get_cell(column, test) for column in record.columns]
        outcomes = set(cells) - {ABSENT, "not run", "missing"}
        rows.append(GridRow(test, cells, len(outcomes) > 1, not outcomes.isdisjoint(FAILURES)))
    return sorted(rows, key=lambda row: (not row.differs, not row.fails))


def select_notable(table: list[GridRow], limit: int) -> list[GridRow]:
    """Return up to `limit` notable rows in table order, dropping failures last."""
    candidates = [row for row in table if row.is_notable]
    selected = {row.test for row in sorted(candidates, key=lambda row: not row.fails)[:limit]}
    return [row for row in candidates if row.test in selected]


def _get_cell(column: Column, test: str) -> str:
    if result := column.results.get(test):
        return result.outcome
    return {"complete": ABSENT, "missing": "missing"}.get(column.state, "not run")


def list_explanations(record: Record, row: GridRow) -> list[tuple[str, Result]]:
    """Return each distinct failure or skip reason in `row`, with the names of its columns."""
    groups: dict[tuple[str, str], tuple[list[str], Result]] = {}
    for column in record.columns:
        if (result := column.results.get(row.test)) and result.text:
            groups.setdefault((result.outcome, result.text), ([], result))[0].append(column.name)
    return [(", ".join(names), result) for names, result in groups.values()]


def format_headline(record: Record, table: list[GridRow]) -> str:
    differing = sum(row.differs for row in table)
    failing = sum(row.fails and not row.differs for row in table)
    text = f"{len(table):,} test{'s' * (len(table) != 1)}: {differing:,} with different outcomes"
    text += f", {failing:,} failing wherever run" if failing else ""
    skipped, jobs = sum(column.state == "skipped" for column in record.columns), len(record.columns)
    return f"{text}; {skipped} of {jobs} job{'s' * (jobs > 1)} skipped" if skipped else text


def format_counts(column: Column) -> list[str]:
    return [f"{count:,} {outcome}" for outcome, count in column.count_outcomes().items()]


def format_totals(column: Column) -> str:
    state = "" if column.state == "complete" else f"{column.state}: {column.note}"
    return "; ".join(filter(None, (", ".join(format_counts(column)), state))) or "no tests"


def format_provenance(column: Column) -> dict[str, str]:
    """Map labels to what `column` tested. Unknown values are empty."""
    profiles = (
        name if count == len(column.results) else f"{name} ({count:,} of {len(column.results):,})"
        for name, count in column.simulated.items()
    )
    return {
        "Python": " and ".join(column.pythons),
        "Simulates": ", ".join(profiles),
        "Commit": column.commit[:SHORT_HASH],
        "Started (UTC)": re.sub(r"T(\d\d:\d\d):\d\dZ$", r" \1", column.started),
        "Took": f"{column.seconds:,.1f} s" if column.seconds else "",
    }


def format_startup(column: Column) -> str:
    return f"{column.startup_seconds:.2f} s" if column.sandboxes else ""


def format_cost(column: Column) -> str:
    return f"${column.cost:.4f}" if column.cost else ""


def iter_routing_notes(column: Column) -> Iterator[str]:
    yield from {result.reason: None for result in column.results.values() if result.reason}
    yield from column.remarks


def escape_controls(text: str, *, keep: str = "") -> str:
    """Escape control characters, lone surrogates and bidi marks, except those in `keep`."""
    return _NOT_PLAIN.sub(
        lambda match: match[0] if match[0] in keep else escape_unprintable(match[0]), text
    )


def truncate_middle(text: str, limit: int) -> str:
    """Keep the start and end of `text`, since a traceback's message is at its end."""
    if len(text) <= limit:
        return text
    half = limit // 2
    return f"{text[:half]} [{len(text) - 2 * half:,} characters left out] {text[-half:]}"
