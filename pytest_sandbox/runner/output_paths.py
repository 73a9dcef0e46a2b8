"""Resolves output options and plugin state to host paths, and rejects invalid outputs."""

import os
import re
import stat
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import pytest

from pytest_sandbox.compat import known, outputs
from pytest_sandbox.filesystem.walk import list_entries, walk_tree
from pytest_sandbox.paths import get_home_directory, is_within, list_cache_directories
from pytest_sandbox.workspace.download.ownership import CreatedFiles
from pytest_sandbox.workspace.download.receiver import is_data
from pytest_sandbox.workspace.secrets.names import ORDINARY, SECRET_DIRECTORIES, classify_name

#: pytest would read these as settings or as doctests.
PYTEST_FILES = r"pytest\.(ini|toml)|pyproject\.toml|tox\.ini|setup\.cfg|test.*\.txt"


class OutputPath(NamedTuple):
    """A real host path that is written back."""

    path: str
    permission: outputs.Permission
    #: None if no option names exactly this path.
    option: outputs.OutputOption | None = None


class OutputFinder:
    """Finds the output paths of the run that `config` describes."""

    def __init__(self, config: pytest.Config, project_root: str) -> None:
        #: For the summary: why a path that looks like an output is not treated as one.
        self.notes: list[str] = []
        self._project_root = project_root
        self._rootdir = os.path.realpath(config.rootpath)
        self._cwd = os.path.realpath(config.invocation_params.dir)

    def resolve_path(self, value: str) -> str:
        expanded = os.path.expanduser(os.path.expandvars(value))
        return os.path.realpath(os.path.join(self._cwd, expanded))

    def find_named(self, options: Sequence[outputs.OutputOption]) -> Iterator[OutputPath]:
        for option in options:
            path = self.resolve_path(option.value)
            if not self._is_output(output := OutputPath(path, option.permission, option), option):
                continue
            yield output
            for sibling in option.siblings:
                output = OutputPath(
                    os.path.join(os.path.dirname(path), *sibling.name.split("/")),
                    "overwrite" if option.name in sibling.overwritten_by else "create",
                )
                if self._is_output(output, option):
                    yield output

    def _is_output(self, output: OutputPath, option: outputs.OutputOption) -> bool:
        return self._may_hold_output(output.path) and (
            output.permission != "create" or self._is_inference_harmless(output.path, option)
        )

    def find_state(
        self, args: Sequence[str], plugins: Sequence[known.Quirks]
    ) -> Iterator[OutputPath]:
        flags = outputs.list_flags(args)
        for state in (state for plugin in plugins for state in plugin.state):
            permission: outputs.Permission = "delete" if state.is_temporary else "overwrite"
            if flags.isdisjoint(state.overwritten_by):
                permission = "create"
            for directory in dict.fromkeys((self._rootdir, self._cwd)):
                path = os.path.join(directory, state.name)
                if is_within(path, self._project_root) and self._may_hold_output(path):
                    yield OutputPath(path, permission)

    def _may_hold_output(self, path: str) -> bool:
        if any(is_within(root, path) for root in (self._rootdir, get_home_directory())):
            return False
        if any(
            is_within(path, cache) or is_within(cache, path) for cache in list_cache_directories()
        ):
            return False
        name = os.path.basename(path)
        if not is_data_path(name.lstrip(".")) or re.match(r"\.(env|git)", name):
            return False
        if not {".git", *SECRET_DIRECTORIES}.isdisjoint(path.split(os.sep)):
            return False
        if os.path.realpath(path) != path:
            return False
        if os.path.isdir(path):
            return not any(entry.name.endswith(".py") for entry in list_entries(path))
        return not os.path.lexists(path) or os.path.isfile(path)

    def _is_inference_harmless(self, path: str, option: outputs.OutputOption) -> bool:
        """Return True if `path` is unlikely to be an input, or a program's settings."""
        if has_only_created_files(path):
            return True
        if not option.is_certain or is_within(path, self._project_root):
            return option.is_certain
        parent, name = os.path.split(path)
        is_dotfile = path.startswith(os.path.join(get_home_directory(), "."))
        if is_dotfile or classify_name(name, os.path.basename(parent).lower()) != ORDINARY:
            self.notes.append(
                f"{path} ({option.name}) is not treated as output, because it may hold credentials "
                "(allow with `read` or `write`)"
            )
            return False
        return True


def has_only_created_files(path: str) -> bool:
    """Return True if inferred outputs created every file at `path`, and none has changed since."""
    entries = walk_tree(path, cross_mounts=True)
    files = (file for file, status in entries if not stat.S_ISDIR(status.st_mode))
    return all(map(CreatedFiles(path).is_unchanged, files))


def is_data_path(relative_path: str, *, is_snapshot: bool = False) -> bool:
    """Return True if the host would neither run the file nor read it as configuration."""
    name = os.path.basename(relative_path)
    is_for_pytest = re.fullmatch(PYTEST_FILES, name) and not (is_snapshot and name.endswith(".txt"))
    return all(map(is_data, relative_path.split("/"))) and not is_for_pytest
