"""Emulates the renames that fail with EXDEV only because of the sandbox's mounts."""

import contextlib
import errno
import functools
import os
import shutil
import stat
from collections.abc import Callable
from typing import Any

from pytest_sandbox.filesystem.removal import remove_tree


def allow_renaming_directories(root: str) -> None:
    """Work around overlayfs refusing to rename a directory of its lower layer under `root`."""
    _wrap_renames(lambda rename: _RenameWithCopyUp(rename, root))


def allow_renaming_between(*roots: str) -> None:
    """Allow renames between `roots`, which are separate mounts of what the host has as one."""
    _wrap_renames(lambda rename: _RenameByCopy(rename, *map(os.path.realpath, roots)))


def _wrap_renames(wrap: Callable[[Callable[..., None]], "_RenameFallback"]) -> None:
    for name in ("rename", "replace"):
        setattr(os, name, patched := wrap(original := getattr(os, name)))
        if original in os.supports_dir_fd:
            os.supports_dir_fd.add(patched)


class _RenameFallback:
    """Wraps `os.rename`. A class, so that it does not bind as a method, like the built-in."""

    def __init__(self, rename: Callable[..., None], *roots: str) -> None:
        functools.update_wrapper(self, rename)
        self.__module__ = "os"  # so that pickle resolves this object by name
        self._rename = rename
        self._prefixes = tuple(root + os.sep for root in roots)

    def __call__(self, src: Any, dst: Any, **dir_fds: int | None) -> None:
        __tracebackhide__ = True
        try:
            return self._rename(src, dst, **dir_fds)
        except OSError as error:
            if error.errno != errno.EXDEV or dir_fds or not self._can_emulate(src, dst):
                raise
        return self._emulate_rename(src, dst)

    def __reduce__(self) -> str:
        return str(self._rename.__name__)

    def _is_under_roots(self, path: Any) -> bool:
        parent = os.path.dirname(os.path.abspath(os.fsdecode(path)))
        return f"{os.path.realpath(parent)}/".startswith(self._prefixes)

    def _can_emulate(self, src: Any, dst: Any) -> bool:
        raise NotImplementedError

    def _emulate_rename(self, src: Any, dst: Any) -> None:
        raise NotImplementedError


class _RenameByCopy(_RenameFallback):
    """Copies the source beside the destination, so that the destination changes atomically."""

    def _can_emulate(self, src: Any, dst: Any) -> bool:
        return self._is_under_roots(src) and self._is_under_roots(dst)

    def _emulate_rename(self, src: Any, dst: Any) -> None:
        source, target = (os.path.abspath(os.fsdecode(path)) for path in (src, dst))
        copy = f"{os.path.dirname(target)}/.{os.urandom(8).hex()}"
        try:
            if stat.S_ISDIR(os.lstat(source).st_mode):
                shutil.copytree(source, copy, symlinks=True)
            else:
                shutil.copy2(source, copy, follow_symlinks=False)
            self._rename(copy, dst)
        except OSError as error:
            remove_tree(copy)
            raise OSError(error.errno, error.strerror, src, None, dst) from None
        remove_tree(source)


class _RenameWithCopyUp(_RenameFallback):
    """Recreates a directory in an overlay's upper layer."""

    def _can_emulate(self, src: Any, dst: Any) -> bool:
        return self._is_under_roots(src) and os.path.isdir(src) and not os.path.islink(src)

    def _emulate_rename(self, src: Any, dst: Any) -> None:
        source = os.path.realpath(os.fsdecode(src))
        # Rename an empty directory first, so that the kernel validates `dst`.
        empty = f"{os.path.dirname(source)}/.{os.urandom(8).hex()}"
        os.mkdir(empty)
        try:
            self._rename(empty, dst)
        except OSError as error:
            os.rmdir(empty)
            raise OSError(error.errno, error.strerror, src, None, dst) from None
        return self._move_entries(source, os.path.realpath(os.fsdecode(dst)))

    def _move_entries(self, source: str, target: str) -> None:
        """Move the entries by renaming, not copying, so that open files keep their identity."""
        status = os.stat(source)
        os.chmod(source, stat.S_IRWXU)
        for name in os.listdir(source):
            try:
                self._rename(f"{source}/{name}", f"{target}/{name}")
            except OSError as error:
                if error.errno != errno.EXDEV:
                    raise
                os.mkdir(f"{target}/{name}")
                self._move_entries(f"{source}/{name}", f"{target}/{name}")
        with contextlib.suppress(FileNotFoundError):
            if os.getcwd() == source:
                os.chdir(target)
        os.chmod(target, stat.S_IMODE(status.st_mode))
        os.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns))
        os.rmdir(source)
