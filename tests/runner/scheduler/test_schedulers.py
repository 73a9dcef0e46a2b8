import pytest

from pytest_sandbox.errors import SandboxError, Unavailable
from pytest_sandbox.routing.values import WorkerLimit
from pytest_sandbox.runner.model import Test
from pytest_sandbox.runner.scheduler.base import Assign, Launch, Reject, ResolveRoute, Retire
from pytest_sandbox.runner.scheduler.load import LoadScheduler
from pytest_sandbox.runner.scheduler.serial import SerialScheduler
from tests.runner.scheduler.simulator import make_route, make_sandbox_key

PLAIN, WRITING = make_route(), make_route(write="out")


def add_tests(scheduler, routes, files="aaaaaaaa"):
    tests = [Test(n, f"t{n}", files[n], "", test_route) for n, test_route in enumerate(routes)]
    scheduler.add_tests(tests)
    for command in scheduler.take_commands():
        scheduler.on_route_resolved(command.route, make_sandbox_key(command.route))
    scheduler.awaited_test = tests[0]
    return tests


def start_workers(scheduler):
    slots = [launch.slot for launch in scheduler.take_commands()]
    for slot in slots:
        assert scheduler.on_slot_started(slot, can_reset=True)
        scheduler.on_slot_ready(slot)
    return slots


def test_a_batch_ends_at_a_test_with_another_sandbox_key():
    tests = add_tests(scheduler := SerialScheduler(run_ahead=True), [PLAIN, PLAIN, WRITING, PLAIN])
    (slot,) = start_workers(scheduler)
    assert scheduler.take_commands() == [Assign(slot, tests[:2], [*tests[:2], tests[3]])]
    assert tests[1].next_test is tests[3]


def test_the_next_test_waits_for_what_is_written_back():
    tests = add_tests(scheduler := SerialScheduler(run_ahead=True), [WRITING, PLAIN])
    (slot,) = start_workers(scheduler)
    scheduler.take_commands()
    scheduler.on_test_ended(slot, tests[0], 0)
    scheduler.awaited_test = tests[1]
    assert scheduler.take_commands() == [Retire(slot)]
    assert scheduler.take_commands() == []
    scheduler.on_slot_closed(slot)
    assert [type(command) for command in scheduler.take_commands()] == [Launch]


def test_a_refusal_hands_tests_over_and_another_error_ends_them():
    (test,) = add_tests(scheduler := SerialScheduler(run_ahead=True), [PLAIN])
    scheduler.on_slot_failed(scheduler.take_commands()[0].slot, refusal := Unavailable("no", "fix"))
    assert scheduler.take_commands() == [ResolveRoute(PLAIN, ("native", refusal))]
    scheduler.on_route_resolved(PLAIN, make_sandbox_key(PLAIN, "docker"))
    scheduler.on_slot_failed(scheduler.take_commands()[0].slot, error := SandboxError("broken"))
    assert scheduler.take_commands() == [Reject(test, error)]


def test_the_longest_modules_go_first_and_to_different_workers():
    durations = {"t0": 1.0, "t1": 9.0, "t2": 5.0}
    tests = add_tests(scheduler := LoadScheduler(2, durations), [PLAIN] * 3, "abc")
    assert len(start_workers(scheduler)) == 2
    assert [command.tests for command in scheduler.take_commands()] == [[tests[1]], [tests[2]]]


def test_the_others_carry_on_when_one_sandbox_does_not_start():
    add_tests(scheduler := LoadScheduler(2, {}), [PLAIN] * 4)
    first, _ = (launch.slot for launch in scheduler.take_commands())
    assert scheduler.on_slot_failed(first, Unavailable("quota", "fix"))
    assert scheduler.take_commands() == []


def test_a_group_stays_together_and_in_order_when_its_sandbox_is_lost():
    scheduler = LoadScheduler(2, {}, "loadgroup")
    tests = [Test(n, f"t{n}", "abab"[n], "", PLAIN) for n in range(4)]
    for test in tests:
        test.group = "db"
    scheduler.add_tests(tests)
    scheduler.on_route_resolved(PLAIN, make_sandbox_key(scheduler.take_commands()[0].route))
    scheduler.awaited_test = tests[0]
    (lost,) = start_workers(scheduler)
    (assigned,) = scheduler.take_commands()
    scheduler.on_slot_closing(lost)
    scheduler.on_tests_released(lost, assigned.tests)
    scheduler.on_slot_closed(lost)
    (slot,) = start_workers(scheduler)
    ran = []
    while len(ran) < len(tests):
        (assign,) = scheduler.take_commands()
        for test in assign.tests:
            ran.append(test)
            scheduler.on_test_ended(slot, test, 1.0)
    assert ran == tests


@pytest.mark.parametrize(
    ("workers", "seconds", "expected_count"),
    [
        (WorkerLimit(8), [0.001] * 8, 1),
        (WorkerLimit(8), [0.1] * 8, 2),
        (WorkerLimit(8), [60.0, *[0.001] * 7], 1),
        (WorkerLimit(8), [60.0, *[10.0] * 7], 3),
        (WorkerLimit(4), [10.0] * 8, 4),
        (WorkerLimit(4), [], 4),
        (4, [0.001] * 8, 4),
    ],
)
def test_auto_starts_only_the_workers_that_shorten_the_run(workers, seconds, expected_count):
    durations = {f"t{index}": duration for index, duration in enumerate(seconds)}
    add_tests(scheduler := LoadScheduler(workers, durations), [PLAIN] * 8)
    assert len(start_workers(scheduler)) == expected_count
