"""Queries git without running any program that the repository configures."""

import os
import re
from contextlib import suppress

from pytest_sandbox.paths import get_home_directory, is_within, read_text
from pytest_sandbox.workspace.interpreter import is_venv

_SAFE_SETTINGS = ("core.fsmonitor=false", f"core.hooksPath={os.devnull}", "safe.directory=*")


def list_files(directory: str, *arguments: str) -> list[str] | None:
    """Return the output of `git ls-files` as absolute paths, or None if git fails."""
    listing = _run_git(directory, "--literal-pathspecs", "ls-files", "-z", *arguments)
    if listing is None:
        return None
    return [os.path.normpath(f"{directory}/{name}") for name in listing.split("\0")[:-1]]


def get_head_commit(directory: str) -> str:
    """Return the hash of HEAD, or "" if git fails."""
    return (_run_git(directory, "rev-parse", "--verify", "HEAD") or "").strip()


def read_user_settings(directory: str) -> list[tuple[str, str]]:
    """Return the (key, value) pairs of the user's global git config as seen from `directory`."""
    xdg = os.environ.get("XDG_CONFIG_HOME") or "~/.config"
    override = os.environ.get("GIT_CONFIG_GLOBAL")
    settings = []
    for path in [override] if override else (f"{xdg}/git/config", "~/.gitconfig"):
        if os.path.isfile(path := os.path.abspath(os.path.expanduser(path))):
            listing = (
                _run_git(directory, "config", "--file", path, "--includes", "--list", "-z") or ""
            )
            for entry in listing.split("\0")[:-1]:
                key, has_value, value = entry.partition("\n")
                settings.append((key, value if has_value else "true"))
    return settings


def _run_git(directory: str, *arguments: str, stdin: str = "", objects: str = "") -> str | None:
    import subprocess  # lazy: most runs never call git

    settings = [word for setting in _SAFE_SETTINGS for word in ("-c", setting)]
    environ = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    environ |= {"GIT_OBJECT_DIRECTORY": objects} if objects else {}
    path = _get_trusted_path(directory)
    try:
        output = subprocess.run(
            ["git", *settings, *arguments],
            cwd=directory,
            env=environ | {"PATH": path, "GIT_NO_LAZY_FETCH": "1", "GIT_ALLOW_PROTOCOL": ""},
            input=stdin.encode(),
            capture_output=True,
            check=True,
        ).stdout
    except (OSError, subprocess.CalledProcessError):
        return None
    return os.fsdecode(output)


def _get_trusted_path(directory: str) -> str:
    """Return PATH without the entries where a project could have planted a `git` program."""
    roots = [_find_work_tree(directory)]
    with suppress(OSError):
        roots.append(_find_work_tree(os.getcwd()))
    trusted = (
        entry
        for entry in filter(os.path.isabs, os.get_exec_path())
        if not is_venv(os.path.dirname(os.path.normpath(entry)))
        and not any(
            is_within(path, root) for path in (entry, os.path.realpath(entry)) for root in roots
        )
    )
    return os.pathsep.join(trusted) or os.defpath


def _find_work_tree(directory: str) -> str:
    """Return the root of the repository that contains `directory`, or else `directory`."""
    root = directory = os.path.realpath(directory)
    while not os.path.lexists(os.path.join(root, ".git")):
        if is_within(
            get_home_directory(), root := os.path.dirname(root)
        ) or root == os.path.dirname(root):
            return directory
    return root


def find_alternates(root: str, git_directory: str) -> list[str]:
    """Return the repository's alternate object directories, as after `git clone --shared`.

    An untrusted repository can list any path, so each must contain a commit of this history.
    """
    stores = [os.path.join(git_directory, "objects")]
    for directory in stores:
        for line in read_text(f"{directory}/info/alternates").splitlines():
            alternate = os.path.join(os.path.realpath(directory), line)
            is_new = os.path.realpath(alternate) not in map(os.path.realpath, stores)
            if is_new and os.path.isdir(alternate) and _has_shared_commit(alternate, root):
                stores.append(alternate)
    return stores[1:]


def _has_shared_commit(objects: str, root: str) -> bool:
    # Try branch tips first, which is fast. An outdated alternate still has the root commits.
    for selection in ("--no-walk", "--max-parents=0"):
        commits = _run_git(root, "rev-list", selection, "--all") or ""
        kinds = _run_git(root, "cat-file", "--batch-check", stdin=commits, objects=objects) or ""
        if " commit " in kinds:
            # rules out a parent of other object directories
            return os.path.isdir(f"{objects}/pack")
    return False


def find_linked_git_directories(root: str) -> list[str]:
    """Return the git directory, then any common directory, if `.git` is a gitfile or symlink.

    An untrusted `.git` can name any repository on the machine, so that repository must refer back
    to `root`, or have these same inodes in its index.
    """
    dot_git = os.path.join(root, ".git")
    if (pointer := read_text(dot_git).strip()).startswith("gitdir: "):
        directory = os.path.join(root, pointer.removeprefix("gitdir: "))
    elif os.path.islink(dot_git):
        directory = os.path.join(root, os.readlink(dot_git))
    else:
        return []
    real = os.path.realpath(directory)

    def is_resolved_to(path: str, expected: str) -> bool:
        return bool(path) and os.path.realpath(os.path.join(real, path)) == expected

    if is_resolved_to(read_text(os.path.join(real, "gitdir")).strip(), dot_git):
        # Ignore `commondir`, which could name any directory.
        worktrees = os.path.dirname(real)
        shared = os.path.dirname(worktrees)
        is_worktree = os.path.basename(worktrees) == "worktrees" and read_text(f"{shared}/HEAD")
        return [directory, shared] if is_worktree else []
    for line in read_text(os.path.join(real, "config")).splitlines():
        key, _, value = line.partition("=")
        if key.strip() == "worktree" and is_resolved_to(value.strip().strip('"'), root):
            return [directory]
    return [directory] if not is_within(real, root) and _has_indexed(root) else []


def _has_indexed(root: str) -> bool:
    """Return True if the index records the inode of a file in `root`, which cannot be forged."""
    listing = _run_git(root, "ls-files", "--debug", "-z") or ""
    for entry in re.finditer(r"([^\0\n]*)\0[^\0]*?\bino: (\d+)", listing):
        with suppress(OSError):
            is_same = os.lstat(path := f"{root}/{entry[1]}").st_ino % 2**32 == int(entry[2])
            if is_same and os.path.realpath(path) == path:
                return True
    return False
