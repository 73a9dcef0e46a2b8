"""Selects the host directories to upload, and maps each to its path in the sandbox."""

import os
import sys
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path, PurePath

from pytest_sandbox.paths import get_home_directory, is_within, list_cache_directories
from pytest_sandbox.text import format_truncated
from pytest_sandbox.workspace import editables, git, xauthority
from pytest_sandbox.workspace.interpreter import is_venv
from pytest_sandbox.workspace.pathmap import PathMap
from pytest_sandbox.workspace.request import Request
from pytest_sandbox.workspace.secrets.ignored_modules import IgnoredModules
from pytest_sandbox.workspace.secrets.scan import SecretScan, find_hidden_paths, scrub_git_configs
from pytest_sandbox.workspace.upload.receiver import LINK
from pytest_sandbox.workspace.upload.tree import (
    UploadEntry,
    make_file_entry,
    make_text_entry,
    scan_directory,
)

PLUGIN_PACKAGE = str(Path(__file__).resolve().parents[2])


class Layout:
    """Maps the host's paths to paths in the sandbox, where the project is at `root`.

    `sources`, if given, is a directory for the editable packages outside the project; otherwise
    they keep the host's paths, as `read` paths do. `cloud` means that the copy goes to another
    machine, as it also does for a remote Docker engine. `venv` is the sandbox's virtual
    environment, to which `read` of the host's `bin` is mapped.
    """

    def __init__(
        self,
        request: Request,
        root: str,
        *,
        cloud: bool = False,
        sources: str | None = None,
        venv: str | None = None,
    ) -> None:
        self.request = request
        self.root = root
        self._path_map = PathMap(request.project.root, root)
        self._cloud = cloud
        self._sources_directory = sources
        project, policy = request.project, request.policy
        search_path = request.env.get("PYTHONPATH", "").split(os.pathsep)
        self._search_path = [
            os.path.realpath(path) if os.path.isabs(path) else path for path in search_path
        ]
        self._sources = sorted(set(map(_trim_plugin_checkout, self._iter_source_paths())))
        named = (*policy.read, *project.named, *filter(self.is_in_project, policy.write))
        venv_programs = _select_venv_programs(named) if venv else []
        self._linked_venv = venv if venv_programs else None
        named = tuple(path for path in named if path not in venv_programs)
        self._revealed = [alias for path in named for alias in self._resolve_aliases(path)]
        self._shared_git = None if cloud else _find_common_git_directory(project.root)

    def is_in_project(self, path: str) -> bool:
        return is_within(os.path.realpath(path), self.request.project.root)

    def has_source(self, path: str) -> bool:
        return any(is_within(_trim_plugin_checkout(path), source) for source in self._sources)

    def map_path(self, path: str) -> str:
        """Return the sandbox path for an absolute host path."""
        project = self.request.project
        if is_within(path, project.rootdir):
            relative = os.path.relpath(path, project.rootdir)
            path = os.path.normpath(os.path.join(os.path.realpath(project.rootdir), relative))
        if mapped := self._path_map.map_project_path(path):
            return mapped
        as_posix = "/" + "/".join(PurePath(path).parts[1:])
        is_source = self.has_source(path) or f"{path}.py" in self._sources
        moved = self._sources_directory and is_source and path not in self._revealed
        return f"{self._sources_directory}{as_posix}" if moved else as_posix

    @property
    def cwd(self) -> str:
        return self.map_path(self.request.project.rootdir)

    @property
    def env(self) -> dict[str, str]:
        """The request's variables that contain host paths, translated for the sandbox."""
        moved = [self.map_path(path) if os.path.isabs(path) else path for path in self._search_path]
        return {"PYTHONPATH": ":".join(moved)} if any(moved) else {}

    @property
    def outside_writes(self) -> list[str]:
        """The `write` paths outside the project, which the provider must persist itself."""
        return [path for path in self.request.policy.write if not self.is_in_project(path)]

    def select_roots(self, entries: Iterable[UploadEntry]) -> list[UploadEntry]:
        """Return the `entries` that are roots of the uploaded trees."""
        roots = set(
            _select_outermost(
                [*map(self.map_path, self._list_trees()), *self._get_rootdir_aliases()]
            )
        )
        return [entry for entry in entries if entry.path in roots]

    def list_entries(self, *, reveal: bool = True) -> list[UploadEntry]:
        """Return every entry to upload, parents first. Those outside the project are read-only."""
        project = self.request.project
        secret_scan = SecretScan(project.root, in_git=project.in_git)
        hidden = frozenset([*secret_scan.get_hidden_paths(), *list_cache_directories()])
        by_path: dict[str, UploadEntry] = {}
        withheld: list[str] = []
        left_out: list[str] = []
        scan_tree = partial(
            scan_directory,
            map_path=self.map_path,
            left_out=left_out.append,
            listings=secret_scan.listings,
        )

        def add_entries(entries: Iterable[UploadEntry], root: str, private: bool = False) -> None:
            writable = self.is_in_project(root)
            for entry in entries:
                if entry.path not in by_path:
                    if private or not writable:
                        mode = entry.mode if writable else entry.mode & 0o555
                        entry = entry._replace(mode=mode, private=private)
                    by_path[entry.path] = entry

        def add_tree(root: str, hidden: frozenset[str], *, lean: bool) -> None:
            if self._cloud:
                modules = IgnoredModules(root)
                included = scan_tree(
                    root, hidden=hidden, lean=True, should_withhold=modules.should_withhold
                )
                add_entries(included, root)
                withheld.extend(modules.finish_scan())
            else:
                add_entries(scan_tree(root, hidden=hidden, lean=lean), root)

        add_tree(project.root, hidden, lean=False)
        for path in self._revealed if reveal else ():
            # Revealing a directory reveals neither its secrets nor, on a cloud, its ignored files.
            if self.map_path(path) not in by_path:
                is_tree = path in project.named and os.path.isdir(path)
                resolved = find_hidden_paths(os.path.realpath(path), in_git=True) if is_tree else []
                unresolved = (
                    os.path.join(path, os.path.relpath(secret, os.path.realpath(path)))
                    for secret in resolved
                )
                visible = scan_directory(
                    path, self.map_path, hidden=hidden.union(resolved, unresolved)
                )
                add_entries(self._exclude_git(visible), path, private=True)
        for path in self._sources:
            if self.map_path(path) in by_path or (
                self.is_in_project(path) and not _is_in_venv(path)
            ):
                continue
            if path == PLUGIN_PACKAGE and not self._cloud:
                add_entries(self._scan_plugin_package(), path)
            else:
                secrets = find_hidden_paths(path, in_git=True) if os.path.isdir(path) else []
                add_tree(path, frozenset(secrets), lean=True)
        if reveal:
            self.request.left_out(path for path in left_out if self.map_path(path) not in by_path)
            self._report_withheld([path for path in withheld if self.map_path(path) not in by_path])
        authority = None if self._cloud else xauthority.find_authority_file()
        if authority and (entry := by_path.get(self.map_path(authority))) and entry.private:
            content = xauthority.add_hostname(authority, "sandbox")
            by_path[entry.path] = entry._replace(source=content, size=len(content))
        if self._shared_git:
            clean = scrub_git_configs(os.path.dirname(self._shared_git))
            for entry in scan_directory(self._shared_git, self.map_path):
                source = clean.get(str(entry.source), entry.source)
                by_path.setdefault(entry.path, entry._replace(source=source))
        if self._linked_venv and reveal:
            by_path |= {entry.path: entry for entry in self._list_venv_links(self._linked_venv)}
        for alias in self._get_rootdir_aliases():
            by_path[alias] = UploadEntry(alias, LINK, 0, 0, 0, self.cwd)
        entries = list(by_path.values())
        for persisted in map(self.map_path, self.outside_writes):
            entries = [entry for entry in entries if not is_within(entry.path, persisted)]
        return entries

    def _report_withheld(self, withheld: list[str]) -> None:
        """Report withheld modules, because code often ignores a failed import of local settings."""
        if names := [os.path.relpath(path, self.request.project.rootdir) for path in withheld]:
            self.request.progress(
                f"not sending {format_truncated(names)}: ignored by git, and local settings "
                "or with a credential. Name such a module in sandbox_read to send it"
            )

    def _list_venv_links(self, venv: str) -> Iterator[UploadEntry]:
        """Yield symlinks from the host venv's path to `venv`, for kernelspecs and shebang lines."""
        yield make_file_entry(directory := self.map_path(sys.prefix), sys.prefix)
        yield make_text_entry(f"{directory}/.gitignore", b"*\n")
        for name in ("bin", "lib", "lib64", "pyvenv.cfg"):
            yield UploadEntry(f"{directory}/{name}", LINK, 0, 0, 0, f"{venv}/{name}")

    def _get_rootdir_aliases(self) -> list[str]:
        """Return the rootdir's symlinked path, which a copy at the host's path must also have."""
        root, rootdir = self.request.project.root, self.request.project.rootdir
        is_needed = self.root == root and not is_within(rootdir, root)
        return [rootdir] if is_needed and os.path.dirname(rootdir) != "/" else []

    def _scan_plugin_package(self) -> Iterator[UploadEntry]:
        """Return this plugin's entries with bytecode, which a read-only copy could not cache."""
        import compileall

        compileall.compile_dir(PLUGIN_PACKAGE, quiet=2)
        suffix = f".{sys.implementation.cache_tag}.pyc"
        entries = scan_directory(PLUGIN_PACKAGE, self.map_path)
        return (
            entry
            for entry in entries
            if entry.path.endswith(suffix) or not entry.path.endswith(".pyc")
        )

    def _resolve_aliases(self, path: str) -> list[str]:
        """Return the paths to upload for `path`.

        A symlink in the project is copied as a symlink.
        """
        directory, name = os.path.split(path)
        if not self.is_in_project(directory) and not self.is_in_project(path):
            is_linked = is_within(path, self.request.project.root)
            return [os.path.realpath(path) if is_linked else path]
        link = os.path.join(os.path.realpath(directory), name)
        return [*([link] if self.is_in_project(directory) else []), os.path.realpath(path)]

    def _exclude_git(self, entries: Iterable[UploadEntry]) -> Iterator[UploadEntry]:
        return (entry for entry in entries if not (self._cloud and "/.git/" in f"{entry.path}/"))

    def _list_trees(self) -> list[str]:
        history = [self._shared_git] if self._shared_git else []
        venvs = [sys.prefix] if self._linked_venv else []
        return [self.request.project.root, *self._revealed, *self._sources, *history, *venvs]

    def _iter_source_paths(self) -> Iterator[str]:
        policy = self.request.policy
        mirrored = policy.install == "auto" and not policy.setup
        pointed = [
            path
            for pointer in editables.iter_pointers()
            for path in editables.get_source_paths(pointer)
        ]
        sites = editables.get_site_directories()
        for path in (*pointed, *filter(os.path.isabs, self._search_path)):
            is_plugin = is_within(PLUGIN_PACKAGE, path)
            needed = mirrored or is_plugin or path in self._search_path or self.is_in_project(path)
            # A path file can name anything, but the home directory is never a package.
            too_wide = is_within(get_home_directory(), path)
            if needed and not too_wide and not any(is_within(path, site) for site in sites):
                yield path


