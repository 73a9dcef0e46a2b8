"""Finds the directory tree of which a sandbox gets a disposable copy."""

import os
from collections.abc import Iterable
from typing import NamedTuple

from pytest_sandbox.errors import InvalidValueError
from pytest_sandbox.paths import get_home_directory, is_within
from pytest_sandbox.workspace import git


class Project(NamedTuple):
    """The repository, or else the directory, that holds pytest's rootdir."""

    #: The real path of the tree: the repository that holds the rootdir, or else the rootdir.
    root: str
    #: pytest's rootdir as the user wrote it, with symlinks unresolved.
    rootdir: str
    #: Whether `root` is the root of a git work tree.
    in_git: bool = False
    #: Paths outside `root` that the command line names, such as a config file. Read-only.
    named: tuple[str, ...] = ()
    #: True for a copy from which the host has already removed secrets.
    is_screened: bool = False
    #: The venv to activate for `pytest-sandbox run`: "" for none, None for this interpreter's.
    venv: str | None = None


def find_project(rootdir: str, named: Iterable[str] = ()) -> Project:
    named = list(named)
    real = os.path.realpath(rootdir)
    for path in named:  # include a conftest above the rootdir, so that it still applies
        directory = os.path.realpath(os.path.dirname(path))
        if os.path.basename(path) == "conftest.py" and is_within(real, directory):
            real = directory
    if real == os.path.dirname(real):
        raise InvalidValueError(
            f"the rootdir is {real}, so the whole machine would count as the project. "
            "Run from the project's directory, or pass --rootdir."
        )
    repository = _find_repository(real)
    root = repository or real
    outside = (path for path in named if not is_within(os.path.realpath(path), root))
    return Project(root, os.path.abspath(rootdir), repository is not None, tuple(outside))


def _find_repository(rootdir: str) -> str | None:
    home = get_home_directory()
    directory = rootdir
    while not os.path.lexists(os.path.join(directory, ".git")):
        directory = os.path.dirname(directory)
        # A repository of dotfiles does not make the home directory part of every project.
        if is_within(home, directory) or directory == os.path.dirname(directory):
            return None
    # An archive unpacked in an ignored directory is no part of the repository around it.
    return directory if directory == rootdir or git.list_files(rootdir) else None
