"""Uploads a job's seed files to a sandbox, and routes downloaded files to host paths."""

import contextlib
import hashlib
import os
import stat
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Literal

from pytest_sandbox import paths
from pytest_sandbox.filesystem.cache import CacheDirectory
from pytest_sandbox.filesystem.walk import list_entries, walk_tree
from pytest_sandbox.options import ARTIFACTS_DIRECTORY
from pytest_sandbox.protocol import framing, to_guest, to_host
from pytest_sandbox.reporting.run_summary import SandboxRecord
from pytest_sandbox.runner.node.connection import Connection
from pytest_sandbox.runner.sandboxes.manager import SandboxManager, StartedSandbox
from pytest_sandbox.workspace import home
from pytest_sandbox.workspace.download.output import OutputWriteBack
from pytest_sandbox.workspace.download.receiver import (
    Destination,
    FileReceiver,
    create_self_ignoring,
)
from pytest_sandbox.workspace.download.withheld import WithheldPaths
from pytest_sandbox.workspace.download.writeback import UNFINISHED, WriteBack

_MAX_BUNDLES = 64
_MAX_SEED_BYTES = 16 << 20
_MAX_LISTED_DISCARDS = 20


class Transfer:
    """The file transfers of one sandbox. Results are stored in `record`."""

    def __init__(
        self, sandboxes: SandboxManager, started: StartedSandbox, record: SandboxRecord
    ) -> None:
        #: Label to sandbox path to download. Relative paths are in the scratch directory.
        self.downloads: dict[str, str] = {}
        #: Called with the label and the path of each file, once all have arrived.
        self.on_arrival: Callable[[str, str], None] = lambda label, path: None
        self._receiver = FileReceiver({}, sandboxes.journal)
        self._started = started
        self._record = record
        self._rootdir = os.path.realpath(sandboxes.project.rootdir)
        self._seeds: list[tuple[str, str, str]] = []
        self._seed_entries: list[tuple[str, str, int, int, str]] = []
        self._patterns: dict[str, str] = {}
        self._is_committed = False
        withheld = WithheldPaths.for_project(
            sandboxes.project, started.sandbox_key.policy, started.left_out
        )
        for path, snapshot in started.write_snapshots.items():
            write_back = WriteBack(path, snapshot, withheld)
            self.add_download(
                f"write {len(self.downloads)}", started.paths.to_sandbox(path), write_back
            )
        self._artifacts = directory = os.path.join(self._rootdir, ARTIFACTS_DIRECTORY)
        is_matrix = len(sandboxes.settings.named) > 1
        self._receiver.destinations["artifacts"] = Destination(
            os.path.join(directory, started.sandbox_key.provider) if is_matrix else directory,
            lambda name: name not in (".", ".gitignore"),
            lambda root: create_self_ignoring(directory),
            numbered=True,
        )

    @property
    def caches_bytecode(self) -> bool:
        return "bytecode" in self._receiver.destinations

    @property
    def write_back_roots(self) -> list[str]:
        """The sandbox's paths of the `write` paths and outputs."""
        return [path for path, _ in self._iter_write_backs()]

    @property
    def partial_roots(self) -> list[str]:
        """Those of `write_back_roots` that lack some of the host's files."""
        return [path for path, write_back in self._iter_write_backs() if write_back.is_partial]

    def _iter_write_backs(self) -> Iterator[tuple[str, WriteBack]]:
        for label, path in self.downloads.items():
            if isinstance(destination := self._receiver.destinations[label], WriteBack):
                yield path, destination

    def add_download(
        self,
        label: str,
        sandbox_path: str,
        destination: Destination | WriteBack,
        seed: Literal["nothing", "contents"] = "nothing",
        pattern: str | None = None,
    ) -> None:
        """Download the changes under `sandbox_path`. See `OutputMapping` for the arguments.

        With `seed="contents"`, the sandbox first gets the destination's files, as for a cache.
        """
        self.downloads[label] = sandbox_path
        self._receiver.destinations[label] = destination
        if pattern:
            self._patterns[label] = pattern
        if seed == "contents":
            self.add_seeds(label, list_small_files(destination.root))

    def add_seeds(self, label: str, host_paths: Iterable[str]) -> None:
        """Copy `host_paths`, which lie under the destination of `label`, into the sandbox."""
        directory = self._receiver.destinations[label].root
        for path in host_paths:
            name = os.path.relpath(path, directory).replace(os.sep, "/")
            with contextlib.suppress(OSError):
                status = os.lstat(path)
                target = os.readlink(path) if stat.S_ISLNK(status.st_mode) else ""
                if stat.S_ISREG(status.st_mode):
                    self._seeds.append((label, name, path))
                elif not (target or stat.S_ISDIR(status.st_mode)):
                    continue
                self._seed_entries.append((label, name, status.st_mode, status.st_mtime_ns, target))

    def send_plan(
        self, connection: Connection, bytecode_key: str | None = None, *, reuse: bool = True
    ) -> None:
        """Send the file plan and seeds. Sandboxes with equal `bytecode_key` share bytecode."""
        sandbox_key, sandbox, path_map, *_ = self._started
        if bytecode_key and (bundle := self._get_bundle_path(bytecode_key)):
            self._receiver.destinations["bytecode"] = Destination(bundle, lambda name: name == ".")
            self._seeds += [("bytecode", ".", bundle)] * reuse
        is_copy = sandbox_key.provider != "native" or not sandbox.changes
        home_files = (
            home.get_initial_files(path_map.host_root, is_copy=is_copy)
            if sandbox_key.traits.confines
            else {}
        )
        plan = to_guest.FilePlan(
            root=sandbox.root,
            changes=sandbox.changes,
            original=sandbox.original,
            rootdir=path_map.to_sandbox(self._rootdir),
            artifacts=list(sandbox_key.policy.artifacts),
            downloads=self.downloads,
            caches_bytecode=self.caches_bytecode,
            lists_discarded=sandbox_key.traits.confines,
            root_prefix=path_map.root_prefix,
            home_files=home_files,
            home_links={
                name: path_map.to_sandbox(target)
                for name, target in home.get_links(sandbox_key.policy).items()
            },
            patterns=self._patterns,
            seeds=self._seed_entries,
            mirror_links=self._get_mirror_links(),
            write_paths=[
                path_map.to_sandbox(os.path.realpath(path))
                for path in sandbox_key.policy.write
                if sandbox_key.traits.confines
            ],
        )
        connection.send(plan)
        for label, name, path in self._seeds:
            with contextlib.suppress(OSError), open(path, "rb") as file:
                connection.send(to_guest.Seed(label, name))
                while chunk := file.read(framing.MAX_FRAME):
                    connection.send_bytes(framing.FILE, chunk)
        connection.send(to_guest.BeginWatching())

    def receive_message(
        self, message: to_host.Change | to_host.FileData | to_host.Discarded | to_host.Unfinished
    ) -> None:
        if isinstance(message, to_host.Unfinished):
            listed = message.paths[:_MAX_LISTED_DISCARDS]
            self._record.unwritten += (f"{path} ({UNFINISHED})" for path in listed)
        elif isinstance(message, to_host.Discarded) and message.are_deletions:
            self._record.undeleted += map(self._to_relative, message.paths[:_MAX_LISTED_DISCARDS])
            self._record.undeleted_count += message.count
        elif isinstance(message, to_host.Discarded):
            self._record.discarded += map(self._to_relative, message.paths[:_MAX_LISTED_DISCARDS])
            self._record.discarded_count += message.count
        else:
            self._receiver.receive_message(message)

    def commit_downloads(self) -> None:
        """Apply the downloaded files. Call after all have been received."""
        self._receiver.commit_changes()
        self._is_committed = True
        for label, path in self._receiver.received:
            if label == "artifacts":
                self._record.artifacts.append(os.path.relpath(path, self._artifacts))
            self.on_arrival(label, path)

    def close(self) -> None:
        self._receiver.discard_changes()
        record = self._record
        record.refused = self._receiver.refused
        for write_back in self._receiver.write_backs:
            record_write_back(record, write_back, self._rootdir)
            # A sandbox that ran no test has no output to lose.
            is_expected = not isinstance(write_back, OutputWriteBack) or bool(record.reasons)
            if is_expected and not self._is_committed:
                root = _format_path(write_back.root, self._rootdir)
                record.unwritten.append(f"{root} (the sandbox ended before its changes arrived)")

    def _get_mirror_links(self) -> dict[str, str]:
        """Return the symlinks that make each exposed path reachable from a redirected output."""
        outputs = [
            self._receiver.destinations[label].root
            for label, path in self.downloads.items()
            if path.startswith(f"{to_guest.OUTPUT_MIRROR}/")
        ]
        if not outputs:
            return {}
        policy, path_map = self._started.sandbox_key.policy, self._started.paths
        ancestors = {ancestor for path in outputs for ancestor in paths.iter_ancestors(path)}
        exposed = [path_map.host_root, *policy.read, *policy.write]
        links = {}
        for path in exposed:
            if any(paths.is_within(path, output) for output in outputs):
                continue
            if path in ancestors:  # a real directory in the mirror, so its entries are linked
                exposed += (entry.path for entry in list_entries(path))
            else:
                name = os.path.splitdrive(path)[1].replace(os.sep, "/").lstrip("/")
                links[name] = path_map.to_sandbox(path)
        return links

    def _to_relative(self, path: str) -> str:
        return os.path.relpath(path, self._rootdir)

    def _get_bundle_path(self, key: str) -> str | None:
        """Return the bytecode bundle's path, or None if bytecode is not cached.

        Bundles are per policy, so a test cannot inject code into a more privileged sandbox.
        """
        sandbox_key, sandbox, path_map, *_ = self._started
        if sandbox_key.traits.is_paid or not sandbox_key.traits.confines:
            return None
        key += repr(
            (
                path_map.host_root,
                sys.version,
                sandbox.python,
                sandbox_key.provider,
                sandbox_key.policy,
            )
        )
        try:
            directory = os.path.realpath(paths.ensure_cache_directory("bytecode"))
            path = os.path.join(directory, hashlib.sha256(os.fsencode(key)).hexdigest()[:32])
            if not os.path.exists(path):
                CacheDirectory(directory, max_entries=_MAX_BUNDLES).remove_expired()
        except OSError:
            return None
        return path


def record_write_back(record: SandboxRecord, write_back: WriteBack, rootdir: str) -> None:
    """Add the results of `write_back` to `record`, with paths relative to `rootdir`."""
    record.unwritten += (problem.removeprefix(rootdir + os.sep) for problem in write_back.problems)
    if not isinstance(write_back, OutputWriteBack):
        record.written += (os.path.relpath(path, rootdir) for path in write_back.applied)
        return
    required_writes = write_back.list_required_writes()
    record.required_writes += (_format_path(path, rootdir) for path in required_writes)
    not_deleted = sorted(write_back.not_deleted)
    record.undeleted += (_format_path(path, rootdir) for path in not_deleted[:_MAX_LISTED_DISCARDS])
    record.undeleted_count += len(not_deleted)


def _format_path(path: str, rootdir: str) -> str:
    return os.path.relpath(path, rootdir) if paths.is_within(path, rootdir) else path


def list_small_files(directory: str) -> Iterator[str]:
    for path, status in walk_tree(directory):
        if stat.S_ISREG(status.st_mode) and status.st_size <= _MAX_SEED_BYTES:
            yield path
