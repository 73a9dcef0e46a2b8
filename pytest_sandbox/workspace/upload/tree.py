"""Lists the files to upload to a sandbox."""

import os
import re
import stat
from collections.abc import Callable, Iterator, Mapping
from types import MappingProxyType
from typing import NamedTuple

from pytest_sandbox.errors import Unavailable
from pytest_sandbox.filesystem.signature import Signature, get_signature
from pytest_sandbox.filesystem.walk import list_entries, walk_directories
from pytest_sandbox.workspace import git
from pytest_sandbox.workspace.secrets.scan import scrub_git_configs
from pytest_sandbox.workspace.upload.receiver import DIR, FILE, LINK

_NEVER_NEEDED = {".mypy_cache", ".ruff_cache", ".sandbox-artifacts"}
_VENV_MARKERS = {"pyvenv.cfg", "conda-meta"}
_NOT_IN_LEAN = {".git", ".hg", ".jj", ".svn", "__pycache__"}
# Ignored files that a lean copy still includes: modules, their metadata, and the `--lf` cache.
_IMPORT_DIRECTORY = re.compile(
    r"(?!node_modules$)\w+ | .*\.(egg-info|dist-info|libs) | __editable__.* | \.pytest_cache",
    re.VERBOSE,
)
_IMPORT_FILE = re.compile(
    r"""/\w+(\.py | (\.[\w-]+)?\.(so|pyd))$ | \.(egg-info|dist-info|libs)/[^/]+$
      | /\.pytest_cache/v/cache/(lastfailed|nodeids|stepwise)$""",
    re.VERBOSE,
)


class UploadEntry(NamedTuple):
    """A file, directory or link to create in the sandbox."""

    #: The destination path in the sandbox.
    path: str
    kind: str
    mode: int
    mtime: int
    size: int
    #: A file's path on the host or its contents, or a link's target.
    source: str | bytes
    #: The signature of the host's file.
    signature: Signature | None = None
    digest: str | None = None
    #: Sent to this sandbox alone, and never kept in a store.
    private: bool = False


def make_file_entry(path: str, source: str) -> UploadEntry:
    """Return an entry that copies the host file `source`, following symlinks, to `path`."""
    return _make_entry(path, source, os.stat(source))


def make_text_entry(path: str, content: bytes, mode: int = 0o644) -> UploadEntry:
    return UploadEntry(path, FILE, mode, 0, len(content), content)


def scan_directory(
    root: str,
    map_path: Callable[[str], str],
    *,
    hidden: frozenset[str] = frozenset(),
    lean: bool = False,
    should_withhold: Callable[[str], bool] = lambda module: False,
    left_out: Callable[[str], object] = lambda path: None,
    listings: Mapping[str, list[os.DirEntry[str]]] = MappingProxyType({}),
) -> Iterator[UploadEntry]:
    """Yield `root` and the entries below it, parents first, except venvs, sockets and devices.

    `map_path` maps a host path to its sandbox path. A `lean` copy has no version control, and none
    of the files that git ignores except those that imports need. `should_withhold` is called with
    each ignored Python module, and `left_out` with each hidden or ignored path. `listings` holds
    the entries of directories that the caller has already listed.
    """
    ignored = set(_list_ignored(root) or ()) if lean and not _is_repository(root) else set()
    replaced: dict[str, bytes] = {}

    def walk_directory(
        directory: str, destination: str, all_ignored: bool
    ) -> Iterator[UploadEntry]:
        entries = listings[directory] if directory in listings else list_entries(directory)
        children = {child.name: child for child in entries}
        if directory != root and _is_venv(directory, _VENV_MARKERS.intersection(children)):
            return
        if ".git" in children and not lean:
            replaced.update(scrub_git_configs(directory))
        elif ".git" in children and not all_ignored:
            ignored.update(_list_ignored_or_raise(directory))
        if not all_ignored:
            yield make_file_entry(destination, directory)
        for name, child in sorted(children.items()):
            if name in _NEVER_NEEDED:
                continue
            if child.path in hidden or (lean and name in _NOT_IN_LEAN):
                left_out(child.path)
                continue
            is_ignored = all_ignored or child.path in ignored
            try:
                is_directory = child.is_dir(follow_symlinks=False)
                if is_ignored and not is_imported(child, is_directory):
                    left_out(child.path)
                elif is_directory:
                    yield from walk_directory(child.path, f"{destination}/{name}", is_ignored)
                else:
                    yield from iter_file_entry(child, f"{destination}/{name}")
            except FileNotFoundError:  # deleted during the scan
                continue

    def is_imported(child: os.DirEntry[str], is_directory: bool) -> bool:
        if is_directory:
            return bool(_IMPORT_DIRECTORY.fullmatch(child.name))
        is_needed = bool(_IMPORT_FILE.search(child.path.replace(os.sep, "/")))
        return is_needed and not (child.name.endswith(".py") and should_withhold(child.path))

    def iter_file_entry(child: os.DirEntry[str], destination: str) -> Iterator[UploadEntry]:
        info = child.stat(follow_symlinks=False)
        if stat.S_ISLNK(info.st_mode):
            target = os.readlink(child)
            yield UploadEntry(
                destination, LINK, 0, 0, 0, map_path(target) if os.path.isabs(target) else target
            )
        elif child.path in replaced:
            yield _make_entry(destination, replaced[child.path], info)
        elif stat.S_ISREG(info.st_mode):
            yield _make_entry(destination, child.path, info)

    if os.path.isdir(root):
        yield from walk_directory(root, map_path(root), False)
    elif os.path.isfile(root):
        yield make_file_entry(map_path(root), root)


def iter_files(root: str) -> Iterator[str]:
    """Yield the non-directories under `root`, except bytecode.

    Only `root` may be a followed link.
    """
    if not os.path.isdir(root):
        yield root
    for _, entries in walk_directories(root, {"__pycache__"}):
        yield from (entry.path for entry in entries if not entry.is_dir(follow_symlinks=False))


def _make_entry(path: str, source: str | bytes, info: os.stat_result) -> UploadEntry:
    kind, size = (DIR, 0) if stat.S_ISDIR(info.st_mode) else (FILE, info.st_size)
    mode = info.st_mode & 0o777
    return UploadEntry(path, kind, mode, info.st_mtime_ns, size, source, get_signature(info))


def _is_venv(directory: str, markers: set[str]) -> bool:
    """Return True for an untracked venv. One that git tracks is test data."""
    return bool(markers) and not git.list_files(directory, "--", *markers)


def _is_repository(directory: str) -> bool:
    return os.path.lexists(os.path.join(directory, ".git"))


def _list_ignored(directory: str) -> list[str] | None:
    listed = git.list_files(directory, "--others", "--ignored", "--exclude-standard", "--directory")
    return None if listed is None else [path for path in listed if path != directory]


def _list_ignored_or_raise(directory: str) -> list[str]:
    ignored = _list_ignored(directory)
    if ignored is None:
        raise Unavailable(
            f"git cannot determine which files of {directory} to exclude from the upload",
            "install git, or repair the repository until `git status` works there",
        )
    return ignored