def _select_venv_programs(paths: Iterable[str]) -> list[str]:
    """Return those of `paths` in the host venv's `bin`, unless another includes more of the venv.

    A copy of such a program would not start, because its interpreter is the host's.
    """
    venv = os.path.realpath(sys.prefix)
    programs = []
    for path in paths if is_venv(venv) else ():
        resolved = os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))
        if is_within(resolved, f"{venv}/bin"):
            programs.append(path)
        elif is_within(resolved, venv):
            return []
    return programs


def _select_outermost(paths: Iterable[str]) -> list[str]:
    unique = set(paths)
    return sorted(
        path for path in unique if not any(is_within(path, root) for root in unique - {path})
    )


def _trim_plugin_checkout(source: str) -> str:
    """Return only the package directory if `source` is a checkout of this plugin."""
    return PLUGIN_PACKAGE if source == os.path.dirname(PLUGIN_PACKAGE) else source


def _is_in_venv(path: str) -> bool:
    """Return True if `path` is in a venv, as checkouts made by `pip install -e git+...` are."""
    return any((directory / "pyvenv.cfg").exists() for directory in Path(path).parents)


def _find_common_git_directory(root: str) -> str | None:
    """Return the main checkout's `.git`, if `root` is a linked work tree."""
    shared = (git.find_linked_git_directories(root)[1:] or [""])[0]
    return shared if os.path.basename(shared) == ".git" and not is_within(shared, root) else None
