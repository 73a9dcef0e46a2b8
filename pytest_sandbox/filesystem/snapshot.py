"""Records the state of a tree, and reports what was created, modified or deleted since."""

import os
import stat
from collections.abc import Collection
from typing import NamedTuple

from pytest_sandbox.filesystem.signature import Signature, get_signature
from pytest_sandbox.filesystem.walk import walk_tree

#: Directories that tools rewrite on every run, and that never hold a user's changes.
CACHE_DIRECTORY_NAMES = frozenset(
    {"__pycache__", ".hypothesis", ".pytest_cache", ".sandbox-artifacts"}
)


class TreeDiff(NamedTuple):
    """The differences between two states of a tree, by absolute path."""

    #: The new signature of each created or modified path, parents first.
    changed: dict[str, Signature]
    #: Children first.
    deleted: list[str]


class TreeSnapshot:
    """The signature of `root` and of each path below it, except the names and paths in `skipped`.

    If `root` is an overlay's upper layer, a directory that becomes opaque counts as modified.
    """

    def __init__(
        self,
        root: str,
        skipped: Collection[str] = (),
        *,
        is_upper_layer: bool = False,
        cross_mounts: bool = False,
    ) -> None:
        self.root = root
        self._skipped = skipped
        self._is_upper_layer = is_upper_layer
        self._cross_mounts = cross_mounts
        #: The baseline of `compute_diff`, by absolute path, parents first.
        self.signatures = self.read_signatures()

    def read_signatures(self) -> dict[str, Signature]:
        """Return the tree's current signatures. The baseline is unchanged."""
        signatures = {}
        for path, status in walk_tree(self.root, self._skipped, cross_mounts=self._cross_mounts):
            if self._is_upper_layer and stat.S_ISDIR(status.st_mode) and is_opaque(path):
                signatures[path] = status.st_mode, 1, 0, 0, 0
            else:
                signatures[path] = get_signature(status)
        return signatures

    def compute_diff(self) -> TreeDiff:
        """Compare the tree's current state with the baseline."""
        return diff_signatures(self.signatures, self.read_signatures())


def diff_signatures(before: dict[str, Signature], after: dict[str, Signature]) -> TreeDiff:
    changed = {
        path: signature for path, signature in after.items() if before.get(path) != signature
    }
    return TreeDiff(changed, sorted(before.keys() - after.keys(), reverse=True))


def is_opaque(directory: str) -> bool:
    """Return True if `directory`, in an overlay's upper layer, hides the lower layer's entries."""
    try:
        return os.getxattr(directory, "user.overlay.opaque") == b"y"
    except OSError:
        return False
