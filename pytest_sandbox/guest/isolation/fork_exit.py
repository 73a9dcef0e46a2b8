"""Interpreter shutdown for a fork of the worker, limited to the objects that the fork created.

Python's own finalization would also destroy inherited objects, such as a temporary directory that
later forks use, and would copy every memory page. The worker finalizes those objects once.
"""

import atexit
import ctypes
import gc
import io
import logging
import sys
import weakref

from pytest_sandbox.guest import shutdown

#: Shorter than the worker's timeout, because it can elapse after every test.
TIMEOUT_SECONDS = 1
_flush_c_streams = ctypes.CDLL(None).fflush
#: Calls `__del__` at most once for each object, and reports an exception as unraisable.
_call_finalizer = ctypes.PYFUNCTYPE(None, ctypes.py_object)(
    ("PyObject_CallFinalizer", ctypes.pythonapi)
)


class ForkExit:
    """Runs the exit handlers and destructors of each fork. Create it before the first fork."""

    def __init__(self) -> None:
        self._streams = shutdown.find_buffered_files(shutdown.list_finalizable())
        self._flush_streams()  # or each fork would write the buffered data again
        # Collections in a fork then copy no inherited page, and `get_objects` lists only new ones.
        shutdown.freeze_objects()

    def clear_inherited_handlers(self) -> None:
        """Unregister the exit handlers inherited from the worker. Call at the start of a fork."""
        gc.freeze()  # exempts the fork's own pipe from `finalize_objects`
        atexit._clear()
        for registration in weakref.finalize._registry.values():  # type: ignore[attr-defined]
            registration.atexit = False
        weakref.finalize._registered_with_atexit = False  # type: ignore[attr-defined]
        logging._handlerList.clear()  # type: ignore[attr-defined]
        atexit.register(logging.shutdown)

    def run_exit_handlers(self) -> list[str]:
        """Call `shutdown.run_exit_handlers` at the end of a fork, and return its result."""
        shutdown.daemonize_child_processes()
        return shutdown.run_exit_handlers(TIMEOUT_SECONDS)

    def finalize_objects(self) -> None:
        """Run the destructors of the objects that this fork created, and flush all files."""
        gc.collect()
        call_destructors(gc.get_objects())
        self._flush_streams()

    def _flush_streams(self) -> None:
        shutdown.flush_streams([*self._streams, sys.stdout, sys.stderr])  # type: ignore[list-item]
        _flush_c_streams(None)


def call_destructors(objects: list[object]) -> None:
    """Call the `__del__` of each of `objects`. Files come last, since the others may write."""
    for instance in sorted(_sort_finalizable(objects), key=_is_stream):
        _call_finalizer(ctypes.py_object(instance))


def _is_stream(instance: object) -> bool:
    return issubclass(type(instance), io.IOBase)  # `isinstance` would evaluate a lazy proxy


def _sort_finalizable(objects: list[object]) -> list[object]:
    """Return the members of `objects` that have `__del__`, each before those that it references."""
    finalizable = {id(instance): instance for instance in shutdown.find_finalizable(objects)}
    unvisited = set(map(id, objects))
    postorder = []
    stack = [(instance, False) for instance in finalizable.values()]
    while stack:
        instance, is_expanded = stack.pop()
        if is_expanded:
            postorder.append(instance)
        elif id(instance) in unvisited:
            unvisited.remove(id(instance))
            stack += [(instance, True)] * (id(instance) in finalizable)
            stack += ((referent, False) for referent in gc.get_referents(instance))
    return postorder[::-1]
