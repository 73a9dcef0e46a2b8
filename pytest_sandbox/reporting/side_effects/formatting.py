"""Formats side effects for the summary, the audit, errors and reports."""

from collections.abc import Iterator, Sequence

from pytest_sandbox.reporting.side_effects.model import SideEffect
from pytest_sandbox.text import escape_unprintable, format_count

HEADINGS = ("Test", "Kind", "Side effect")
_MAX_SUMMARY_ROWS, _MAX_ROWS_PER_OWNER, _MAX_ERROR_ROWS = 6, 2, 20


def format_side_effects(effects: Sequence[SideEffect], *, audit: bool) -> Iterator[str]:
    """Yield the count and the first few effects, grouped by owner, or all of them for `audit`."""
    if not effects:
        yield from ["No side effect was observed."] * audit
        return
    groups: dict[str, list[SideEffect]] = {}
    # Changes outside the project are the least expected, so they come first.
    for effect in effects if audit else sorted(effects, key=_get_priority):
        groups.setdefault(effect.owner, []).append(effect)
    yield f"{format_count(len(effects), 'side effect')} would have stayed on the host:"
    row_count = 0
    for owner, group in groups.items():
        if audit or row_count < _MAX_SUMMARY_ROWS:
            displayed = group if audit else group[:_MAX_ROWS_PER_OWNER]
            row_count += len(displayed)
            yield escape_unprintable(f"  {owner}")
            yield from (escape_unprintable(f"      {effect.description}") for effect in displayed)
    if row_count < len(effects):
        yield f"  and {len(effects) - row_count:,} more, which --sandbox-audit lists"


def format_failure(effects: Sequence[SideEffect]) -> str | None:
    """Return the error for `effects`, which have one owner, or None if there are none."""
    if not effects:
        return None
    lines = [f"side effect ({effect.kind}): {effect.description}" for effect in effects]
    if len(lines) > _MAX_ERROR_ROWS:
        lines[_MAX_ERROR_ROWS:] = [f"and {len(lines) - _MAX_ERROR_ROWS:,} more"]
    lines.append(f"Caused by {effects[0].owner}. `fail_on` makes this an error.")
    return "\n".join(map(escape_unprintable, lines))


def format_row(effect: SideEffect) -> list[str]:
    """Return the cells under `HEADINGS`."""
    return [effect.owner, effect.kind, effect.description]


def _get_priority(effect: SideEffect) -> tuple[bool, bool]:
    return effect.kind == "project-write", not effect.exists_on_host
