"""Reports the unix sockets that Landlock will not let a process create, and ends retry loops.

A server that searches for a free name takes each refusal for a name in use. Xvfb tries 59,536
names, and blocks as soon as its errors have filled a pipe that its parent is not yet reading.
"""

import _socket
import os
import signal
from collections.abc import Callable
from contextlib import suppress

from pytest_sandbox.kernel import observer
from pytest_sandbox.kernel.notifications import Notification
from pytest_sandbox.providers.native.launcher.process_tree import resolve_for_process

MAX_REFUSED_BINDS = 50


class RefusedBinds:
    """Tracks refused `bind` calls on Unix sockets.

    `is_permitted(path, is_write)` predicts Landlock's decision on an existing path.
    """

    def __init__(
        self, call_observer: observer.CallObserver, is_permitted: Callable[[bytes, bool], bool]
    ) -> None:
        self._observer, self._is_permitted = call_observer, is_permitted
        #: Thread id -> its number of consecutive refusals.
        self._counts: dict[int, int] = {}

    def observe_bind(self, call: Notification) -> None:
        with suppress(OSError, ValueError):  # a bad argument, which the kernel will report
            address = call.read_memory(call.arguments[1], min(call.ints[2], 128)).ljust(3, b"\0")
            if memoryview(address[:2]).cast("H")[0] != _socket.AF_UNIX or not address[2]:
                return
            working_directory = os.readlink(b"/proc/%d/cwd" % call.pid)
            path = os.path.join(working_directory, address[2:].partition(b"\0")[0])
            path = resolve_for_process(call.pid, path)
            # Creating its directory may have been refused already.
            while not os.path.isdir(directory := os.path.dirname(path)):
                path = directory
            if self._is_permitted(directory, True):
                self._counts.pop(call.pid, None)
                return
            self._observer.add_record(call, observer.WRITE, path)
            self._counts[call.pid] = count = self._counts.get(call.pid, 0) + 1
            if count >= MAX_REFUSED_BINDS and not self._observer.is_from_subscriber(call):
                del self._counts[call.pid]
                call.check_pending()
                os.kill(call.pid, signal.SIGKILL)
