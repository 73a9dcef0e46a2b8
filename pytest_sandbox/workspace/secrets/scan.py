"""Finds the files in a directory tree that must be hidden from a sandbox."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property

from pytest_sandbox.filesystem.signature import get_signature
from pytest_sandbox.filesystem.walk import walk_directories, walk_tree
from pytest_sandbox.paths import get_home_directory, is_within, list_cache_directories
from pytest_sandbox.workspace import git
from pytest_sandbox.workspace.secrets.credentials import has_settings_credential
from pytest_sandbox.workspace.secrets.generated_directories import (
    GENERATED_DIRECTORIES,
    find_generated_secrets,
    iter_installed_files,
)
from pytest_sandbox.workspace.secrets.names import (
    ACTIVATION_SCRIPTS,
    SECRET,
    SECRET_DIRECTORIES,
    SUSPECT,
    classify_name,
    is_script_name,
)
from pytest_sandbox.workspace.secrets.private_keys import has_private_key
from pytest_sandbox.workspace.secrets.scan_cache import SecretScanCache, run_rule
from pytest_sandbox.workspace.secrets.scripts import (
    extensionless_file_holds_credential,
    script_holds_credential,
)

_ENVIRONMENT_MARKERS = {"pyvenv.cfg", "conda-meta"}
_ENVIRONMENT_PARTS = {"bin", "conda-meta", "include", "lib", "lib64", "libexec", "share", "ssl"}
# Above these thresholds, listing git's tracked files is faster than scanning them.
_MANY_FILES = 500
_LARGE_FILE = 1 << 20
_TEST_DIRECTORIES = {"test", "tests", "testing"}
# If the project contains the home directory, only these dotfiles in it stay visible.
_PROJECT_DOTFILES = {".coveragerc", ".hypothesis", ".pytest.ini", ".pytest.toml", ".pytest_cache"}
_GIT_FILES = ("config", "config.worktree", "credentials", "FETCH_HEAD", "logs/HEAD")
_GIT_CREDENTIAL_WORDS = ("extraheader", "helper", "pass", "token", "secret")
_GIT_CREDENTIAL_LINE = (
    r"(?im)^[ \t]*(\[[^\]\n]*\])?[ \t]*"
    r"(extraheader|helper|[\w-]*(pass|password|token|secret))[ \t]*=(.*\\\r?\n)*.*"
)
#: The second form has no scheme, as `http.proxy` allows.
_URL_CREDENTIALS = r"""(?<=://)(?!git@)[^/\s]*@|(?<=[= \t"])[^/\s:@="<]+:[^/\s]+@"""


class SecretScan:
    """The result of scanning the resolved path `root` for secrets."""

    def __init__(self, root: str, *, in_git: bool, search_generated: bool = True) -> None:
        self._root, self._in_git = root, in_git
        #: Every `.git` in the tree.
        self.repositories: list[str] = []
        #: The entries of each visited directory, for a caller that walks the same tree.
        self.listings: dict[str, list[os.DirEntry[str]]] = {}
        self._generated_directories: list[str] = []
        cache = SecretScanCache(root, "secrets")  # first, as it may create a cache in the tree
        self._personal = _find_personal_paths(root)
        #: The files to classify by name and contents, each with its parent's basename.
        self._files: list[tuple[os.DirEntry[str], str]] = []
        #: The `.dist-info` directories outside site-packages, as from `pip install --target`.
        self._distributions: list[str] = []
        secrets = {*self._walk_tree(), *self._iter_secret_files(cache)}
        for directory in self._generated_directories if search_generated else ():
            for path in find_generated_secrets(directory, cache):
                if os.path.basename(path) == ".git":
                    self.repositories.append(path)
                else:
                    secrets.add(path)
        cache.save()
        # Hiding only a link would leave its secret readable under the other name.
        targets = {os.path.realpath(path) for path in secrets if os.path.islink(path)}
        secrets |= {path for path in targets if is_within(path, root) and os.path.isfile(path)}
        if secrets:
            secrets = {path for path in secrets if not self._is_test_data(path)}
            secrets.difference_update(*map(iter_installed_files, self._distributions))
        self._secrets = secrets.union(*map(_find_bytecode, secrets))

    def get_hidden_paths(self, revealed: Iterable[str] = ()) -> list[str]:
        """Return the paths to hide, except exact matches in `revealed` (a parent does not count).

        If `root` contains the home directory, a hidden directory may contain the interpreter or a
        revealed file, which the caller must expose after hiding.
        """
        named = {alias for path in revealed for alias in _resolve_aliases(path)}
        return sorted((self._secrets | self._personal) - named)

    def scrub_git_configs(self) -> dict[str, bytes]:
        return {k: v for repo in self.repositories for k, v in scrub_git_directory(repo).items()}

    def _walk_tree(self) -> Iterator[str]:
        """Fill `_files`, and yield the paths that are secret regardless of their content."""
        inherited_flags = {self._root: (False, False)}
        for directory, entries in walk_directories(self._root):
            is_secret, is_installed = inherited_flags.pop(directory)
            self.listings[directory] = listing = entries.copy()
            entries.clear()  # only the subdirectories that are added back are visited
            is_environment = directory != self._root and any(
                entry.name in _ENVIRONMENT_MARKERS for entry in listing
            )
            directory_name = os.path.basename(directory).lower()
            for entry in listing:
                name = entry.name
                if entry.path in self._personal:
                    continue
                if name == ".git":
                    self.repositories.append(entry.path)
                elif entry.is_dir(follow_symlinks=False):
                    if name.endswith(".dist-info"):
                        self._distributions.append(entry.path)
                    if name in GENERATED_DIRECTORIES:
                        self._generated_directories.append(entry.path)
                    else:
                        entries.append(entry)
                        inherited_flags[entry.path] = (
                            is_secret or _is_secret_directory(entry),
                            is_installed or (is_environment and name in _ENVIRONMENT_PARTS),
                        )
                elif is_secret or not (entry.is_file(follow_symlinks=False) or entry.is_symlink()):
                    yield entry.path  # a socket or a pipe leads to a program on the host
                elif (
                    not is_installed
                    or name in ACTIVATION_SCRIPTS
                    or classify_name(name, directory_name) == SECRET
                ):
                    self._files.append((entry, directory_name))

    def _iter_secret_files(self, cache: SecretScanCache) -> Iterator[str]:
        tracked = (self._tracked or ()) if len(self._files) > _MANY_FILES else ()
        for entry, directory_name in self._files:
            path = entry.path
            if entry.is_symlink():  # even a tracked one may lead to an untracked secret
                if _is_secret_file(entry, directory_name):
                    yield path
            elif path not in tracked:
                try:
                    status = entry.stat()
                except OSError:
                    continue
                if status.st_size > _LARGE_FILE and self._is_test_data(path):
                    continue
                key = path, hash(get_signature(status))
                if cache.get_or_compute(key, (path,), _is_secret_file, entry, directory_name):
                    yield path

    @cached_property
    def _tracked(self) -> set[str] | None:
        listed = git.list_files(self._root, "--recurse-submodules") if self._in_git else None
        return None if listed is None else set(listed)

    def _is_test_data(self, path: str) -> bool:
        return (
            _is_in_test_directory(path, self._root)
            if self._tracked is None
            else path in self._tracked
        )


def _is_secret_file(entry: os.DirEntry[str], directory_name: str) -> bool | None:
    """Apply the content rule that the file's name selects. None means that it is unreadable."""
    level = classify_name(entry.name, directory_name)
    if level == SECRET:
        return not entry.is_dir()
    if entry.is_symlink() and not os.path.exists(entry.path):
        return False
    if level == SUSPECT:
        return run_rule(has_settings_credential, entry.path)
    if is_script_name(entry.name):
        return run_rule(script_holds_credential, entry.path)
    if entry.is_symlink():  # the target is examined under its own name
        return False
    has_extension = "." in entry.name[1:]
    rule = has_private_key if has_extension else extensionless_file_holds_credential
    return run_rule(rule, entry.path)


def find_hidden_paths(root: str, *, in_git: bool, revealed: Iterable[str] = ()) -> list[str]:
    """Return the paths to hide under the resolved path `root`, except those in `revealed`."""
    return SecretScan(root, in_git=in_git).get_hidden_paths(revealed)


def scrub_git_configs(root: str) -> dict[str, bytes]:
    """Map each file in `root`/.git that contains credentials to its scrubbed contents."""
    return scrub_git_directory(os.path.join(root, ".git"))


def scrub_git_directory(git_directory: str) -> dict[str, bytes]:
    scrubbed: dict[str, bytes] = {}
    if os.path.islink(git_directory):
        return scrubbed
    for directory, entries in walk_directories(git_directory):
        if not any(entry.name == "HEAD" and not entry.is_dir() for entry in entries):
            continue
        entries[:] = [entry for entry in entries if entry.name in ("modules", "worktrees")]
        scrubbed |= _scrub_files(directory, (os.path.join(directory, name) for name in _GIT_FILES))
        if os.path.join(directory, "logs/HEAD") in scrubbed:  # each branch's log repeats the URL
            logs = walk_tree(os.path.join(directory, "logs", "refs"))
            scrubbed |= _scrub_files(directory, (path for path, _ in logs))
    return scrubbed


def _scrub_files(directory: str, paths: Iterable[str]) -> dict[str, bytes]:
    scrubbed = {}
    for path in paths:
        # Following a link would copy one of the host's files into the sandbox.
        if not os.path.isfile(path) or not is_within(
            os.path.realpath(path), os.path.realpath(directory)
        ):
            continue
        with suppress(PermissionError), open(path, "rb") as file:
            clean = text = os.fsdecode(file.read())
            is_config = os.path.basename(path).startswith("config")
            if is_config and any(word in text.lower() for word in _GIT_CREDENTIAL_WORDS):
                clean = re.sub(_GIT_CREDENTIAL_LINE, r"\1", clean)
            if "@" in text and (is_config or "://" in text):
                clean = re.sub(_URL_CREDENTIALS, "", clean)
            if clean != text:
                scrubbed[path] = os.fsencode(clean)
    return scrubbed


def _find_personal_paths(root: str) -> set[str]:
    """Return the user's dotfiles and cache directories that are under `root`."""
    paths = set()
    if is_within(home := get_home_directory(), root) and os.path.isdir(home):
        dotfiles = {name for name in os.listdir(home) if name[0] == "."} - _PROJECT_DOTFILES
        paths = {os.path.join(home, name) for name in dotfiles}
    for cache in list_cache_directories():  # some CI systems put it in the checkout
        if is_within(cache, root) and not any(is_within(cache, path) for path in paths):
            paths.add(cache)
    return paths


def _is_secret_directory(directory: os.DirEntry[str]) -> bool:
    if directory.name in (".env", ".envs"):  # also popular names for virtual environments
        entries = (entry for _, listing in walk_directories(directory.path) for entry in listing)
        return _ENVIRONMENT_MARKERS.isdisjoint(entry.name for entry in entries)
    return directory.name in SECRET_DIRECTORIES


def _find_bytecode(path: str) -> list[str]:
    """Return the .pyc files of the module at `path`, which contain its constants."""
    directory, name = os.path.split(path)
    cache = os.path.join(directory, "__pycache__")
    with suppress(OSError):
        if name.endswith(".py") and not os.path.islink(cache):
            return [entry.path for entry in os.scandir(cache) if entry.name.startswith(name[:-2])]
    return []


def _is_in_test_directory(path: str, root: str) -> bool:
    return not _TEST_DIRECTORIES.isdisjoint(os.path.relpath(path, root).lower().split(os.sep)[:-1])


def _resolve_aliases(path: str) -> tuple[str, str]:
    directory, name = os.path.split(path)
    return os.path.join(os.path.realpath(directory), name), os.path.realpath(path)
