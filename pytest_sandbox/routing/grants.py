"""Grants for markers. In a whole run markers are untrusted, so host access needs a grant."""

import os
from collections.abc import Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any

from pytest_sandbox.paths import is_within
from pytest_sandbox.routing import values

KINDS = ("host", "env", "read", "write", "host_ports")
#: A kind, and the one variable, path or port that it is limited to ("" for all).
Grant = tuple[str, str]


def parse_grants(value: object) -> tuple[Grant, ...]:
    grants = []
    for line in values.parse_lines(value):
        for entry in line.split(","):
            kinds, _, subject = entry.partition(":")
            known = [
                values.make_choice_parser(*KINDS)(kind.replace("-", "_")) for kind in kinds.split()
            ]
            if subject and not known:
                raise ValueError("expected a kind before the colon, such as env:DB_URL")
            grants += [(kind, "") for kind in known[:-1]]
            grants += [(kind, subject.strip()) for kind in known[-1:]]
    return tuple(grants)


def find_missing_grants(
    marker: Mapping[str, Any], defaults: Mapping[str, Any], grants: Iterable[Grant], rootdir: str
) -> list[str]:
    """Return the grants that the parsed `marker` lacks, in `sandbox_allow` syntax."""
    granted = [*grants, *_iter_permissions(defaults)]
    missing = []
    for kind, subject in _iter_permissions(marker):
        if not any(_is_granted(grant, kind, subject, rootdir) for grant in granted):
            if kind in ("read", "write") and is_within(subject, rootdir):
                subject = os.path.relpath(subject, rootdir)
            missing.append(f"{kind}:{subject}" if subject else kind)
    return missing


def _iter_permissions(arguments: Mapping[str, Any]) -> Iterator[Grant]:
    if "host" in (arguments.get("provider") or ()):
        yield "host", ""
    # A variable with an explicit value reveals nothing about the host.
    yield from (("env", name) for name, value in arguments.get("env") or () if value is None)
    for kind in ("read", "write", "host_ports"):
        yield from ((kind, str(subject)) for subject in arguments.get(kind) or ())
    if isinstance(hosts := arguments.get("network"), tuple):
        from pytest_sandbox.network.addresses import is_local_address
        from pytest_sandbox.network.rules import parse_rule

        for rule in map(parse_rule, hosts):
            if rule.is_host_port or (rule.address and is_local_address(rule.address)):
                yield "host_ports", str(rule.port or "")


def _is_granted(grant: Grant, kind: str, subject: str, rootdir: str) -> bool:
    granted_kind, limit = grant
    if granted_kind != kind:
        return False
    if not limit or limit == subject:
        return True
    if kind in ("read", "write"):
        directory = os.path.realpath(os.path.join(rootdir, os.path.expanduser(limit)))
        return is_within(os.path.realpath(subject), directory)
    # A glob in the marker could match more than the grant does, so it must be granted verbatim.
    return not any(char in subject for char in "*?[") and fnmatchcase(subject, limit)
