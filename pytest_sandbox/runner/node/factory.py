"""Opens a session with a pytest worker in a started sandbox."""

import argparse
import copy
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import pytest

from pytest_sandbox.compat import split, xdist
from pytest_sandbox.protocol.structs import Struct
from pytest_sandbox.protocol.to_guest import Invocation, PluginPlan, Role, WaitingFork
from pytest_sandbox.protocol.to_host import Forked
from pytest_sandbox.reporting.run_summary import SandboxRecord
from pytest_sandbox.runner import console
from pytest_sandbox.runner.denials.start import detect_settings_syntax, track_denials
from pytest_sandbox.runner.model import SandboxKey
from pytest_sandbox.runner.node.agent_command import get_worker_variables
from pytest_sandbox.runner.node.decode import Decoder
from pytest_sandbox.runner.node.events import Ended
from pytest_sandbox.runner.node.job_builder import JobBuilder, list_shared_basetemps
from pytest_sandbox.runner.node.persistent_state import PersistentState
from pytest_sandbox.runner.node.session import SandboxSession
from pytest_sandbox.runner.node.worker import WorkerNode
from pytest_sandbox.runner.outputs import Outputs
from pytest_sandbox.runner.sandboxes.manager import SandboxManager, StartedSandbox
from pytest_sandbox.runner.side_effects import SideEffectTracker


class WorkerHistory(NamedTuple):
    """How a sandbox's worker was configured and what it ran, for --sandbox-bisect."""

    sandbox_key: SandboxKey
    files: set[str] | None
    plan: PluginPlan
    record: SandboxRecord
    endings: list[Ended]


