"""Seeded file operations on a tree. Sandboxed tests get a copy of this module."""

import contextlib
import os
import shutil
from pathlib import Path

NAMES = ("a", "b", "c d", "é\n")


def apply_random_operations(root, generator, count):
    def choose_path():
        path = Path(root, *generator.choices(NAMES, k=generator.randint(1, 3)))
        return path if os.path.realpath(path.parent) == str(path.parent) else choose_path()

    operations = [
        lambda path: path.mkdir(parents=True),
        lambda path: path.is_symlink() or path.write_bytes(generator.randbytes(3)),
        lambda path: path.is_symlink() or path.write_bytes(generator.randbytes(9)),
        lambda path: path.is_symlink() or path.chmod(generator.choice([0o700, 0o755])),
        lambda path: path.symlink_to(generator.choice(NAMES)),
        lambda path: path.unlink(),
        lambda path: shutil.rmtree(path),
        lambda path: os.rename(path, choose_path()),
    ]
    while count:
        with contextlib.suppress(OSError):
            generator.choices(operations, [4, 4, 4, 1, 1, 1, 1, 2])[0](choose_path())
            count -= 1


def read_tree(root):
    """Return the mode of each path below `root`, with its content and mtime or its link target."""
    tree = {}
    for directory, directory_names, file_names in os.walk(root):
        for path in (Path(directory, name) for name in directory_names + file_names):
            status, content = path.lstat(), None
            if path.is_symlink():
                content = os.readlink(path)
            elif path.is_file():
                content = path.read_bytes(), status.st_mtime_ns
            tree[str(path)] = status.st_mode, content
    return tree
