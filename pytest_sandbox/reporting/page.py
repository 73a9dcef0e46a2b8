"""Renders the record as a self-contained HTML page. Only its search box needs a script."""

import base64
import hashlib
import html
from collections.abc import Iterable, Iterator
from importlib.resources import files

from pytest_sandbox.reporting import denials, grid
from pytest_sandbox.reporting.record import FAILURES, Column, Record

#: The minimum widths in pixels of a test id and an outcome cell in the wide layout.
_ID_WIDTH, _CELL_WIDTH = 360, 104


def as_html(record: Record) -> str:
    style, narrow, script = (
        files("pytest_sandbox.reporting").joinpath(name).read_text("utf-8")
        for name in ("page.css", "page_narrow.css", "page.js")
    )
    # The page opens unfiltered and may be long, so failures come first.
    table = sorted(grid.build_rows(record), key=lambda row: not row.fails)
    outcome = "failed" if record.describe_failure() else "passed"
    policy = (
        f"default-src 'none'; style-src {_compute_csp_hash(style)} {_compute_csp_hash(narrow)}; "
    )
    policy += f"script-src {_compute_csp_hash(script)}"
    names = "".join(f"<th scope=col>{_escape_text(column.name)}" for column in record.columns)
    rows = (_render_row(record, row, is_first=index == 0) for index, row in enumerate(table))
    return f"""<!doctype html>
<html lang=en>
<meta charset=utf-8>
<meta http-equiv=Content-Security-Policy content="{policy}">
<meta name=viewport content="width=device-width, initial-scale=1">
<title>Sandbox report: {outcome}</title>
<style>{style}</style>
<style media="(max-width: {_ID_WIDTH + _CELL_WIDTH * len(record.columns)}px)">{narrow}</style>
<h1>Sandbox report <span class={outcome}>{outcome}</span></h1>
<p>{grid.format_headline(record, table)}</p>
<ul>{"".join(_render_notices(record))}</ul>
<details id=columns><summary>Each column's Python, commit and sandbox</summary>
<section>{"".join(map(_render_column, record.columns))}</section>
</details>
{"".join(_render_sections(record))}
<main>
{"".join(_render_filters(table))}
<input type=search hidden autocomplete=off placeholder="Filter by test id" aria-label="Test id">
<table>
<thead><tr><th scope=col>Test{names}</thead>
<tbody id=facts>{"".join(_render_summary_rows(record))}
{"".join(rows)}
</table>
</main>
<script>{script}</script>
</html>
"""


def _render_notices(record: Record) -> Iterator[str]:
    """Yield why the run failed, and the warnings and column states that no row shows."""
    groups: dict[tuple[bool, str], list[str]] = {}
    for column in sorted(record.columns, key=lambda candidate: not candidate.is_broken):
        if column.state != "complete":
            description = f"{column.state}: {column.note}"
            groups.setdefault((column.is_broken, description), []).append(column.name)
    if problem := record.describe_failure():
        yield f"<li class=failed><b>{_escape_text(problem)}</b>"
    yield from (
        f"<li class=skipped><b>Warning:</b> {_escape_text(warning)}"
        for warning in record.list_warnings()
    )
    for (is_broken, description), names in groups.items():
        kind = "failed" if is_broken else "skipped"
        yield (
            f"<li class={kind}><b>{_escape_text(', '.join(names))}</b> {_escape_text(description)}"
        )


def _render_sections(record: Record) -> Iterator[str]:
    """Yield the collapsible sections for denials, side effects and bisections, unless empty."""
    denial_cards, bisections = [], []
    effects: dict[tuple[str, str], list[tuple[str, str]]] = {}
    for column in record.columns:
        where = ("Where", column.name)
        for title, *cells in map(denials.as_row, column.denials):
            facts = zip(denials.HEADINGS[1:], cells, strict=True)
            denial_cards.append(_render_card(title, [where, *facts]))
        for effect in column.side_effects:
            entry = effect.kind, effect.description
            effects.setdefault((effect.owner, column.name), [where]).append(entry)
        for bisection in column.bisections:
            details = ((label.capitalize(), text) for label, text in bisection.list_details())
            bisections.append((bisection, _render_card(bisection.test, [where, *details])))
    effect_cards = [_render_card(owner, entries) for (owner, _), entries in effects.items()]
    effect_count = sum(len(column.side_effects) for column in record.columns)
    bisections.sort(key=lambda pair: not pair[0].polluters)
    for title, count, cards in (
        ("Denials", len(denial_cards), denial_cards),
        ("Side effects", effect_count, effect_cards),
        ("Bisection", len(bisections), [card for _, card in bisections]),
    ):
        if cards:
            yield f"<details id={title.lower().replace(' ', '-')}>"
            yield f"<summary>{title} <small>{count:,}</small></summary>"
            yield f"<section>{''.join(cards)}</section></details>"


