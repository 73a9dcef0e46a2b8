"""Finds the output paths and snapshot directories that the command line and the ini keys name.

An output is declared if the known-plugins table lists its option. Any other is inferred from the
option's name and help text, and an inference never permits overwriting or deleting a file.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import takewhile
from typing import Literal, NamedTuple

import pytest

from pytest_sandbox.compat import known, pytest_private

#: Prefixes of flags whose files the host writes itself, or downloads by another mechanism.
_NOT_RETURNED = (
    "--sandbox", "--cov", "--junit", "--log-file", "--log-cli", "--debug", "--basetemp",
    "--rootdir",
)  # fmt: skip
# Not compiled, since most runs have no flag to match them against.
_INPUT_FLAG = r"conf|input|baseline|load|read|from|compare|template|base-?dir|ignore|expect"
_OUTPUT_FLAG = r"\bout(put|dir|file)?\b|report|result|export"
_OUTPUT_HELP = r"(?i)\b(write|written|save|store|creat|generat|dump|output|export)"
_FILE_FLAG = r"json|html|xml|csv|log|file|dir|path|folder|to$"
_FILE_HELP = r"(?i)\b(file|dir|folder|path)"
_PATH_KEY = r"(file|dir|directory|folder|path)$"
_PATH_VALUE = r"/|\.[a-zA-Z]\w*$"
_UPDATE_FLAG = (
    r"--(.*-)?(regen|(snapshot|golden|baseline)s?-update|update-(snapshot|golden|baseline)"
    r"|record-mode(?!=none)|vcr-record(?!=none))"
)
_SNAPSHOT_DIRECTORIES = r"_*(snapshot|golden|baseline|cassette)s?_*"

#: What a sandbox may do to the host's files. Each permission implies the preceding ones.
Permission = Literal["create", "overwrite", "delete"]


class OutputOption(NamedTuple):
    """A flag or an ini key whose value is a path that may be written."""

    name: str
    value: str
    permission: Permission
    #: False if the option only looks like a path. An existing path is then taken for an input.
    is_certain: bool
    #: True if the plugin or conftest that defines the option is loaded on the host too.
    is_defined_on_host: bool
    #: The other files that the plugin writes in the same directory.
    siblings: tuple[known.StatePath, ...] = ()


class SnapshotPatterns(NamedTuple):
    """For each permission, a regular expression for the rootdir-relative paths that have it."""

    create: str
    overwrite: str
    delete: str


def iter_flag_values(args: Sequence[str]) -> Iterator[tuple[int, str, str]]:
    """Yield (index of the value's word, flag, possible value) for each long flag."""
    for position, word in enumerate(args):
        flag, equals, value = word.partition("=")
        if word == "--":
            return
        if flag.startswith("--") and equals:
            yield position, flag, value
        elif flag.startswith("--") and args[position + 1 :][:1] and args[position + 1][:1] != "-":
            yield position + 1, flag, args[position + 1]


def list_flags(args: Sequence[str]) -> set[str]:
    """Return each long flag of `args` as it was typed, and as FLAG=VALUE if a value may follow."""
    typed = {word for word in takewhile("--".__ne__, args) if word.startswith("--")}
    return typed | {f"{flag}={value}" for _, flag, value in iter_flag_values(args)}


def find_output_options(
    config: pytest.Config, args: Sequence[str], plugins: Sequence[known.Quirks]
) -> list[OutputOption]:
    """Return the options that the loaded `plugins` declare as output, then the inferred ones."""
    declared_names = {name for plugin in plugins for name in plugin.outputs}
    inferred = (*_infer_flags(config, args), *_infer_ini_keys(config))
    return [
        *_find_declared_options(config, args, plugins),
        *(option for option in inferred if option.name not in declared_names),
    ]


def _find_declared_options(
    config: pytest.Config, args: Sequence[str], plugins: Sequence[known.Quirks]
) -> Iterator[OutputOption]:
    last_values = {flag: value for _, flag, value in iter_flag_values(args)}
    flag_names = {flag.partition("=")[0] for flag in list_flags(args)}
    for plugin in plugins:
        for name in plugin.outputs:
            is_flag = name.startswith("--")
            value = last_values.get(name) if is_flag else pytest_private.get_raw_ini(config, name)
            if value and isinstance(value, str):
                is_cleared = plugin.cleared_by.get(name) in flag_names
                yield OutputOption(
                    name,
                    value,
                    "delete" if is_cleared else "overwrite",
                    is_certain=True,
                    is_defined_on_host=True,
                    siblings=plugin.sibling_outputs.get(name, ()),
                )


def _infer_flags(config: pytest.Config, args: Sequence[str]) -> Iterator[OutputOption]:
    for index, flag, value in iter_flag_values(args):
        if _is_ruled_out(flag, value):
            continue
        attributes = pytest_private.get_option_attributes(config, flag)
        if attributes and not attributes["takes_text"]:
            continue
        is_written = _is_written(flag, value, attributes.get("help", ""))
        if is_written or re.search(_FILE_FLAG, flag):
            # The host does not know a conftest's flag, which may be a switch before a test path.
            is_certain = is_written and (bool(attributes) or args[index] != value)
            yield OutputOption(flag, value, "create", is_certain, bool(attributes))


def _infer_ini_keys(config: pytest.Config) -> Iterator[OutputOption]:
    undeclared_keys = pytest_private.list_undeclared_ini_keys(config)
    for key, help_text in pytest_private.get_ini_help(config).items():
        flag, value = "--" + key.replace("_", "-").lower(), pytest_private.get_raw_ini(config, key)
        if not isinstance(value, str) or _is_ruled_out(flag, value) or "\n" in value:
            continue
        # An ini value is often not a path, so the key's name or its value must indicate one.
        is_path = re.search(_PATH_KEY, flag) or re.search(_PATH_VALUE, value)
        if is_path and _is_written(flag, value, help_text):
            yield OutputOption(key, value, "create", True, key not in undeclared_keys)


def _is_ruled_out(flag: str, value: str) -> bool:
    is_input = bool(re.search(_INPUT_FLAG, flag))
    return not value or "://" in value or flag.startswith(_NOT_RETURNED) or is_input


def _is_written(flag: str, value: str, help_text: str) -> bool:
    is_path = (
        re.search(_FILE_FLAG, flag)
        or re.search(_FILE_HELP, help_text)
        or re.search(_PATH_VALUE, value)
    )
    return bool(re.search(_OUTPUT_FLAG, flag) or (is_path and re.search(_OUTPUT_HELP, help_text)))


def find_snapshot_patterns(
    args: Sequence[str], plugins: Sequence[known.Quirks]
) -> SnapshotPatterns | None:
    """Return the snapshot paths that flags in `args` allow to be updated, or None if none does."""
    flags = [
        flag
        for flag in list_flags(args)
        if not flag.startswith(_NOT_RETURNED) and ("=" in flag or "record" not in flag)
    ]
    if not (update_flags := [flag for flag in flags if re.match(_UPDATE_FLAG, flag)]):
        return None
    rules = [
        rule
        for rule in (*known.SNAPSHOT_UPDATE_FLAGS, *(r for p in plugins for r in p.snapshots))
        if any(re.fullmatch(rule.flag, flag) for flag in flags)
    ]
    overwritten = [rule.overwrites for rule in rules]
    deleted = [rule.deletes for rule in rules]
    created = [_SNAPSHOT_DIRECTORIES]
    if any("regen" in flag for flag in update_flags):
        created.append(known.MODULE_DIRECTORY)
    if "__snapshots__" in deleted:  # syrupy has an option that renames this directory
        names = [value for _, flag, value in iter_flag_values(args) if flag == "--snapshot-dirname"]
        for directories in (created, overwritten, deleted):
            directories += map(re.escape, names[-1:])
    return SnapshotPatterns(*map(_build_path_pattern, (created, overwritten, deleted)))


def _build_path_pattern(directory_patterns: Iterable[str]) -> str:
    """Return a regular expression for the paths under any of `directory_patterns`.

    Its group `directory` matches the outermost snapshot directory.
    """
    names = "|".join(filter(None, directory_patterns)) or "(?!)"
    return rf"(?!.*\.(py|lock)$)(?P<directory>([^/.][^/]*/)*?({names}))(/.*)?"


def with_values(args: Sequence[str], moved: dict[str, tuple[str, str]]) -> list[str]:
    """Return `args` with the values of the options in `moved` replaced.

    `moved` maps each FLAG=VALUE and KEY=VALUE to (new value, old path).
    """
    words = list(args)
    for position, flag, value in iter_flag_values(args):
        if new := moved.get(f"{flag}={value}"):
            words[position] = words[position].removesuffix(value) + new[0]
    keys = (f"{word.partition('=')[0]}={new}" for word, (new, _) in moved.items() if word[0] != "-")
    end = words.index("--") if "--" in words else len(words)
    words[end:end] = (f"--override-ini={override}" for override in keys)
    return words
