"""The write-back of an output path, which has fewer permissions than a `write` path."""

import os
from collections.abc import Callable, MutableMapping
from typing import NamedTuple

from pytest_sandbox.filesystem.signature import Signature, read_signature
from pytest_sandbox.protocol.to_host import Change
from pytest_sandbox.workspace.download.ownership import CreatedFiles
from pytest_sandbox.workspace.download.withheld import WithheldPaths
from pytest_sandbox.workspace.download.writeback import (
    WriteBack,
    get_journal_key,
    is_open_for_writing,
)

_CHUNK_SIZE = 1 << 20


class OutputRules(NamedTuple):
    """What a sandbox may do under one output path. Each predicate takes an absolute host path."""

    #: Returns False for a change that is to be ignored.
    accepts: Callable[[str, Change], bool]
    may_overwrite: Callable[[str], bool]
    may_delete: Callable[[str], bool]
    #: True if the writer merges with what an earlier sandbox wrote, as with snapshots.
    is_cumulative: bool = False
    #: Set if the host may write this file too. Called instead of committing a rewritten file.
    defer: "Callable[[OutputWriteBack], None] | None" = None
    #: True if another process may hold the file open, so that an empty version must not replace it.
    ignores_empty_file: bool = False


class OutputWriteBack(WriteBack):
    """Applies only the changes that `rules` permit. Nothing becomes executable or a symlink."""

    _file_mode_mask = 0o666

    def __init__(
        self, root: str, before: dict[str, Signature], withheld: WithheldPaths, rules: OutputRules
    ) -> None:
        super().__init__(root, before, withheld)
        #: The existing paths that the sandbox deleted without the permission.
        self.not_deleted: list[str] = []
        self._not_overwritten: list[str] = []
        self._rules = rules
        self._is_deferred = False

    @property
    def has_content(self) -> bool:
        return any(map(os.path.getsize, self._files.values()))

    def list_required_writes(self) -> list[str]:
        """Return the `write` paths that would have permitted every refused overwrite."""
        return [self.root] if self._not_overwritten else []

    def accepts(self, path: str, change: Change) -> bool:
        if change.kind == "directory" and os.path.isdir(path):
            return False  # an existing directory keeps its mode
        return self._rules.accepts(path, change)

    def add_removal(self, path: str) -> None:
        if self._rules.may_delete(path):
            super().add_removal(path)
        elif os.path.lexists(path):
            self.not_deleted.append(path)

    def commit_changes(self, journal: MutableMapping[str, float]) -> None:
        is_whole_file = self.root in self._files and (
            self._changes[self.root].is_rewritten or not self.has_content
        )
        if self._rules.defer and is_whole_file and not self._is_deferred:
            self._is_deferred = True
            self._rules.defer(self)
        elif self._changes or self._removed:
            if self._is_deferred and (signature := read_signature(self.root)) and not signature[1]:
                self._before[self.root] = signature  # nothing is lost by replacing an empty file
            self._created_files = CreatedFiles(self.root)
            super().commit_changes(journal)
            placed_files = (path for path in self.applied if path in self._files)
            self._created_files.record_paths(
                path for path in placed_files if not self._rules.may_overwrite(path)
            )

    def discard_changes(self) -> None:
        if not self._is_deferred:
            super().discard_changes()

    def release(self) -> None:
        """End a deferred transaction, whether or not it was committed."""
        self._is_deferred = False
        self.discard_changes()

    def _move_renamed_entries(self) -> None:
        """Do nothing: only `write` permits moving entries that the sandbox did not receive."""

    def _check_allowed(self, path: str) -> None:
        if os.path.isfile(path):  # spares a scan for secrets where every file is new
            super()._check_allowed(path)

    def _is_redundant(self, path: str, is_identical: bool) -> bool:
        is_changed = read_signature(path) != self._before.get(path)
        # A plugin that reports from the host still creates its file when it is configured.
        if (is_changed or self._rules.ignores_empty_file) and not os.path.getsize(
            self._files[path]
        ):
            return True
        if is_changed:
            # A known plugin's file that is rewritten whole, such as a style sheet, has no updates.
            is_static = self._rules.may_overwrite(path) and self._changes[path].is_rewritten
            return (is_identical and is_static) or super()._is_redundant(path, is_identical)
        return is_identical and not self._is_overwrite_permitted(path)

    def _check_overwrite(self, path: str) -> None:
        if self._is_deferred and not os.path.getsize(path) and is_open_for_writing(path):
            return  # argparse.FileType truncated it on the host, where nothing wrote to it
        if not self._is_overwrite_permitted(path):
            self._not_overwritten.append(path)
            raise OSError("it exists, and overwriting it needs `write`")
        must_extend = get_journal_key(path) in self._journal and not self._rules.is_cumulative
        if must_extend and not _starts_with(self._files[path], path):
            raise OSError("another sandbox of this run wrote different content")
        if not self._is_deferred:
            super()._check_overwrite(path)

    def _is_overwrite_permitted(self, path: str) -> bool:
        return self._rules.may_overwrite(path) or self._created_files.is_unchanged(path)


def _starts_with(path: str, prefix_path: str) -> bool:
    """Return True if the content of `path` starts with that of `prefix_path`."""
    with open(path, "rb") as file, open(prefix_path, "rb") as prefix_file:
        while chunk := prefix_file.read(_CHUNK_SIZE):
            if file.read(len(chunk)) != chunk:
                return False
    return True
