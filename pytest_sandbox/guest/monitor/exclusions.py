"""Excludes declared outputs, caches and temporary files from the reported side effects."""

import os
import re
from fnmatch import fnmatchcase

from pytest_sandbox.filesystem.snapshot import CACHE_DIRECTORY_NAMES
from pytest_sandbox.protocol.to_guest import FilePlan

#: Commands that only read a repository, such as `git status`, rewrite the index.
_GIT_CACHES = re.compile(r"/\.git/(.*/)?(index$|objects(/|$))")


class Exclusions:
    """The paths whose changes are not side effects, including those that `plan` downloads."""

    def __init__(self, plan: FilePlan) -> None:
        self.base_temp: str | None = None
        self._temp_directory = os.path.realpath(os.environ.get("TMPDIR") or "/tmp")
        self._plan = plan
        self._artifact_patterns = {
            os.path.normpath(variant)
            for pattern in plan.artifacts
            for variant in (pattern, pattern.replace("**/", ""))
        }

    def is_excluded(self, root: str, path: str) -> bool:
        """Return True if a change to `path`, in the watched tree `root`, is not a side effect."""
        relative_path = path.removeprefix(root)
        if not CACHE_DIRECTORY_NAMES.isdisjoint(relative_path.split("/")):
            return True
        if _GIT_CACHES.search(relative_path) or self._is_returned(path):
            return True
        while len(path) > len(root):
            name = path.removeprefix(f"{self._plan.rootdir}/")
            is_artifact = name != path and any(
                fnmatchcase(name, pattern) for pattern in self._artifact_patterns
            )
            is_temporary = path in (self.base_temp, self._temp_directory)
            if is_artifact or is_temporary or os.path.lexists(f"{path}/CACHEDIR.TAG"):
                return True
            path = os.path.dirname(path)
        return False

    def _is_returned(self, path: str) -> bool:
        for label, root in self._plan.downloads.items():
            if root.startswith(f"{path}/"):  # a directory that is created to hold it
                return True
            if f"{path}/".startswith(f"{root}/"):
                pattern = (self._plan.patterns or {}).get(label)
                if not pattern or re.fullmatch(pattern, path[len(root) + 1 :]):
                    return True
        return False
