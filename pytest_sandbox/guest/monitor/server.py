"""The agent's side of the monitor: reads the change feeds, and serves the worker's requests."""

import contextlib
import json
import os
import threading
import time
from collections.abc import Callable

from pytest_sandbox.filesystem.walk import list_entries
from pytest_sandbox.guest.channel import copy_to_private_fd
from pytest_sandbox.guest.monitor import processes, requests
from pytest_sandbox.guest.monitor.client import MonitorClient, MonitorEnds
from pytest_sandbox.guest.monitor.exclusions import Exclusions
from pytest_sandbox.guest.monitor.feed import ChangeFeed, OverlayChangeFeed
from pytest_sandbox.guest.monitor.recorder import FileRecorder, ProcessRecorder
from pytest_sandbox.guest.monitor.requests import MonitorReply
from pytest_sandbox.guest.monitor.reset import SandboxCheckpoint
from pytest_sandbox.guest.status import CALL, SETUP, TEARDOWN, Status
from pytest_sandbox.kernel import inotify
from pytest_sandbox.protocol.structs import as_list, from_list
from pytest_sandbox.protocol.to_guest import FilePlan
from pytest_sandbox.protocol.to_host import Discarded, FromAgent, SideEffects

#: In a copy of the project, watching these would take longer than most suites take to run.
_DEFERRED_DIRECTORIES = frozenset({"node_modules", "site-packages", ".git/objects"})
_MAX_DISCARDED_PATHS = 20
#: Scanning this many entries takes about as long as closing an inotify descriptor.
_MAX_FINAL_SCAN_ENTRIES = 1000
_EFFECTS_PER_MESSAGE = 10_000
#: Without inotify, scans may take this share of the run, after an initial allowance.
_SCAN_TIME_SHARE, _SCAN_ALLOWANCE_SECONDS = 0.03, 0.2


