"""Redirects the bytecode of read-only sources to a writable directory.

Otherwise every run would recompile each package that uv installed, and each plugin module whose
assertions pytest rewrites. Plain pytest compiles them once.
"""

import os
import sys
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any

from pytest_sandbox.compat import pytest_private


def redirect_bytecode(cache_root: str, project: str) -> None:
    """Write bytecode for sources outside `project` to the same path under `cache_root`."""
    outside = (
        entry
        for entry in sys.path
        if os.path.isabs(entry) and not f"{entry}/".startswith(f"{project}/")
    )
    prefixes = (f"{entry}/lib" for entry in (sys.prefix, sys.base_prefix))
    read_only = tuple(
        f"{entry}/" for entry in (*prefixes, *outside) if not project.startswith(f"{entry}/")
    )
    loader: Any = SourceFileLoader
    read, write = loader.get_data, loader.set_data

    def is_redirected(path: object) -> bool:
        return type(path) is str and path.endswith(".pyc") and path.startswith(read_only)

    def get_data(self: SourceFileLoader, path: str) -> Any:
        try:
            return read(self, path)
        except FileNotFoundError:
            if not is_redirected(path):
                raise
        return read(self, cache_root + path)

    def set_data(self: SourceFileLoader, path: str, data: bytes, **options: int) -> None:
        write(self, cache_root + path if is_redirected(path) else path, data, **options)

    def get_rewrite_directory(compiled: Path) -> Path:
        is_missing = is_redirected(str(compiled)) and not compiled.exists()
        return Path(f"{cache_root}{compiled.parent}") if is_missing else compiled.parent

    loader.get_data, loader.set_data = get_data, set_data
    pytest_private.override_rewrite_directory(get_rewrite_directory)
