"""The project paths that a sandbox did not receive, whose content its changes must not destroy."""

from collections.abc import Callable, Collection, Iterable
from functools import partial

from pytest_sandbox.paths import iter_ancestors
from pytest_sandbox.routing.policy import Policy
from pytest_sandbox.workspace.project import Project


class WithheldPaths:
    """The project paths that one sandbox did not receive.

    `find_hidden` scans the project for secrets. `left_out` holds the paths that the provider
    reported as not uploaded.
    """

    def __init__(
        self, find_hidden: Callable[[], Iterable[str]] = tuple, left_out: Collection[str] = ()
    ) -> None:
        self._find_hidden = find_hidden
        self._hidden: set[str] | None = None
        self._left_out = left_out

    @classmethod
    def for_project(
        cls, project: Project, policy: Policy, left_out: Collection[str] = ()
    ) -> "WithheldPaths":
        revealed = policy.read + policy.write
        return cls(partial(_find_secrets, project.root, project.in_git, revealed), left_out)

    @classmethod
    def for_directory(
        cls, directory: str, policy: Policy, left_out: Collection[str]
    ) -> "WithheldPaths":
        return cls(partial(_find_secrets, directory, False, policy.read), left_out)

    @property
    def has_left_out(self) -> bool:
        return bool(self._left_out)

    def is_hidden(self, path: str) -> bool:
        if self._hidden is None:
            self._hidden = set(self._find_hidden())
        return not self._hidden.isdisjoint(iter_ancestors(path))

    def is_left_out(self, path: str) -> bool:
        return any(ancestor in self._left_out for ancestor in iter_ancestors(path))

    def invalidate_scan(self) -> None:
        """Make the next call of `is_hidden` scan the project again."""
        self._hidden = None


def _find_secrets(root: str, in_git: bool, revealed: Iterable[str]) -> list[str]:
    from pytest_sandbox.workspace.secrets.scan import find_hidden_paths

    return find_hidden_paths(root, in_git=in_git, revealed=revealed)
