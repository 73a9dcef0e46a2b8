"""Finds a user's credential files in trees that tools fill, which are too large to read in full."""

import os
from collections.abc import Iterator
from contextlib import suppress

from pytest_sandbox.filesystem.walk import list_entries
from pytest_sandbox.workspace.secrets.credentials import settings_assign_credential
from pytest_sandbox.workspace.secrets.names import (
    SECRET,
    SECRET_DIRECTORIES,
    SUSPECT,
    classify_name,
)
from pytest_sandbox.workspace.secrets.scan_cache import SecretScanCache

GENERATED_DIRECTORIES = {
    "node_modules",
    "site-packages",
    "dist-packages",
    "__pycache__",
    ".hypothesis",
}
#: Packages often ship dotfiles with these suffixes, without any credential.
_SHIPPED_SUFFIXES = (".npmrc", ".example", ".sample", ".template", ".defaults", ".js", ".ts")


def find_generated_secrets(root: str, cache: SecretScanCache) -> Iterator[str]:
    """Yield each secret file and `.git` below `root`. Only a changed directory is listed."""
    pending = [root]
    for directory in pending:
        with suppress(OSError):
            status = os.lstat(directory)
            key = directory, status.st_ino, status.st_mtime_ns, status.st_ctime_ns
            subdirectories, names = cache.get_or_compute(key, [directory], _list_names, directory)
            pending += [directory + os.sep + name for name in subdirectories]
            for name in names:
                path = os.path.join(directory, name)
                if name == ".git" or (
                    _is_secret(path, cache) and not _is_installed(path, root, cache)
                ):
                    yield path


def iter_installed_files(distribution: str) -> Iterator[str]:
    """Yield the paths in the RECORD of the `.dist-info` directory `distribution`."""
    if os.path.isfile(record := f"{distribution}/RECORD"):
        with suppress(OSError), open(record, "rb") as file:
            for line in file:
                yield f"{os.path.dirname(distribution)}/{os.fsdecode(line.rsplit(b',', 2)[0])}"


def _is_installed(path: str, root: str, cache: SecretScanCache) -> bool:
    """Return True if `path` belongs to a Python distribution in `root`."""

    def search_records() -> bool:
        entries = (entry for entry in list_entries(root) if entry.name.endswith(".dist-info"))
        return any(path in iter_installed_files(entry.path) for entry in entries)

    return cache.get_or_compute(
        ("installed", path, os.lstat(root).st_ctime_ns), [root], search_records
    )


def _list_names(directory: str) -> tuple[list[str], list[str]]:
    """Return the names of the subdirectories, and of `.git` and possibly secret files."""
    subdirectories, file_names = [], []
    is_secret_directory = os.path.basename(directory) in SECRET_DIRECTORIES
    for entry in list_entries(directory):
        if entry.name == ".git":
            file_names.append(entry.name)
            continue
        if entry.is_dir(follow_symlinks=False):
            subdirectories.append(entry.name)
            continue
        level = classify_name(entry.name, "")
        if is_secret_directory or level == SECRET or (level == SUSPECT and entry.name[0] == "."):
            file_names.append(entry.name)
    return subdirectories, file_names


def _is_secret(path: str, cache: SecretScanCache) -> bool:
    """Return True if `path` is a secret file. Only a dotfile is classified by its name alone.

    A package may need to load a file such as `credentials.json`.
    """
    name = os.path.basename(path)
    if not os.path.isfile(path):
        return False
    if (
        name[0] == "."
        and classify_name(name, "") == SECRET
        and not name.endswith(_SHIPPED_SUFFIXES)
    ):
        return True
    return cache.apply_rule(settings_assign_credential, path, os.stat(path))
