"""Caches bytecode between runs as a single bundle.

The host stores the bundle and never unpacks it, so host code cannot load what a test wrote. An
entry's name is relative to the project, or an absolute path handled by `redirect_bytecode`.
"""

import contextlib
import marshal
import os
from collections.abc import Iterable
from importlib.util import source_hash

#: The directory for redirected bytecode, in the agent's scratch directory.
CACHE_DIRECTORY = "bytecode"


def restore_bundle(bundle: bytes, root: str, cache_root: str) -> tuple[set[str], bool]:
    """Unpack the up-to-date entries. Return their paths, and whether all were up to date."""
    restored: set[str] = set()
    contents = {}
    # A bundle is only a cache: on any error, the sources are compiled instead.
    with contextlib.suppress(Exception):
        for name, (source, content) in (contents := marshal.loads(bundle)).items():
            if os.path.isabs(name) and os.path.exists(name):
                continue  # the host has compiled it since
            path = cache_root + name if os.path.isabs(name) else os.path.join(root, name)
            with contextlib.suppress(OSError):
                if _hash_source(_get_source_path(os.path.join(root, name))) == source:
                    _write_atomically(path, content)
                    restored.add(path)
    return restored, len(restored) == len(contents)


def pack_bundle(paths: Iterable[str], root: str, cache_root: str) -> bytes:
    contents = {}
    for path in paths:
        name = (
            path.removeprefix(cache_root)
            if path.startswith(cache_root)
            else os.path.relpath(path, root)
        )
        with contextlib.suppress(OSError), open(path, "rb") as file:
            source = _get_source_path(os.path.join(root, name))
            entry = _hash_source(source), file.read()
            if os.stat(source).st_ctime_ns <= os.stat(path).st_mtime_ns:  # not edited since
                contents[name] = entry
    return marshal.dumps(contents)


def _write_atomically(path: str, content: bytes) -> None:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(f"{path}.part", "wb") as file:
        file.write(content)
    os.replace(file.name, path)  # the worker may be importing a plugin


def _get_source_path(compiled: str) -> str:
    cache, name = os.path.split(compiled)
    return os.path.join(os.path.dirname(cache), name.partition(".cpython-")[0] + ".py")


def _hash_source(source: str) -> bytes:
    """Hash `source`. Python checks only mtime and size, which can survive a reinstall."""
    with open(source, "rb") as file:
        return source_hash(file.read())
