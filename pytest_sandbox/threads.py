"""Starts daemon threads. It is sent to sandboxes as source, so it uses the standard library."""

from __future__ import annotations

import threading

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from concurrent.futures import Future
    from typing import Any, TypeVar

    T = TypeVar("T")


def start_thread(function: Callable[..., object], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=function, args=arguments, name="sandbox", daemon=True)
    thread.start()
    return thread


def start_future(function: Callable[..., T], *arguments: Any, **kwargs: Any) -> Future[T]:
    """Like an executor's `submit`, in a daemon thread, which cannot block the process's exit."""
    from concurrent.futures import Future

    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(function(*arguments, **kwargs))
        except BaseException as error:
            future.set_exception(error)

    start_thread(run)
    return future
