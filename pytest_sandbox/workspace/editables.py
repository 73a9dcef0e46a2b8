"""Pointer files: the .pth files and import hooks that make editable sources importable."""

import ast
import os
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

# Path files, and the import hooks that setuptools, hatch, pdm and scikit-build write.
_POINTER = re.compile(r".*\.pth|_.*editable.*\.py")
_EXTENDS_PATH = re.compile(r"import\s.*(sys\.path|addsitedir)")
_ABSOLUTE_LITERAL = re.compile(r"""(['"])(?:/|[A-Za-z]:\\)(?:\\.|(?!\1).)+\1""")


def get_site_directories() -> list[str]:
    """Return the host's site-packages directories in import precedence order."""
    directories = (
        path for path in sys.path if os.path.basename(path) in ("site-packages", "dist-packages")
    )
    return list(
        dict.fromkeys(os.path.realpath(path) for path in directories if os.path.isdir(path))
    )


def is_pointer(name: str) -> bool:
    return _POINTER.fullmatch(name) is not None


def iter_pointers() -> Iterator[str]:
    for directory in get_site_directories():
        yield from (
            os.path.join(directory, name)
            for name in sorted(os.listdir(directory))
            if is_pointer(name)
        )


def get_source_paths(pointer: str) -> list[str]:
    """Return the real paths of the directories and modules that `pointer` makes importable."""
    sources: list[str] = []

    def record_path(path: str) -> str:
        if os.path.basename(path) == "__init__.py":
            path = os.path.dirname(path)
        # setuptools names a single module without its suffix.
        sources.extend(filter(_is_importable, (path, f"{path}.py")))
        return path

    rewrite_pointer(pointer, record_path)
    return sources


def rewrite_pointer(pointer: str, map_path: Callable[[str], str]) -> bytes:
    """Return the contents of `pointer` with `map_path` applied to each absolute path."""

    def rewrite_literal(match: re.Match[str]) -> str:
        try:
            return ascii(map_path(os.path.realpath(ast.literal_eval(match[0]))))
        except (SyntaxError, ValueError):
            return match[0]

    def rewrite_line(line: str) -> str:
        if not pointer.endswith(".pth") or _EXTENDS_PATH.match(line):
            return _ABSOLUTE_LITERAL.sub(rewrite_literal, line)
        if os.path.isabs(line) or line.startswith(".."):
            return map_path(os.path.realpath(os.path.join(os.path.dirname(pointer), line.rstrip())))
        return line

    text = Path(pointer).read_text("utf-8-sig", "surrogateescape")
    return "".join(f"{rewrite_line(line)}\n" for line in text.splitlines()).encode(
        errors="surrogateescape"
    )


def _is_importable(path: str) -> bool:
    is_module = path.endswith((".py", ".so", ".pyd", ".zip", ".egg"))
    return os.path.isdir(path) or (is_module and os.path.isfile(path))
