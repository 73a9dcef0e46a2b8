"""The scheduler base class, which tracks the state of every test and worker."""

from collections.abc import Iterable
from enum import Enum

from pytest_sandbox.errors import SandboxError, Unavailable
from pytest_sandbox.protocol.structs import Struct
from pytest_sandbox.routing.routes import Route
from pytest_sandbox.runner.model import SandboxKey, Test, TestState

SlotState = Enum("SlotState", "STARTING COLLECTING READY CLOSING")


class Slot:
    """The scheduler's record of one sandbox and its worker, created when launch is requested."""

    def __init__(self, sandbox_key: SandboxKey, route: Route) -> None:
        self.sandbox_key = sandbox_key
        self.route = route
        self.state = SlotState.STARTING
        self.is_primary = False
        #: True while other workers can be forked from this one. A template runs no tests.
        self.can_fork = self.is_template = False
        #: The files that the worker collects, or None for all.
        self.files: set[str] | None = None
        #: The assigned tests that have not ended.
        self.tests: dict[Test, None] = {}


class Group:
    """The tests of one sandbox key, in collection order."""

    def __init__(self) -> None:
        self.tests: list[Test] = []
        self.pending_count = 0

    def list_waiting(self) -> list[Test]:
        return [test for test in self.tests if test.state is TestState.WAITING]


class ResolveRoute(Struct):
    """Resolve `route` and call `on_route_resolved`. `refusal` excludes the previous provider."""

    route: Route
    refusal: tuple[str, Unavailable] | None


class Launch(Struct):
    """Start a slot's sandbox, and call `on_slot_started` or `on_slot_failed`."""

    slot: Slot


class Assign(Struct):
    """Queue `tests` on a slot's worker. `group` holds every test that it may be assigned."""

    slot: Slot
    tests: list[Test]
    group: list[Test]


class Retire(Struct):
    """Stop a slot's worker gracefully, then call `on_slot_closed`."""

    slot: Slot


class Reject(Struct):
    """Report a test that has ended without running."""

    test: Test
    error: SandboxError


Command = ResolveRoute | Launch | Assign | Retire | Reject


