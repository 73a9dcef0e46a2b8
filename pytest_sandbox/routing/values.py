"""Parsers for user-supplied values, given as text or as Python values.

Each raises a ValueError that says what was expected. The caller adds the value and its source.
"""

import math
import os
import re
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Literal

from pytest_sandbox.errors import suggest_choice
from pytest_sandbox.routing.policy import ANY_PROVIDER

_TRUE, _FALSE = ("true", "on", "yes", "1"), ("false", "off", "no", "0")
_NUMBER = r"(\d+(?:\.\d*)?|\.\d+)"
_SECONDS_PER_UNIT = {
    name: length
    for names, length in {
        "ms": 0.001,
        "s sec secs second seconds": 1,
        "m min mins minute minutes": 60,
        "h hr hrs hour hours": 3600,
        "d day days": 86400,
    }.items()
    for name in names.split()
}
_VARIABLE = r"(?!\[\w+\]$)([\w*?.-]|\[[^\]]+\])+"
_MAX_SECONDS = 20 * 86400
_MIN_MEMORY_BYTES = 16 << 20


def to_keyword(value: object) -> str:
    return str(value).strip().lower()


def parse_boolean(value: object) -> bool:
    if to_keyword(value) not in _TRUE + _FALSE:
        raise ValueError("expected true or false")
    return to_keyword(value) in _TRUE


def make_choice_parser(*choices: str) -> Callable[[object], str]:
    def parse_choice(value: object) -> str:
        if to_keyword(value) not in choices:
            raise ValueError(f"not a known choice. {suggest_choice(to_keyword(value), choices)}")
        return to_keyword(value)

    return parse_choice


def parse_network(value: object) -> bool | Literal["full"] | tuple[str, ...]:
    """Return a boolean, "full", or hosts in `HostRule`'s canonical form."""
    entries = (to_keyword(value),) if isinstance(value, bool) else parse_names(value)
    switches = [entry for entry in entries if entry in (*_TRUE, *_FALSE, "full")]
    if switches and len(entries) == 1:
        return "full" if switches == ["full"] else parse_boolean(switches[0])
    from pytest_sandbox.network.rules import FORMS, parse_rule

    if switches:
        raise ValueError(f"{switches[0]!r} cannot go with anything else. Give one switch, or hosts")
    if isinstance(value, str) and len(entries) == 1 and re.fullmatch(r"[a-z]+", entries[0]):
        raise ValueError(  # more likely a typo than a host name
            f"expected off, on, full, or hosts such as {FORMS}. For a host of that name, add its "
            f"port or a dot: {entries[0]}:5432 or {entries[0]}."
        )
    return tuple(sorted({str(parse_rule(entry)) for entry in entries})) or False


def parse_minutes(value: object) -> float:
    return _parse_time(value, 60, "minutes") / 60


def parse_seconds(value: object) -> float:
    if not (total := _parse_time(value, 1, "seconds")):
        raise ValueError("expected a time above zero")
    return total


def _parse_time(value: object, bare_unit: int, unit_name: str) -> float:
    text = to_keyword(value).replace(" ", "")
    total = math.nan
    if isinstance(value, timedelta):
        total = value.total_seconds()
    elif type(value) in (int, float) or re.fullmatch(_NUMBER, text):
        total = float(text) * bare_unit
    elif re.fullmatch(f"({_NUMBER}[a-z]+)+", text):
        parts = re.findall(f"{_NUMBER}([a-z]+)", text)
        total = sum(float(count) * _SECONDS_PER_UNIT.get(unit, math.nan) for count, unit in parts)
    if not 0 <= total <= _MAX_SECONDS:
        raise ValueError(
            f"expected {unit_name} from zero, or a time such as '90s', '5m' or '2h', up to 20 days"
        )
    return total


def parse_size(value: object) -> int:
    match = re.fullmatch(rf"{_NUMBER} *(?:([kmgt])i?)?b?", to_keyword(value)[:40])
    amount = int(float(match[1]) * 1024 ** " kmgt".index(match[2] or " ")) if match else 0
    if amount < _MIN_MEMORY_BYTES:
        raise ValueError("expected a size of 16M or more, such as '512M' or '2G'")
    return amount


def format_size(count: int) -> str:
    """Format a byte count in the syntax of `parse_size`."""
    return f"{count >> 30}G" if count % (1 << 30) == 0 else f"{count / (1 << 20):g}M"


def parse_dollars(value: object) -> float:
    text = to_keyword(value).removeprefix("$")
    if not re.fullmatch(_NUMBER, text):
        raise ValueError("expected US dollars, such as 5 or 0.50")
    return float(text)


class WorkerLimit(int):
    """The value of "auto": an upper limit, below which recorded durations decide."""


def parse_workers(value: object) -> int:
    if to_keyword(value) in ("auto", "logical"):
        affinity = getattr(os, "sched_getaffinity", None)
        return WorkerLimit(len(affinity(0)) if affinity else os.cpu_count() or 1)
    if not to_keyword(value).isdecimal() or int(to_keyword(value)) < 1:
        raise ValueError("expected a whole number from 1, or 'auto'")
    return int(to_keyword(value))


def parse_text(value: object) -> str:
    raw = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(raw, str) or "\0" in raw:
        raise ValueError("expected text")
    return _to_os_string(raw.strip())


def _to_os_string(text: str) -> str:
    """Return `text`, or its UTF-8 bytes if the locale cannot encode it, as a shell would."""
    try:
        os.fsencode(text)
    except UnicodeEncodeError:
        return os.fsdecode(text.encode())
    return text


