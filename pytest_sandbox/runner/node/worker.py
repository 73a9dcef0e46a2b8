"""The host-side state machine for one sandbox's worker.

It consumes messages and produces messages and events, with no I/O and no scheduler dependency.
"""

from collections import deque
from collections.abc import Callable, Collection, Iterable
from enum import Enum

from pytest_sandbox.clock import monotonic
from pytest_sandbox.errors import SandboxError
from pytest_sandbox.protocol import to_guest, to_host
from pytest_sandbox.protocol.framing import WireError
from pytest_sandbox.protocol.structs import Struct
from pytest_sandbox.runner.model import SandboxKey, Test
from pytest_sandbox.runner.node import crashes, events
from pytest_sandbox.runner.node.collection import WorkerCollection
from pytest_sandbox.runner.node.decode import Decoder
from pytest_sandbox.runner.node.session import GRACE_SECONDS, Node
from pytest_sandbox.runner.results.events import Crash, NotRun, RunStop, TestEvent
from pytest_sandbox.runner.side_effects import SideEffectTracker
from pytest_sandbox.text import escape_unprintable, format_truncated

#: The number of consecutive workers that may crash without finishing a test.
_MAX_FAILED_STARTS = 3
_MAX_OUTPUT_BYTES = 8000
_FINALIZATION_TIMEOUT_SECONDS = 60


class NodeState(Enum):
    """A node's lifecycle state. The only backward transition is a restart after a crash."""

    #: Tests are queued, and not sent yet.
    COLLECTING = 1
    RUNNING = 2
    #: The worker was instructed to exit after its current test.
    FINISHING = 3
    #: As FINISHING, but the whole run is stopping, so errors are not attributed to a test.
    STOPPING = 4
    CLOSED = 5


