"""Replaces standard-library functions for as long as one simulation is the innermost."""

import functools
import gc
import os
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

_running: list["Patches"] = []
_MISSING = object()
_IMMUTABLE_TYPE = 1 << 8


class Patches(ExitStack):
    """The patches of one simulation. Closing it undoes them."""

    def mark_innermost(self) -> None:
        _running.append(self)
        self.callback(_running.remove, self)

    def set_attribute(self, owner: object, name: str, value: object) -> None:
        original = vars(owner).get(name, _MISSING)
        _set_attribute(owner, name, value)
        if original is _MISSING:  # inherited, as the methods of socket.socket are
            self.callback(delattr, owner, name)
        else:
            self.callback(_set_attribute, owner, name, original)

    def wrap_function(self, owner: object, name: str, replacement: Callable[..., Any]) -> None:
        """Route calls to `replacement`, passing the original function as its first argument.

        A module imported meanwhile may keep the wrapper, so it becomes a pass-through afterwards.
        """
        real = getattr(owner, name, None)
        if real is None:  # not on this platform
            return

        @functools.wraps(real)
        def dispatch_call(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            if _running and _running[-1] is self:
                return replacement(real, *args, **kwargs)
            return real(*args, **kwargs)

        if isinstance(owner, type):
            self.set_attribute(owner, name, dispatch_call)
            return
        # As with a built-in function, storing it on a class must not make it a method.
        unbound = staticmethod(dispatch_call)
        self.set_attribute(owner, name, unbound)
        # shutil looks functions up in these sets to learn which arguments they take.
        for supported in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
            if real in supported:
                supported.add(unbound)
                self.callback(supported.discard, unbound)


def _set_attribute(owner: object, name: str, value: object) -> None:
    """Like `setattr`, but also patches C types, since a subclass would miss existing instances."""
    if isinstance(owner, type) and owner.__flags__ & _IMMUTABLE_TYPE:
        import ctypes

        gc.get_referents(vars(owner))[0][name] = value
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(owner))
    else:
        setattr(owner, name, value)