class WorkerFactory:
    """Creates worker sessions, and holds the state shared by all workers of a run."""

    def __init__(
        self,
        config: pytest.Config,
        flags: argparse.Namespace,
        sandboxes: SandboxManager,
        *,
        is_whole_run: bool,
        workers: int,
        plan: PluginPlan,
    ) -> None:
        """`plan` is the plugin plan for a worker that does not emulate an xdist worker."""
        self.outputs = Outputs(config, sandboxes.project, is_whole_run=is_whole_run)
        self.jobs = JobBuilder(
            config, flags, sandboxes.project, self.outputs, is_whole_run=is_whole_run
        )
        #: Returns True for the sandbox key of unmarked tests.
        self.is_default_key: Callable[[SandboxKey], bool] = lambda sandbox_key: True
        self.syntax = detect_settings_syntax(
            sandboxes.settings, config.inipath, by_markers=not is_whole_run
        )
        self.persistent_state = PersistentState(config, flags)
        #: Returns the session's failure count, which workers need for --maxfail.
        self.failures: Callable[[], int] = lambda: 0
        #: One for each worker, with --sandbox-bisect.
        self.histories: list[WorkerHistory] = []
        self._config = config
        self._flags = flags
        self._sandboxes = sandboxes
        self._plan = plan
        self._xdist = xdist.WorkerNumbering.from_config(config, workers)
        self._nodes: list[WorkerNode] = []
        #: The most recent node for each emulated xdist worker index.
        self._nodes_by_index: dict[int, WorkerNode] = {}
        #: The primary, and its index, for as long as another worker may take that index over.
        self._primary: tuple[SandboxSession[WorkerNode], int] | None = None

    def open_session(
        self,
        started: StartedSandbox,
        role: Role,
        files: set[str] | None,
        fork: Forked | None,
        *,
        may_fork: bool,
    ) -> SandboxSession[WorkerNode]:
        """Start a worker and its node. If `files` is not None, only those are collected.

        With `fork`, that process becomes the worker. With `may_fork`, others may be forked from it.
        """
        plan, index = self._plan, None
        owns_state = role == "primary" or self._retire_template(started.sandbox_key)
        if plan.is_distributed or (
            role != "primary" and not self.is_default_key(started.sandbox_key)
        ):
            used = {
                node_index
                for node_index, node in self._nodes_by_index.items()
                if not node.is_closed
            }
            index = min(set(range(len(used) + 1)) - used)
            plan = copy.copy(plan)
            plan.workerinput = self._xdist.make_workerinput(index)
        session = self._start_worker(
            started, role, plan, fork, owns_state=owns_state, may_fork=may_fork
        )
        session.connection.send(self.jobs.build_job(session, role, files, {}, plan))

        def build_restart_messages(role: Role, fatal_collectors: dict[str, str]) -> list[Struct]:
            job = self.jobs.build_job(session, role, files, fatal_collectors, plan)
            return [console.build_start_message(None, 1, 2), self._build_invocation(session), job]

        denials = track_denials(self._sandboxes, started, self.syntax)
        session.node = WorkerNode(
            started.sandbox_key,
            Decoder(self._config, denials, is_whole_run=self.jobs.is_whole_run),
            build_restart_messages,
            lambda: self.failures(),
            is_primary=role == "primary",
            is_uncaptured=getattr(self._flags, "capture", "no") == "no",
            side_effects=SideEffectTracker(self._sandboxes.project, session.record.side_effects),
            reads_output=partial(split.uses_passing_output, self._config),
        )
        self._nodes.append(session.node)
        if self._sandboxes.settings.defaults.get("bisect"):
            history = WorkerHistory(started.sandbox_key, files, plan, session.record, [])
            session.node.endings = history.endings
            self.histories.append(history)
        if index is not None:
            self._nodes_by_index[index] = session.node
            self._primary = (session, index) if may_fork else self._primary
        return session

    def open_replay(
        self, started: StartedSandbox, files: set[str] | None, plan: PluginPlan
    ) -> tuple[SandboxSession[Any], list[Struct]]:
        """Return a session for trials, without a node, and the messages that restart its worker."""
        session = self._start_worker(started, "secondary", plan)
        session.connection.send(job := self.jobs.create_replay_job(session, files, plan))
        return session, [
            console.build_start_message(None, 1, 2),
            self._build_invocation(session),
            job,
        ]

    def launch_worker(
        self, started: StartedSandbox, role: Role, files: set[str] | None, plan: PluginPlan
    ) -> SandboxSession[Any]:
        """Return a session whose worker has received its job. The caller sets its `node`."""
        session = self._start_worker(started, role, plan)
        session.connection.send(self.jobs.build_job(session, role, files, {}, plan))
        return session

    def _retire_template(self, sandbox_key: SandboxKey) -> bool:
        """Free the worker id of a template with `sandbox_key`. Return True the first time only.

        A template runs no test, even if forking then fails.
        """
        if not self._primary:
            return False
        session, index = self._primary
        if not (session.record.is_template and session.sandbox_key == sandbox_key):
            return False
        self._primary = None
        del self._nodes_by_index[index]
        return True

    def _start_worker(
        self,
        started: StartedSandbox,
        role: Role,
        plan: PluginPlan,
        fork: Forked | None = None,
        *,
        owns_state: bool = False,
        may_fork: bool = False,
    ) -> SandboxSession[Any]:
        cwd = _choose_working_directory(started, str(self._config.invocation_params.dir))
        env = get_worker_variables() | (
            xdist.get_variables(plan.workerinput) if plan.workerinput else {}
        )
        session: SandboxSession[Any] = SandboxSession(self._sandboxes, started, cwd, env)
        send = session.connection.send
        start = console.build_start_message(None, 1, 2)
        start.fork = WaitingFork(fork.pid, fork.scratch) if fork else None
        send(start)
        self._register_outputs(session, role, plan, owns_state)
        send(self._build_invocation(session, may_fork=may_fork))
        if role != "standalone":
            self.persistent_state.register_downloads(session, is_primary=owns_state)
        is_cleared = getattr(self._flags, "cacheclear", False)
        session.transfer.send_plan(session.connection, self.jobs.bytecode_key, reuse=not is_cleared)
        return session

    def _register_outputs(
        self, session: SandboxSession[Any], role: Role, plan: PluginPlan, owns_state: bool
    ) -> None:
        def is_authoritative() -> bool:
            """Return False for a worker that ran no tests while others did."""
            return not any(node.finished_tests for node in self._nodes) or bool(
                session.node.finished_tests
            )

        sandbox_key, paths = session.sandbox_key, session.paths
        is_first = (
            owns_state
            or role != "secondary"
            or (not plan.workerinput and not self._nodes[0].finished_tests)
        )
        has_session = role != "standalone"
        mappings = list(
            self.outputs.create_mappings(
                sandbox_key, paths, is_authoritative, owns_state=is_first, may_defer=has_session
            )
        )
        if has_session:
            worker = plan.workerinput["workerid"] if plan.workerinput else None
            shared = list_shared_basetemps(session.sandbox, plan)
            mappings += self.outputs.create_basetemp_mappings(sandbox_key, paths, worker, shared)
        for label, inside, destination, seeds, pattern in mappings:
            session.transfer.add_download(label, inside, destination, pattern=pattern)
            session.transfer.add_seeds(label, seeds)

    def _build_invocation(
        self, session: SandboxSession[Any], *, may_fork: bool = False
    ) -> Invocation:
        settings = self._sandboxes.settings.defaults
        is_requested = settings.get("audit") or settings.get("report")
        return self.jobs.build_invocation(
            session, audits=bool(is_requested and session.record.permissions), may_fork=may_fork
        )


def _choose_working_directory(started: StartedSandbox, cwd: str) -> str:
    """Return `cwd`, or the project root if `cwd` does not exist in a cloud sandbox."""
    is_missing = started.sandbox_key.traits.is_paid and started.paths.to_sandbox(cwd) == cwd
    return started.paths.host_root if is_missing else cwd
