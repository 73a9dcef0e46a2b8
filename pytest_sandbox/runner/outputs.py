"""The outputs of a run: what each sandbox receives at those paths, and what it may write back.

The host chooses the paths before any test runs, and they accept only data. An inferred output may
create files. Overwriting and deleting need an entry in `compat.known`.
"""

import os
import re
import stat
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from functools import partial
from typing import NamedTuple

import pytest

from pytest_sandbox.compat import known, launch, outputs, pytest_private, split, xdist
from pytest_sandbox.filesystem.signature import Signature, read_signature
from pytest_sandbox.filesystem.snapshot import CACHE_DIRECTORY_NAMES, TreeSnapshot
from pytest_sandbox.paths import is_within, iter_ancestors
from pytest_sandbox.protocol.to_guest import OUTPUT_MIRROR
from pytest_sandbox.protocol.to_host import Change
from pytest_sandbox.runner.model import SandboxKey
from pytest_sandbox.runner.output_paths import (
    PYTEST_FILES,
    OutputFinder,
    OutputPath,
    has_only_created_files,
    is_data_path,
)
from pytest_sandbox.text import escape_unprintable, format_truncated
from pytest_sandbox.workspace.download.journal import Journal
from pytest_sandbox.workspace.download.output import OutputRules, OutputWriteBack
from pytest_sandbox.workspace.download.ownership import CreatedFiles
from pytest_sandbox.workspace.download.receiver import Destination
from pytest_sandbox.workspace.download.withheld import WithheldPaths
from pytest_sandbox.workspace.download.writeback import INCOMING, KEPT, get_journal_key
from pytest_sandbox.workspace.pathmap import PathMap
from pytest_sandbox.workspace.project import Project

BASETEMP = "basetemp"


class OutputMapping(NamedTuple):
    """A sandbox path whose changes are written back.

    It may be relative to the scratch directory.
    """

    #: Must not contain a path, because paths in messages are translated.
    label: str
    inside: str
    destination: Destination | OutputWriteBack
    #: The host paths to copy into the sandbox first, parents first.
    seeds: Sequence[str] = ()
    #: If set, only matching paths are downloaded.
    pattern: str | None = None


