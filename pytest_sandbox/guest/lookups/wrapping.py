"""Wraps standard library functions transparently to their callers."""

import contextlib
import functools
import os
import pkgutil
import socket
import types
from collections.abc import Callable
from typing import Any

#: Called with a call's result or exception, followed by the call's arguments.
Observer = Callable[..., object]
#: Bound at import, because eventlet's replacement has no `bind` to wrap.
SOCKET_CLASS = socket.socket
_CAPABILITIES = ("dir_fd", "effective_ids", "fd", "follow_symlinks")


class _Builtin(staticmethod):  # type: ignore[type-arg]
    """A wrapper that, like a built-in function, does not become a method in a class."""

    # pyfakefs and mock call `inspect.isbuiltin`.
    __class__ = types.BuiltinFunctionType  # type: ignore[assignment]

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (f"{self.home}:{self.__name__}",)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__.__wrapped__, name)  # type: ignore[attr-defined]

    def __repr__(self) -> str:
        return repr(self.__wrapped__.__wrapped__)  # type: ignore[attr-defined]


def observe_calls(
    owner: Any,
    name: str,
    observer: Observer,
    *,
    on_success: bool = False,
    errors: type[Exception] = OSError,
    prepare: Observer | None = None,
) -> None:
    """Call `observer` whenever `owner.name` raises `errors`, or with `on_success` returns.

    `prepare` first receives the arguments and keywords, and may modify the keywords.
    """
    function = getattr(owner, name)

    def call_observed(*arguments: Any, **keywords: Any) -> Any:
        try:
            if prepare:
                prepare(arguments, keywords)
            result = function(*arguments, **keywords)
        except BaseException as error:
            if isinstance(error, errors):
                _notify_observer(observer, error, arguments, keywords)
            drop_wrapper_frame(error)
            raise
        if on_success:
            _notify_observer(observer, result, arguments, keywords)
        return result

    replace_function(owner, name, call_observed)


def drop_wrapper_frame(error: BaseException) -> None:
    """Remove the wrapper's frame from `error`'s traceback. Call before a bare `raise`."""
    error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next


def replace_function(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Replace `owner.name` with `wrapper`, preserving the original's metadata."""
    function = getattr(owner, name)
    replacement: Any = functools.update_wrapper(wrapper, function)
    if isinstance(function, types.BuiltinFunctionType):
        replacement = _Builtin(wrapper)
        replacement.home = owner.__name__
    setattr(owner, name, replacement)
    for capability in _CAPABILITIES:
        if function in (supported := getattr(os, f"supports_{capability}")):
            supported.add(replacement)


def _notify_observer(observer: Observer, outcome: object, arguments: Any, keywords: Any) -> None:
    # A test may have patched what the observer uses, or reached the recursion limit.
    with contextlib.suppress(Exception):
        observer(outcome, *arguments, **keywords)
