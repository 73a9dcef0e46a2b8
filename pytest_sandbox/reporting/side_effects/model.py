"""A side effect as plain data."""

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class SideEffect:
    """A file change or process that outlived a test, and would have remained on the host."""

    #: "project-write", "home-write" or "process".
    kind: str
    #: "created", "modified", "deleted" or "running".
    action: str
    #: A path relative to the rootdir or beginning with "~/", or the start of a command line.
    subject: str
    #: The test's id. For a wider-scoped fixture, the id of the test that set it up.
    test: str
    #: Such as "session fixture 'database'", or empty if the test itself is responsible.
    fixture: str = ""
    #: Whether the host has a file at that path, which plain pytest would have changed.
    exists_on_host: bool = False

    @property
    def owner(self) -> str:
        return f"{self.fixture}, set up by {self.test}" if self.fixture else self.test

    @property
    def description(self) -> str:
        if self.kind == "process":
            return f"left running: {self.subject}"
        if self.kind == "home-write" and self.exists_on_host:
            verb = "deleted" if self.action == "deleted" else "wrote"
            return f"{verb} {self.subject} (would have changed the existing file on the host)"
        return f"{self.action} {self.subject}"


def merge_side_effects(groups: Iterable[list[SideEffect]]) -> list[SideEffect]:
    """Concatenate `groups`, without the duplicates that arise where several workers collect."""
    return list(dict.fromkeys(effect for group in groups for effect in group))
