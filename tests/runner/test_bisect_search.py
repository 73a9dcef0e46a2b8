"""The search for polluters and the command line's filter, without a sandbox."""

import itertools
import random

import pytest

from pytest_sandbox.runner.bisection.command import filter_arguments
from pytest_sandbox.runner.bisection.search import classify_failure, minimize_polluters


def classify_range(predecessor_count, run_trial, suspects=()):
    return classify_failure(range(predecessor_count), run_trial, lambda: 3, suspects)


@pytest.mark.parametrize("polluters", [[0], [1999], [777], [3, 1500], [10, 11, 1200]])
def test_trial_count_is_logarithmic(polluters):
    trials = []

    def run_trial(subset):
        trials.append(subset)
        return set(polluters) <= set(subset)

    assert classify_range(2000, run_trial) == ("order-dependent", polluters)
    assert len(trials) <= 8 + 23 * len(polluters)
    assert all(subset == sorted(subset) for subset in trials)


def test_result_is_minimal_for_any_deterministic_suite():
    generator = random.Random(0)
    for _ in range(300):
        candidates = list(range(generator.randint(1, 9)))
        outcomes = {(): False, tuple(candidates): True}

        def run_trial(subset, outcomes=outcomes):
            return outcomes.setdefault(tuple(subset), generator.random() < 0.3)

        polluters = minimize_polluters(candidates, run_trial)
        assert run_trial(polluters)
        assert not any(map(run_trial, itertools.combinations(polluters, len(polluters) - 1)))


def test_polluter_that_is_undone_by_a_later_test_is_not_needed():
    def run_trial(subset):
        return 40 in subset or (5 in subset and 20 not in subset)

    assert classify_range(64, run_trial) == ("order-dependent", [40])


def test_suspects_spare_the_full_replay():
    sizes = []

    def run_trial(subset):
        sizes.append(len(subset))
        return 7 in subset

    assert classify_range(1000, run_trial, suspects={7, 5000}) == ("order-dependent", [7])
    assert max(sizes) == 1
    assert classify_range(1000, run_trial, suspects={8}) == ("order-dependent", [7])


@pytest.mark.parametrize(
    ("outcomes", "default", "expected"),
    [
        ("", True, "independent"),
        ("", False, "flaky"),  # the run's own order passes
        ("FF.", True, "flaky"),
        ("..F", False, "flaky"),
        ("....F", False, "flaky"),  # only one replay of the run's order fails
    ],
)
def test_verdicts_without_polluters(outcomes, default, expected):
    remaining = (outcome == "F" for outcome in outcomes)
    assert classify_range(8, lambda subset: next(remaining, default)) == (expected, [])


def test_command_keeps_only_options_that_do_not_choose_or_order_tests():
    arguments = "-q -n 2 -n4 --cov src src --sandbox-report r.md --lf --sandbox-provider=a,b -k x"
    kept = filter_arguments(arguments.split(), ["src"], keeps_provider=False)
    assert list(kept) == ["-q", "--cov", "src", "-k", "x"]