class Outputs:
    """The outputs of one run."""

    def __init__(self, config: pytest.Config, project: Project, *, is_whole_run: bool) -> None:
        self._config = config
        self._project = project
        self._rootdir = os.path.realpath(config.rootpath)
        self._is_whole_run = is_whole_run
        self._non_data_paths: dict[str, None] = {}
        self._deferred: list[OutputWriteBack] = []
        config.add_cleanup(self._release_deferred)
        args = launch.get_state(config).args
        plugins = [known.get_quirks(package) for package in split.list_loaded(config)]
        self._finder = finder = OutputFinder(config, project.root)
        self.snapshots = outputs.find_snapshot_patterns(args, plugins)
        basetemps = [
            value for _, flag, value in outputs.iter_flag_values(args) if flag == "--basetemp"
        ]
        self.basetemp = finder.resolve_path(basetemps[-1]) if basetemps else None
        self._named = list(finder.find_named(outputs.find_output_options(config, args, plugins)))
        self._state = list(finder.find_state(args, plugins))
        #: The signatures under each output path before any sandbox of this process started.
        self._initial = {
            path: _read_signatures(path) for path, *_ in (*self._named, *self._state)
        } | ({self._rootdir: _read_signatures(self._rootdir)} if self.snapshots else {})

    def get_redirected_paths(
        self, sandbox_key: SandboxKey, paths: PathMap
    ) -> dict[str, tuple[str, str]]:
        """Map each FLAG=VALUE to (the path that a worker uses instead, the host path)."""
        return {
            f"{option.name}={option.value}": (self._get_sandbox_path(path, paths), path)
            for path, _, option in self._named
            if option
            and self._is_downloaded(path, sandbox_key)
            and (os.path.isabs(option.value) or not is_within(path, self._project.root))
        }

    def create_mappings(
        self,
        sandbox_key: SandboxKey,
        paths: PathMap,
        is_authoritative: Callable[[], bool],
        *,
        owns_state: bool,
        may_defer: bool,
    ) -> Iterator[OutputMapping]:
        """Yield the mapping of each output that the sandbox writes back.

        `is_authoritative` is called when the files arrive, and returns True if they are to be used.
        """
        withheld = WithheldPaths.for_project(self._project, sandbox_key.policy)
        # The files of one database must not come from different workers.
        candidates = (*self._named, *(self._state if owns_state or not self._is_whole_run else ()))
        unique: dict[str, OutputPath] = {}
        for output in candidates:
            unique.setdefault(output.path, output)
        for index, output in enumerate(unique.values()):
            if not self._is_downloaded(path := output.path, sandbox_key):
                continue
            before = _read_signatures(path)
            rules = self._create_rules(output, before, is_authoritative, may_defer)
            seeds, secrets = self._select_seeds(output, before, sandbox_key), withheld
            left_out: set[str] = set()
            if is_outside := not is_within(path, self._project.root):
                secrets = WithheldPaths.for_directory(path, sandbox_key.policy, left_out)
            seeds = [seed for seed in seeds if not secrets.is_hidden(seed)]
            if is_outside:
                missing = before.keys() - seeds
                left_out.update(entry for entry in missing if not stat.S_ISDIR(before[entry][0]))
            yield OutputMapping(
                f"output {index}",
                self._get_sandbox_path(path, paths),
                OutputWriteBack(path, before, secrets, rules),
                seeds,
            )
        if self.snapshots and self._is_downloaded(self._rootdir, sandbox_key):
            yield self._create_snapshot_mapping(self.snapshots, paths, withheld)

    def create_basetemp_mappings(
        self, sandbox_key: SandboxKey, paths: PathMap, worker: str | None, shared: list[str]
    ) -> list[OutputMapping]:
        """Return the candidate mappings of --basetemp: its own path if creatable, or in scratch.

        Outside the project, the paths in `shared` come first.
        """
        if not (basetemp := self.basetemp) or not self._is_downloaded(basetemp, sandbox_key):
            return []
        output_root = os.path.join(basetemp, f"popen-{worker}") if worker else basetemp

        def accepts(name: str) -> bool:
            is_outside = not is_within(output_root, self._project.root)
            return is_outside or self._check_data(output_root, os.path.join(output_root, name))

        def clear_basetemp(output_root: str) -> None:
            if not xdist.is_worker(self._config):  # else the controller has emptied it
                os.makedirs(os.path.dirname(basetemp), exist_ok=True)
                pytest_private.create_base_temp(self._config)

        # It is emptied once, here. A later sandbox must not take an earlier one's files away.
        destination = Destination(output_root, accepts, clear_basetemp, deletes=False)
        insides = [
            paths.to_sandbox(output_root),
            os.path.join(BASETEMP, os.path.basename(output_root)),
        ]
        insides = insides if is_within(output_root, self._project.root) else shared + insides
        return [
            OutputMapping(f"{BASETEMP} {index}", inside, destination)
            for index, inside in enumerate(insides)
        ]

    def commit_deferred(self, journal: Journal) -> list[OutputWriteBack]:
        """Write back each deferred file that the host's own plugins have not written meanwhile.

        Call it after `pytest_unconfigure`. As under xdist, the controlling process writes last.
        """
        with journal.lock_entries() as entries:
            pending = [
                write_back
                for write_back in self._deferred
                if get_journal_key(write_back.root) in entries
                or not self._has_new_content(write_back.root)
            ]
            for write_back in pending:
                write_back.commit_changes(entries)
        return pending

    def _release_deferred(self) -> None:
        while self._deferred:
            self._deferred.pop().release()

    def iter_notes(self, is_partial: bool) -> Iterator[str]:
        """Yield summary notes. `is_partial` is True if no single process ran every test."""
        yield from map(escape_unprintable, self._finder.notes)
        for write_back in self._deferred if is_partial else ():
            if write_back.has_content:
                yield (
                    f"{self._format_path(write_back.root)} may hold only part of the run: if the "
                    "host writes it too, the host's version is kept, as under xdist"
                )
        if names := list(self._non_data_paths):
            displayed = format_truncated(names)
            yield f"not brought back, as the host might run them: {displayed} (allow with `write`)"

    def _has_new_content(self, path: str) -> bool:
        signature = read_signature(path)
        return bool(signature and signature[1] and signature != self._initial[path].get(path))

    def _is_downloaded(self, path: str, sandbox_key: SandboxKey) -> bool:
        is_written = any(
            is_within(path, os.path.realpath(root)) for root in sandbox_key.policy.write
        )
        return sandbox_key.traits.confines and not is_written

    def _get_sandbox_path(self, path: str, paths: PathMap) -> str:
        """Return the sandbox path of the output `path`.

        Outputs outside the project keep their layout, so that one may contain another.
        """
        if is_within(path, self._project.root):
            return paths.to_sandbox(path)
        return OUTPUT_MIRROR + os.path.splitdrive(path)[1].replace(os.sep, "/")

    def _select_seeds(
        self, output: OutputPath, before: dict[str, Signature], sandbox_key: SandboxKey
    ) -> list[str]:
        """Return the paths that the sandbox may lack, or may have in an outdated version."""
        is_outside = not is_within(output.path, self._project.root)
        if sandbox_key.traits.is_local and not is_outside:
            return self._list_changed(output.path, before)
        if output.permission != "create":
            return list(before)
        # An inference sends none of the user's files. What the sandbox lacks is a denial.
        if not is_outside:
            return list(filter(CreatedFiles(output.path).is_unchanged, before))
        if has_only_created_files(output.path):
            return list(before)
        readable = [os.path.realpath(path) for path in sandbox_key.policy.read]
        return [path for path in before if any(is_within(path, root) for root in readable)]

    def _list_changed(self, output_root: str, signatures: dict[str, Signature]) -> list[str]:
        initial = self._initial[output_root]
        return [path for path, signature in signatures.items() if initial.get(path) != signature]

    def _create_rules(
        self,
        output: OutputPath,
        before: dict[str, Signature],
        is_authoritative: Callable[[], bool],
        may_defer: bool,
    ) -> OutputRules:
        output_root, permission, option = output

        def accepts(path: str, change: Change) -> bool:
            return is_authoritative() and self._check_data(output_root, path, change)

        def may_delete(path: str) -> bool:
            # A plugin that empties its directory does so in every sandbox, not once per run.
            is_from_this_run = option and self._initial[output_root].get(path) != before.get(path)
            return permission == "delete" and not is_from_this_run

        is_shared = bool(option and option.is_defined_on_host and may_defer)
        is_xdist_worker = xdist.is_worker(self._config)
        return OutputRules(
            accepts,
            may_overwrite=lambda path: permission != "create",
            may_delete=may_delete,
            is_cumulative=not option and permission != "create",
            # A worker of xdist ends before its controller, and can report nothing that late.
            defer=self._deferred.append if is_shared and not is_xdist_worker else None,
            ignores_empty_file=is_shared and is_xdist_worker,
        )

    def _create_snapshot_mapping(
        self, patterns: outputs.SnapshotPatterns, paths: PathMap, withheld: WithheldPaths
    ) -> OutputMapping:
        def matches_pattern(pattern: str, path: str) -> bool:
            return bool(re.fullmatch(pattern, self._get_relative_path(path)))

        def accepts(path: str, change: Change) -> bool:
            is_snapshot = matches_pattern(patterns.create, path)
            return is_snapshot and self._check_data(self._rootdir, path, change, is_snapshot=True)

        def may_overwrite(path: str) -> bool:
            if not (match := re.fullmatch(patterns.overwrite, self._get_relative_path(path))):
                return False
            return not re.fullmatch(
                known.MODULE_DIRECTORY, os.path.basename(match["directory"])
            ) or any(
                os.path.isfile(f"{parent}.py") for parent in iter_ancestors(path, self._rootdir)
            )

        before = _read_signatures(self._rootdir)
        may_delete = partial(matches_pattern, patterns.delete)
        rules = OutputRules(accepts, may_overwrite, may_delete, is_cumulative=True)
        changed = self._list_changed(self._rootdir, before)
        return OutputMapping(
            "snapshots",
            paths.to_sandbox(self._rootdir),
            _SnapshotWriteBack(self._rootdir, before, withheld, rules),
            [
                path
                for path in changed
                if matches_pattern(patterns.create, path) and not withheld.is_hidden(path)
            ],
            patterns.create,
        )

    def _check_data(
        self,
        output_root: str,
        path: str,
        change: Change | None = None,
        *,
        is_snapshot: bool = False,
    ) -> bool:
        """Return True if `path` is plain data. Otherwise, note it for the summary."""
        name = os.path.relpath(path, output_root).replace(os.sep, "/")
        is_link = change is not None and change.kind == "link"
        if not is_link and (name == "." or is_data_path(name, is_snapshot=is_snapshot)):
            return True
        if not change or change.kind in ("file", "link"):
            self._non_data_paths[self._format_path(path)] = None
        return False

    def _get_relative_path(self, path: str) -> str:
        return os.path.relpath(path, self._rootdir).replace(os.sep, "/")

    def _format_path(self, path: str) -> str:
        return escape_unprintable(
            self._get_relative_path(path) if is_within(path, self._rootdir) else path
        )


class _SnapshotWriteBack(OutputWriteBack):
    """Changes to snapshots. Those are often named after their tests, as doctests are too."""

    def commit_changes(self, journal: MutableMapping[str, float]) -> None:
        for path, staged in list(self._files.items()):
            if re.fullmatch(PYTEST_FILES, os.path.basename(path)):
                with open(staged, "rb") as file:
                    if any(line.lstrip().startswith(b">>>") for line in file):
                        self.record_lost_content(
                            path, "pytest would run it as a doctest; allow it with `write`"
                        )
        super().commit_changes(journal)

    def list_required_writes(self) -> list[str]:
        return sorted({os.path.dirname(path) for path in self._not_overwritten})


def _read_signatures(output_root: str) -> dict[str, Signature]:
    """Return the signatures under `output_root`, except in .git, caches and staging areas."""
    skipped = {*CACHE_DIRECTORY_NAMES, ".git"}
    signatures = TreeSnapshot(output_root, skipped, cross_mounts=True).signatures
    return {
        path: signature
        for path, signature in signatures.items()
        if not any(os.sep + prefix in path[len(output_root) :] for prefix in (INCOMING, KEPT))
    }
