"""Checks whether the host has what a sandbox looked up. The result never reaches the sandbox."""

import ipaddress
import os
import re
import shutil
from collections.abc import Callable, Collection, Iterator, Mapping
from fnmatch import fnmatch, fnmatchcase
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from pytest_sandbox.filesystem.snapshot import CACHE_DIRECTORY_NAMES
from pytest_sandbox.filesystem.source_paths import strip_install_directory
from pytest_sandbox.network.ports import is_host_listening
from pytest_sandbox.paths import get_home_directory, is_within, iter_ancestors
from pytest_sandbox.protocol.to_host import Lookup
from pytest_sandbox.routing.policy import Policy
from pytest_sandbox.simulation import markers
from pytest_sandbox.workspace import xauthority
from pytest_sandbox.workspace.environment import ALLOWED, MACHINE_VARIABLES
from pytest_sandbox.workspace.pathmap import PathMap
from pytest_sandbox.workspace.project import Project

if TYPE_CHECKING:
    from pytest_sandbox.runner.denials.inference import ReadInference

#: Not denials: in a sandbox these default to paths under its private home directory.
_XDG_VARIABLES = {
    "XDG_RUNTIME_DIR",
    *(f"XDG_{kind}_HOME" for kind in ("CACHE", "CONFIG", "DATA", "STATE")),
}
#: Programs test for these in order to create them, and a sandbox has its own.
_BASE_DIRECTORIES = {"~/.cache", "~/.config", "~/.local", "~/.local/share", "~/.local/state"}
#: Other programs' files in these directories are not an input of a test that lists them.
_TEMP_DIRECTORIES = ("/tmp", "/var/tmp", "/dev/shm")
#: Suggested instead of one socket in it, because `xvfb-run` varies the display's number.
_X11_SOCKET_DIRECTORY = "/tmp/.X11-unix"
#: A program that a tool has downloaded, such as a browser, needs the files around it.
_TOOL_CACHE = re.compile(r"~/(\.cache|Library/Caches)/[^/]+(?=/)")
#: The maximum number of entries of a blocked directory to search for a pattern match.
_MAX_ENTRIES = 20_000
_MAX_MATCHES = 20


class HostResource(NamedTuple):
    """A variable, path, program, port or remote host. The fields match those of `Denial`."""

    kind: str
    name: str
    noun: str
    #: True if it is in the project, or is the target of a symlink in the project.
    is_in_project: bool = False
    #: The run tried to create a path, and `name` is the directory that would contain it.
    is_parent: bool = False


