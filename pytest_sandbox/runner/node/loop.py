"""The host's event loop, which waits on sandboxes, deadlines, stdin and background threads."""

import os
import select
import selectors
from collections.abc import Callable, Sequence
from typing import IO, Any, cast

from pytest_sandbox.clock import monotonic
from pytest_sandbox.errors import SandboxError
from pytest_sandbox.protocol import framing
from pytest_sandbox.runner import console, interrupts
from pytest_sandbox.runner.node.session import SandboxSession
from pytest_sandbox.runner.sandboxes.manager import SandboxManager


def _create_selector() -> selectors.BaseSelector:
    """Return a poll or select selector. Unlike epoll, both accept a regular file as stdin.

    eventlet removes `select.poll`, because it would block green threads.
    """
    return selectors.PollSelector() if hasattr(select, "poll") else selectors.SelectSelector()


class EventLoop:
    """Dispatches I/O for sandbox sessions.

    `claim_input` is called before stdin is read. If it is None, stdin is not forwarded.
    """

    def __init__(self, sandboxes: SandboxManager, claim_input: Callable[[], None] | None) -> None:
        self._sandboxes = sandboxes
        self._claim_input = claim_input if os.name == "posix" else None
        self._last_run_at = monotonic()

    def run_once(self, sessions: Sequence[SandboxSession[Any]]) -> None:
        """Flush outgoing messages, wait for an event, and dispatch it."""
        # Extend deadlines by the time spent outside the loop, such as in a host test.
        elapsed = monotonic() - self._last_run_at
        timeouts = [interrupts.TICK_SECONDS]
        with _create_selector() as selector:
            with interrupts.defer_sigint():
                for session in sessions:
                    session.flush()
                    if session.node.deadline:
                        session.node.deadline += elapsed
                        timeouts.append(session.node.deadline - monotonic())
                    for stream in session.connection.streams:
                        selector.register(stream, selectors.EVENT_READ, session)
                if listener := self._find_stdin_reader(sessions):
                    selector.register(0, selectors.EVENT_READ, listener)
            if wakeup := self._sandboxes.threads.wakeup:
                selector.register(wakeup, selectors.EVENT_READ)
            ready = [key for key, _ in selector.select(min(timeouts)) if key.data]
        with interrupts.defer_sigint():
            self._enforce_cost_cap(sessions)
            for key in ready:
                if key.fileobj == 0:
                    self._forward_input(key.data)
                elif not key.data.node.is_closed:
                    key.data.read(cast(IO[bytes], key.fileobj))
            for session in sessions:
                if session.node.deadline and session.node.deadline < monotonic():
                    session.node.on_deadline()
        self._last_run_at = monotonic()

    def _find_stdin_reader(
        self, sessions: Sequence[SandboxSession[Any]]
    ) -> SandboxSession[Any] | None:
        for session in sessions:
            if not session.node.reads_stdin:
                continue
            if not self._claim_input:
                session.connection.end_input()
            elif not console.is_in_background():
                self._claim_input()
                return session
        return None

    def _forward_input(self, session: SandboxSession[Any]) -> None:
        if data := console.read_input():
            session.connection.send_bytes(framing.STDIN, data)
        else:
            self._claim_input = None

    def _enforce_cost_cap(self, sessions: Sequence[SandboxSession[Any]]) -> None:
        try:
            self._sandboxes.budget.check_exhausted()
        except SandboxError as error:
            for session in sessions:
                if session.sandbox_key.traits.is_paid:
                    session.node.on_sandbox_lost(error)
