"""A monotonic clock that is unaffected by tests that mock time."""

import functools
import time

#: freezegun replaces every module's reference to the function, but not one that is wrapped.
monotonic = functools.partial(time.monotonic)
