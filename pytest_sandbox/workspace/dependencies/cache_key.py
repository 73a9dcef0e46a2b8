"""The cache key of a sandbox's dependencies. Computed every run, reading only changed files."""

import contextlib
import glob
import os
import re
import shlex
from collections.abc import Iterator

from pytest_sandbox.errors import InvalidValueError
from pytest_sandbox.workspace import editables
from pytest_sandbox.workspace.upload import receiver, tree
from pytest_sandbox.workspace.upload.digests import (
    compute_group_digests,
    compute_key,
    compute_sha256,
)
from pytest_sandbox.workspace.upload.layout import Layout

_DECLARATIONS = (
    *("pyproject.toml", "setup.cfg", "setup.py", "*.lock", "pylock*.toml"),
    *("*requirements*.txt", "requirements/*.txt", "constraints*.txt"),
)
_INCLUDED = re.compile(r"^\s*(?:-[rc]\s*|--(?:requirement|constraint)[=\s]+)(\S+)", re.MULTILINE)
# Matches RECORD entries outside site-packages: scripts and data files.
_OUTSIDE_SITE = re.compile(rb"\n(\.\./[^,\n]*)(?<!\.pyc),")


def compute_dependency_key(layout: Layout) -> str:
    """Return a key that depends on the packages to install, but not on project sources."""
    policy = layout.request.policy
    declared = [*_expand_requirement_files(policy.requirements), *_find_setup_inputs(layout)]
    return compute_key(
        receiver.FORMAT,
        policy.install,
        policy.setup,
        policy.setup and layout.cwd,
        [compute_sha256(path) for path in declared],
        [
            compute_group_digests(_iter_installed_files(site), site)
            for site in editables.get_site_directories()
        ],
        [
            (editables.rewrite_pointer(pointer, layout.map_path))
            for pointer in editables.iter_pointers()
        ],
        [
            layout.has_source(path)
            for pointer in editables.iter_pointers()
            for path in editables.get_source_paths(pointer)
        ],
    )


def _iter_installed_files(site: str) -> Iterator[list[str]]:
    """Yield the files under each top-level entry of `site`. RECORD would miss in-place edits."""
    for name in sorted(set(os.listdir(site)) - {"__pycache__"}):
        files = list(tree.iter_files(path := os.path.join(site, name)))
        if name.endswith(".dist-info"):
            with contextlib.suppress(OSError), open(f"{path}/RECORD", "rb") as record:
                outside_site = _OUTSIDE_SITE.findall(b"\n" + record.read())
                files += (os.path.join(site, os.fsdecode(relative)) for relative in outside_site)
        yield files


def _expand_requirement_files(paths: tuple[str, ...]) -> list[str]:
    files = list(paths)
    for path in files:  # extended during iteration
        try:
            with open(path, errors="replace") as file:
                names = _INCLUDED.findall(file.read())
        except OSError as error:
            raise InvalidValueError(
                f"the requirements file {path} cannot be read ({error.strerror}). "
                "Correct sandbox_requirements, or the file that includes it."
            ) from None
        included = (
            os.path.join(os.path.dirname(path), name) for name in names if "://" not in name
        )
        files.extend(include for include in map(os.path.normpath, included) if include not in files)
    return files


def _find_setup_inputs(layout: Layout) -> list[str]:
    """Return the files that the setup command names, and those that declare dependencies."""
    command, rootdir = layout.request.policy.setup, layout.request.project.rootdir
    if not command:
        return []
    names = [
        name for pattern in _DECLARATIONS for name in sorted(glob.glob(pattern, root_dir=rootdir))
    ]
    with contextlib.suppress(ValueError):  # the shell reports the syntax error later
        names += shlex.shlex(command, posix=True, punctuation_chars=True)
    paths = (os.path.join(rootdir, name) for name in names)
    return [path for path in paths if os.path.isfile(path) and layout.is_in_project(path)]
