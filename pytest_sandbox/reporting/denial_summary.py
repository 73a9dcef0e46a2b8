"""Formats a run's denials for a terminal, with the settings that resolve them."""

from collections.abc import Iterator

from pytest_sandbox.reporting.advice import Syntax
from pytest_sandbox.reporting.denials import Denial, format_brief, format_table
from pytest_sandbox.text import escape_unprintable

FAILS_THE_RUN = "results may differ from plain pytest, because the sandbox blocked"


def format_denial_summary(denials: list[Denial], syntax: Syntax, *, audit: bool) -> Iterator[str]:
    """Return the summary lines for `denials`, which must already be merged."""
    return map(escape_unprintable, _iter_lines(denials, syntax, audit))


def _iter_lines(denials: list[Denial], syntax: Syntax, audit: bool) -> Iterator[str]:
    if unresolved := [denial for denial in denials if denial.needs_resolution]:
        is_fatal = any(denial.is_fatal for denial in unresolved)
        yield f"ERROR: {FAILS_THE_RUN}:" if is_fatal else "Blocked before a test failed:"
        yield from format_table(unresolved, show_all=audit)
        yield from syntax.suggest_allow(unresolved)
        if any(denial.noun == "program" for denial in unresolved):
            yield "    (If the sandbox uses an image, install the program in the image instead.)"
        yield from syntax.suggest_hide(unresolved)
    if not audit:
        if listed := [denial for denial in denials if denial.effect == "listed"]:
            yield (
                f"Blocked, with no effect on results: {format_brief(listed)} (see --sandbox-audit)"
            )
        return
    for title, effects in (("Blocked", ("listed", "hidden")), ("Allowed and used", ("allowed",))):
        if matching := [denial for denial in denials if denial.effect in effects]:
            yield f"{title}:"
            yield from format_table(matching, show_all=True)
    if not denials:
        yield "No denial was observed, and no extra permission was used."
