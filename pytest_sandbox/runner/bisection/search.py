"""The search for a minimal set of polluters. It does no I/O.

A trial runs a subsequence of the predecessors and then the failed test, from a clean state.
`run_trial` returns True if that test fails.
"""

from collections.abc import Callable, Collection, Hashable, Sequence
from functools import cache
from itertools import count, takewhile
from typing import Literal, TypeVar

T = TypeVar("T", bound=Hashable)
Verdict = Literal["independent", "flaky", "order-dependent"]


def classify_failure(
    predecessors: Sequence[T],
    run_trial: Callable[[list[T]], bool],
    get_repeat_count: Callable[[], int],
    suspects: Collection[T] = (),
) -> tuple[Verdict, list[T]]:
    """Return the verdict and the polluters for a test that failed after `predecessors`.

    Each trial that the verdict rests on is repeated `get_repeat_count()` times, which may change
    after each trial. `suspects`, such as the polluters of other failures, are tried first.
    """

    def is_repeatable(subset: list[T], expected: bool) -> bool:
        repetitions = takewhile(lambda number: number < get_repeat_count(), count())
        return all(run_trial(subset) == expected for _ in repetitions)

    fails_alone = run_trial([])
    if not is_repeatable([], fails_alone):
        return "flaky", []
    if fails_alone:
        return "independent", []
    known = [element for element in predecessors if element in suspects]
    for candidates in filter(None, (known, list(predecessors))):
        if run_trial(candidates):
            polluters = minimize_polluters(candidates, run_trial)
            return (
                ("order-dependent", polluters) if is_repeatable(polluters, True) else ("flaky", [])
            )
    return "flaky", []


def minimize_polluters(candidates: Sequence[T], run_trial: Callable[[list[T]], bool]) -> list[T]:
    """Return a failing subsequence of `candidates` from which no single element can be removed.

    The trial of all `candidates` must fail, and the empty trial must pass. This is delta debugging:
    it takes O(k log n) trials for k polluters, and allows for tests that undo a pollution.
    """

    @cache
    def is_failing(indices: frozenset[int]) -> bool:
        return bool(indices) and run_trial([candidates[index] for index in sorted(indices)])

    def reduce_range(indices: range, required: frozenset[int]) -> frozenset[int]:
        """Return a subset of `indices` that still fails with `required`, as `indices` must."""
        if len(indices) == 1:
            return frozenset(indices)
        earlier, later = indices[: len(indices) // 2], indices[len(indices) // 2 :]
        for half in (later, earlier):
            if is_failing(required.union(half)):
                return reduce_range(half, required)
        from_earlier = reduce_range(earlier, required.union(later))
        return from_earlier | reduce_range(later, required | from_earlier)

    polluters = reduce_range(range(len(candidates)), frozenset())
    while smaller := next(filter(is_failing, (polluters - {index} for index in polluters)), None):
        polluters = smaller
    return [candidates[index] for index in sorted(polluters)]
