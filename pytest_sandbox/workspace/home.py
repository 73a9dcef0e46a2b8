"""The initial contents of a sandbox's private home directory."""

import os
import re
from functools import cache

from pytest_sandbox.paths import get_home_directory, is_within, read_text
from pytest_sandbox.routing.policy import Policy
from pytest_sandbox.workspace import git

#: The settings that change what git does with a repository. None holds a secret. The commands of
#: filters other than LFS are left out, because an encryption filter's may hold a passphrase.
_GIT_KEYS = frozenset(
    """user.name user.email user.useconfigonly author.name author.email committer.name
    committer.email safe.directory safe.barerepository init.defaultbranch protocol.file.allow
    core.autocrlf core.eol core.safecrlf core.quotepath core.abbrev pull.rebase pull.ff merge.ff
    push.default push.autosetupremote filter.lfs.clean filter.lfs.smudge filter.lfs.process
    filter.lfs.required""".split()  # noqa: SIM905
)
#: The settings that name a file of patterns, and that file's default name in ~/.config/git.
_GIT_PATTERN_FILES = {"core.excludesfile": "ignore", "core.attributesfile": "attributes"}
#: A copy keeps each file's size and mtime, but not the inode, ctime or owner in git's index.
_GIT_COPY_CONFIG = "[core]\n\tcheckStat = minimal\n\ttrustctime = false\n"
#: These choose the version of a program on PATH.
_VERSION_FILES = (".tool-versions",)


@cache
def get_initial_files(project_root: str, *, is_copy: bool = False) -> dict[str, str]:
    """Return the initial files of the home directory, as a mapping from name to content.

    They are files, not variables, so a test that changes HOME loses them.

    `is_copy` is True if the sandbox has a copy of the project instead of an overlay.
    """
    contents = _build_git_files(project_root, is_copy=is_copy)
    for name in _VERSION_FILES:
        if text := read_text(os.path.join(get_home_directory(), name)):
            contents[name] = text
    return contents


def _build_git_files(project_root: str, *, is_copy: bool) -> dict[str, str]:
    """Return the files with which git sees the project's work tree as it does on the host."""
    user_settings = git.read_user_settings(project_root)
    settings = [(key, value) for key, value in user_settings if key in _GIT_KEYS]
    contents = {}
    config_directory = os.environ.get("XDG_CONFIG_HOME") or "~/.config"
    for key, name in _GIT_PATTERN_FILES.items():
        path = dict(user_settings).get(key, f"{config_directory}/git/{name}")
        if os.path.isabs(path := os.path.expanduser(path)) and (text := read_text(path)):
            contents[f".git{name}-global"] = text
            settings.append((key, f"~/.git{name}-global"))
    if is_copy and os.path.lexists(f"{project_root}/.git"):
        contents[".gitconfig-project"] = _GIT_COPY_CONFIG
        for directory in (f"{project_root}/", *git.find_linked_git_directories(project_root)[:1]):
            pattern = "**" + re.sub(r"[][*?\\\n]", "?", directory)  # the copy's path has a prefix
            settings.append((f"includeIf.gitdir:{pattern}.path", ".gitconfig-project"))
    if settings:
        contents[".gitconfig"] = "".join(_format_git_setting(*setting) for setting in settings)
    return contents


def _format_git_setting(key: str, value: str) -> str:
    def quote_text(text: str) -> str:
        return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'

    heading, _, name = key.rpartition(".")
    section, _, subsection = heading.partition(".")
    heading = f"{section} {quote_text(subsection)}" if subsection else section
    return f"[{heading}]\n\t{name} = {quote_text(value)}\n"


def get_links(policy: Policy) -> dict[str, str]:
    """Map home-relative names to the `read` and `write` paths in the host's home directory."""
    homes = (os.path.abspath(os.path.expanduser("~")), get_home_directory())
    targets: dict[str, str] = {}
    for path in (*filter(os.path.exists, policy.read), *policy.write):
        home = next((candidate for candidate in homes if is_within(path, candidate)), "/")
        if home == path:
            targets |= {name: os.path.join(path, name) for name in os.listdir(path)}
        elif home != os.path.dirname(home):
            targets[os.path.relpath(path, home).replace(os.sep, "/")] = path
    return targets
