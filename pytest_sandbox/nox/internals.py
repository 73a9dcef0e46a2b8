"""Isolates every use of nox's private API."""

import inspect
import os
from collections.abc import Callable
from contextlib import AbstractContextManager

from nox.sessions import Result, SessionRunner, Status


class ScheduledSession:
    """A session in nox's scheduler, from before its venv is created until it has a result."""

    def __init__(self, runner: SessionRunner) -> None:
        self._runner = runner
        config = runner.global_config
        self.python = runner.func.python if isinstance(runner.func.python, str) else ""
        self.directory = os.path.dirname(os.path.abspath(config.noxfile))
        self.parameters: dict[str, str] = getattr(runner.func, "call_spec", {})
        #: True for `-s 'sandbox(docker)'`, False for `-s sandbox`.
        self.is_named = any(
            "(" in name and "".join(name.split()) in (runner.name, *runner.signatures)
            for name in config.sessions or ()
        )

    @property
    def is_skipped(self) -> bool:
        return self._runner.result is not None and self._runner.result.status is Status.SKIPPED

    @property
    def reason(self) -> str:
        """The reason that the session was skipped or failed, if nox knows."""
        return getattr(self._runner.result, "reason", None) or ""

    def mark_failed(self) -> None:
        assert self._runner.result is not None
        self._runner.result.status = Status.ABORTED

    def queue_session(self, session: str) -> None:
        """Queue `session`, unless nox runs each session in a separate process."""
        if not getattr(self._runner.global_config, "parallel_worker", False):
            self._runner.manifest.notify(session)


Wrapper = Callable[[ScheduledSession], AbstractContextManager[None]]
_wrappers: dict[Callable[..., None], Wrapper] = {}
_execute = SessionRunner.execute


def wrap_sessions(function: Callable[..., None], wrapper: Wrapper) -> None:
    """Run each session of `function`, including venv creation, inside `wrapper`.

    If the interpreter is missing, nox never calls `function` and offers no hook. With
    --install-only, `wrapper` is skipped because no test runs.
    """
    _wrappers[function] = wrapper
    SessionRunner.execute = _execute_wrapped  # type: ignore[method-assign]


def _execute_wrapped(self: SessionRunner) -> Result:
    wrapper = _wrappers.get(inspect.unwrap(self.func))
    if not wrapper or self.global_config.install_only:
        return _execute(self)
    with wrapper(ScheduledSession(self)):
        return _execute(self)