class HostView:
    """Compares the host with a sandbox that has the variables `passed` and lacks `left_out`."""

    def __init__(
        self,
        project: Project,
        policy: Policy,
        paths: PathMap,
        environ: Mapping[str, str],
        passed: Collection[str],
        left_out: Collection[str],
    ) -> None:
        self.project, self._policy, self._paths = project, policy, paths
        self._environ = environ
        self._blocked = environ.keys() - passed - MACHINE_VARIABLES - _XDG_VARIABLES
        inherited = (environ.keys() & passed) - {name for name, value in policy.env if value}
        self._passed_explicitly = inherited - ALLOWED - MACHINE_VARIABLES
        # the simulation profile determines the provider's marker variables
        if policy.simulate:
            removed = filter(markers.is_marker_variable, self._blocked)
            self._blocked -= {*removed, *policy.overrides.unset}
        self._excluded = left_out
        self._cache: dict[tuple[object, ...], list[HostResource]] = {}

    @cached_property
    def inference(self) -> "ReadInference":
        from pytest_sandbox.runner.denials.inference import ReadInference

        return ReadInference(self.project.root, self._blocked, self._environ.get("PATH"))

    def find_resources(self, lookup: Lookup, refused_hosts: Collection[str]) -> list[HostResource]:
        """Return the resources blocked from `lookup`, or those accessed if it succeeded."""
        key = lookup.kind, lookup.subject, lookup.patterns, lookup.is_found
        if key in self._cache:
            return self._cache[key]
        try:
            resources = list(
                self._iter_accessed(lookup)
                if lookup.is_found
                else self._iter_denied(lookup, refused_hosts)
            )
            resources = [self._to_sibling(resource, lookup) for resource in resources]
        except (OSError, ValueError):  # the subject is untrusted and may be invalid
            return []
        # the other kinds are cheap
        if lookup.kind in ("listing", "entry", "module", "program"):
            self._cache[key] = resources
        return resources

    def find_blocked_address(self, host: str, port: int) -> Iterator[HostResource]:
        """Yield the resource for a failed connection, unless it would fail on the host too."""
        if _is_loopback(host):
            if port not in self._policy.host_ports and is_host_listening(port):
                yield HostResource("host_ports", str(port), "port")
        elif not (host.rstrip(".").endswith(".invalid") or self._policy.simulate):
            yield _make_network_resource(host, port)

    def list_display_resources(self) -> Iterator[HostResource]:
        """Yield what a client of the host's X display needs, except variables that were passed."""
        if not (display := self._environ.get("DISPLAY")):
            return
        for name in sorted(self._blocked & {"DISPLAY", "XAUTHORITY"}):
            yield HostResource("env", name, "variable")
        if xauthority.find_authority_file():
            is_named = self._environ.get("XAUTHORITY")
            yield HostResource("read", "$XAUTHORITY" if is_named else "~/.Xauthority", "file")
        if display.startswith((":", "unix:")) and os.path.isdir(_X11_SOCKET_DIRECTORY):
            yield HostResource("write", _X11_SOCKET_DIRECTORY, "folder")

    def format_path(self, path: str) -> str:
        """Return `path` in the form used in settings: relative to the rootdir or to `~`."""
        home = get_home_directory()
        if is_within(path, self.project.root):
            return os.path.relpath(path, os.path.realpath(self.project.rootdir))
        return "~" + path.removeprefix(home) if home != "/" and is_within(path, home) else path

    def format_location(self, location: str) -> str:
        """Shorten `location` to its package path for a library, or its project path."""
        path = strip_install_directory(location)
        return self.format_path(path) if os.path.isabs(path) else path

    def _to_sibling(self, resource: HostResource, lookup: Lookup) -> HostResource:
        """Name a path beside the project with `..`, unless the project spells it otherwise."""
        if resource.kind not in ("read", "write") or not resource.name.startswith(("/", "~/")):
            return resource
        parent, path = os.path.dirname(self.project.root), self._to_host_path(resource.name)
        is_named = lookup.by_project and (lookup.location or not lookup.command)
        if (
            not (is_named or resource.is_in_project)
            or path == parent
            or not is_within(path, parent)
        ):
            return resource
        name = os.path.relpath(path, parent).partition(os.sep)[0]
        source = os.fsdecode(self.inference.code.read_file(lookup.location.rpartition(":")[0]))
        values = (self._environ[variable] for variable in self._passed_explicitly)
        is_absolute = any(f"{parent}/{name}" in text for text in (source, *values))
        # Most paths in these are unrelated to where the project is.
        is_shared = parent in ("/", *_TEMP_DIRECTORIES) or (
            resource.name.startswith("~/") and is_within(get_home_directory(), parent)
        )
        if is_absolute or (is_shared and f"../{name}" not in source):
            return resource
        return resource._replace(name=os.path.relpath(path, os.path.realpath(self.project.rootdir)))

    def _iter_accessed(self, lookup: Lookup) -> Iterator[HostResource]:
        if lookup.kind == "variable":
            yield HostResource("env", lookup.subject, "variable")
        elif lookup.kind == "address":
            host, _, port = lookup.subject.rpartition(":")
            yield (
                HostResource("host_ports", port, "port")
                if _is_loopback(host)
                else _make_network_resource(host, int(port))
            )
        else:
            yield self._make_path_resource(
                self._to_host_path(lookup.subject), "write" if lookup.kind == "write" else "read"
            )

    def _iter_denied(
        self, lookup: Lookup, refused_hosts: Collection[str]
    ) -> Iterator[HostResource]:
        subject, patterns = lookup.subject, lookup.patterns.split("\n")
        match lookup.kind:
            case "variable":
                is_prefix = subject.endswith("*")
                names = (
                    (name for name in self._blocked if fnmatchcase(name, subject))
                    if is_prefix
                    else self._blocked & {subject}
                )
                yield from (HostResource("env", name, "variable") for name in sorted(names))
            case "address":
                host, _, port = subject.rpartition(":")
                # With network access, only the provider can distinguish a denial from a failure.
                is_open = self._policy.network or self._policy.hosts
                if not is_open or _is_loopback(host) or host in refused_hosts:
                    yield from self.find_blocked_address(host, int(port))
            case "call":
                yield HostResource("call", subject, "system call")
            case "program":
                if executable := shutil.which(subject, path=self._environ.get("PATH")):
                    yield HostResource(
                        "read", self.format_path(os.path.abspath(executable)), "program"
                    )
            case "path":
                yield from self._iter_blocked_path(self._to_host_path(subject))
            case "module":
                yield from self._iter_blocked_path(self._to_host_path(f"{subject}.py"))
                yield from self._iter_blocked_matches(self._to_host_path(subject), ["*.py"])
            case "write":
                yield from self._iter_blocked_write(self._to_host_path(subject))
            case "entry":
                yield from self._iter_blocked_matches(self._to_host_path(subject), patterns)
            case "listing" if subject not in _TEMP_DIRECTORIES:
                unseen = self._list_missing_entries(
                    self._to_host_path(subject), lookup.entries.split("\n")
                )
                matches = (
                    resource
                    for path in unseen
                    for resource in self._iter_blocked_matches(path, patterns)
                )
                yield from islice(matches, _MAX_MATCHES)

    def _list_missing_entries(self, directory: str, listed: list[str]) -> list[str]:
        """Return the entries of `directory` on the host that the sandbox's listing lacked."""
        if is_within(real := os.path.realpath(directory), self.project.root):
            return sorted(self._excluded_by_directory.get(real, ()))
        return [
            os.path.join(directory, name) for name in sorted({*os.listdir(directory)} - {*listed})
        ]

    def _to_host_path(self, path: str) -> str:
        if f"{path}/".startswith("~/"):
            return get_home_directory() + path[1:]
        paths, directory = self._paths, os.path.dirname(path)
        is_known = os.path.lexists(path) or (os.path.isdir(directory) and directory != os.sep)
        if paths.preserves_parents or is_known or is_within(path, paths.host_root):
            return path
        # In a relocated copy, `..` refers to the project's siblings on the host.
        relative = os.path.relpath(path, paths.sandbox_root.removeprefix(paths.mirror))
        return os.path.normpath(os.path.join(paths.host_root, relative))

    def _iter_blocked_path(self, path: str) -> Iterator[HostResource]:
        if not os.path.exists(path) or (self.format_path(path) in _BASE_DIRECTORIES):
            return
        root, real = self.project.root, os.path.realpath(path)
        if not is_within(real, root):
            # Allowing the symlink exposes everything under its target.
            links = (parent for parent in iter_ancestors(path, root) if os.path.islink(parent))
            link = min(links, default=None)
            if link or not (self._policy.simulate or _is_machine_marker(real)):
                yield self._make_path_resource(link or path, "read")._replace(
                    is_in_project=bool(link)
                )
        elif hidden := self._find_hidden_path(real):  # otherwise a test deleted it
            is_settings = not is_within(hidden, f"{root}/.git")
            yield self._make_path_resource(hidden, "read")._replace(is_in_project=is_settings)

    def _find_hidden_path(self, real: str) -> str | None:
        parts = real.removeprefix(self.project.root).split(os.sep)
        if CACHE_DIRECTORY_NAMES.intersection(parts) or parts[-1].startswith(".coverage"):
            return None  # tools' own state
        directories = self._excluded_by_directory
        is_excluded = any(
            path in directories.get(os.path.dirname(path), ()) for path in iter_ancestors(real)
        )
        return real if is_excluded or self._is_emptied(real) else None

    def _is_emptied(self, directory: str) -> bool:
        """Return True if every entry is excluded, so a remote sandbox lacks `directory`."""
        if self._policy.simulate or directory not in self._excluded_ancestors:
            return False
        excluded = self._excluded_by_directory.get(directory, ())
        return all(
            entry.path in excluded or self._is_emptied(entry.path)
            for entry in [*os.scandir(directory)]
        )

    def _iter_blocked_matches(self, path: str, patterns: list[str]) -> Iterator[HostResource]:
        """Yield the blocked directory entry `path` if it is or contains a match of `patterns`."""
        included = [pattern for pattern in patterns if not pattern.startswith("!")]
        skipped = [pattern[1:] for pattern in patterns if pattern.startswith("!")]

        def matches_name(name: str) -> bool:
            is_plain = not name.startswith(".")
            return any(
                fnmatch(name, pattern) and (is_plain or pattern.strip("*")) for pattern in included
            )

        def is_skipped(directory: str) -> bool:
            name = os.path.basename(directory)
            is_venv = os.path.exists(f"{directory}/pyvenv.cfg")
            return is_venv or any(fnmatch(name, pattern) for pattern in (".*", *skipped))

        if _contains_match(path, matches_name, is_skipped):
            yield from self._iter_blocked_path(path)

    def _iter_blocked_write(self, path: str) -> Iterator[HostResource]:
        nearest = next(parent for parent in iter_ancestors(path) if os.path.exists(parent))
        is_path_or_parent = nearest in (path, os.path.dirname(path)) and nearest != os.sep
        is_outside = not is_within(os.path.realpath(nearest), self.project.root)
        if not is_outside:  # a hidden file that is opened for update
            yield from self._iter_blocked_path(path)
        elif is_path_or_parent and os.access(nearest, os.W_OK):
            yield self._make_path_resource(nearest, "write")._replace(is_parent=nearest != path)

    def _make_path_resource(self, path: str, kind: str) -> HostResource:
        name = self._variable_references.get(path) or self.format_path(path)
        if os.path.dirname(path) == _X11_SOCKET_DIRECTORY:
            return HostResource("write", _X11_SOCKET_DIRECTORY, "folder")
        is_program = kind == "read" and os.path.isfile(path) and os.access(path, os.X_OK)
        if is_program and (tool_cache := _TOOL_CACHE.match(name)):
            return HostResource("read", tool_cache[0], "program")
        if Path(path).is_socket():  # a connection is a write
            return HostResource("write", name, "socket")
        return HostResource(kind, name, "folder" if os.path.isdir(path) else "file")

    @cached_property
    def _variable_references(self) -> dict[str, str]:
        """Map each path that `env` passes in to `$NAME`, which is also valid on other machines."""
        names = sorted(self._passed_explicitly, reverse=True)
        return {
            os.path.normpath(self._environ[name]): f"${name}"
            for name in names
            if os.path.isabs(self._environ[name])
        }

    @cached_property
    def _excluded_ancestors(self) -> set[str]:
        return {
            parent
            for directory in self._excluded_by_directory
            for parent in iter_ancestors(directory)
        }

    @cached_property
    def _excluded_by_directory(self) -> dict[str, set[str]]:
        directories: dict[str, set[str]] = {}
        for path in self._excluded:
            directories.setdefault(os.path.dirname(path), set()).add(path)
        return directories


def _contains_match(
    root: str, matches: Callable[[str], bool], is_skipped: Callable[[str], bool]
) -> bool:
    if not os.path.isdir(root):
        return matches(os.path.basename(root))
    if is_skipped(root):
        return False
    entry_count = 0
    for directory, directories, files in os.walk(root):
        # Assume a match if the tree is too large to search.
        if any(map(matches, files)) or (entry_count := entry_count + len(files) + 1) > _MAX_ENTRIES:
            return True
        directories[:] = (name for name in directories if not is_skipped(f"{directory}/{name}"))
    return False


def _is_machine_marker(path: str) -> bool:
    """Return True for files such as /.dockerenv, which a sandbox is expected to lack."""
    return any(is_within(path, marker) for marker in markers.PATHS if marker.startswith("/"))


def _make_network_resource(host: str, port: int) -> HostResource:
    name = f"[{host}]" if ":" in host else host
    return HostResource("network", f"{name}:{port}" if port else name, "host")


def _is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host.removeprefix("::ffff:"))
    except ValueError:
        return host.rstrip(".").rpartition(".")[2] == "localhost"
    return address.is_loopback or address.is_unspecified
