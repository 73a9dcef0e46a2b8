"""Renders the grid for a terminal. Ids come last, so none is truncated or misaligned."""

import re
import sys
from collections.abc import Callable, Iterator

from pytest_sandbox.reporting import grid
from pytest_sandbox.reporting.denials import format_brief
from pytest_sandbox.reporting.grid import escape_controls
from pytest_sandbox.reporting.record import FAILURES, Record

ROW_LIMIT = 40
_COLOURS = {"passed": "green", "failed": "red", "error": "red", "missing": "red", grid.ABSENT: ""}


def print_grid(record: Record, *, show_all: bool = False) -> None:
    text, encoding = "\n".join(format_grid(record, show_all=show_all)), sys.stdout.encoding
    print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)


def _format_denials(record: Record, test: str) -> Iterator[str]:
    """Yield a line for each column of `record` in which a denial may have affected `test`."""
    parts = re.split(r"(::|/)", test)
    collectors = {f"collecting {''.join(parts[:end])}" for end in range(1, len(parts), 2)}
    for column in record.columns:
        denials = [
            denial
            for denial in column.denials
            if denial.effect != "allowed" and not {test, *collectors}.isdisjoint(denial.tests)
        ]
        if denials:
            yield f"    blocked on {column.name}: {format_brief(denials)}"


def format_grid(
    record: Record,
    *,
    show_all: bool = False,
    colorize: Callable[[str, str], str] = lambda text, colour: text,
) -> Iterator[str]:
    table = grid.build_rows(record)
    names = [escape_controls(column.name) for column in record.columns]
    widths = [max(len(name), len("skipped")) for name in names]
    visible_rows = table if show_all else grid.select_notable(table, ROW_LIMIT)
    if visible_rows:
        yield "  ".join([*map(str.ljust, names, widths), "test"])
    for row in visible_rows:
        cells = []
        for cell, width in zip(row.cells, widths, strict=True):
            text = (cell.upper() if cell in FAILURES else cell).ljust(width)
            cells.append(
                colorize(text, colour) if (colour := _COLOURS.get(cell, "yellow")) else text
            )
        yield "  ".join([*cells, escape_controls(row.test)])
        if row.differs:
            yield from map(escape_controls, _format_denials(record, row.test))
    if (hidden := sum(row.is_notable for row in table) - len(visible_rows)) > 0:
        yield f"and {hidden:,} more, which -v and the HTML report show"
    if visible_rows:
        yield ""
    for name, column in zip(names, record.columns, strict=True):
        details, provenance = [*column.sandboxes], grid.format_provenance(column)
        details += [f"Python {provenance['Python']}"] if column.pythons else []
        details += [f"simulating {provenance['Simulates']}"] if column.simulated else []
        details += [f"started in {grid.format_startup(column)}"] if column.sandboxes else []
        details += [f"about {grid.format_cost(column)}"] if column.cost else []
        line = "; ".join(filter(None, (grid.format_totals(column), ", ".join(details))))
        yield f"{name.ljust(max(map(len, names)))}  {escape_controls(line)}"
    yield grid.format_headline(record, table)
    yield from (
        colorize(f"warning: {escape_controls(warning)}", "yellow")
        for warning in record.list_warnings()
    )