def parse_path(entry: str, base: str) -> str:
    """Return `entry` as an absolute path. Reject what looks like several paths on one line."""

    def to_absolute(name: str) -> str:
        return os.path.abspath(os.path.join(base, os.path.expanduser(name)))

    existing = path = to_absolute(entry)
    while not os.path.lexists(existing) and existing != os.path.dirname(existing):
        existing = os.path.dirname(existing)
    missing = path[len(existing) :]
    if "," in missing or (" " in missing and os.path.lexists(to_absolute(entry.split()[0]))):
        raise ValueError(
            f"{entry!r} does not exist, and looks like several paths. Give each its own line, "
            "list element or flag. If it is one path, create it first."
        )
    return path


def expand_variable(entry: str) -> str | None:
    """Replace a leading `$NAME` or `${NAME}` in the path `entry` with the variable's value.

    Return None if the variable is unset or does not hold an absolute path.
    """
    if not (match := re.match(r"\$(?:(\w+)|\{(\w+)\})(?=/|$)", entry)):
        return entry
    value = os.environ.get(match[1] or match[2], "")
    return value + entry[match.end() :] if os.path.isabs(value) else None


def resolve_paths(entry: str, base: str, *, allow_glob: bool) -> list[str]:
    """Return the absolute paths for one entry of `read` or `write`, relative to `base`.

    A path that exists is never treated as a glob. A glob with no match is returned as it is.
    """
    if (expanded := expand_variable(entry)) is None:
        return []
    path = os.path.abspath(os.path.join(base, os.path.expanduser(expanded)))
    if not allow_glob or os.path.lexists(path) or not re.search(r"[*?[]", entry):
        return [parse_path(expanded, base)]
    import glob

    # `base` and the home directory may themselves contain glob characters.
    root_directory = path
    while not os.path.isdir(root_directory):
        root_directory = os.path.dirname(root_directory)
    pattern = os.path.relpath(path, root_directory)
    matches = glob.glob(pattern, root_dir=root_directory, recursive=True)
    return [os.path.normpath(os.path.join(root_directory, match)) for match in matches] or [path]


def parse_lines(value: object) -> tuple[str, ...]:
    """Return one entry per line or list element, so entries can contain spaces and commas."""
    if isinstance(value, set | frozenset):
        value = sorted(value, key=str)
    entries = value if isinstance(value, list | tuple) else [value]
    texts = (parse_text(str(entry) if type(entry) is int else entry) for entry in entries)
    stripped = (line.strip() for entry in texts for line in entry.splitlines())
    return tuple(dict.fromkeys(filter(None, stripped)))


def parse_words(value: object) -> tuple[str, ...]:
    tokens = (name for line in parse_lines(value) for name in line.replace(",", " ").split())
    return tuple(dict.fromkeys(tokens))


def parse_names(value: object) -> tuple[str, ...]:
    return parse_words([line.lower() for line in parse_lines(value)])


def parse_side_effect_kinds(value: object) -> tuple[str, ...]:
    """Return the kinds that `value` names. "none" lets a flag or a marker replace a default."""
    kinds = ("project-write", "home-write", "process")
    parse_name = make_choice_parser(*kinds, "all", "none")
    selected = {parse_name(name.replace("_", "-")) for name in parse_names(value)}
    return tuple(kind for kind in kinds if not selected.isdisjoint((kind, "all")))


def parse_ports(value: object) -> tuple[int, ...]:
    if not all(port.isdecimal() and 0 < int(port) < 65536 for port in parse_words(value)):
        raise ValueError("expected port numbers from 1 to 65535")
    return tuple(sorted({int(port) for port in parse_words(value)}))


def parse_globs(value: object) -> tuple[str, ...]:
    parts = (part for line in parse_lines(value) for part in re.split(r",|\s+(?=\*)", line))
    patterns = parse_lines(list(parts))
    if any(os.path.isabs(glob) or ".." in glob.split("/") for glob in patterns):
        raise ValueError("expected globs under the rootdir, such as 'reports/*.png'")
    return patterns


def parse_variables(value: object) -> tuple[tuple[str, str | None], ...]:
    variables: dict[str, str | None] = {}
    if isinstance(value, Mapping):
        for name, setting in value.items():
            if setting is None and name:  # removed from a simulated machine: see `overrides`
                continue
            if not isinstance(setting, str | int | float | os.PathLike) or "\0" in str(setting):
                raise ValueError(f"expected text as the value of {name}")
            variables[parse_text(name)] = _to_os_string(str(setting))
    else:
        for line in parse_lines(value):
            listed, equals, setting = line.partition("=")
            variables |= dict.fromkeys(parse_words(listed))
            if equals:
                variables[(parse_words(listed) or ("",))[-1]] = setting.lstrip()
    for name, setting in variables.items():
        if not re.fullmatch(_VARIABLE if setting is None else r"[^=\s#;'\"]+", name):
            raise ValueError(
                f"{name!r} is not a variable's name. Expected names or globs such as DB_*, "
                "NAME=VALUE, or a dict of values."
            )
    return tuple(variables.items())


def parse_images(value: object) -> tuple[tuple[str, str], ...]:
    if isinstance(value, Mapping):
        images = {to_keyword(provider): parse_text(image) for provider, image in value.items()}
    else:
        parts = (entry.rpartition("=") for entry in parse_words(_strip_around_equals(value)))
        images = {to_keyword(provider) or ANY_PROVIDER: image for provider, _, image in parts}
    if not all(images.values()):
        raise ValueError("expected an image's name, or one for each provider")
    return tuple(sorted(images.items()))


def _strip_around_equals(value: object) -> list[str]:
    """Return the lines of `value`, without whitespace around equals signs."""
    return ["=".join(part.strip() for part in line.split("=")) for line in parse_lines(value)]