def _render_card(title: str, facts: Iterable[tuple[str, str]], lead_html: str = "") -> str:
    """Render `title`, then `lead_html`, then each (label, value) of `facts` that has a value."""
    terms = (f"<dt>{_escape_text(label)}<dd>{_escape_text(fact)}" for label, fact in facts if fact)
    return f"<article><h2>{_escape_text(title)}</h2>{lead_html}<dl>{''.join(terms)}</dl></article>"


def _render_filters(table: list[grid.GridRow]) -> Iterator[str]:
    counts = {
        "all": len(table),
        "failures": sum(row.fails for row in table),
        "differences": sum(row.differs for row in table),
    }
    for name, count in counts.items():
        # Without `autocomplete=off`, a browser may open the page with the last visit's filter.
        yield f"<input type=radio name=show autocomplete=off id={name}"
        yield f"{' checked' * (name == 'all')}>"
        yield f"<label for={name}>{name.title()} <small>{count:,}</small></label>"


def _render_summary_rows(record: Record) -> Iterator[str]:
    yield "<tr><th scope=row>Result"
    yield from (
        f"<td>{'<br>'.join(grid.format_counts(column)) or column.state}"
        for column in record.columns
    )
    facts = [grid.format_provenance(column) for column in record.columns]
    for label in facts[0]:
        if any(values[label] for values in facts):
            yield f"<tr><th scope=row>{label}" + "".join(
                f"<td>{_escape_text(values[label])}" for values in facts
            )


def _render_column(column: Column) -> str:
    facts = [
        *grid.format_provenance(column).items(),
        *(("Sandbox", sandbox) for sandbox in column.sandboxes),
    ]
    facts += [("Start-up", grid.format_startup(column)), ("Cost", grid.format_cost(column))]
    facts += [("Why", reason) for reason in grid.iter_routing_notes(column)]
    totals, style = _escape_text(grid.format_totals(column)), " class=failed" * column.is_broken
    return _render_card(column.name, facts, f"<p{style}>{totals}</p>")


def _render_row(record: Record, row: grid.GridRow, *, is_first: bool) -> str:
    kinds = " ".join(["test"] + ["differs"] * row.differs + ["fails"] * row.fails)
    parts = [f'<tbody class="{kinds}"><tr><th scope=row>{_escape_text(row.test)}']
    for column, cell in zip(record.columns, row.cells, strict=True):
        tip = ""
        if result := column.results.get(row.test):
            tip = _escape_text(f"{result.seconds:.2f} s on {result.provider}: {result.reason}")
        parts.append(
            f'<td class="{cell}" data-column="{_escape_text(column.name)}" title="{tip}">{cell}'
        )
    explanations = grid.list_explanations(record, row)
    explanations.sort(key=lambda entry: entry[1].outcome not in FAILURES)
    for index, (names, result) in enumerate(explanations):
        is_open = is_first and row.fails and index == 0
        parts.append(
            f"<tr><td colspan={len(row.cells) + 1}><details{' open' * is_open}>"
            f"<summary><b>{_escape_text(names)}</b> {_escape_text(result.message)}</summary>"
            f"<pre>\n{_escape_multiline(result.text)}</pre></details>"
        )
    return "".join(parts) + "\n"


def _escape_text(text: str) -> str:
    return html.escape(grid.escape_controls(text))


def _escape_multiline(text: str) -> str:
    return html.escape(grid.escape_controls(text, keep="\n\t"))


def _compute_csp_hash(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
