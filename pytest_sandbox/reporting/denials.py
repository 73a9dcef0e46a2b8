"""A denial as plain data, and a run's denials as lines of text."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Literal, get_args

from pytest_sandbox.text import format_truncated

#: The effect of a lookup, in increasing severity: allowed by the policy; matched by `hide`; no
#: effect on results; followed by a test failure; may have changed what was tested; caused a skip.
Effect = Literal["allowed", "hidden", "listed", "failed", "diverged", "skipped"]
_SEVERITY = get_args(Effect)
HEADINGS = ("What", "Effect", "Requested at", "Tests")
_EFFECTS = {
    "allowed": "allowed and used",
    "hidden": "blocked, and accepted by `hide`",
    "listed": "blocked",
    "failed": "blocked, and a test failed",
    "diverged": "blocked, which fails the run",
    "skipped": "blocked, and a test was skipped",
}
_NOUN_LABELS = {"folder": "directory", "host": "connection to", "port": "host port"}
_MAX_LISTED, _MAX_TESTS, _MAX_TESTS_PER_ROW = 12, 3, 20


@dataclass
class Denial:
    """A host resource that the run requested and the policy blocked.

    With the effect "allowed", it records the use of a permission instead.
    """

    #: The setting that would allow it, and the value for that setting.
    kind: str
    name: str
    #: "variable", "file", "folder", "socket", "program", "port", "host" or "system call".
    noun: str
    effect: Effect
    #: The first line that requested the resource, such as "conftest.py:3", and the command if there
    #: was one.
    where: str = ""
    #: The ids of the affected tests or collectors.
    tests: list[str] = field(default_factory=list)
    #: True if a marker overrides the run's value of that setting.
    in_marker: bool = False

    @property
    def title(self) -> str:
        label = _NOUN_LABELS.get(self.noun, self.noun)
        is_write = self.kind == "write" and self.noun != "socket"
        return f"{'writing to ' * is_write}{label} {self.name}"

    @property
    def is_fatal(self) -> bool:
        """True if this denial fails the run even when no test has failed."""
        return self.effect in ("diverged", "skipped")

    @property
    def needs_resolution(self) -> bool:
        return self.is_fatal or self.effect == "failed"


def merge_denials(denials: Iterable[Denial]) -> list[Denial]:
    """Return one denial per resource, with its worst effect and all tests, worst first."""
    merged: dict[tuple[str, str, bool], Denial] = {}
    for denial in sorted(
        denials, key=lambda denial: (-_SEVERITY.index(denial.effect), not denial.where)
    ):
        key = denial.kind, denial.name, denial.effect == "allowed"
        first = merged.setdefault(key, replace(denial, tests=[]))
        first.tests += denial.tests
        first.where = first.where or denial.where
        first.in_marker |= denial.in_marker
    for denial in merged.values():
        denial.tests = list(dict.fromkeys(denial.tests))
    return list(merged.values())


def format_table(denials: list[Denial], *, show_all: bool) -> Iterator[str]:
    listed = denials if show_all else denials[:_MAX_LISTED]
    for denial in listed:
        note = " (accepted by `hide`)" * (denial.effect == "hidden")
        yield f"  {denial.title}{note}" + f", requested at {denial.where}" * bool(denial.where)
        tests = denial.tests if show_all else denial.tests[:_MAX_TESTS]
        yield from (f"      {test}" for test in tests)
        if more := len(denial.tests) - len(tests):
            yield f"      and {more} more"
    if more := len(denials) - len(listed):
        yield f"  and {more} more, which --sandbox-audit lists"


def format_brief(denials: list[Denial]) -> str:
    return format_truncated([denial.title for denial in denials], _MAX_LISTED)


def as_row(denial: Denial) -> list[str]:
    """Return the cells of `denial`, in the order of `HEADINGS`."""
    tests = format_truncated(denial.tests, _MAX_TESTS_PER_ROW)
    return [denial.title, _EFFECTS[denial.effect], denial.where, tests]
