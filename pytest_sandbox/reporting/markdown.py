"""Renders the record as GitHub-flavoured Markdown, small enough for a job summary.

Text from a run appears only in code spans and fences, where markup, links and mentions are inert.
"""

import re
from collections.abc import Iterable, Iterator

from pytest_sandbox.reporting import denials, grid
from pytest_sandbox.reporting.record import FAILURES, Column, Record
from pytest_sandbox.reporting.side_effects import formatting
from pytest_sandbox.reporting.side_effects.bisection import format_details

#: GitHub drops a summary of over 1 MiB.
SIZE_LIMIT = 900_000
ROW_LIMIT = 100
_SPAN_LIMIT, _TEXT_LIMIT = 400, 4000


def as_markdown(record: Record) -> str:
    blocks, size = [], 0
    for block in _iter_blocks(record):
        if (size := size + len(block.encode()) + 1) > SIZE_LIMIT:
            blocks.append("\nThe rest is left out. The HTML report has it.")
            break
        blocks.append(block)
    return "\n".join(blocks) + "\n"


def _iter_blocks(record: Record) -> Iterator[str]:
    table, problem = grid.build_rows(record), record.describe_failure()
    yield f"## Sandbox report: {'failed' if problem else 'passed'}\n"
    yield f"{_format_code(problem)}\n" if problem else ""
    yield from (f"**Warning:** {_format_code(warning)}\n" for warning in record.list_warnings())
    yield f"{grid.format_headline(record, table)}.\n"
    if visible_rows := grid.select_notable(table, ROW_LIMIT):
        yield from _render_table(
            ["Test", *(_format_cell(column.name) for column in record.columns)],
            (
                [
                    _format_cell(row.test),
                    *(f"**{cell}**" if cell in FAILURES else cell for cell in row.cells),
                ]
                for row in visible_rows
            ),
        )
    if hidden := sum(row.is_notable for row in table) - len(visible_rows):
        yield f"And {hidden:,} more, which the HTML report has.\n"
    facts = [_format_details(column) for column in record.columns]
    labels = [label for label in facts[0] if any(values[label] for values in facts)]
    yield from _render_table(labels, ([values[label] for label in labels] for values in facts))
    rows = [[c.name, *denials.as_row(denial)] for c in record.columns for denial in c.denials]
    yield from _render_section("Denials", denials.HEADINGS, rows)
    rows = [[c.name, *formatting.format_row(e)] for c in record.columns for e in c.side_effects]
    yield from _render_section("Side effects", formatting.HEADINGS, rows)
    yield from _format_bisections(record)
    for row in visible_rows:
        for names, result in grid.list_explanations(record, row):
            text = grid.escape_controls(grid.truncate_middle(result.text, _TEXT_LIMIT), keep="\n\t")
            fence = _make_fence(text, min_length=3)
            yield f"### {_format_code(row.test)}: {result.outcome} on {_format_code(names)}\n"
            yield f"{fence}text\n{text}\n{fence}\n"


def _render_section(title: str, headings: Iterable[str], rows: list[list[str]]) -> Iterator[str]:
    """Yield a titled table of the first ROW_LIMIT `rows`. Each begins with its column's name."""
    if rows:
        yield f"### {title}\n"
        header = ["Where", *headings]
        yield from _render_table(header, ([*map(_format_cell, row)] for row in rows[:ROW_LIMIT]))
    if rows[ROW_LIMIT:]:
        yield f"And {len(rows) - ROW_LIMIT:,} more, which the HTML report has.\n"


def _format_bisections(record: Record) -> Iterator[str]:
    pairs = [(column, bisection) for column in record.columns for bisection in column.bisections]
    pairs.sort(key=lambda pair: not pair[1].polluters)
    if pairs:
        yield "### Bisection\n"
    for column, bisection in pairs[:ROW_LIMIT]:
        text = "\n".join(grid.escape_controls(line) for line in format_details(bisection))
        fence = _make_fence(text, min_length=3)
        yield (
            f"{_format_code(bisection.test)} on {_format_code(column.name)}\n\n"
            f"{fence}text\n{text}\n{fence}\n"
        )
    if pairs[ROW_LIMIT:]:
        yield f"And {len(pairs) - ROW_LIMIT:,} more, which the HTML report has.\n"


def _format_details(column: Column) -> dict[str, str]:
    texts = {
        "Where": column.name,
        "Result": grid.format_totals(column),
        **grid.format_provenance(column),
    }
    texts["Sandbox"] = ", ".join(column.sandboxes)
    return {label: _format_cell(text) for label, text in texts.items()} | {
        "Start-up": grid.format_startup(column),
        "Cost": grid.format_cost(column),
        "Why": "<br>".join(map(_format_cell, grid.iter_routing_notes(column))),
    }


def _render_table(header: list[str], body: Iterable[list[str]]) -> Iterator[str]:
    for cells in (header, ["---"] * len(header), *body):
        yield f"| {' | '.join(cells)} |"
    yield ""


def _format_cell(text: str) -> str:
    return _format_code(text).replace("|", r"\|")


def _format_code(text: str) -> str:
    text = grid.escape_controls(grid.truncate_middle(text, _SPAN_LIMIT))
    ticks, padding = _make_fence(text, min_length=1), " " * ("`" in text)
    return f"{ticks}{padding}{text}{padding}{ticks}" if text else ""


def _make_fence(text: str, *, min_length: int) -> str:
    return "`" * max([min_length, *(len(run) + 1 for run in re.findall("`+", text))])