class Monitor:
    """Tracks the sandbox's side effects. Create it before the first worker.

    `send_to_host` queues a message for the host.
    """

    def __init__(self, send_to_host: Callable[[FromAgent], None]) -> None:
        self._send_to_host = send_to_host
        self.request_fd, self._worker_request_fd = map(_make_private, os.pipe())
        self._worker_reply_fd, self.reply_fd = map(_make_private, os.pipe())
        for fd in (self.request_fd, self.reply_fd):
            os.set_blocking(fd, False)
        #: The bytes that the agent is to write to `reply_fd`.
        self.replies = bytearray()
        self._partial_request = b""
        self._inotify_fd = (instance := inotify.create_instance()) and _make_private(instance)
        self._reaper_pid = processes.get_reaper_pid()
        self.worker_pid = 0
        #: The project's recorder comes first. There are none where the provider does not confine.
        self._file_recorders: list[FileRecorder] = []
        self._process_recorder: ProcessRecorder | None = None
        #: The time before which scans are skipped, and whether any scan was skipped.
        self._next_scan_time = time.monotonic() - _SCAN_ALLOWANCE_SECONDS / _SCAN_TIME_SHARE
        self._has_skipped_scan = False
        self._original: str | None = None
        self._checkpoint: SandboxCheckpoint | None = None

    def create_client(self) -> MonitorClient:
        """Return the client of this monitor. Call in a newly forked worker."""
        os.close(self.request_fd)
        os.close(self.reply_fd)
        load_average_fd = None
        with contextlib.suppress(OSError):
            load_average_fd = _make_private(os.open("/proc/loadavg", os.O_RDONLY))
        fds = self._worker_request_fd, self._worker_reply_fd, self._inotify_fd, load_average_fd
        return MonitorClient(MonitorEnds(*fds, self._reaper_pid))

    def start_watching(self, plan: FilePlan) -> None:
        processes.adopt_orphans()
        self._original = plan.original
        if plan.changes and self._original:
            feed: ChangeFeed = OverlayChangeFeed(
                plan.root, self._inotify_fd, plan.changes, self._original
            )
        else:
            feed = ChangeFeed(plan.root, self._inotify_fd, deferred=_DEFERRED_DIRECTORIES)
        self._exclusions = Exclusions(plan)
        self._file_recorders.append(FileRecorder("project-write", feed, self._exclusions))
        home = os.path.realpath(os.path.expanduser("~"))
        if home != "/" and os.path.isdir(home) and not f"{home}/".startswith(f"{plan.root}/"):
            feed = ChangeFeed(home, self._inotify_fd, {plan.root}, _DEFERRED_DIRECTORIES)
            self._file_recorders.append(FileRecorder("home-write", feed, self._exclusions))
            self._file_recorders[-1].add_to_baseline(entry.path for entry in list_entries(home))
        self._process_recorder = ProcessRecorder()

    def finish_worker(self, status: Status) -> None:
        """Report what the worker, which has exited or crashed, left unreported."""
        phase, index, _ = status.read()
        is_in_test = phase in (SETUP, CALL, TEARDOWN) and index >= 0 and not self._checkpoint
        if is_in_test or self._list_owners():
            self._attribute_changes((index, "") if is_in_test else None)
            self._report_effects(self._list_owners())

    def list_changed_files(self) -> list[str]:
        """Return the project files that were written or deleted, and not restored. Call last."""
        if not self._file_recorders:
            return []
        feed = self._file_recorders[0].feed
        feed.process_events(self._read_events())
        return feed.list_changed_files()

    def serve_requests(self) -> None:
        """Read and handle the pending requests. Call when `request_fd` is readable."""
        data = self._partial_request + os.read(self.request_fd, 1 << 16)
        *lines, self._partial_request = data.split(b"\n")
        for line in filter(None, lines):
            try:
                request_id, fields = json.loads(line)
            except ValueError:  # the worker was interrupted while it sent this
                continue
            reply = self._execute_request(from_list(requests.MonitorRequest, fields))
            reply.is_polling = self._is_polling()
            self.replies += f"\n{json.dumps([request_id, as_list(reply)])}\n".encode()

    def _execute_request(self, request: requests.MonitorRequest) -> MonitorReply:
        match request:
            case requests.AttributeChanges(owner) if self._file_recorders:
                base_temp = request.base_temp
                self._exclusions.base_temp = base_temp and os.path.realpath(base_temp)
                is_due = request.is_exact or time.monotonic() >= self._next_scan_time
                self._attribute_changes(owner, may_scan=is_due or owner == requests.COLLECTION)
                self._report_effects(request.finished_owners)
                return MonitorReply(any(rec.has_changes(owner) for rec in self._list_recorders()))
            case requests.StopWatching():
                self._close_inotify()
            case requests.CreateCheckpoint(private, kept) if self._file_recorders:
                self._attribute_changes(None)
                if self._checkpoint:
                    self._checkpoint.close()
                    self._checkpoint = None
                with contextlib.suppress(OSError):
                    project_feed = self._file_recorders[0].feed
                    self._checkpoint = SandboxCheckpoint(
                        project_feed, self._original, private, kept
                    )
            case requests.RestoreCheckpoint(spared_pids, owner) if self._checkpoint:
                self._attribute_file_changes(owner)
                owners = [key for key in self._list_owners() if key != requests.COLLECTION]
                self._report_effects(owners, is_silent=owner is None)
                return self._restore_checkpoint(self._checkpoint, spared_pids)
            case requests.RestoreCheckpoint():
                return MonitorReply(error="the initial state could not be saved")
        return MonitorReply()

    def _close_inotify(self) -> None:
        """Close the inotify descriptor. That blocks for about 15 ms, while the worker finalizes."""
        feeds = [recorder.feed for recorder in self._file_recorders]
        entry_count = sum(feed.count_initial_entries() for feed in feeds)
        if self._inotify_fd and entry_count <= _MAX_FINAL_SCAN_ENTRIES:
            self._attribute_file_changes(None)
            for feed in feeds:
                feed.is_polling = True
            try:
                threading.Thread(target=os.close, args=[self._inotify_fd], daemon=True).start()
            except RuntimeError:  # the tests have reached the process cap
                os.close(self._inotify_fd)
            self._inotify_fd = None

    def _read_events(self) -> set[tuple[int, str]]:
        return set(inotify.read_events(self._inotify_fd) if self._inotify_fd else ())

    def _is_polling(self) -> bool:
        return any(recorder.feed.is_polling for recorder in self._file_recorders)

    def _list_recorders(self) -> list[FileRecorder | ProcessRecorder]:
        return [*self._file_recorders, *filter(None, [self._process_recorder])]

    def _list_owners(self) -> list[requests.Owner]:
        recorders = self._list_recorders()
        return sorted({owner for recorder in recorders for owner in recorder.list_owners()})

    def _attribute_changes(self, owner: requests.Owner | None, *, may_scan: bool = True) -> None:
        if self._process_recorder:
            has_forks = self._checkpoint is not None
            self._process_recorder.attribute_changes(owner, self.worker_pid, has_forks=has_forks)
        if not self._is_polling():
            self._attribute_file_changes(owner)
        elif may_scan:
            start_time = time.monotonic()
            self._attribute_file_changes(requests.UNKNOWN_TEST if self._has_skipped_scan else owner)
            self._next_scan_time += (time.monotonic() - start_time) / _SCAN_TIME_SHARE
        self._has_skipped_scan = self._is_polling() and not may_scan

    def _attribute_file_changes(self, owner: requests.Owner | None) -> None:
        events = self._read_events()
        for recorder in self._file_recorders:
            paths = recorder.feed.process_events(events)
            recorder.attribute_changes(owner, paths)
            if owner == requests.COLLECTION:
                recorder.add_to_baseline(paths)
            if self._checkpoint and recorder is self._file_recorders[0]:
                self._checkpoint.add_changes(paths)

    def _report_effects(self, owners: list[requests.Owner], *, is_silent: bool = False) -> None:
        for owner in owners:
            recorders = self._list_recorders()
            effects = [effect for recorder in recorders for effect in recorder.take_effects(owner)]
            for start in range(0, 0 if is_silent else len(effects), _EFFECTS_PER_MESSAGE):
                self._send_to_host(
                    SideEffects(*owner, effects[start : start + _EFFECTS_PER_MESSAGE])
                )

    def _restore_checkpoint(
        self, checkpoint: SandboxCheckpoint, spared_pids: list[int]
    ) -> MonitorReply:
        if not checkpoint.kill_processes(spared_pids):
            return MonitorReply(error="a process could not be killed")
        self._attribute_file_changes(None)
        paths = checkpoint.take_changes()
        written, deleted = checkpoint.classify_files(paths)
        try:
            checkpoint.restore_files(paths)
        except OSError as error:
            return MonitorReply(paths=written + deleted, error=f"a reset failed: {error}")
        for group, are_deletions in ((written, False), (deleted, True)):
            if group:
                named_paths = group[:_MAX_DISCARDED_PATHS]
                self._send_to_host(Discarded(named_paths, len(group), are_deletions))
        self._attribute_file_changes(None)
        self._file_recorders[0].feed.mark_unchanged(paths | checkpoint.take_changes())
        return MonitorReply(paths=written + deleted)


def _make_private(fd: int) -> int:
    """Move `fd` to a number that a new worker keeps, and that tests do not see."""
    try:
        return copy_to_private_fd(fd)
    finally:
        os.close(fd)
