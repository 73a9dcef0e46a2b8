"""Runs a command or a standalone pytest in a sandbox, attached to the host's standard streams."""

import os
from collections.abc import Callable

from pytest_sandbox.clock import monotonic
from pytest_sandbox.errors import SandboxError
from pytest_sandbox.protocol import to_guest, to_host
from pytest_sandbox.protocol.framing import WireError
from pytest_sandbox.protocol.structs import Struct
from pytest_sandbox.runner import console
from pytest_sandbox.runner.node.loop import EventLoop
from pytest_sandbox.runner.node.session import GRACE_SECONDS, Node, SandboxSession


class CommandNode(Node):
    """Prints a process's output, filtered by `translate`, and records its exit status."""

    def __init__(self, timeout: float | None, translate: Callable[[str], str] | None) -> None:
        super().__init__()
        self.outbox.append(to_guest.Finish())
        self.deadline = timeout and monotonic() + timeout
        self.exited: to_host.Exited | None = None
        #: Set if the process was a worker and its pytest session completed.
        self.done: to_host.Done | None = None
        self.timed_out = False
        self.lookups: list[to_host.Lookup] = []
        self._translate = translate
        self._is_finished = False

    @property
    def is_closed(self) -> bool:
        return self._is_finished

    @property
    def reads_stdin(self) -> bool:
        return True

    def handle_message(self, message: Struct) -> None:
        match message:
            case to_host.Output():
                if self._translate:
                    message.data = os.fsencode(self._translate(os.fsdecode(message.data)))
                console.show_output(message)
            case to_host.Done():
                self.done = message
            case to_host.CommandLookups():
                self.lookups = message.lookups
            case to_host.Exited():
                self.exited, self.deadline = message, None
            case to_host.Finished():
                self._is_finished = True

    def on_deadline(self) -> None:
        if self.timed_out:
            raise SandboxError("the sandbox did not answer after the timeout")
        self.timed_out, self.deadline = True, monotonic() + GRACE_SECONDS
        self.outbox.append(to_guest.Signal("SIGKILL"))

    def on_sandbox_lost(self, error: SandboxError) -> None:
        raise error


def run_to_end(session: SandboxSession[CommandNode], loop: EventLoop) -> to_host.Exited:
    """Run `loop` until the process exits. Raises SandboxError.

    The first Ctrl-C is forwarded to the process. The second raises KeyboardInterrupt.
    """
    node, was_interrupted = session.node, False
    while not node.is_closed:
        try:
            loop.run_once([session])
        except KeyboardInterrupt:
            if was_interrupted:
                raise
            was_interrupted = True
            node.outbox.append(to_guest.Signal("SIGINT"))
    if not node.exited:
        raise WireError("no exit status")
    return node.exited
