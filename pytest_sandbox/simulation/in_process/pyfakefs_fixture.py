"""Compatibility with tests that also use pyfakefs's `fs` fixture."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


def get_active_patcher() -> Any:
    module = sys.modules.get("pyfakefs.fake_filesystem_unittest")
    patcher = module and module.Patcher.PATCHER
    return patcher if patcher and patcher.is_patching else None


@contextmanager
def use_real_filesystem() -> Iterator[None]:
    """Pause pyfakefs, so that profiles and lazily imported modules can be read from disk."""
    patcher = get_active_patcher()
    if patcher:
        patcher.pause()
    try:
        yield
    finally:
        if patcher:
            patcher.resume()
