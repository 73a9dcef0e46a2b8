"""Infers the reads of variables that cannot be observed.

A read from a copy of the environment, by another process or by C code leaves no trace. So a
withheld variable counts as requested if such code received the environment, belongs to the
project, and names the variable.
"""

import os
import re
import shutil
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cache

from pytest_sandbox.filesystem.scratch import is_scratch_path
from pytest_sandbox.protocol.to_host import EnvironmentExposure, Lookup
from pytest_sandbox.runner.denials import shell
from pytest_sandbox.runner.denials.project_code import ProjectCode, select_reachable
from pytest_sandbox.runner.denials.python_source import CodeBlock, Constant, Usage, parse_blocks

#: A variable's name, and the file and line that name it. The location may be empty.
_Read = tuple[str, str]
_Frames = tuple[tuple[str, int], ...]
#: A shell sets these for itself.
_SHELL_STATE = {"_", "HOSTNAME", "OLDPWD", "SHLVL"}
#: The usages that count in another process, and as the argument of code that has a copy.
_READ_USAGES = (Usage.ENVIRON_KEY, Usage.ACCESSOR_KEY, Usage.KEY)
_FILTER_USAGES = (Usage.PREFIX, Usage.NAME_PATTERN)
_ARGUMENT_USAGES = (Usage.ACCESSOR_KEY, *_FILTER_USAGES, Usage.OTHER)
_MAKEFILES = ("GNUmakefile", "makefile", "Makefile")
_MAX_SCRIPT_DEPTH, _MAX_SCRIPT_LENGTH, _MAX_LAUNCHER_BYTES = 5, 1 << 16, 4096
_JAVASCRIPT_IMPORT = re.compile(r"""(?:require\(|import\(|import |from )['"](\.\.?/[^'"]+)""")
#: The prefix in `APP_`, `APP_*` or `^APP_(.*)`.
_PREFIX = re.compile(r"\^?([A-Z][A-Z\d_]*_)(?:$|[*(.\\[])")


