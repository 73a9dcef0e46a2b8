"""Finds and reads the project's scripts that a command runs."""

import contextlib
import functools
import os
import posix  # `os` is wrapped by our watchers, and patched by tests
import re
from collections.abc import Iterator
from stat import S_ISREG

from pytest_sandbox.filesystem.source_paths import is_project_path

_MAX_SCRIPTS, _MAX_COMMAND_LENGTH, _MAX_SCRIPT_BYTES = 64, 1024, 1 << 20
_MAKEFILES = ("GNUmakefile", "makefile", "Makefile")
# Bound now, because tests and pyfakefs replace these.
_decode, _join, _normpath = os.fsdecode, os.path.join, os.path.normpath


@functools.lru_cache(128)
def list_scripts(command: str, directory: str, root: str) -> list[str]:
    """Return the files under `root` that `command` names, and the shell scripts that those name.

    `directory` is the command's working directory.
    """
    scripts: list[str] = []

    def add_script(path: str) -> None:
        path = _normpath(path)
        is_new = path not in scripts and len(scripts) < _MAX_SCRIPTS
        if is_project_path(path, root) and is_new and read_script(path):
            scripts.append(path)

    words = re.findall(r"[^\s;&|'\"]+", command[:_MAX_COMMAND_LENGTH])
    for previous, word in zip(["", *words], words, strict=False):
        if previous == "-m":
            for base in (directory, root, f"{root}/src"):
                for path in _iter_module_files(_join(base, word.replace(".", "/"))):
                    add_script(path)
        for name in _MAKEFILES if word == "make" else [word]:
            add_script(_join(directory, name))
    for script in scripts:  # the list grows
        for name in re.findall(r"(?<![\w./-])/?([\w./-]+\.(?:ba)?sh)\b", read_script(script)):
            for base in (script.rpartition("/")[0], directory):
                add_script(_join(base, name))
    return scripts


@functools.lru_cache(4 * _MAX_SCRIPTS)
def read_script(path: str) -> str:
    """Return the start of a text file without comments and docstrings, or "" for anything else."""
    with contextlib.suppress(OSError, ValueError):
        if S_ISREG(posix.stat(path).st_mode):
            file = posix.open(path, posix.O_RDONLY)
            try:
                data = posix.read(file, _MAX_SCRIPT_BYTES)
            finally:
                posix.close(file)
            return "" if b"\0" in data else _strip_documentation(_decode(data))
    return ""


def _strip_documentation(text: str) -> str:
    text = re.sub(r'(?m)(?:^[ \t]*#|[ \t]# )(?!.*""").*', "", text)
    string_pattern = r'(?s)(\A\s*|:[ \t]*\n\s*)?""".*?"""'
    return re.sub(string_pattern, lambda match: match[0] if match[1] is None else match[1], text)


def _iter_module_files(stem: str) -> Iterator[str]:
    yield f"{stem}.py"
    with contextlib.suppress(OSError, ValueError):
        yield from (f"{stem}/{name}" for name in posix.listdir(stem) if name.endswith(".py"))
