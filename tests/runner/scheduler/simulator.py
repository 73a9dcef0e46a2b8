"""The real controller, scheduler and nodes, with simulated sandboxes: no process and no clock."""

import random
from collections import deque
from types import SimpleNamespace
from unittest import mock

from pytest_sandbox.errors import NoProviderError, SandboxError, Unavailable
from pytest_sandbox.protocol import to_guest, to_host
from pytest_sandbox.reporting.run_summary import SandboxRecord
from pytest_sandbox.routing.routes import Router
from pytest_sandbox.routing.settings import Settings
from pytest_sandbox.routing.traits import BUILT_IN
from pytest_sandbox.runner.controller import Controller
from pytest_sandbox.runner.model import SandboxKey
from pytest_sandbox.runner.node.decode import Decoder
from pytest_sandbox.runner.node.worker import WorkerNode
from pytest_sandbox.runner.sandboxes.manager import StartedSandbox

SETTINGS = Settings({}, {}, providers=BUILT_IN, rootdir="/project", cwd="/project")
NO_DENIALS = mock.Mock(list_collection_denials=lambda _: [], observation_gaps=[])
RELAUNCH = to_guest.Start(None, [], (24, 80))


def make_route(**marker):
    return Router(SETTINGS, BUILT_IN, {}).build_routes(SETTINGS.get_requirements(marker, "test"))[0]


def make_sandbox_key(route, provider="native"):
    return SandboxKey(BUILT_IN[provider], route.requirements.policy, route.requirements.scope)


def make_node(sandbox_key, *, is_primary=False):
    decoder = Decoder(None, NO_DENIALS, is_whole_run=True)
    return WorkerNode(sandbox_key, decoder, lambda *_: [RELAUNCH], lambda: 0, is_primary=is_primary)


def make_collected(ids):
    items = to_host.Items(ids, [""] * len(ids), ["file"], [0] * len(ids))
    return to_host.Collected(items, len(ids), None)


def make_exited(status=0, position=-1, activity="call", **more):
    return to_host.Exited(
        status, "SIGKILL" * (status < 0), activity, position, "", "", "", "", **more
    )


class FakeGuest:
    """A simulated agent and worker. Each `run_step` performs one action or injects one fault."""

    def __init__(self, simulator, sandbox_key, ids):
        self.simulator, self.sandbox_key, self.ids = simulator, sandbox_key, ids
        self.node = make_node(sandbox_key)
        self.record = SandboxRecord(sandbox_key.provider, "simulated", 0, [])
        self.sandbox = SimpleNamespace(cost=lambda: 0)
        self.transfer = SimpleNamespace(close=lambda: None)
        self.connection = SimpleNamespace(close=lambda: simulator.running.remove(self))
        self.orders, self.phase = deque(), "collecting"
        self.is_ending = self.is_finishing = False

    def flush(self):
        for message in self.node.outbox:
            if message is RELAUNCH:
                self.phase = "collecting"
            elif isinstance(message, to_guest.RunTests) and self.phase != "dead":
                self.orders += message.assignments
            self.is_ending |= isinstance(message, to_guest.EndSession)
            self.is_finishing |= isinstance(message, to_guest.Finish)
        self.node.outbox.clear()

    def run_step(self):
        """Advance by one step. Return True if anything happened."""
        feed, should_fail = self.node.handle_message, self.simulator.should_fail
        if self.phase == "dead":
            if self.is_finishing:
                feed(to_host.Finished())
            return self.is_finishing
        if should_fail():
            self.node.on_deadline() if should_fail() else self.node.on_sandbox_lost(
                SandboxError("lost")
            )
        elif should_fail():
            self.simulate_exit(make_exited(-9, activity="idle"))
        elif self.phase == "collecting":
            self.ids = [nodeid for nodeid in self.ids if not should_fail()]
            feed(make_collected(self.ids))
            self.phase = "running"
        elif self.is_ending:
            feed(to_host.Done(0, ""))
            self.simulate_exit(make_exited())
        elif self.orders:
            self.run(*self.orders.popleft())
        else:
            return False
        return True

    def run(self, position, following, timeout):
        feed, should_fail = self.node.handle_message, self.simulator.should_fail
        for _ in range(1 + should_fail()):  # a rerun
            feed(to_host.LogStart(("file", 0, self.ids[position])))
            if should_fail():
                self.simulate_exit(make_exited(-9, position, timed_out=bool(timeout)))
                return
            feed(to_host.LogFinish())
        feed(to_host.TestDone(0, "", ""))
        if (
            following < 0
            and self.sandbox_key.scope != "session"
            and self.simulator.rng.random() < 0.5
        ):
            feed(to_host.ResetFailed())
            self.orders.clear()

    def simulate_exit(self, message):
        self.phase = "dead"
        self.orders.clear()
        self.node.handle_message(message)


class Simulator:
    """Fakes the sandbox manager, its threads, the worker factory and the event loop."""

    skips_unavailable = False
    settings = SETTINGS

    def __init__(self, scheduler, seed=0, faults=0.0, *, in_threads=False):
        self.rng, self.faults, self.scheduler = random.Random(seed), faults, scheduler
        self.running, self.starting, self.arrived, self.refused = [], [], deque(), set()
        self.started = []
        self.threads = SimpleNamespace(
            deliver_results=self.deliver_results,
            stop=lambda work, in_thread: work(),
            close=self.starting.clear,
        )
        self.persistent_state = SimpleNamespace(close=lambda: None)
        summaries = SimpleNamespace(record_status=lambda *_: None)
        self.controller = Controller(scheduler, self, self, self, summaries, in_threads=in_threads)

    def should_fail(self):
        return self.rng.random() < self.faults

    def resolve_key(self, route):
        for name, ruled_out in route.chain:
            if not ruled_out and (name, id(route)) not in self.refused:
                return make_sandbox_key(route, name)
        raise NoProviderError({})

    def record_refusal(self, provider, route, refusal):
        self.refused.add((provider, id(route)))

    def get_refusals(self, route, provider):
        return {}

    def start_async(self, sandbox_key, route, callback, in_thread, nesting):
        sandbox = SimpleNamespace(private=self.rng.choice([(), ("/tmp",)]), stop=lambda: None)
        outcome = StartedSandbox(sandbox_key, sandbox, None, {}, 0, (), None)
        if self.should_fail():
            outcome = SandboxError("broken") if self.should_fail() else Unavailable("refused", "")
        self.started.append(sandbox_key)
        self.starting.append((callback, outcome)) if in_thread else callback(outcome)

    def deliver_results(self):
        while self.arrived:
            callback, outcome = self.arrived.popleft()
            callback(outcome)

    def open_session(self, started, role, files, fork, may_fork):
        ids = [test.nodeid for test in self.scheduler.tests if files is None or test.file in files]
        self.running.append(guest := FakeGuest(self, started.sandbox_key, ids))
        return guest

    def run_once(self, guests):
        for guest in guests:
            guest.flush()
        if self.starting and self.rng.random() < 0.3:
            self.arrived.append(self.starting.pop(self.rng.randrange(len(self.starting))))
        elif not any(guest.run_step() for guest in self.rng.sample(guests, len(guests))):
            assert self.starting, "the host waits, and nothing is going to happen"
