"""Parses and matches `hide` entries, such as `env:AWS_*` and `read:.env`."""

import os
import re
from collections.abc import Iterable
from fnmatch import fnmatchcase

from pytest_sandbox.paths import is_within
from pytest_sandbox.routing import values

KINDS = ("env", "read", "write", "host_ports", "network", "call")
EVERYTHING = "*"
#: (kind or EVERYTHING, name). The name is a variable, path, port, host or glob; "" matches all.
Subject = tuple[str, str]
_NEXT_ENTRY = rf"(?i)[,\s]+(?=(?:{'|'.join(KINDS)}|host-ports|\*)(?:[:,\s]|$))|,\s*$"


def parse_subjects(value: object) -> tuple[Subject, ...]:
    entries = (
        part.strip() for line in values.parse_lines(value) for part in re.split(_NEXT_ENTRY, line)
    )
    return tuple(dict.fromkeys(map(_parse_subject, filter(None, entries))))


def matches_any(subjects: Iterable[Subject], kind: str, name: str, rootdir: str) -> bool:
    """Return True if a subject matches. A path `name` may start with `~` or be under `rootdir`."""
    return any(
        subject_kind == EVERYTHING
        or (
            subject_kind == kind and (not pattern or _matches_pattern(kind, pattern, name, rootdir))
        )
        for subject_kind, pattern in subjects
    )


def _parse_subject(entry: str) -> Subject:
    if entry == EVERYTHING:
        return EVERYTHING, ""
    kind, _, name = (part.strip() for part in entry.partition(":"))
    kind = kind.lower().replace("-", "_")
    if kind not in KINDS:
        raise ValueError(
            f"{entry!r} does not begin with one of {', '.join(KINDS)}. Write such as env:AWS_*, "
            "read:.env, host_ports:6379 or network:api.example.com, or * for everything"
        )
    if kind == "host_ports" and not re.fullmatch(r"|\*|[1-9]\d{0,4}", name):
        raise ValueError(f"{name!r} is not one port. Write such as host_ports:6379")
    if kind in ("env", "network") and re.search(r"[,\s]", name):
        raise ValueError(f"{entry!r} names several. Put {kind}: before each")
    return kind, name


def _matches_pattern(kind: str, pattern: str, name: str, rootdir: str) -> bool:
    if kind in ("read", "write"):
        if pattern == name:
            return True
        expanded = (values.expand_variable(entry) or entry for entry in (pattern, name))
        root, path = (os.path.join(rootdir, os.path.expanduser(entry)) for entry in expanded)
        root, path = os.path.normpath(root), os.path.normpath(path)
        is_inside = is_within(os.path.realpath(path), os.path.realpath(root))
        return is_inside or is_within(path, root) or fnmatchcase(path, root)
    if kind == "network":
        variants = (name, name.rpartition(":")[0] or name)
        # the brackets of an IPv6 address are literal
        pattern = pattern.lower().replace("[", "[[]")
        return any(fnmatchcase(variant, pattern) for variant in variants)
    return fnmatchcase(name, pattern)
