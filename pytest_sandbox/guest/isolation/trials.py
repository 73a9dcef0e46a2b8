"""The test loop for --sandbox-bisect: each trial runs in a fork, and the files are then reset."""

import contextlib
import gc
import signal
from collections.abc import Callable
from typing import NoReturn

from pytest_sandbox.clock import monotonic
from pytest_sandbox.guest.isolation.fork_safety import BASELINE
from pytest_sandbox.guest.isolation.forks import ForkPool, Pipe
from pytest_sandbox.guest.isolation.reset import Checkpoint
from pytest_sandbox.guest.isolation.scopes import TestRunner
from pytest_sandbox.guest.isolation.state_changes import StateObserver
from pytest_sandbox.guest.monitor import client
from pytest_sandbox.guest.status import IDLE
from pytest_sandbox.protocol.to_guest import Assignment, ResetPlan, RunTrial
from pytest_sandbox.protocol.to_host import TestDone, TrialDone


class TrialLoop:
    """Serves trials until the host stops the sandbox."""

    def __init__(self, worker: TestRunner, plan: ResetPlan) -> None:
        self._worker, self._plan = worker, plan

    def serve_trials(self) -> NoReturn:
        worker = self._worker
        baseline = worker.config.stash.get(BASELINE, None)
        checkpoint = None
        if baseline and not baseline.find_fork_blocker(worker.config):
            # Forks cannot be waited for while SIGCHLD is ignored. Each fork restores the handler.
            self._child_handler = signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            self._forks = ForkPool(self._serve_fork)
            gc.freeze()
            checkpoint = Checkpoint(self._plan, baseline)
        while True:
            trial = worker.channel.receive_message(RunTrial)
            if checkpoint:
                self._run_in_forks(trial)
                error = checkpoint.restore(self._forks.idle_pids, trial.orders[-1][0]).error
                worker.channel.send(TrialDone(is_reset=not error))
            else:
                self._run_orders(trial.orders, trial.observes_state, lambda: None)
                worker.channel.send(TrialDone(is_reset=False))

    def _run_in_forks(self, trial: RunTrial) -> None:
        """Run `trial` in a fork.

        A crash fails one test, and a new fork continues without a reset.
        """
        remaining = trial.orders
        while remaining:
            fork, completed_count = self._forks.start((remaining, trial.observes_state)), 0
            with contextlib.suppress(EOFError, ConnectionError):
                while completed_count < len(remaining):
                    fork.receive_reply()
                    completed_count += 1
            self._forks.end_fork(fork)
            self._worker.status.enter_phase(IDLE)
            if completed_count < len(remaining):
                self._worker.channel.send(TestDone(1, "", ""))
            remaining = remaining[completed_count + 1 :]

    def _serve_fork(self, parent: Pipe, request: tuple[list[Assignment], bool]) -> None:
        self._worker.channel.claim_ownership()
        client.connection.adopt_fork()
        signal.signal(signal.SIGCHLD, self._child_handler)
        self._run_orders(*request, lambda: parent.send(None))

    def _run_orders(
        self, orders: list[Assignment], observes_state: bool, on_test_end: Callable[[], None]
    ) -> None:
        worker = self._worker
        if observes_state:
            client.connection.is_exact = True
            observer = StateObserver(worker.config, worker.channel, worker.status)
            worker.config.pluginmanager.register(observer)
        for order in orders:
            worker.run_test(*order)
            on_test_end()
        worker.status.deadline = monotonic() + orders[-1][2]
        worker.tear_down_for(None)
        worker.status.deadline = 0
        worker.status.enter_phase(IDLE)
