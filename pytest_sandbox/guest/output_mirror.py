"""The tree in the scratch directory that holds the outputs whose host path is outside the project.

An output keeps its host path below the tree's root. Its ancestors there lack the host's other
entries, so a path that a test derives from an output is mapped back to the host's.
"""

import os
import stat
from collections.abc import Iterable, Iterator

from pytest_sandbox.filesystem.walk import walk_tree
from pytest_sandbox.protocol.to_guest import OUTPUT_MIRROR

_MAX_SYMLINKS = 40
# Bound now, because tests and pyfakefs replace these.
_readlink, _normpath = os.readlink, os.path.normpath


class OutputMirror:
    """`downloads` are the paths that are written back. A relative one is in `scratch`."""

    def __init__(self, scratch: str, downloads: Iterable[str]) -> None:
        self.root = os.path.join(scratch, OUTPUT_MIRROR)
        self._output_prefixes = tuple(f"{os.path.join(scratch, path)}/" for path in downloads)

    def contains_path(self, path: str) -> bool:
        return path.startswith(f"{self.root}/")

    def is_output(self, path: str) -> bool:
        return f"{path}/".startswith(self._output_prefixes)

    def to_host(self, path: str) -> str:
        return path.removeprefix(self.root) if self.contains_path(path) else path

    def resolve_symlinks(self, path: str) -> str:
        """Follow the symlinks in the tree. Unlike `realpath`, this calls no observed function."""
        end, symlink_count = len(self.root), 0
        while self.contains_path(path) and end < len(path) and symlink_count < _MAX_SYMLINKS:
            end = f"{path}/".index("/", end + 1)
            try:
                target = _readlink(path[:end])
            except (OSError, ValueError):
                continue
            parent = "" if target.startswith("/") else path[:end].rpartition("/")[0] + "/"
            path = _normpath(parent + target + path[end:])
            end, symlink_count = len(self.root), symlink_count + 1
        return path

    def iter_discarded(self) -> Iterator[str]:
        """Yield the host path of each regular file that was created outside every output."""
        for path, status in walk_tree(self.root):
            if stat.S_ISREG(status.st_mode) and not self.is_output(path):
                yield self.to_host(path)
