"""Defers Ctrl-C during a message exchange, so that the sandbox can still be torn down."""

import contextlib
import signal
import threading
from collections.abc import Iterator

#: The maximum wait. Python misses a signal delivered just before a wait or to another thread.
TICK_SECONDS = 0.1


@contextlib.contextmanager
def defer_sigint() -> Iterator[None]:
    """Defer the first Ctrl-C until the block exits. A second one is raised immediately."""
    default = signal.default_int_handler
    if (
        threading.current_thread() is not threading.main_thread()
        or signal.getsignal(signal.SIGINT) is not default
    ):
        yield
        return
    signal.signal(signal.SIGINT, lambda *_: signal.signal(signal.SIGINT, default))
    try:
        yield
    finally:
        if signal.signal(signal.SIGINT, default) is default:
            raise KeyboardInterrupt
