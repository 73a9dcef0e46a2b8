"""Attributes changed files and new processes to their owners, and decides which ones remain."""

import os
import shlex
import time
from collections.abc import Iterable, Iterator
from functools import partial
from typing import NamedTuple

from pytest_sandbox.filesystem.digest import ABSENT, DIRECTORY, compute_digest
from pytest_sandbox.filesystem.signature import Signature
from pytest_sandbox.filesystem.walk import list_entries
from pytest_sandbox.guest.monitor import processes
from pytest_sandbox.guest.monitor.exclusions import Exclusions
from pytest_sandbox.guest.monitor.feed import ChangeFeed
from pytest_sandbox.guest.monitor.requests import Owner
from pytest_sandbox.protocol.to_host import ObservedEffect, SideEffectKind

#: The digest of a file that has not changed yet. Only the host can compute the real value.
_UNKNOWN = "unknown"
#: A process that was signalled, but not waited for, is runnable until it has exited.
_EXIT_TIMEOUT_SECONDS = 0.25
#: multiprocessing's own helpers exit together with the worker.
_HELPER_COMMANDS = ("resource_tracker import main", "multiprocessing.forkserver import main")
#: Later arguments may hold a credential.
_COMMAND_WORD_COUNT = 3


class _Transition(NamedTuple):
    """The digests of one path: at the baseline, and before and after one owner's changes."""

    baseline: str
    before: str
    after: str


class FileRecorder:
    """Records the changes that `feed` reports, except for paths that `exclusions` covers."""

    def __init__(self, kind: SideEffectKind, feed: ChangeFeed, exclusions: Exclusions) -> None:
        self.feed = feed
        self._kind, self._is_ignored = kind, partial(exclusions.is_excluded, feed.root)
        self._baseline: dict[str, str] = {}
        self._latest: dict[str, tuple[str, Signature | None]] = {}
        self._transitions: dict[Owner, dict[str, _Transition]] = {}

    def has_changes(self, owner: Owner | None) -> bool:
        return owner in self._transitions

    def list_owners(self) -> list[Owner]:
        return list(self._transitions)

    def add_to_baseline(self, paths: Iterable[str]) -> None:
        """From now on, only a difference from the present state of `paths` is a side effect."""
        for path in paths:
            if not self._is_ignored(path):
                self._baseline[path] = digest = compute_digest(path)
                self._latest[path] = digest, self.feed.signatures.get(path)

    def attribute_changes(self, owner: Owner | None, paths: Iterable[str]) -> None:
        for path in paths:
            if self._is_ignored(path):
                continue
            if path not in self._baseline:
                self._baseline[path] = _UNKNOWN if self.feed.existed_initially(path) else ABSENT
            baseline = self._baseline[path]
            before, signature = self._latest.get(path, (baseline, None))
            after = compute_digest(path, read_content=baseline != ABSENT)
            self._latest[path] = after, self.feed.signatures.get(path)
            # Writing again what another test left behind would leave it behind as well.
            is_rewritten = baseline == ABSENT and signature != self._latest[path][1]
            if owner and (after != before or is_rewritten):
                transitions = self._transitions.setdefault(owner, {})
                first = transitions.get(path, _Transition(baseline, before, after))
                transitions[path] = first._replace(after=after)

    def take_effects(self, owner: Owner) -> Iterator[ObservedEffect]:
        """Yield the changes of `owner` that nothing has undone."""
        transitions = self._transitions.pop(owner, {})
        parents = {os.path.dirname(path) for path in transitions}
        for path, (baseline, before, after) in sorted(transitions.items()):
            digests = [after, self._latest[path][0]]
            if baseline in digests or (baseline != ABSENT and before in digests):
                continue
            is_merely_parent = after == DIRECTORY and (before != ABSENT or list_entries(path))
            if is_merely_parent and not self.feed.was_file_initially(path):
                continue
            if after != ABSENT or path not in parents:  # its entries are reported instead
                name = path.removeprefix(f"{self.feed.root}/") + "/" * (after == DIRECTORY)
                yield ObservedEffect(
                    self._kind,
                    "deleted" if after == ABSENT else "modified" if before else "created",
                    name,
                    digests if baseline == _UNKNOWN else [],
                )


class ProcessRecorder:
    """Records the processes that start in the sandbox."""

    def __init__(self) -> None:
        self._known = set(processes.list_pids())
        self._started: dict[Owner, list[tuple[int, str]]] = {}

    def has_changes(self, owner: Owner | None) -> bool:
        return owner in self._started

    def list_owners(self) -> list[Owner]:
        return list(self._started)

    def attribute_changes(self, owner: Owner | None, worker_pid: int, *, has_forks: bool) -> None:
        """Attribute the processes that started since the last call to `owner`.

        With `has_forks`, the children of `worker_pid` are its forks, and are excluded.
        """
        pids = processes.list_pids()
        for pid in pids:
            if not owner or pid in self._known or pid == worker_pid:
                continue
            status = processes.read_process_status(pid)
            if status and not (has_forks and status.parent_pid == worker_pid):
                self._started.setdefault(owner, []).append((pid, status.start_time))
        self._known = set(pids)

    def take_effects(self, owner: Owner) -> Iterator[ObservedEffect]:
        """Yield the processes of `owner` that are still running."""
        deadline = time.monotonic() + _EXIT_TIMEOUT_SECONDS
        for pid, start_time in self._started.pop(owner, ()):
            while (state := _read_state(pid, start_time)) in "RD" and time.monotonic() < deadline:
                time.sleep(0.001)
            argv = processes.read_command_line(pid) or [f"pid {pid}"]
            if state not in "ZX" and not any(text in " ".join(argv) for text in _HELPER_COMMANDS):
                words = [os.path.basename(argv[0]), *argv[1:_COMMAND_WORD_COUNT]]
                command = shlex.join(words) + " ..." * (len(argv) > len(words))
                yield ObservedEffect("process", "running", command, [])


def _read_state(pid: int, start_time: str) -> str:
    status = processes.read_process_status(pid)
    if not status or status.start_time != start_time:
        return "X"
    return "R" if processes.is_waiting_for_supervisor(pid) else status.state
