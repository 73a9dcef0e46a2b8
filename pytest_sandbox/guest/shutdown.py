"""The steps of interpreter shutdown that can block, each with a timeout.

A worker runs them, reports, and then lets Python finalize, so the exit status covers destructors.
"""

import atexit
import contextlib
import gc
import io
import os
import signal
import socket
import stat
import sys
import threading
import weakref
from collections.abc import Callable, Iterable
from itertools import compress, repeat
from types import GeneratorType
from typing import TYPE_CHECKING, Any, NoReturn

from pytest_sandbox.guest.unfinished import iter_written_files, record_unfinished

if TYPE_CHECKING:
    from multiprocessing.process import BaseProcess

#: How long non-daemon threads may delay the exit, and then how long child processes may.
TIMEOUT_SECONDS = 5
_SIGTERM_TIMEOUT_SECONDS = 2
_BUFFERED_TYPES = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)
#: The destructors of these types release only what the kernel releases at exit.
_INERT_TYPES = (io.BytesIO, io.StringIO, socket.socket)
#: A getter for each frozen object that has a destructor. It returns None once the object is gone.
_frozen_finalizable: list[Callable[[], object]] = []


class _JoinTimeoutError(BaseException):
    """Interrupts `threading._shutdown`, which has no timeout."""


class _UnfreezeOnDelete:
    """Unfreezes all objects when it is deleted."""

    __del__ = gc.unfreeze


def run_exit_handlers(timeout_seconds: float, scratch: str = "") -> list[str]:
    """Join non-daemon threads and run `atexit` handlers, in Python's order.

    Returns a description of each thread and process that was still running after `timeout_seconds`.
    With `scratch`, the files that those processes were writing are recorded as unfinished.
    """
    abandoned = [f"thread {thread.name!r}" for thread in _join_threads(timeout_seconds)]
    has_exited = threading.Event()
    if children := _list_child_processes():
        arguments = children, has_exited, timeout_seconds, abandoned, scratch
        threading.Thread(target=_terminate_on_timeout, args=arguments, daemon=True).start()
    atexit._run_exitfuncs()
    has_exited.set()
    return abandoned


def freeze_objects() -> None:
    """Exclude the existing objects from garbage collection, but not from finalization."""
    for instance in find_finalizable(gc.get_objects()):
        try:
            _frozen_finalizable.append(weakref.ref(instance))
        except TypeError:  # its type has no `__weakref__` slot
            _frozen_finalizable.append(repeat(instance).__next__)
    gc.freeze()


def list_finalizable() -> list[object]:
    """Return the objects that have a destructor to run, including those of `freeze_objects`."""
    return find_finalizable([*gc.get_objects(), *(get() for get in _frozen_finalizable)])


def prepare_finalization() -> None:
    """Make Python's finalization reach the objects that it would reach under plain pytest.

    It collects garbage four times, which for the frozen objects takes longer than starting the
    sandbox. So they are unfrozen only if they could keep an object with a destructor alive.
    """
    if finalizable := list_finalizable():
        # Python clears `sys` after the other modules, just before its third collection.
        vars(sys)["_unfreeze_on_delete"] = _UnfreezeOnDelete()
    if threads := threading.enumerate()[1:]:
        # Finalization does not release what a live thread references.
        flush_streams(find_buffered_files(finalizable))
    if not all(thread.daemon for thread in threads):
        # Finalization does clear the globals of each module that is still referenced.
        vars(threads[0])["_retained_modules"] = list(sys.modules.values())
        vars(sys)["_retained_threads"] = threads


def find_buffered_files(objects: Iterable[object]) -> list[io.IOBase]:
    """Return the members of `objects` that buffer writes to a regular file."""
    streams: list[io.IOBase] = []
    for stream in objects:
        if issubclass(type(stream), _BUFFERED_TYPES):  # `isinstance` would evaluate lazy proxies
            assert isinstance(stream, io.IOBase)
            with contextlib.suppress(Exception):  # closed, detached or without a descriptor
                if stream.writable() and stat.S_ISREG(os.fstat(stream.fileno()).st_mode):
                    streams.append(stream)
    return streams


