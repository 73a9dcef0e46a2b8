"""A session with a started sandbox: its connection, file transfer and process state."""

from typing import IO, Generic, TypeVar

from pytest_sandbox.errors import SandboxError
from pytest_sandbox.protocol import framing, to_host
from pytest_sandbox.protocol.structs import Struct
from pytest_sandbox.reporting.run_summary import SandboxRecord, iter_permissions
from pytest_sandbox.runner.node.connection import Connection
from pytest_sandbox.runner.node.transfer import Transfer
from pytest_sandbox.runner.sandboxes.manager import SandboxManager, StartedSandbox

#: The time allowed for the agent to enforce a timeout, and for a finished worker to exit.
GRACE_SECONDS = 10


class Node:
    """The state of the process that an agent supervises: a worker, or a user's command."""

    def __init__(self) -> None:
        #: The messages to send.
        self.outbox: list[Struct] = []
        #: The monotonic time at which to call `on_deadline`.
        self.deadline: float | None = None

    @property
    def is_closed(self) -> bool:
        raise NotImplementedError

    @property
    def reads_stdin(self) -> bool:
        raise NotImplementedError

    def handle_message(self, message: Struct) -> None:
        """Process one message from the sandbox. Raises SandboxError if it is invalid."""
        raise NotImplementedError

    def on_deadline(self) -> None:
        raise NotImplementedError

    def on_sandbox_lost(self, error: SandboxError) -> None:
        """Handle a sandbox that has disconnected or must be stopped because of `error`."""
        raise NotImplementedError


N = TypeVar("N", bound=Node)


class SandboxSession(Generic[N]):
    """Routes file messages to `transfer` and all others to `node`, which the caller sets."""

    node: N

    def __init__(
        self, sandboxes: SandboxManager, started: StartedSandbox, cwd: str, env: dict[str, str]
    ) -> None:
        self.sandbox, self.sandbox_key = started.sandbox, started.sandbox_key
        self.paths = started.paths
        #: The working directory, as a host path.
        self.cwd = cwd
        self.connection = Connection(started.sandbox, started.paths, cwd, env)
        permissions = list(iter_permissions(self.sandbox_key.policy, sandboxes.project))
        self.record = SandboxRecord(
            self.sandbox_key.provider, self.sandbox.mechanism, started.seconds, permissions
        )
        self.transfer = Transfer(sandboxes, started, self.record)

    def flush(self) -> None:
        messages, self.node.outbox = self.node.outbox, []
        self.connection.send(*messages)

    def read(self, stream: IO[bytes]) -> None:
        """Read and dispatch the messages on `stream`. Call when it is readable."""
        try:
            with framing.wrap_decode_errors():
                for message in self.connection.read(stream):
                    if self.node.is_closed:
                        return
                    if isinstance(
                        message,
                        to_host.Change | to_host.FileData | to_host.Discarded | to_host.Unfinished,
                    ):
                        self.transfer.receive_message(message)
                        continue
                    if isinstance(message, to_host.Finished):
                        self.transfer.commit_downloads()
                    self.node.handle_message(message)
        except SandboxError as error:
            self.node.on_sandbox_lost(error)
