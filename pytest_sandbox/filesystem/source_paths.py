"""Distinguishes a project's own files from those of installed packages."""

import re

_INSTALL_DIRECTORY = re.compile(r".*/(?:site|dist)-packages(?:/|$)", re.DOTALL)


def is_installed_path(path: str, root: str) -> bool:
    """Return True if `path` is within a `site-packages` that does not hold the project `root`."""
    match = _INSTALL_DIRECTORY.match(path)
    return match is not None and not f"{root}/".startswith(match[0].rstrip("/") + "/")


def is_project_path(path: str, root: str) -> bool:
    """Return True if `path` is under the project `root`, and not in a venv there."""
    return path.startswith(f"{root.rstrip('/')}/") and not is_installed_path(path, root)


def strip_install_directory(path: str) -> str:
    """Return `path` relative to its `site-packages`, or unchanged if it is in none."""
    return _INSTALL_DIRECTORY.sub("", path, count=1)
