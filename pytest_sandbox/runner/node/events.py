"""The events that a `WorkerNode` emits to the controller."""

from pytest_sandbox.protocol.structs import Struct
from pytest_sandbox.protocol.to_host import Forked, ForkRefused, Output, Summary
from pytest_sandbox.runner.model import Test
from pytest_sandbox.runner.results.events import TestEvent


class Progress(Struct):
    """An event of a test that is still running."""

    test: Test
    event: TestEvent


class Ended(Struct):
    """A test's last event. Each queued test is either ended or released, exactly once."""

    test: Test
    event: TestEvent
    seconds: float = 0.0


class Released(Struct):
    """The node will not run these tests."""

    tests: list[Test]


class Added(Struct):
    """The worker has added these tests to its session, and the node has queued them."""

    tests: list[Test]


class BetweenTestsEvent(Struct):
    """An event that occurred outside any test, after `previous_test`."""

    previous_test: Test | None
    event: TestEvent


class Ready(Struct):
    """The worker has finished collection."""


class Closing(Struct):
    """The node accepts no more tests."""


class Failed(Struct):
    """The worker failed before it could run tests."""

    reason: str


class Closed(Struct):
    """The sandbox can be stopped. This is the last event."""


class Note(Struct):
    """A line for the summary."""

    text: str


class SessionFinished(Struct):
    """The worker's pytest returned `status`. Its plugins had received `initial_status`."""

    initial_status: int
    status: int
    traceback: str
    #: True if the worker was the primary or ran a test, so its status applies to the run.
    is_authoritative: bool


NodeEvent = (
    Progress | Ended | Released | Added | BetweenTestsEvent | Ready | Closing | Failed | Closed
    | Note | SessionFinished | Summary | Output | Forked | ForkRefused
)  # fmt: skip
