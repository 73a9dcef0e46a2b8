"""The explanation of a failure by --sandbox-bisect, as plain data and as lines of text."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from pytest_sandbox.text import escape_unprintable

_MAX_SUMMARY_CHANGES = 6
_DESCRIPTIONS = {
    "independent": "it fails alone too",
    "flaky": "the same order both passes and fails",
    "order-dependent": "it passes alone",
}


@dataclass
class Polluter:
    """A test, or a file that is collected, which makes a later test fail."""

    test: str
    #: Descriptions of its changes, such as "set variable TZ". Only some of them may be the cause.
    changes: list[str] = field(default_factory=list)


@dataclass
class Bisection:
    """The result of bisecting one failed test."""

    test: str
    verdict: Literal["independent", "flaky", "order-dependent", "not replayed", "unknown"]
    #: Why there is no verdict, or what qualifies it.
    note: str = ""
    #: A minimal set of polluters, in the order of the run.
    polluters: list[Polluter] = field(default_factory=list)
    #: The command that reproduces the failure. It omits the run's other options, whose values may
    #: be secret.
    command: str = ""

    def __post_init__(self) -> None:
        """Rebuild `polluters`, which xdist transfers as dicts."""
        self.polluters = [
            Polluter(**polluter) if isinstance(polluter, dict) else polluter
            for polluter in self.polluters
        ]

    def list_details(self, max_changes: int | None = None) -> Iterator[tuple[str, str]]:
        """Yield a label and a text for the verdict, each polluter and change, and the command."""
        yield self.verdict, ", ".join(filter(None, [_DESCRIPTIONS.get(self.verdict), self.note]))
        for polluter in self.polluters:
            yield "polluter", polluter.test
            displayed = polluter.changes[:max_changes]
            yield from (("change", change) for change in displayed)
            if hidden_count := len(polluter.changes) - len(displayed):
                yield "change", f"and {hidden_count} more, which --sandbox-report lists"
        if self.command:
            yield "reproduce", self.command


def format_details(
    bisection: Bisection, max_changes: int | None = None, options: str = ""
) -> Iterator[str]:
    """Yield the detail lines of `bisection`, with `options` inserted into its command."""
    for label, text in bisection.list_details(max_changes):
        if label == "reproduce" and options:
            text = text.replace(" ", f" {options} ", 1)
        yield f"    {text}" if label == "change" else f"{label}: {text}"


def format_bisections(bisections: Sequence[tuple[str, Bisection]], options: str) -> Iterator[str]:
    """Yield the lines of each (title, bisection) pair, order-dependent failures first."""
    for title, bisection in sorted(bisections, key=lambda pair: not pair[1].polluters):
        yield escape_unprintable(title)
        for line in format_details(bisection, _MAX_SUMMARY_CHANGES, options):
            yield escape_unprintable(f"  {line}")