class Scheduler:
    """Receives events through its public methods; `take_commands` returns the resulting commands.

    A subclass decides which waiting test goes to which slot.
    """

    def __init__(self) -> None:
        self.tests: list[Test] = []
        self.groups: dict[SandboxKey, Group] = {}
        self.slots: list[Slot] = []
        #: The test that the host waits for. Nothing is assigned until there is one.
        self.awaited_test: Test | None = None
        self.is_stopping = False
        self._unresolved: dict[int, list[Test]] = {}
        self._commands: list[Command] = []

    def take_commands(self) -> list[Command]:
        if self.awaited_test and not self._unresolved and not self.is_stopping:
            self._stop_slots(filter(self._is_idle, self._list_active_slots()))
            self._dispatch_tests(self.awaited_test)
        commands, self._commands = self._commands, []
        return commands

    # Events about tests

    def add_tests(self, tests: list[Test]) -> None:
        self.tests += tests
        self._resolve_routes([test for test in tests if test.state is TestState.UNRESOLVED], None)

    def reject_test(self, test: Test, error: SandboxError) -> None:
        self._mark_ended(test)
        self._commands.append(Reject(test, error))

    def on_route_resolved(self, route: Route, sandbox_key: SandboxKey | SandboxError) -> None:
        tests = self._unresolved.pop(id(route))
        if isinstance(sandbox_key, SandboxError):
            for test in tests:
                self.reject_test(test, sandbox_key)
            return
        self._join_group(tests, sandbox_key)
        self._enqueue_tests(sandbox_key, tests)

    def rerun_test(self, test: Test) -> None:
        """Queue a finished `test` again, at the request of another plugin's test loop."""
        if test.sandbox_key:
            self.groups[test.sandbox_key].pending_count += 1
            self._enqueue_tests(test.sandbox_key, [test])
        else:
            self.reject_test(test, SandboxError("it could not be run before, nor can it now"))

    def adopt_tests(self, slot: Slot, tests: list[Test]) -> None:
        """Track `tests` that the slot's worker added to its session and has already queued."""
        for test in tests:
            test.index = self.tests[-1].index + 1
            self.tests.append(test)
        self._join_group(tests, slot.sandbox_key)
        self._mark_assigned(slot, tests)

    def on_test_ended(self, slot: Slot, test: Test, seconds: float) -> None:
        del slot.tests[test]
        self._mark_ended(test)

    def on_tests_released(self, slot: Slot, tests: list[Test]) -> None:
        """Requeue `tests`, which the slot's worker will not run."""
        for test in tests:
            del slot.tests[test]
        self._enqueue_tests(slot.sandbox_key, tests)

    # Events about slots

    def launch_slot(self, sandbox_key: SandboxKey, route: Route) -> None:
        """Request a sandbox. May be called before any test needs it."""
        if sandbox_key.traits.is_paid and (group := self.groups.get(sandbox_key)):
            # A cloud provider derives the machine's TTL from the route's duration.
            routes = (test.route for test in group.tests)
            route = max(
                routes,
                key=lambda candidate: candidate.requirements.hints.duration or 0,
                default=route,
            )
        self.slots.append(slot := Slot(sandbox_key, route))
        self._commands.append(Launch(slot))

    def on_slot_started(self, slot: Slot, *, can_reset: bool) -> bool:
        """Return True if the sandbox is still needed. With `can_reset`, it can be reused."""
        if self.is_stopping or (self.tests and self._is_idle(slot)):
            self.on_slot_closed(slot)
            return False
        slot.state = SlotState.COLLECTING
        if group := self.groups.get(slot.sandbox_key):
            slot.files = self._select_files(slot, group, can_reset)
        return True

    def on_slot_ready(self, slot: Slot) -> None:
        if slot.state is SlotState.COLLECTING:
            slot.state = SlotState.READY

    def on_slot_closing(self, slot: Slot) -> None:
        slot.state = SlotState.CLOSING

    def on_slot_closed(self, slot: Slot) -> None:
        self.slots.remove(slot)

    def on_slot_failed(self, slot: Slot, error: SandboxError) -> bool:
        """Handle a slot failure that a retry would not fix.

        Return True if its tests continue on other slots.
        """
        if slot.state is SlotState.STARTING:
            self.on_slot_closed(slot)
        if self.is_stopping or not (group := self.groups.get(slot.sandbox_key)):
            return False
        if self._try_remaining_slots(slot.sandbox_key):
            return True
        waiting = group.list_waiting()
        if not isinstance(error, Unavailable):
            for test in waiting:
                self.reject_test(test, error)
            return False
        group.tests = [test for test in group.tests if test.state is not TestState.WAITING]
        group.pending_count -= len(waiting)
        self._resolve_routes(waiting, (slot.sandbox_key.provider, error))
        return False

    # For subclasses

    def _dispatch_tests(self, awaited_test: Test) -> None:
        raise NotImplementedError

    def _select_files(self, slot: Slot, group: Group, can_reset: bool) -> set[str]:
        return {test.file for test in group.tests}

    def _try_remaining_slots(self, sandbox_key: SandboxKey) -> bool:
        return False

    def _enqueue_tests(self, sandbox_key: SandboxKey, tests: list[Test]) -> None:
        for test in tests:
            test.state = TestState.WAITING

    def _assign_tests(self, slot: Slot, tests: list[Test]) -> None:
        self._mark_assigned(slot, tests)
        self._commands.append(Assign(slot, tests, self.groups[slot.sandbox_key].tests))

    def _stop_slots(self, slots: Iterable[Slot]) -> None:
        for slot in slots:
            # `on_slot_started` will reject a starting slot
            if slot.state is not SlotState.STARTING:
                self.on_slot_closing(slot)
                self._commands.append(Retire(slot))

    def _list_active_slots(self, sandbox_key: SandboxKey | None = None) -> list[Slot]:
        active = (slot for slot in self.slots if slot.state is not SlotState.CLOSING)
        return [slot for slot in active if sandbox_key in (None, slot.sandbox_key)]

    def _is_idle(self, slot: Slot) -> bool:
        group = self.groups.get(slot.sandbox_key)
        # The primary's conftest decides the exit status, so it runs to the end, unless other
        # sandboxes need the files that it writes back.
        if slot.is_primary and (
            not group or (len(self.groups) > 1 and not slot.sandbox_key.policy.write)
        ):
            return False
        return not (group and group.pending_count)

    def _resolve_routes(self, tests: list[Test], refusal: tuple[str, Unavailable] | None) -> None:
        for test in tests:
            test.state, test.sandbox_key = TestState.UNRESOLVED, None
            if id(test.route) not in self._unresolved:
                self._commands.append(ResolveRoute(test.route, refusal))
            self._unresolved.setdefault(id(test.route), []).append(test)

    def _join_group(self, tests: list[Test], sandbox_key: SandboxKey) -> None:
        group = self.groups.setdefault(sandbox_key, Group())
        for test in tests:
            test.sandbox_key = sandbox_key
        group.pending_count += len(tests)
        group.tests = sorted([*group.tests, *tests], key=lambda test: test.index)
        link_tests(group.tests, None)

    def _mark_assigned(self, slot: Slot, tests: list[Test]) -> None:
        for test in tests:
            test.state, slot.tests[test] = TestState.ASSIGNED, None

    def _mark_ended(self, test: Test) -> None:
        test.state = TestState.ENDED
        if test.sandbox_key:
            self.groups[test.sandbox_key].pending_count -= 1


def link_tests(tests: list[Test], last: Test | None) -> None:
    """Set each test's `next_test` where its scope allows sharing fixtures. `last` ends the list."""
    for test, next_test in zip(tests, [*tests[1:], last], strict=False):
        scope = test.route.requirements.scope
        shares = scope == "session" or (
            scope == "module" and next_test and test.file == next_test.file
        )
        test.next_test = next_test if shares else None
