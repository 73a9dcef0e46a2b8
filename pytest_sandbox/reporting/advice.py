"""Suggests settings that resolve denials, ready to paste in the user's configuration syntax."""

import json
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from pytest_sandbox.confined import OBSERVE_VARIABLE
from pytest_sandbox.reporting.denials import Denial
from pytest_sandbox.reporting.socket_warnings import list_socket_warnings

_FLAGS, _MARKER = "on the command line", "in the test's sandbox marker"


class Syntax(NamedTuple):
    """The source of a run's settings, which determines the syntax of suggestions."""

    #: The config file's name. Empty if there is none.
    file: str = ""
    #: Each setting's entries in the config file, and the settings that were given as flags.
    in_file: Mapping[str, Sequence[str]] = {}
    in_flags: frozenset[str] = frozenset()
    #: True in a marked run, where markers send tests to a sandbox.
    by_markers: bool = False
    #: The table header that pyproject.toml lacks and pytest requires, or "".
    missing_table: str = ""
    flag_prefix: str = "--sandbox-"

    def suggest_allow(self, denials: Sequence[Denial]) -> Iterator[str]:
        settings = (
            (denial.kind, denial.name, denial.in_marker)
            for denial in denials
            if denial.kind != "call"
        )
        yield from self._format_suggestions("To allow", settings)
        yield from list_socket_warnings(denials)
        calls = {denial.name for denial in denials if denial.kind == "call"}
        if "seccomp" in calls:
            yield "To allow a seccomp listener, stop observing subprocesses with this variable:"
            yield f"    {OBSERVE_VARIABLE}=0"
        if calls - {"seccomp"}:
            yield "To allow a system call, use the docker provider, or let native use namespaces"
            yield "instead of Landlock. On Ubuntu:"
            yield "    sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0"

    def suggest_hide(self, denials: Iterable[Denial]) -> Iterator[str]:
        entries = (("hide", f"{denial.kind}:{denial.name}", False) for denial in denials)
        return self._format_suggestions("Or, to keep blocking and accept the results", entries)

    def _format_suggestions(
        self, heading: str, entries: Iterable[tuple[str, str, bool]]
    ) -> Iterator[str]:
        locations: dict[str, dict[str, dict[str, None]]] = {}
        for key, value, in_marker in entries:
            location = _MARKER if in_marker else self._choose_location(key)
            locations.setdefault(location, {}).setdefault(key, {})[value] = None
        for location, settings in locations.items():
            if location == _FLAGS:
                yield f"{heading}, add {location}:"
                yield f"    {shlex.join(self._format_flags(settings))}"
            elif location == _MARKER:
                yield f"{heading}, add {location}:"
                yield "    " + ", ".join(
                    f"{key}={_to_marker_values(key, values)!r}" for key, values in settings.items()
                )
            else:
                yield f"{heading}, put {location}{''.join(map(self._format_merge_hint, settings))}:"
                yield from [f"    {self.missing_table}"] if self.missing_table else ()
                yield from (
                    f"    {line}"
                    for entry in settings.items()
                    for line in self._format_ini_key(*entry)
                )

    def _choose_location(self, key: str) -> str:
        """Return where `key` is already set, since a flag would replace the file's value."""
        if key in self.in_flags:
            return _FLAGS
        if not self.in_file and not self.in_flags and self.by_markers:
            return _MARKER
        if self.file and (self.in_file or not self.in_flags):
            return f"in {self.file}"
        return _FLAGS

    def _get_existing(self, key: str) -> Sequence[str]:
        """Return the existing entries of `key` to repeat, but never any variable's value."""
        entries = self.in_file.get(key, ())
        return () if key == "env" and any("=" in entry for entry in entries) else entries

    def _format_merge_hint(self, key: str) -> str:
        if self._get_existing(key):
            return f", in place of sandbox_{key}"
        return f", adding to what sandbox_{key} holds" if self.in_file.get(key) else ""

    def _format_flags(self, settings: Mapping[str, Iterable[str]]) -> Iterator[str]:
        for key, entries in settings.items():
            yield from (f"{self.flag_prefix}{key.replace('_', '-')}={entry}" for entry in entries)

    def _format_ini_key(self, key: str, added: Iterable[str]) -> Iterator[str]:
        entries = list(dict.fromkeys([*self._get_existing(key), *added]))
        if self.file.endswith(".toml"):
            yield f"sandbox_{key} = {json.dumps(entries, ensure_ascii=False)}"
            return
        quoted = [
            f'"{entry}"' if " #" in f" {entry}" or " ;" in f" {entry}" else entry
            for entry in entries
        ]
        yield f"sandbox_{key} =" + f" {quoted[0]}" * (len(quoted) == 1)
        yield from (f"    {entry}" for entry in quoted if len(quoted) > 1)


def _to_marker_values(key: str, entries: Iterable[str]) -> list[object]:
    return [int(entry) if key == "host_ports" else entry for entry in entries]