def flush_streams(streams: Iterable[io.IOBase]) -> None:
    for stream in streams:
        with contextlib.suppress(OSError, ValueError):
            stream.flush()


def find_finalizable(objects: list[object]) -> list[object]:
    """Return the members of `objects` whose destructor can have an effect outside the process."""
    # By id, because a metaclass can make its classes unhashable.
    type_ids = [*map(id, map(type, objects))]
    finalizable_type_ids = {
        type_id
        for type_id, instance in dict(zip(type_ids, objects, strict=True)).items()
        if any("__del__" in vars(base) for base in type(instance).__mro__)
    } - set(map(id, _INERT_TYPES))
    layers: list[object] = [sys.__stdin__, sys.__stdout__, sys.__stderr__]
    for attribute in ("buffer", "raw"):
        layers += [getattr(stream, attribute, None) for stream in layers]
    standard_stream_ids = set(map(id, layers))
    return [
        instance
        for instance in compress(objects, map(finalizable_type_ids.__contains__, type_ids))
        if not (id(instance) in standard_stream_ids or _is_done(instance))
    ]


def _is_done(instance: Any) -> bool:
    """Return True if `instance` is a closed file or an exhausted generator."""
    if type(instance) is GeneratorType:
        return instance.gi_frame is None
    with contextlib.suppress(Exception):  # it is detached
        is_stream = issubclass(type(instance), (*_BUFFERED_TYPES, io.BufferedReader, io.FileIO))
        return is_stream and bool(instance.closed)
    return False


def daemonize_child_processes() -> None:
    """Make multiprocessing's exit handler terminate its children instead of joining them."""
    for child in _list_child_processes():
        child._config["daemon"] = True  # type: ignore[attr-defined]


def _join_threads(timeout_seconds: float) -> list[threading.Thread]:
    """Return the non-daemon threads that are alive after `timeout_seconds`."""

    def raise_timeout(*_: object) -> NoReturn:
        sys.unraisablehook = lambda _: None  # Python 3.13 passes the exception to this hook
        raise _JoinTimeoutError

    unraisable_hook, handler = sys.unraisablehook, signal.signal(signal.SIGALRM, raise_timeout)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
    with contextlib.suppress(_JoinTimeoutError):
        try:
            signal.setitimer(signal.ITIMER_REAL, timeout_seconds)
            # Stops executors, and marks the main thread as ended for threads that wait for that.
            threading._shutdown()  # type: ignore[attr-defined]
        except (Exception, KeyboardInterrupt) as error:  # Python also prints it and continues
            sys.excepthook(type(error), error, error.__traceback__)
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
    signal.signal(signal.SIGALRM, signal.SIG_DFL if handler is None else handler)
    sys.unraisablehook = unraisable_hook
    vars(threading)["_shutdown"] = lambda: None  # finalization calls it again
    return [thread for thread in threading.enumerate()[1:] if not thread.daemon]


def _terminate_on_timeout(
    children: "list[BaseProcess]",
    has_exited: threading.Event,
    timeout_seconds: float,
    abandoned: list[str],
    scratch: str,
) -> None:
    """Terminate, then kill, `children` unless `has_exited` is set within `timeout_seconds`.

    Each is appended to `abandoned`. multiprocessing's exit handler joins them without a timeout.
    """
    steps = (timeout_seconds, signal.SIGTERM), (_SIGTERM_TIMEOUT_SECONDS, signal.SIGKILL)
    for seconds, signal_number in steps:
        if has_exited.wait(seconds):
            return
        for child in children:
            with contextlib.suppress(OSError, ValueError):
                if child.pid and child.exitcode is None:
                    if signal_number == signal.SIGTERM:
                        abandoned.append(f"process {child.name!r}")
                    if scratch:
                        record_unfinished(scratch, iter_written_files([child.pid]))
                    os.kill(child.pid, signal_number)


def _list_child_processes() -> "list[BaseProcess]":
    multiprocessing = sys.modules.get("multiprocessing")
    return multiprocessing.active_children() if multiprocessing else []
