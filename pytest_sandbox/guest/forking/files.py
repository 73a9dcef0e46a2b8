"""Gives a fork's sandbox the files that the template's had after collection."""

import filecmp
import os
import shutil
import stat

from pytest_sandbox.filesystem.mounts import list_mounts
from pytest_sandbox.filesystem.removal import remove_tree
from pytest_sandbox.filesystem.signature import Signature, read_signature
from pytest_sandbox.filesystem.snapshot import is_opaque
from pytest_sandbox.filesystem.walk import walk_tree
from pytest_sandbox.guest import bytecode
from pytest_sandbox.protocol.to_guest import ForkPlan

#: A fork's init process stays in the template's mount namespace.
_TEMPLATE_ROOT = "/proc/1/root"


class TemplateFiles:
    """The entries of the private directories, and the project's changed ones."""

    def __init__(self, plan: ForkPlan, project: str, scratch: str) -> None:
        self._plan, self._project, self._scratch = plan, project, scratch
        #: Each sandbox restores its own bytecode.
        self._skipped = {"__pycache__", f"{scratch}/{bytecode.CACHE_DIRECTORY}"}
        self._skipped |= {path for path, _, _ in list_mounts()}
        self._statuses: dict[str, os.stat_result] = {}
        self._seeds: dict[str, Signature | None] = {}
        self._unchanged_seeds: set[str] = set()

    def record_seeds(self) -> None:
        """Record what the host has put in the scratch directory. A later fork gets newer files."""
        entries = walk_tree(self._scratch, self._skipped)
        self._seeds = {path: read_signature(path) for path, _ in entries}

    def record_entries(self) -> str | None:
        """Record what a fork must copy. Return a description of the first entry that it cannot."""
        self._statuses = self._stat_private_entries()
        for path, status in walk_tree(self._plan.changes, self._skipped):
            name = path.removeprefix(self._plan.changes)
            if stat.S_ISCHR(status.st_mode) or (stat.S_ISDIR(status.st_mode) and is_opaque(path)):
                return f"{self._project}{name} deleted"
            self._statuses[self._project + name] = status
        for path, status in self._statuses.items():
            if stat.S_IFMT(status.st_mode) not in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK):
                return f"the socket or pipe {path}"
        self._unchanged_seeds = {
            path for path, signature in self._seeds.items() if read_signature(path) == signature
        }
        return None

    def copy_entries(self) -> None:
        """Call in the fork's own mount namespace."""
        for path in self._stat_private_entries().keys() - self._statuses.keys():
            if path in self._seeds or not path.startswith(f"{self._scratch}/"):
                remove_tree(path)
        directories = []
        for path, status in self._statuses.items():
            source = _TEMPLATE_ROOT + path
            if path in self._unchanged_seeds and os.path.lexists(path):
                continue
            if stat.S_ISDIR(status.st_mode):
                if is_new := not os.path.isdir(path):
                    remove_tree(path)
                    os.mkdir(path)
                if is_new or os.lstat(path).st_mode != status.st_mode:
                    directories.append(path)
            elif not _is_same_entry(source, path):
                remove_tree(path)
                shutil.copy2(source, path, follow_symlinks=False)
            elif path.startswith(f"{self._project}/"):
                os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns), follow_symlinks=False)
        for path in reversed(directories):  # last, because the mode may forbid writing
            shutil.copystat(_TEMPLATE_ROOT + path, path)

    def _stat_private_entries(self) -> dict[str, os.stat_result]:
        trees = (walk_tree(root, self._skipped) for root in self._plan.private)
        return {path: status for tree in trees for path, status in tree}


def _is_same_entry(source: str, path: str) -> bool:
    if not os.path.lexists(path) or os.lstat(path).st_mode != os.lstat(source).st_mode:
        return False
    if os.path.islink(path):
        return os.readlink(path) == os.readlink(source)
    return filecmp.cmp(source, path, shallow=False)
