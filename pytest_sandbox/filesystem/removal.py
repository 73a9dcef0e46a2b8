"""Removes a tree regardless of its depth and permission bits."""

import os
import stat


def remove_tree(path: str, *, ignore_errors: bool = False) -> None:
    """Remove the file, symlink or directory `path` if it exists. No process may be changing it."""
    try:
        if not stat.S_ISDIR(os.lstat(path).st_mode):
            os.unlink(path)
        elif os.name == "nt":  # Windows has no directory descriptors
            import shutil

            shutil.rmtree(path)
        else:
            _clear_directory(path)
            os.rmdir(path)
    except OSError as error:
        is_absent = isinstance(error, FileNotFoundError | NotADirectoryError)
        if not (ignore_errors or (is_absent and not os.path.lexists(path))):
            raise


def _clear_directory(path: str) -> None:
    """Remove the contents of the directory `path`.

    It holds one descriptor and builds no path, so a deep tree exceeds neither the descriptor limit
    nor PATH_MAX.
    """
    descriptor = _open_directory(path, None)
    try:
        # For each level down to the current directory, the subdirectories that remain.
        stack = [_unlink_files(descriptor)]
        while stack[0]:
            is_descending = bool(stack[-1])
            previous = descriptor
            descriptor = _open_directory(stack[-1][-1] if is_descending else "..", previous)
            os.close(previous)
            if is_descending:
                stack.append(_unlink_files(descriptor))
            else:
                stack.pop()
                os.rmdir(stack[-1].pop(), dir_fd=descriptor)
    finally:
        os.close(descriptor)


def _open_directory(name: str, parent: int | None) -> int:
    """Open the directory `name` below the descriptor `parent`, granting its owner full access."""
    if os.lstat(name, dir_fd=parent).st_mode & stat.S_IRWXU != stat.S_IRWXU:
        os.chmod(name, stat.S_IRWXU, dir_fd=parent)
    return os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)


def _unlink_files(descriptor: int) -> list[str]:
    """Unlink every entry that is not a directory, and return the names of the subdirectories."""
    subdirectories = []
    for entry in list(os.scandir(descriptor)):
        if entry.is_dir(follow_symlinks=False):
            subdirectories.append(entry.name)
        else:
            os.unlink(entry.name, dir_fd=descriptor)
    return subdirectories
