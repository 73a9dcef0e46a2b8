"""Path helpers for the host."""

import functools
import os
import sys
from collections.abc import Iterator
from contextlib import suppress

from pytest_sandbox.filesystem.scratch import (
    ScratchDirectory,
    generate_scratch_path,
    remove_abandoned_directories,
)


def is_within(path: str, directory: str) -> bool:
    """Return True if `path` is or is under `directory`. Both must be absolute and normalized."""
    return path == directory or path.startswith(directory.rstrip(os.sep) + os.sep)


def iter_ancestors(path: str, root: str | None = None) -> Iterator[str]:
    """Yield `path` and each parent directory, up to and including `root`."""
    while root is None or is_within(path, root):
        yield path
        if path == (path := os.path.dirname(path)):
            return


def read_text(path: str) -> str:
    """Return the first 16 MiB of `path`, or "" unless it is a readable regular file."""
    if os.path.isfile(path):
        with suppress(OSError), open(path, "rb") as file:
            return os.fsdecode(file.read(16 << 20))
    return ""


def get_home_directory() -> str:
    return os.path.realpath(os.path.expanduser("~"))


def ensure_cache_directory(*parts: str) -> str:
    """Return a private, writable directory in the user's cache, creating it if needed.

    It is hidden from sandboxes. Falls back to the temp directory if the cache is not writable.
    """
    for root in _iter_cache_roots():
        directory = os.path.join(root, *parts)
        with suppress(OSError):
            os.makedirs(root, mode=0o700, exist_ok=True)
            os.makedirs(directory, exist_ok=True)
            if os.access(directory, os.W_OK | os.X_OK):
                return directory
    raise PermissionError(f"neither {_get_default_cache()} nor the temp directory can be written")


def list_temp_directories() -> list[str]:
    """Return the real paths of the candidates for a temp directory, in order of preference."""
    configured = (os.environ.get(name, "") for name in ("TMPDIR", "TEMP", "TMP"))
    paths = filter(os.path.isabs, (*configured, "/tmp", "/var/tmp"))
    return list(dict.fromkeys(map(os.path.realpath, paths)))


@functools.cache
def clean_temp_directories() -> None:
    """Remove the scratch directories of killed runs, once per process."""
    remove_abandoned_directories(list_temp_directories())


def list_cache_directories() -> set[str]:
    """Return the real paths of existing cache roots, so those in a project can be hidden."""
    roots = [_get_default_cache(), *map(_get_fallback_cache, list_temp_directories())]
    return {os.path.realpath(root) for root in roots if os.path.isdir(root)}


def _get_default_cache() -> str:
    base = os.environ.get("XDG_CACHE_HOME", "")
    if not os.path.isabs(base):  # as the XDG specification asks
        base = os.path.expanduser("~/Library/Caches" if sys.platform == "darwin" else "~/.cache")
    return os.path.join(base, "pytest-sandbox")


def _get_fallback_cache(temp: str) -> str:
    return os.path.join(temp, f"pytest-sandbox-cache-{_get_user_id()}")


def _get_user_id() -> int:
    return os.geteuid() if hasattr(os, "geteuid") else 0


def _iter_cache_roots() -> Iterator[str]:
    if os.path.isabs(default := _get_default_cache()):  # relative if the user has no home directory
        yield default
    import tempfile

    fallback = _get_fallback_cache(tempfile.gettempdir())
    with suppress(OSError):
        os.makedirs(fallback, mode=0o700, exist_ok=True)
        # Another user could create this directory and so control the cached secret scan.
        info = os.lstat(fallback)
        if info.st_uid == _get_user_id() and info.st_mode & 0o077 == 0:
            yield fallback
    yield _create_process_cache()


@functools.cache
def _create_process_cache() -> str:
    import atexit
    import tempfile

    scratch = ScratchDirectory(generate_scratch_path(tempfile.gettempdir()))
    scratch.create()
    atexit.register(scratch.remove)
    return scratch.path
