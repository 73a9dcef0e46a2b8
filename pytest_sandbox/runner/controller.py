"""Executes scheduler commands, and forwards worker node events to the scheduler."""

from collections import Counter
from collections.abc import Callable
from functools import partial

from pytest_sandbox.errors import NoProviderError, SandboxError, Unavailable
from pytest_sandbox.protocol.to_guest import Role
from pytest_sandbox.protocol.to_host import Forked, ForkRefused, Output, Summary
from pytest_sandbox.reporting.run_summary import RunSummary
from pytest_sandbox.routing.routes import Route
from pytest_sandbox.runner import console, interrupts
from pytest_sandbox.runner.forking import ForkCoordinator, find_fork_blocker
from pytest_sandbox.runner.model import SandboxKey
from pytest_sandbox.runner.node import events
from pytest_sandbox.runner.node.factory import WorkerFactory
from pytest_sandbox.runner.node.job_builder import get_resettable_directories
from pytest_sandbox.runner.node.loop import EventLoop
from pytest_sandbox.runner.node.session import SandboxSession
from pytest_sandbox.runner.node.worker import WorkerNode
from pytest_sandbox.runner.results.events import NotRun
from pytest_sandbox.runner.results.queue import ResultQueue
from pytest_sandbox.runner.results.summaries import Summaries
from pytest_sandbox.runner.sandboxes.manager import SandboxManager, StartedSandbox
from pytest_sandbox.runner.scheduler import base
from pytest_sandbox.runner.scheduler.base import Scheduler, Slot, SlotState
from pytest_sandbox.text import escape_unprintable
from pytest_sandbox.workspace.request import Nesting

WorkerSession = SandboxSession[WorkerNode]


