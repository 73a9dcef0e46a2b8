"""Every test is reported once, under any order of crashes, timeouts, reruns and fallbacks."""

from functools import partial

import pytest

from pytest_sandbox.protocol.to_host import LogStart
from pytest_sandbox.protocol.to_host import TestDone as Done
from pytest_sandbox.runner.model import Test
from pytest_sandbox.runner.results.events import Crash, NotRun
from pytest_sandbox.runner.scheduler.load import LoadScheduler
from pytest_sandbox.runner.scheduler.serial import SerialScheduler
from tests.runner.scheduler.simulator import Simulator, make_route

ROUTES = [
    make_route(),
    make_route(timeout=5),
    make_route(write="out"),
    make_route(scope="module"),
    make_route(scope="function"),
    make_route(provider="docker"),
    make_route(duration=45),
]
SCHEDULERS = {
    "one by one": lambda: SerialScheduler(run_ahead=False),
    "in stretches": lambda: SerialScheduler(run_ahead=True),
    "one worker each": lambda: LoadScheduler(1, {}),
    "three workers": lambda: LoadScheduler(3, {}),
    **{
        mode: partial(LoadScheduler, 3, {}, mode) for mode in ("loadfile", "loadscope", "loadgroup")
    },
}


def await_result(simulator, test):
    simulator.scheduler.awaited_test, results = test, simulator.controller.results
    simulator.controller.run_until(lambda: test in results.complete)
    results.complete.remove(test)
    events = results.pending.pop(test)
    assert [event for event in events if isinstance(event, Done | Crash | NotRun)] == [events[-1]]
    assert {event.location[2] for event in events if isinstance(event, LogStart)} <= {test.nodeid}
    return events[-1]


@pytest.mark.parametrize("faults", [0, 0.03, 0.25])
@pytest.mark.parametrize("name", SCHEDULERS)
def test_every_test_is_reported_exactly_once(name, faults):
    for seed in range(150):
        scheduler = SCHEDULERS[name]()
        simulator = Simulator(scheduler, seed, faults, in_threads=type(scheduler) is LoadScheduler)
        rng, controller = simulator.rng, simulator.controller
        routes = rng.sample(ROUTES, rng.randint(1, 4))
        count = rng.randint(1, 25)
        tests = [
            Test(n, f"{n // 4}.py::t{n}", f"{n // 4}.py", "", rng.choice(routes))
            for n in range(count)
        ]
        for test in tests:
            test.group = rng.choice(["", "", "a", "b"])
        scheduler.add_tests(tests)
        for test in tests:
            outcome = await_result(simulator, test)
            assert faults or isinstance(outcome, Done), (seed, outcome)
            if rng.random() < 0.1:  # another plugin's loop runs it again
                scheduler.rerun_test(test)
                await_result(simulator, test)
        controller.stop(interrupted=False)
        assert not (controller.results.complete or controller.results.pending), seed
        assert not simulator.running, seed
