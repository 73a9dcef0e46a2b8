"""The messages between a worker and the monitor, which never leave the sandbox."""

from pytest_sandbox.protocol.structs import Struct

#: What a side effect is attributed to: a test's index in the collection, and the description of a
#: wider-scoped fixture that the test set up, or "" for the test itself.
Owner = tuple[int, str]
COLLECTION: Owner = (-1, "")
UNKNOWN_TEST: Owner = (-2, "")


class MonitorRequest(Struct):
    """A request from a worker or one of its forks."""


class AttributeChanges(MonitorRequest):
    """Attribute to `owner` what changed since the last request, then report `finished_owners`."""

    owner: Owner | None
    finished_owners: list[Owner]
    #: pytest's base temp directory, if it has one yet.
    base_temp: str | None
    is_exact: bool


class StopWatching(MonitorRequest):
    """The session has ended, so stop attributing changes to owners."""


class CreateCheckpoint(MonitorRequest):
    """Save the present state. The fields are those of `ResetPlan`."""

    private: list[str]
    kept: list[str]


class RestoreCheckpoint(MonitorRequest):
    """Return to the saved state. The processes `spared_pids` stay alive."""

    spared_pids: list[int]
    #: The owner of the latest changes. If None, no side effect is reported.
    owner: Owner | None


class MonitorReply(Struct):
    """The reply to a request."""

    #: For `AttributeChanges`, whether the owner has changes to report.
    has_changes: bool = False
    #: For `RestoreCheckpoint`, the project files that it found changed, and why it failed.
    paths: list[str] | None = None
    error: str | None = None
    #: If True, the inotify descriptor does not signal changes, so the worker must send a request
    #: after every test.
    is_polling: bool = False
