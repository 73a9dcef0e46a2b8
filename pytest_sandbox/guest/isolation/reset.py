"""Resets a sandbox in place: `Checkpoint(plan, baseline)` once, then `restore` after each fork."""

import contextlib
import os
from collections.abc import Iterable
from typing import NamedTuple

from pytest_sandbox.guest.isolation.fork_safety import ProcessBaseline
from pytest_sandbox.guest.monitor import client, requests
from pytest_sandbox.protocol.to_guest import ResetPlan


class RestoreResult(NamedTuple):
    """The outcome of `Checkpoint.restore`."""

    #: Why the reset failed, or None. After a failure, a new sandbox is required.
    error: str | None
    #: The project files that had been created, modified or deleted, by absolute path.
    changed_paths: list[str]


class Checkpoint:
    """The sandbox's files and processes, and the worker's file offsets, at the time of creation."""

    def __init__(self, plan: ResetPlan, baseline: ProcessBaseline) -> None:
        kept_prefixes = tuple(f"{path}/" for path in plan.preserved)
        self._offsets = {
            fd: offset
            for fd, offset in baseline.read_offsets().items()
            if not f"{os.readlink(f'/proc/self/fd/{fd}')}/".startswith(kept_prefixes)
        }
        self._open_paths = self._read_open_paths()
        client.connection.send_request(requests.CreateCheckpoint(plan.private, plan.preserved))

    def restore(
        self, spared_pids: Iterable[int] = (), test_index: int | None = None
    ) -> RestoreResult:
        """Kill newer processes except `spared_pids`, and undo all changes to files.

        Call in the worker, after waiting for the fork. The cost is proportional to the changes.
        Side effects that the fork did not report go to the test at `test_index`, or are dropped.
        """
        owner = None if test_index is None else (test_index, "")
        reply = client.connection.send_request(requests.RestoreCheckpoint([*spared_pids], owner))
        for fd, offset in self._offsets.items():
            os.lseek(fd, offset, os.SEEK_SET)
        error = reply.error
        # A descriptor cannot follow a file that was deleted and then restored.
        for path in self._open_paths - self._read_open_paths():
            error = f"a test removed or renamed {path}, which the worker has open"
        return RestoreResult(error, reply.paths or [])

    def _read_open_paths(self) -> set[str]:
        paths = set()
        for name in ("cwd", *(f"fd/{fd}" for fd in self._offsets)):
            with contextlib.suppress(OSError):
                paths.add(os.readlink(f"/proc/self/{name}"))
        return paths