class WorkerNode(Node):
    """Runs a queue of tests, handling timeouts, crashes and worker restarts.

    `relaunch(role, fatal_collectors)` returns the messages that start a new worker. `failures()`
    returns the session's failure count.
    """

    def __init__(
        self,
        sandbox_key: SandboxKey,
        decoder: Decoder,
        relaunch: Callable[[to_guest.Role, dict[str, str]], Iterable[Struct]],
        failures: Callable[[], int],
        *,
        is_primary: bool,
        is_uncaptured: bool = False,
        reads_output: Callable[[], bool] = lambda: True,
        side_effects: SideEffectTracker | None = None,
    ) -> None:
        super().__init__()
        self.state = NodeState.COLLECTING
        self.events: deque[events.NodeEvent] = deque()
        self.is_primary = is_primary
        self.finished_tests: list[Test] = []
        #: If set to a list, it receives the `Ended` event of each of `finished_tests`.
        self.endings: list[events.Ended] | None = None
        self.restarts = 0
        #: If set to a list, it receives the messages of the collection that forks inherit.
        self.inherited_messages: list[Struct] | None = None
        #: The reason why the worker failed before running tests.
        self.failure: str | None = None
        self._sandbox_key = sandbox_key
        self._decoder = decoder
        self.denials = decoder.denials
        self._side_effects = side_effects
        self._relaunch = relaunch
        self._failures = failures
        self._reads_output = reads_output
        self._is_uncaptured = is_uncaptured
        #: Unfinished tests: those sent to the worker, and those not yet sent.
        self._sent: deque[Test] = deque()
        self._unsent: list[Test] = []
        self._candidates: tuple[list[Test], Collection[str]] = [], ()
        self._fatal_collectors: dict[str, str] = {}
        self._failed_starts = 0
        self._suppressed_output = b""
        self._reset_worker_state()

    def _reset_worker_state(self) -> None:
        self.header: to_host.Header | None = None
        #: A primary worker's events before collection ends, buffered since a restart repeats them.
        self.collection_events: list[TestEvent] = []
        self.collection: WorkerCollection | None = None
        self.done: to_host.Done | None = None
        self._summary: to_host.Summary | None = None
        self._is_session_finishing = False
        self._is_at_prompt = self._is_output_duplicate = False
        self._seconds = 0.0

    @property
    def is_closed(self) -> bool:
        return self.state is NodeState.CLOSED

    @property
    def reads_stdin(self) -> bool:
        return self._is_at_prompt or (self._is_uncaptured and bool(self._sent or self._unsent))

    # Commands

    def enqueue_tests(
        self, tests: list[Test], group: list[Test], known_ids: Collection[str]
    ) -> None:
        """Queue `tests`. `group` and `known_ids` are used to match them to collected items."""
        self._unsent += tests
        self._candidates = group, known_ids
        self._send_tests()

    def inherit_collection(self, template: "WorkerNode") -> None:
        """Take over the collection of `template`, from whose worker this node's was forked."""
        *messages, collected = template.inherited_messages or []
        for message in messages:
            self._handle_session_message(message)
        assert isinstance(collected, to_host.Collected)
        self._on_collected(collected, is_primary=True)

    def finish_session(self, state: NodeState = NodeState.FINISHING) -> None:
        """End the worker after its current test, and download its files."""
        if self._is_open():
            self.outbox += (to_guest.EndSession(self._failures()), to_guest.Finish())
            self.events.append(events.Closing())
            # The last test's timeout also bounds the remaining teardown.
            if self.finished_tests and not self._sent and not self.done:
                self._set_deadline(self.finished_tests[-1].route.requirements.timeout)
        self.state = max(self.state, state, key=lambda member: member.value)

    def interrupt_worker(self) -> None:
        """Forward Ctrl-C to the worker, unless it is already in its final teardown."""
        has_test = self._sent and self.state is NodeState.FINISHING
        if not self.done and (self._is_open() or has_test):
            self.outbox.append(to_guest.Signal("SIGINT"))
        self.finish_session(NodeState.STOPPING)

    def on_deadline(self) -> None:
        message = "the sandbox did not answer in time, and was stopped"
        if self._sent and not self.done:
            message = f"Timeout: the test ran past its timeout, and {message}"
        self.on_sandbox_lost(SandboxError(message))

    def on_sandbox_lost(self, error: SandboxError) -> None:
        if self.finished_tests or self._sent:
            self._add_note(
                f"a sandbox on {self._sandbox_key.provider} was lost with its pending downloads: "
                "coverage, artifacts and changes under `write`"
            )
        if self._sent:
            self._end_test(Crash("call", str(error)))
        elif not self.finished_tests:
            self._fail_node(str(error))
        elif self.state is not NodeState.STOPPING:
            self._emit_event(Crash("teardown", str(error)))
        self._close_node()

    # Messages

    def handle_message(self, message: Struct) -> None:
        match message:
            case to_host.Passed() | to_host.ReportData():
                report = self._decoder.decode_report(message, self._get_running_test())
                if self._side_effects:
                    self._side_effects.apply_errors(report.report)
                self._seconds += report.report.duration
                self._emit_event(report)
            case to_host.LogStart():
                self._start_test_timeout()
                self._emit_event(message, self._get_running_test())
            case to_host.LogFinish():
                self._emit_event(message, self._get_running_test())
            case to_host.TestDone():
                self._end_test(message)
                if message.shouldfail or message.shouldstop:
                    self.finish_session(NodeState.STOPPING)
            case to_host.Output():
                self._on_output(message)
            case to_host.WarningData():
                self._emit_event(self._decoder.decode_warning(message))
            case to_host.LateReportData() if self.finished_tests:
                report = self._decoder.decode_report(
                    to_host.ReportData(message.report), self.finished_tests[-1]
                )
                self.events.append(events.BetweenTestsEvent(self.finished_tests[-1], report))
            case to_host.Items() if self.collection:
                self._on_added(message, self.collection)
            case to_host.DebuggerEntered():
                self._is_at_prompt, self.deadline = True, None
            case to_host.ExitCalled() | to_host.UsageFailure() | to_host.InternalFailure():
                self._stop_run(message)
            case to_host.Interrupted():
                self._stop_run(message)
            case _:
                self._handle_session_message(message)

    def _handle_session_message(self, message: Struct) -> None:
        is_inherited = isinstance(message, to_host.Header | to_host.Lookups | to_host.Collected)
        # Not `self.collection`: a crashed template's successor collects while forks still start.
        inherited = self.inherited_messages
        is_complete = inherited and isinstance(inherited[-1], to_host.Collected)
        if is_inherited and inherited is not None and not is_complete:
            inherited.append(message)
        match message:
            case to_host.Lookups():
                self.denials.add_lookups(message.lookups)
                self.denials.add_exposures(message.exposures)
            case to_host.SideEffects() if self._side_effects:
                self._on_side_effects(message, self._side_effects)
            case to_host.Header():
                self.header = message
            case to_host.CollectReportData():
                report = self._decoder.decode_collect_report(message)
                if self.is_primary:
                    self.collection_events.append(report)
            case to_host.Collected() if not self.collection:
                self._on_collected(message, is_primary=self.is_primary)
            case to_host.Forked() | to_host.ForkRefused():
                # A template's status is not the run's, since it runs no final hook.
                self.is_primary &= not self.collection
                self.events.append(message)
            case to_host.ResetFailed():
                if message.reason:
                    note = f"scope={self._sandbox_key.scope} needed a new sandbox"
                    self._add_note(f"{note}, because {message.reason:.200}")
                self._release_tests()
            case to_host.SessionFinishing():
                self._is_session_finishing = True
                self._is_output_duplicate = not self.is_primary and self._decoder.host_has_conftests
            case to_host.Summary():
                self._summary = message
                self.events.append(message)
            case to_host.Abandoned(descriptions, timeout_seconds):
                names = escape_unprintable(format_truncated(descriptions))
                self._add_note(
                    f"stopped at exit after a {timeout_seconds:g} s timeout: {names:.500}"
                )
            case to_host.Done(status, traceback):
                self.done, self.deadline = message, monotonic() + _FINALIZATION_TIMEOUT_SECONDS
                initial_status = self._summary.status if self._summary else status
                is_authoritative = self.is_primary or bool(self.finished_tests)
                self.events.append(
                    events.SessionFinished(initial_status, status, traceback, is_authoritative)
                )
            case to_host.Exited(is_fork=True):
                self._report_crash(message)
            case to_host.Exited():
                self._on_exit(message)
            case to_host.Finished():
                self._close_node()
            case _:
                raise WireError(f"{type(message).__name__} out of turn")

    def _on_collected(self, collected: to_host.Collected, *, is_primary: bool) -> None:
        self.collection = self._decoder.decode_collection(collected, is_primary=is_primary)
        if self.state is NodeState.COLLECTING:
            self.state = NodeState.RUNNING
            self.events.append(events.Ready())
            self._send_tests()

    def _on_output(self, output: to_host.Output) -> None:
        if self._sent or (
            self.finished_tests and self.collection and not self._is_output_duplicate
        ):
            self._emit_event(output)
        elif self.state is NodeState.STOPPING and not self.finished_tests:
            return  # pytest's exit message, which the host is about to print too
        elif self.is_primary:
            self.events.append(
                events.BetweenTestsEvent(None, output) if self.collection else output
            )
        else:  # the host's conftest has already printed the same output
            self._suppressed_output = (self._suppressed_output + output.data)[-_MAX_OUTPUT_BYTES:]

    def _on_side_effects(self, message: to_host.SideEffects, tracker: SideEffectTracker) -> None:
        test = self.collection.get_test(message.index) if self.collection else None
        if not (error := tracker.add_effects(message, test)):
            return
        if self._sent and test is self._sent[0]:
            tracker.defer_error(error)
        else:
            self.events.append(events.BetweenTestsEvent(test, Crash("teardown", error)))

    def _on_added(self, items: to_host.Items, collection: WorkerCollection) -> None:
        tests = collection.add_items(items, origin=self._get_running_test())
        self.events.append(events.Added(tests))
        if self._sandbox_key.scope == "session":
            self._unsent += tests
            self._send_tests()
            return
        for test in tests:
            reason = 'it was added to session.items in mid-run, which needs scope="session"'
            self.events.append(events.Ended(test, NotRun(reason)))

    def _stop_run(self, message: RunStop) -> None:
        if not self.is_primary and not self.collection:
            # its tests fail, and the others go on
            self._suppressed_output += f"\n{message}".encode()
        else:
            self._emit_event(message)
            self.finish_session(NodeState.STOPPING)

    # Tests

    def _is_open(self) -> bool:
        return self.state in (NodeState.COLLECTING, NodeState.RUNNING)

    def _send_tests(self) -> None:
        if self.state is not NodeState.RUNNING or not (collection := self.collection):
            return
        collection.locate_tests(*self._candidates)
        tests, self._unsent = self._unsent, []
        if matched := [test for test in tests if test in collection.item_indices]:
            assignments = [*map(collection.make_assignment, matched)]
            has_fail_on = any(test.route.requirements.fail_on for test in matched)
            self.outbox.append(
                to_guest.RunTests(self._failures(), assignments, self._reads_output(), has_fail_on)
            )
            self._sent += matched
            if self._sent[0] is matched[0]:
                self._start_test_timeout()
        for test in tests:
            if test not in collection.item_indices:
                self.events.append(events.Ended(test, collection.explain_absence(test)))

    def _get_running_test(self) -> Test:
        if not self._sent:
            raise WireError("an event for a test that it was not given")
        return self._sent[0]

    def _emit_event(self, event: TestEvent, test: Test | None = None) -> None:
        if test := test or (self._sent[0] if self._sent else None):
            self.events.append(events.Progress(test, event))
        elif self.is_primary and not self.collection:
            self.collection_events.append(event)
        else:
            self.events.append(
                events.BetweenTestsEvent(
                    self.finished_tests[-1] if self.finished_tests else None, event
                )
            )

    def _end_test(self, event: TestEvent) -> None:
        self.events.append(ending := events.Ended(self._get_running_test(), event, self._seconds))
        if self.endings is not None:
            self.endings.append(ending)
        self.finished_tests.append(self._sent.popleft())
        if self._side_effects and (errors := self._side_effects.take_errors()):
            self.events.append(
                events.BetweenTestsEvent(self.finished_tests[-1], Crash("teardown", errors))
            )
        self._failed_starts, self._seconds, self._is_at_prompt = 0, 0.0, False
        self._start_test_timeout()

    def _start_test_timeout(self) -> None:
        self._set_deadline(self._sent[0].route.requirements.timeout if self._sent else None)

    def _set_deadline(self, timeout: float | None) -> None:
        """Set a fallback deadline for an unresponsive sandbox. The agent enforces `timeout`."""
        self.deadline = monotonic() + timeout + GRACE_SECONDS if timeout else None

    def _add_note(self, text: str) -> None:
        self.events.append(events.Note(text))

    # Worker exit

    def _on_exit(self, exited: to_host.Exited) -> None:
        self.deadline = None
        if self.done and exited.status == 0:
            if self._is_open() and (self.collection or not self.is_primary):
                message = f"pytest ended in the sandbox with status {self.done.status}"
                self._fail_node(f"{message}\n\n{self.done.traceback}".strip())
            self._release_tests()
            return
        if self._is_deliberate_exit(exited):
            self._release_tests()
            return
        if self.inherited_messages is not None:
            self.events.append(to_host.ForkRefused("the first worker crashed"))
        self._failed_starts += 1
        is_stopping = self.state is NodeState.STOPPING
        if self.collection and (self._sent or not is_stopping or exited.activity == "exit"):
            self._report_crash(exited)
        elif not is_stopping:
            self._on_collection_crash(exited)
        if self._failed_starts > _MAX_FAILED_STARTS:
            self._fail_node("the sandbox's worker keeps dying before it begins a test")
        # In a narrow scope, the sandbox may still hold state from the dead worker's tests.
        if not self._is_open() or (self._sandbox_key.scope != "session" and self.finished_tests):
            self._release_tests()
            return
        self.restarts += 1
        self.is_primary = self.is_primary and not self.collection
        self.state, self.deadline = NodeState.COLLECTING, None
        self._unsent[:0] = self._sent
        self._sent.clear()
        self._reset_worker_state()
        self._decoder.reset_worker_state()
        self.outbox += self._relaunch(
            "primary" if self.is_primary else "secondary", self._fatal_collectors
        )

    def _is_deliberate_exit(self, exited: to_host.Exited) -> bool:
        """Return True if a final hook called `os._exit` with 0 or with the session's status."""
        is_after_tests = self._is_session_finishing and not (self._is_open() or self._sent)
        statuses = (0, self._summary.status) if self._summary else (0,)
        return is_after_tests and exited.activity in ("idle", "exit") and exited.status in statuses

    def _on_collection_crash(self, exited: to_host.Exited) -> None:
        text = crashes.format_with_output(self._describe_crash(exited))
        if exited.activity == "collect" and exited.subject not in self._fatal_collectors:
            self._fatal_collectors[exited.subject] = text
            self._failed_starts = 0
        else:
            self._fail_node(f"pytest could not start in the sandbox: {text}")

    def _report_crash(self, exited: to_host.Exited) -> None:
        crash = self._describe_crash(exited)
        positions = self.collection.item_indices if self.collection else {}
        if self._sent and exited.test_index == positions[self._sent[0]]:
            self._end_test(crash)
        elif self.finished_tests:
            crash.activity = "teardown"
            self.events.append(events.BetweenTestsEvent(self.finished_tests[-1], crash))

    def _describe_crash(self, exited: to_host.Exited) -> Crash:
        timeout = (
            self._sent[0].route.requirements.timeout if exited.timed_out and self._sent else None
        )
        return crashes.describe_crash(
            exited, timeout=timeout, memory=self._sandbox_key.policy.memory
        )

    def _release_tests(self) -> None:
        """Finish the session, and return the tests that have not run to the scheduler."""
        tests, self._unsent = [*self._sent, *self._unsent], []
        if self._sent and not self.done:
            self.deadline = None  # it belongs to a test that will not run
        self._sent.clear()
        self.finish_session()
        if tests:
            self.events.append(events.Released(tests))

    def _fail_node(self, reason: str) -> None:
        if not self.failure:
            self.failure = f"{reason}\n\n{self._suppressed_output.decode(errors='replace')}".strip()
            self._release_tests()
            self.events.append(events.Failed(self.failure))

    def _close_node(self) -> None:
        self._release_tests()
        self.state, self.deadline = NodeState.CLOSED, None
        self.events.append(events.Closed())
