import pytest

from pytest_sandbox.errors import SandboxError
from pytest_sandbox.protocol import to_guest, to_host
from pytest_sandbox.protocol.framing import WireError
from pytest_sandbox.runner.model import Test
from pytest_sandbox.runner.node import events
from pytest_sandbox.runner.node.worker import NodeState
from tests.runner.scheduler.simulator import (
    RELAUNCH,
    make_collected,
    make_exited,
    make_node,
    make_route,
    make_sandbox_key,
)

ROUTE = make_route(timeout=5)
A, B = TESTS = [Test(n, name, "file", "", ROUTE) for n, name in enumerate("ab")]


@pytest.fixture
def node():
    node = make_node(make_sandbox_key(ROUTE))
    node.enqueue_tests(TESTS, TESTS, {"a", "b"})
    return node


def get_events(node, kind):
    return [event for event in node.events if isinstance(event, kind)]


def test_tests_are_sent_by_the_workers_positions_once_it_has_collected(node):
    assert (node.state, node.outbox) == (NodeState.COLLECTING, [])
    node.handle_message(make_collected(["b", "a"]))
    assert node.outbox == [to_guest.RunTests(0, [(1, -1, 5), (0, -1, 5)])]
    assert node.state is NodeState.RUNNING and node.deadline


def test_a_test_that_the_worker_lacks_ends_at_once(node):
    node.handle_message(make_collected(["b"]))
    (ended,) = get_events(node, events.Ended)
    assert ended.test is A and "collected no such test" in ended.event.reason


def test_a_timeout_fails_the_running_test_and_a_new_worker_gets_the_rest(node):
    node.handle_message(make_collected(["a", "b"]))
    node.handle_message(make_exited(-9, 0, timed_out=True))
    (ended,) = get_events(node, events.Ended)
    assert ended.test is A and "timeout of 5 s" in ended.event.message
    assert (node.state, node.outbox[-1]) == (NodeState.COLLECTING, RELAUNCH)
    node.handle_message(make_collected(["b", "a"]))
    assert node.outbox[-1] == to_guest.RunTests(0, [(0, -1, 5)])


def test_a_worker_that_keeps_dying_fails_and_gives_its_tests_back(node):
    for _ in range(4):
        node.handle_message(make_collected(["a", "b"]))
        node.handle_message(make_exited(-9, activity="idle"))
    assert get_events(node, events.Released) == [events.Released(TESTS)]
    assert "keeps dying" in get_events(node, events.Failed)[0].reason


def test_a_lost_sandbox_fails_one_test(node):
    node.handle_message(make_collected(["a", "b"]))
    node.on_sandbox_lost(SandboxError("gone"))
    assert [event.test for event in get_events(node, events.Ended)] == [A]
    assert list(node.events)[-2:] == [events.Released([B]), events.Closed()]


def test_ctrl_c_is_passed_on_once_and_blames_no_test_that_has_ended(node):
    node.handle_message(make_collected(["a", "b"]))
    for _ in TESTS:
        node.handle_message(to_host.TestDone(0, "", ""))
    node.interrupt_worker()
    node.interrupt_worker()
    node.handle_message(make_exited(-2, activity="idle"))
    assert node.outbox.count(to_guest.Signal("SIGINT")) == 1
    assert (node.state, get_events(node, events.BetweenTestsEvent)) == (NodeState.STOPPING, [])


def test_a_message_out_of_turn_is_refused(node):
    with pytest.raises(WireError, match="not given"):
        node.handle_message(to_host.TestDone(0, "", ""))
