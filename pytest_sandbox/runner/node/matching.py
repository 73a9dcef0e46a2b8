"""Matches the host's tests to another process's collection of the same files.

No single key identifies a test across processes: ids can repeat or contain a time or a uuid, and
parameter order can vary. Each pass matches what the stricter passes left unmatched.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import NamedTuple


class Identity(NamedTuple):
    """The attributes used to identify a test across processes."""

    nodeid: str
    indices: str


def match_tests(
    expected: Sequence[Identity],
    collected: Sequence[Identity],
    may_guess: Callable[[Identity], bool],
    guessable: Collection[int],
) -> dict[int, int]:
    """Map indices in `expected` to indices in `collected`.

    Tests with different ids match only if `may_guess` accepts the expected test and the collected
    test's index is in `guessable`.
    """
    pairs: dict[int, int] = {}
    unpaired, unclaimed = list(range(len(expected))), list(range(len(collected)))

    def match_by(key: Callable[[Identity], Hashable], *, equal_counts: bool = False) -> None:
        if not unpaired:
            return
        local, remote = (
            defaultdict[Hashable, list[int]](list),
            defaultdict[Hashable, deque[int]](deque),
        )
        for index in unpaired:
            local[key(expected[index])].append(index)
        for index in unclaimed:
            remote[key(collected[index])].append(index)
        for value, indices in local.items():
            if not equal_counts or len(indices) == len(remote[value]):
                pairs.update(zip(indices, remote[value], strict=False))
        claimed = set(pairs.values())
        unpaired[:] = (index for index in unpaired if index not in pairs)
        unclaimed[:] = (index for index in unclaimed if index not in claimed)

    match_by(lambda test: test)
    match_by(lambda test: test.nodeid)
    unpaired[:] = (index for index in unpaired if may_guess(expected[index]))
    unclaimed[:] = (index for index in unclaimed if index in guessable)
    match_by(lambda test: (_get_function_key(test), test.indices))
    match_by(_get_function_key, equal_counts=True)
    return pairs


def _get_function_key(identity: Identity) -> tuple[str, str]:
    # xdist's loadgroup mode appends @GROUP to ids, on the host only.
    file, _, name = identity.nodeid.partition("::")
    return file, name.partition("[")[0].partition("@")[0]