class ReadInference:
    """Infers reads of `withheld`: the variables that the host has and the sandbox lacks."""

    def __init__(self, root: str, withheld: Collection[str], search_path: str | None) -> None:
        self.code, self._search_path = ProjectCode(root), search_path
        self._withheld = {*withheld} - _SHELL_STATE
        #: Each name and its prefixes, in upper case. A file with none of these needs no parsing.
        self._keywords = {
            name[:end].upper().encode(errors="replace")
            for name in self._withheld
            for end in range(min(2, len(name)), len(name) + 1)
        }
        self._import_directories: tuple[str, ...] = (root, os.path.join(root, "src"))
        self._has_keyword = cache(self._search_keywords)
        self._find_reads = cache(lambda *exposure: [*self._scan_exposure(*exposure)])
        self._find_program_reads = cache(lambda *target: [*self._scan_program(*target)])

    def infer_lookups(self, exposure: EnvironmentExposure) -> Iterator[Lookup]:
        if not self._withheld:
            return
        frames = tuple(exposure.frames)
        try:
            reads = self._find_reads(exposure.kind, frames, (*exposure.argv,), exposure.directory)
        # the subject is untrusted and may be invalid
        except (OSError, ValueError, RecursionError):
            return
        caller = "{}:{}".format(*frames[0]) if frames else ""
        for name, location in dict(reversed(reads)).items():
            if name in self._withheld and name not in exposure.overridden:
                yield Lookup("variable", name, location or caller, True, exposure.scope)

    def _scan_exposure(
        self, kind: str, frames: _Frames, argv: tuple[str, ...], directory: str
    ) -> Iterator[_Read]:
        stack = [(path, self.code.find_block(path, line)) for path, line in frames]
        overridden = {name for _, block in stack for name in _list_overridden(block)}
        if kind == "command":
            reads = self._scan_spawn(argv, directory, stack)
        elif kind == "binary":
            reads = self._scan_binary(argv[0] if argv else "")
        elif not stack:
            return
        elif kind == "pool":
            roots = [root for path, block in stack for root in self._list_roots(path, block)]
            reads = self._scan_modules([path for path, _ in stack], roots, _READ_USAGES)
        elif kind == "library_copy":
            (path, block), line = stack[0], frames[0][1]
            arguments = [c for c in block.constants if line in c.statement_lines]
            reads = self._match_constants(path, block, _ARGUMENT_USAGES, arguments)
        else:
            reads = self._scan_copy(frames, stack)
        yield from (read for read in reads if read[0] not in overridden)

    def _scan_copy(self, frames: _Frames, stack: list[tuple[str, CodeBlock]]) -> Iterator[_Read]:
        """Yield the variables that may be read from the copy of the environment made in `stack`.

        Code in `stack` need only name a variable. Code further away must use it as a key or prefix.
        """
        copier_path, copier = stack[0]
        if copier.removes_variables or frames[0][1] in copier.snapshot_lines:
            return
        if copier.passes_environment and copier.aliases:
            yield from self._match_constants(copier_path, copier, (Usage.KEY,))
            return
        keys = (Usage.KEY, *[Usage.CASELESS_KEY] * copier.converts_case)
        roots: list[CodeBlock] = []
        for (path, block), (_, line) in zip(stack, frames, strict=True):
            constants = [c for c in block.constants if block.aliases or line in c.statement_lines]
            is_for_command = block.passes_environment and block.aliases
            usages = keys if is_for_command else (*keys, *_ARGUMENT_USAGES)
            yield from self._match_constants(path, block, usages, constants)
            roots += self._list_roots(path, block)
        paths = [path for path, _ in frames]
        yield from self._scan_modules(paths, roots, keys)
        if not copier.aliases:
            for block in self.code.get_blocks(copier_path):
                yield from self._match_constants(copier_path, block, _FILTER_USAGES)

    def _list_roots(self, path: str, block: CodeBlock) -> list[CodeBlock]:
        """Return `block`, or every block of `path` if it is module code, which sets globals."""
        return [block] if block.aliases else self.code.get_blocks(path)

    def _scan_modules(
        self,
        paths: Iterable[str],
        roots: Iterable[CodeBlock],
        usages: Collection[Usage],
        directory: str = "",
    ) -> Iterator[_Read]:
        """Scan the code that `roots` may reach in `paths` and in the modules that those import."""
        directories = (*filter(None, [directory]), *self._import_directories)
        closure = self.code.list_import_closure(paths, directories)
        sources = [path for path in closure if not _is_extension(path)]
        if Usage.ENVIRON_KEY in usages:  # another process loads them
            yield from (read for p in closure if _is_extension(p) for read in self._scan_binary(p))
        matches = [
            (block, read)
            for path in filter(self._has_keyword, sources)
            for block in self.code.get_blocks(path)
            for read in self._match_constants(path, block, usages)
        ]
        if any(block.aliases for block, _ in matches):  # only then is every module parsed
            blocks = [block for path in sources for block in self.code.get_blocks(path)]
            reachable = select_reachable((*roots, *(b for b in blocks if not b.aliases)), blocks)
            matches = [match for match in matches if match[0] in reachable]
        yield from (read for _, read in matches)

    def _match_constants(
        self,
        path: str,
        block: CodeBlock,
        usages: Collection[Usage],
        constants: Iterable[Constant] | None = None,
    ) -> Iterator[_Read]:
        """Yield the withheld variables that `constants`, by default all of `block`'s, name."""
        for constant in block.constants if constants is None else constants:
            text, usage = constant.text, constant.usage
            if usage not in usages or (usage in _FILTER_USAGES and block.removes_variables):
                continue
            names = self._withheld & {text}
            if usage is Usage.KEY and Usage.CASELESS_KEY in usages:
                names = {name for name in self._withheld if name.lower() == text.lower()}
            elif usage is Usage.NAME_PATTERN:
                names = shell.match_fragment(text, self._withheld, ignores_case=block.converts_case)
            if usage is Usage.PREFIX:  # also `APP`, and `app_` for names in lower case
                text = text.upper() if text.endswith("_") else f"{text}_"
            if match := _PREFIX.match(text):
                names |= {name for name in self._withheld if name.startswith(match[1])}
            for name in sorted(names and names - _list_overridden(block)):
                yield name, path and f"{path}:{constant.line}"

    def _scan_spawn(
        self, argv: Sequence[str], directory: str, stack: list[tuple[str, CodeBlock]]
    ) -> Iterator[_Read]:
        yield from self._locate_reads(" ".join(argv), "", is_script=False)
        yield from self._scan_command(argv, (directory,), _MAX_SCRIPT_DEPTH)
        targets = list(shell.find_targets(argv))
        is_generated = all(
            target.kind == "file"
            and (target.text != argv[0] or "/" in target.text)
            and self._is_generated(os.path.join(directory, target.text))
            for target in targets
        )
        # The caller has written the script to a temporary file, or to standard input.
        for path, block in stack if is_generated else ():
            for constant in block.constants if block.aliases else ():
                for name, _ in shell.find_variable_reads(constant.text, self._withheld):
                    yield name, f"{path}:{constant.line}"

    def _is_generated(self, path: str) -> bool:
        """Return True if the run created `path`. Under Landlock, such a file is on the host too."""
        return is_scratch_path(path.removeprefix(self.code.root)) or not os.path.exists(path)

    def _scan_command(
        self, argv: Sequence[str], directories: tuple[str, ...], depth: int
    ) -> Iterator[_Read]:
        """Yield the variables that the command `argv` may read.

        Relative paths are resolved against `directories`, of which the working directory is first.
        """
        for kind, text in shell.find_targets(argv) if depth else ():
            if kind == "script":
                yield from self._scan_script(text, "", directories, depth)
            elif kind == "python":
                yield from self._scan_python(os.fsencode(text), "", directories[0])
            elif kind == "module":
                search_directories = (directories[0], *self._import_directories)
                for path in self.code.resolve_module(f"{text}.__main__", search_directories):
                    yield from self._find_program_reads(path, directories, depth)
            elif kind == "make":
                yield from self._scan_makefile(text.split(), directories[0], depth)
            else:
                yield from self._find_program_reads(text, directories, depth)

    def _scan_program(self, name: str, directories: tuple[str, ...], depth: int) -> Iterator[_Read]:
        candidates = [os.path.normpath(os.path.join(directory, name)) for directory in directories]
        path = next(filter(os.path.isfile, candidates), None)
        if not (path := path or shutil.which(name, path=self._search_path)):
            return
        if not (source := self.code.read_file(path)):
            # An installed console script only imports the code that it runs.
            with open(path, "rb") as file:
                source, path = file.read(_MAX_LAUNCHER_BYTES), ""
            if re.match(rb"#!.*python", source) and len(source) < _MAX_LAUNCHER_BYTES:
                yield from self._scan_python(source, "", directories[0], is_project_code=False)
        elif b"\0" in source:
            yield from self._scan_binary(path)
        elif path.endswith(".py") or re.match(rb"#!.*python", source):
            yield from self._scan_python(source, path, directories[0])
        else:
            directories = (directories[0], os.path.dirname(path), self.code.root)
            yield from self._scan_script(os.fsdecode(source), path, directories, depth)

    def _scan_script(
        self, text: str, path: str, directories: tuple[str, ...], depth: int
    ) -> Iterator[_Read]:
        yield from self._locate_reads(shell.mask_quoted_dollars(text), path)
        for module in _JAVASCRIPT_IMPORT.findall(text) if depth > 1 else ():
            stem = os.path.join(os.path.dirname(path) or directories[0], module)
            for name in (stem, f"{stem}.js", f"{stem}/index.js"):
                yield from self._find_program_reads(name, directories, depth - 1)
        for argv in shell.split_commands(text[:_MAX_SCRIPT_LENGTH]):
            yield from self._scan_command(argv, directories, depth - 1)

    def _scan_makefile(self, arguments: list[str], directory: str, depth: int) -> Iterator[_Read]:
        options = {"-C": "", "-f": ""}
        for option in options.keys() & arguments[:-1]:
            options[option] = arguments.pop(arguments.index(option) + 1)
        directory = os.path.normpath(os.path.join(directory, options["-C"]))
        for name in [options["-f"]] if options["-f"] else _MAKEFILES:
            if source := self.code.read_file(path := os.path.join(directory, name)):
                recipes = shell.select_recipes(os.fsdecode(source), arguments)
                # make expands its variables regardless of the shell's quoting.
                yield from self._locate_reads(recipes, path)
                yield from self._scan_script(recipes, path, (directory,), depth)

    def _scan_python(
        self, source: bytes, path: str, directory: str, *, is_project_code: bool = True
    ) -> Iterator[_Read]:
        """Scan the main module `source`, which is at `path` unless that is empty."""
        usages = _READ_USAGES
        blocks = self.code.get_blocks(path) if path else parse_blocks(source)
        for block in select_reachable(blocks[:1], blocks) if is_project_code else ():
            yield from self._match_constants(path, block, (*usages, *_FILTER_USAGES))
        imports = self.code.resolve_imports(source, directory, self._import_directories)
        yield from self._scan_modules([path] if path else imports, blocks[:1], usages, directory)

    def _scan_binary(self, path: str) -> Iterator[_Read]:
        if b"getenv" in (content := self.code.read_file(path)):
            for name in sorted(self._withheld):
                if b"\0%s\0" % os.fsencode(name) in content:
                    yield name, path

    def _search_keywords(self, path: str) -> bool:
        quoted_words = re.findall(rb"""['"](\w+)['"{]""", self.code.read_file(path))
        return not self._keywords.isdisjoint(map(bytes.upper, quoted_words))

    def _locate_reads(self, text: str, path: str, *, is_script: bool = True) -> Iterator[_Read]:
        for name, line in shell.find_variable_reads(text, self._withheld, is_script=is_script):
            yield name, path and f"{path}:{line}"


def _list_overridden(block: CodeBlock) -> set[str]:
    return {constant.text for constant in block.constants if constant.usage is Usage.OVERRIDE}


def _is_extension(path: str) -> bool:
    return path.endswith(".so")
