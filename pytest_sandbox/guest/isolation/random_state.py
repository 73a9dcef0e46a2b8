"""Gives a fork the random state of a new process: the project's seed if set, else a fresh one."""

import random
import sys
from collections.abc import Callable
from functools import partial

#: A copy of the global generator, as Python seeded it.
_UNSEEDED = random.Random()
#: The generator refills its state table every `_TABLE_BITS` bits. A state more than `_MAX_TABLES`
#: refills away is assumed to come from a seed.
_TABLE_BITS, _MAX_TABLES = 624 * 32, 100


def record_unseeded_state() -> None:
    _UNSEEDED.setstate(random.getstate())


def build_fork_steps() -> list[Callable[[], object]]:
    """Return the calls to make in each fork. By default, `random` reseeds and numpy repeats."""
    steps: list[Callable[[], object]] = []
    if _was_seeded():
        steps.append(partial(random.setstate, random.getstate()))
    numpy = sys.modules.get("numpy.random")
    generator = getattr(numpy, "get_bit_generator", lambda: None)()
    if numpy and getattr(generator, "seed_seq", None) is not None:  # numpy's `seed` clears it
        steps.append(numpy.seed)
    return steps


def _was_seeded() -> bool:
    """Return True if the current state is not reachable from the unseeded state by drawing."""
    table = random.getstate()[1][:-1]
    (generator := random.Random()).setstate(_UNSEEDED.getstate())
    for _ in range(_MAX_TABLES):
        if generator.getstate()[1][:-1] == table:
            return False
        generator.getrandbits(_TABLE_BITS)
    return True