class Controller:
    """Runs on the main thread. With `in_threads`, sandboxes start and stop in the background."""

    def __init__(
        self,
        scheduler: Scheduler,
        sandboxes: SandboxManager,
        workers: WorkerFactory,
        loop: EventLoop,
        summaries: Summaries,
        *,
        in_threads: bool,
    ) -> None:
        self.results = ResultQueue(is_live=in_threads)
        self.run_summary = RunSummary()
        self._scheduler = scheduler
        self._sandboxes = sandboxes
        self._workers = workers
        self._loop = loop
        self._summaries = summaries
        self._in_threads = in_threads
        self._sessions: dict[Slot, WorkerSession] = {}
        self._closed: list[WorkerSession] = []
        self._known_ids: set[str] = set()
        #: State of `start_primary`: the awaited key, and the resulting session or error.
        self._primary_key: SandboxKey | None = None
        self._primary: WorkerSession | SandboxError | None = None
        self.forks = ForkCoordinator(self._start_sandbox)
        #: How many workers to start as soon as the primary turns out not to be forkable.
        self._postponed_count: int | None = None

    def run_until(self, is_done: Callable[[], object]) -> None:
        while not is_done():
            if not self.run_pending() and not is_done():
                self._loop.run_once(list(self._sessions.values()))
                self._process_events()

    def run_pending(self) -> bool:
        """Execute the scheduler's pending commands without blocking. Return False if none."""
        commands = self._scheduler.take_commands()
        for command in commands:
            self._execute_command(command)
        self._process_events()
        return bool(commands)

    def start_primary(
        self, route: Route, get_count: Callable[[SandboxKey], int | None]
    ) -> WorkerSession:
        """Start `get_count(key)` sandboxes for `route`, and return the primary worker's session.

        A count of None means that the primary will be the only worker of its key. The first sandbox
        to start becomes the primary, since a cloud may grant only one machine. Raises SandboxError.
        """
        while not isinstance(self._primary, SandboxSession):
            self._primary_key = sandbox_key = self._sandboxes.resolve_key(route)
            count, self._postponed_count = get_count(sandbox_key), None
            self.forks.blocker = find_fork_blocker(sandbox_key)
            if count and not self.forks.blocker:
                count, self._postponed_count = 1, count - 1
            for _ in range(count or 1):
                self._scheduler.launch_slot(sandbox_key, route)
            self.run_until(lambda: self._primary_key not in self._list_keys(SlotState.STARTING))
            if isinstance(self._primary, Unavailable):
                self._sandboxes.record_refusal(sandbox_key.provider, route, self._primary)
            elif isinstance(self._primary, SandboxError):
                raise self._primary
        return self._primary

    def await_closing(self) -> None:
        self.run_pending()
        self.run_until(lambda: not self._list_keys(SlotState.CLOSING))

    def await_threads(self) -> None:
        """Block until no sandbox is starting or stopping in a background thread."""
        self.run_until(lambda: not self._list_keys(SlotState.STARTING))
        self._sandboxes.threads.await_stops()

    def stop(self, *, interrupted: bool) -> None:
        """Stop every worker gracefully. A second Ctrl-C stops them immediately."""
        self._scheduler.is_stopping = self.results.is_live = True
        try:
            for node in (session.node for session in self._sessions.values()):
                node.interrupt_worker() if interrupted else node.finish_session()
            self.run_until(lambda: not self._sessions)
        finally:
            self.close()

    def close(self) -> None:
        """Stop every sandbox immediately."""
        self._scheduler.is_stopping = True
        for slot in list(self._sessions):
            self._close_session(slot)
        if (template := self.forks.session) and template.record.is_template:
            self._sandboxes.threads.stop(template.connection.close, self._in_threads)
        self._sandboxes.threads.close()
        for session in self._closed:  # cost and denials are final only now
            session.record.cost = session.sandbox.cost()
            session.record.denials = session.node.denials.finalize_denials(self._scheduler.tests)
        self._workers.persistent_state.close()

    @property
    def had_one_worker(self) -> bool:
        nodes = [session.node for session in self._closed]
        return sum(bool(node.finished_tests) for node in nodes) < 2 and not any(
            node.restarts for node in nodes
        )

    def _list_keys(self, state: SlotState) -> list[SandboxKey]:
        return [slot.sandbox_key for slot in self._scheduler.slots if slot.state is state]

    def _execute_command(self, command: base.Command) -> None:
        match command:
            case base.Assign(slot, tests, group):
                self._known_ids = self._known_ids or {test.nodeid for test in self._scheduler.tests}
                with interrupts.defer_sigint():
                    self._sessions[slot].node.enqueue_tests(tests, group, self._known_ids)
            case base.Retire(slot):
                self._sessions[slot].node.finish_session()
            case base.Launch(slot):
                self.forks.launch_slot(slot)
            case base.ResolveRoute(route, refusal):
                if refusal:
                    self._sandboxes.record_refusal(refusal[0], route, refusal[1])
                try:
                    self._scheduler.on_route_resolved(route, self._sandboxes.resolve_key(route))
                except SandboxError as error:
                    self._scheduler.on_route_resolved(route, error)
            case base.Reject(test, error):
                skip = isinstance(error, NoProviderError) and self._sandboxes.skips_unavailable
                self.results.add_event(test, NotRun(str(error), skip), is_last=True)

    def _start_sandbox(self, slot: Slot, fork: Forked | None) -> None:
        nesting = None
        if fork and (template := self.forks.session):
            nesting = Nesting(self._sandboxes.workers, template.sandbox, fork.init_pid)
        elif slot.sandbox_key == self._primary_key and self._postponed_count is not None:
            nesting = Nesting(self._sandboxes.workers)
        on_start = partial(self._on_start, slot, fork)
        self._sandboxes.start_async(
            slot.sandbox_key, slot.route, on_start, self._in_threads, nesting
        )

    def _launch_postponed(self, primary: Slot) -> None:
        for _ in range(self._postponed_count or 0):
            self._scheduler.launch_slot(primary.sandbox_key, primary.route)
        self._postponed_count = None

    def _on_start(
        self, slot: Slot, fork: Forked | None, started: StartedSandbox | SandboxError
    ) -> None:
        if isinstance(started, SandboxError) and fork:
            self.forks.stop_forking(f"a fork's sandbox did not start: {started}")
            self._start_sandbox(slot, None)
            return
        if isinstance(started, SandboxError):
            self._on_failure(slot, started)
            return
        can_reset = bool(get_resettable_directories(started.sandbox, slot.sandbox_key.policy))
        if not self._scheduler.on_slot_started(slot, can_reset=can_reset):
            self._sandboxes.threads.stop(started.sandbox.stop, self._in_threads)
            return
        slot.is_primary = slot.sandbox_key == self._primary_key
        may_fork = slot.is_primary and self._postponed_count is not None
        if may_fork and not getattr(started.sandbox, "can_nest", False):
            may_fork = False
            self.forks.blocker = f"forking needs namespaces, not {started.sandbox.mechanism}"
            self._launch_postponed(slot)
        try:
            role: Role = "primary" if slot.is_primary else "secondary"
            files = None if fork else slot.files  # a fork has imported all that the primary did
            session = self._workers.open_session(started, role, files, fork, may_fork=may_fork)
        except BaseException as error:
            started.sandbox.stop()
            if not isinstance(error, SandboxError):
                raise
            self._scheduler.on_slot_closed(slot)
            self._on_failure(slot, error)
            return
        self._sessions[slot] = session
        if may_fork:
            self.forks.set_primary(slot, session)
        elif fork and self.forks.session:
            session.node.inherit_collection(self.forks.session.node)
        if slot.is_primary:
            self._primary, self._primary_key = session, None

    def _on_failure(self, slot: Slot, error: SandboxError) -> None:
        if slot.sandbox_key == self._primary_key:
            self._primary = error
        if self._scheduler.on_slot_failed(slot, error):
            self.run_summary.notes.append(
                f"a sandbox on {slot.sandbox_key.provider} did not start: {error}"
            )

    def _process_events(self) -> None:
        self._sandboxes.threads.deliver_results()
        with interrupts.defer_sigint():
            for slot, session in list(self._sessions.items()):
                session.flush()
                while session.node.events:
                    self._on_event(slot, session.node.events.popleft())

    def _on_event(self, slot: Slot, event: events.NodeEvent) -> None:
        scheduler = self._scheduler
        match event:
            case events.Progress():
                self.results.add_event(event.test, event.event, is_last=False)
            case events.Ended():
                scheduler.on_test_ended(slot, event.test, event.seconds)
                self.results.add_event(event.test, event.event, is_last=True)
            case events.BetweenTestsEvent():
                self.results.between_tests.append((event.previous_test, event.event))
            case Output():
                console.show_output(event)
            case events.Released():
                scheduler.on_tests_released(slot, event.tests)
            case events.Added():
                scheduler.adopt_tests(slot, event.tests)
            case Forked():
                self.forks.handle_reply(slot, event)
            case ForkRefused():
                self.forks.handle_reply(slot, event)
                if slot.is_primary:
                    self._launch_postponed(slot)
            case events.Ready():
                self._postponed_count = None if slot.is_primary else self._postponed_count
                scheduler.on_slot_ready(slot)
            case events.Closing():
                scheduler.on_slot_closing(slot)
                if slot.is_primary:
                    self.forks.stop_forking()
            case events.Failed():
                self._on_failure(slot, SandboxError(event.reason))
            case events.Closed():
                self._close_session(slot)
            case events.Note():
                self.run_summary.notes.append(event.text)
            case Summary():
                self._summaries.add_summary(slot.sandbox_key.provider, event)
            case events.SessionFinished():
                self._summaries.record_status(
                    event.initial_status, event.status, event.traceback, event.is_authoritative
                )

    def _close_session(self, slot: Slot) -> None:
        self._scheduler.on_slot_closed(slot)
        self._closed.append(session := self._sessions.pop(slot))
        record, node = session.record, session.node
        record.python = node.header.python if node.header else ""
        record.reasons = dict(Counter(test.route.reason for test in node.finished_tests))
        for route in {id(test.route): test.route for test in node.finished_tests}.values():
            passed_over = self._sandboxes.get_refusals(route, slot.sandbox_key.provider)
            record.skipped_providers |= {name: str(reason) for name, reason in passed_over.items()}
        record.denials = node.denials.finalize_denials(self._scheduler.tests)
        gaps = record.observation_gaps = [
            f"{escape_unprintable(gap):.200}" for gap in node.denials.observation_gaps
        ]
        if self._sandboxes.settings.defaults.get("audit"):
            self.run_summary.notes += (f"not observed by the audit: {gap}" for gap in gaps)
        self.run_summary.sandboxes.append(record)
        session.transfer.close()
        if not record.is_template:  # its sandbox contains those of its forks, and so stops last
            self._sandboxes.threads.stop(session.connection.close, self._in_threads)
