"""Keeps a signal handler from interrupting the observed calls of a Python subprocess.

pytest_sandbox.pth imports this module in every Python of a sandbox, so it must load quickly.
Nothing else changes until the process installs a handler, as it does for an interval timer.
"""

import _signal  # type: ignore[import-not-found]
import sys

_set_handler = _signal.signal
_is_prepared = False


def set_handler(number: int, handler: object, /) -> object:
    global _is_prepared
    # The handlers of these two end the process. A worker has its own wrappers.
    may_repeat = callable(handler) and number not in (_signal.SIGINT, _signal.SIGTERM)
    if may_repeat and not _is_prepared and "pytest_sandbox.guest.agent" not in sys.modules:
        _is_prepared = True
        try:
            from pytest_sandbox.guest.lookups.restarts import restart_calls_in_child

            restart_calls_in_child()
        except ImportError:  # the process has replaced `sys.path`, or is exiting
            pass
    return _set_handler(number, handler)


if sys.platform == "linux":
    set_handler.__doc__ = _set_handler.__doc__
    _signal.signal = set_handler
