"""Formats the terminal summary: where tests ran, why, and what happened to changed files."""

import platform
from collections import Counter
from collections.abc import Iterator, Sequence

from pytest_sandbox.options import ARTIFACTS_DIRECTORY
from pytest_sandbox.reporting.run_summary import RunSummary, SandboxRecord
from pytest_sandbox.routing.routes import NAMED_BY_RUN
from pytest_sandbox.routing.selection import QUICK
from pytest_sandbox.text import escape_unprintable, format_count, format_truncated

_MAX_LISTED = 5
_DEFAULT_REASONS = {NAMED_BY_RUN, QUICK.reason}


def format_summary(run_summary: RunSummary, *, verbose: bool) -> Iterator[str]:
    """Yield one line for each provider and mechanism, each followed by its indented details.

    Unless `verbose` is true, the reason for a default selection is omitted.
    """
    groups: dict[tuple[str, str], list[SandboxRecord]] = {}
    for record in run_summary.sandboxes:
        groups.setdefault((record.provider, record.mechanism), []).append(record)
    for (provider, mechanism), records in groups.items():
        reasons = sum((Counter(record.reasons) for record in records), Counter[str]())
        details = list(format_file_changes(records))
        cost = sum(record.cost for record in records)
        if not reasons and not details and not cost:
            continue
        headline = f"{format_count(reasons.total(), 'test')} ran on {provider} ({mechanism})"
        sandbox_count = sum(not record.is_template for record in records)
        headline += f" in {sandbox_count} sandboxes" if sandbox_count > 1 else ""
        pythons = sorted({record.python for record in records} - {"", platform.python_version()})
        headline += f" with Python {' and '.join(pythons)}" if pythons else ""
        yield headline + (f", about ${cost:.4f}" if cost else "")
        if verbose or reasons.keys() - _DEFAULT_REASONS:
            for reason, count in reasons.items():
                suffix = f" ({format_count(count, 'test')})" if len(reasons) > 1 else ""
                yield f"  selected: {reason}{suffix}"
        rejected = {
            name: reason for rec in records for name, reason in rec.skipped_providers.items()
        }
        yield from (f"  {name} not used: {reason}" for name, reason in rejected.items())
        if permissions := {name: None for record in records for name in record.permissions}:
            yield f"  allowed: {', '.join(permissions)}"
        yield from (f"  {line}" for line in details)
    yield from dict.fromkeys(run_summary.notes)


def format_file_changes(records: Sequence[SandboxRecord]) -> Iterator[str]:
    if discarded := [name for record in records for name in record.discarded]:
        omitted = sum(record.discarded_count for record in records) - len(discarded)
        yield f"discarded: {_format_names(discarded, omitted)} (keep with `artifacts` or `write`)"
    if undeleted := [name for record in records for name in record.undeleted]:
        omitted = sum(record.undeleted_count for record in records) - len(undeleted)
        yield f"deleted only in the sandbox: {_format_names(undeleted, omitted)}"
    if artifacts := [name for record in records for name in record.artifacts]:
        yield f"artifacts, in {ARTIFACTS_DIRECTORY}/: {_format_names(artifacts)}"
    if written := [name for record in records for name in record.written]:
        yield f"written back: {_format_names(written)}"
    if refused := [name for record in records for name in record.refused]:
        yield f"not copied to the host: {_format_names(refused)}"


def format_errors(records: Sequence[SandboxRecord]) -> Iterator[str]:
    """Yield the write-back errors, which fail the run regardless of test outcomes."""
    for record in records:
        if problems := [*map(escape_unprintable, record.unwritten)]:
            yield "ERROR: changes were not written back:"
            # Keep the last lines: they say what was not applied and where its contents are.
            middle = [f"and {len(problems) - 2 * _MAX_LISTED} more"] * (
                len(problems) > 2 * _MAX_LISTED
            )
            lines = [*problems[:_MAX_LISTED], *middle, *problems[_MAX_LISTED:][-_MAX_LISTED:]]
            yield from (f"  {line}" for line in lines)


def _format_names(names: list[str], omitted: int = 0) -> str:
    return escape_unprintable(format_truncated([*dict.fromkeys(names)], omitted=omitted))
