"""Determines the commit that a run tested, and the run's start time."""

import time

from pytest_sandbox.errors import InvalidValueError
from pytest_sandbox.workspace import git
from pytest_sandbox.workspace.project import find_project


def get_timestamp() -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())


def get_commit(rootdir: str) -> str:
    """Return the hash of the project's HEAD, or "" if git cannot provide it."""
    try:
        project = find_project(rootdir)
    except InvalidValueError:
        return ""
    return git.get_head_commit(project.root) if project.in_git else ""
