"""Reads the project's files on the host, and follows their imports. It executes nothing."""

import glob
import os
import re
from collections.abc import Iterable, Iterator
from functools import cache

from pytest_sandbox.filesystem.source_paths import is_project_path
from pytest_sandbox.runner.denials.python_source import CodeBlock, parse_blocks

_MAX_FILE_BYTES = 16 << 20
_IMPORT = re.compile(
    rb"(?m)(?:^|[;:])[ \t]*(?:from[ \t]+([\w.]+)[ \t]+)?import[ \t]+(\([^)]*\)|[\w., \t*]+)"
)


class ProjectCode:
    """The files under `root`. Every method caches its result, since tests repeat their commands."""

    def __init__(self, root: str) -> None:
        self.root = root
        self.read_file = cache(self._read_file)
        self.get_blocks = cache(lambda path: parse_blocks(self.read_file(path)))
        self._get_imports = cache(
            lambda path, directories: [
                *self.resolve_imports(self.read_file(path), os.path.dirname(path), directories)
            ]
        )
        self.resolve_module = cache(self._resolve_module)

    def is_project_file(self, path: str) -> bool:
        real_path = os.path.realpath(path)
        return is_project_path(real_path, self.root) and os.path.isfile(real_path)

    def find_block(self, path: str, line: int) -> CodeBlock:
        """Return the function that contains `line`, or else the module's own block."""
        blocks: list[CodeBlock] = self.get_blocks(path)
        return next((block for block in blocks if line in block.lines), blocks[0])

    def list_import_closure(self, paths: Iterable[str], directories: tuple[str, ...]) -> list[str]:
        """Return `paths` and the project's modules that they import from `directories`."""
        closure = list(dict.fromkeys(paths))
        visited = set(closure)
        for path in closure:
            imported = [*dict.fromkeys(self._get_imports(path, directories))]
            closure += (module for module in imported if module not in visited)
            visited.update(imported)
        return closure

    def resolve_imports(
        self, source: bytes, directory: str, search_directories: tuple[str, ...]
    ) -> Iterator[str]:
        """Yield the project's files that `source`, which is in `directory`, imports."""
        for match in _IMPORT.finditer(source):
            package = (match[1] or b"").decode()
            names = re.findall(r"(?:^|[,(])\s*([\w.]+)", match[2].decode("latin-1")) or [""]
            directories = (directory, *search_directories)
            if level := len(package) - len(package.lstrip(".")):
                directories = (os.path.normpath(directory + "/.." * (level - 1)),)
            for name in names:
                yield from self.resolve_module(f"{package}.{name}".strip("."), directories)

    def _resolve_module(self, name: str, directories: tuple[str, ...]) -> list[str]:
        """Return the files of the module `name` and of its parent packages."""
        for directory in directories:
            paths = []
            for part in name.split("."):
                stem = os.path.join(directory, part)
                paths += [f"{stem}.py", f"{stem}/__init__.py"]
                if not os.path.isdir(stem):
                    paths += [] if os.path.exists(paths[-2]) else _find_extensions(stem)
                    break
                directory = stem
            if files := [path for path in paths if os.path.isfile(path)]:
                return [*filter(self.is_project_file, files)]
        return []

    def _read_file(self, path: str) -> bytes:
        """Return the content of `path`, which is untrusted, or b"" if it is not a project file."""
        try:
            if self.is_project_file(path):
                with open(path, "rb") as file:
                    return file.read(_MAX_FILE_BYTES)
        except (OSError, ValueError):
            pass
        return b""


def select_reachable(roots: Iterable[CodeBlock], candidates: Iterable[CodeBlock]) -> set[CodeBlock]:
    """Return `roots` and each of `candidates` that they may call, matched by identifier."""
    by_alias: dict[str, list[CodeBlock]] = {}
    for block in candidates:
        for alias in block.aliases:
            by_alias.setdefault(alias, []).append(block)
    pending = list(roots)
    reachable = set()
    while pending:
        reachable.add(block := pending.pop())
        pending += (callee for name in block.references for callee in by_alias.pop(name, ()))
    return reachable


def _find_extensions(stem: str) -> list[str]:
    return glob.glob(f"{glob.escape(stem)}.*so")
