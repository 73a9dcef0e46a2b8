"""Overlays a pyfakefs filesystem on the real one.

Only simulated and hidden paths go to pyfakefs. Redirecting everything, as its `fs` fixture does,
would break imports, package data, tmp_path and subprocess.
"""

import builtins
import contextlib
import errno
import functools
import glob
import io
import os
import posixpath
import ssl
import stat
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

from pyfakefs.fake_file import FakeDirectory, FakeFile
from pyfakefs.fake_filesystem import FakeFilesystem
from pyfakefs.fake_open import FakeFileOpen
from pyfakefs.fake_os import FakeOsModule

from pytest_sandbox.simulation.environment import SimulatedEnvironment
from pytest_sandbox.simulation.in_process import windows_files
from pytest_sandbox.simulation.in_process.patches import Patches
from pytest_sandbox.simulation.paths import ALIASES, parse_path

_PATH_FUNCTIONS = "stat lstat access readlink mkdir rmdir remove unlink chmod utime"
_real_lstat, _real_scandir = os.lstat, os.scandir
#: Normalizes case and separators on Windows.
_normcase = os.path.normcase


def install_overlay(
    environment: SimulatedEnvironment, patches: Patches
) -> Callable[[], FakeFilesystem]:
    """Patch the file functions. Return a getter for the lazily built fake filesystem."""
    files = _Overlay(environment)
    for name in _PATH_FUNCTIONS.split():
        patches.wrap_function(os, name, functools.partial(files.route_call, name))
    for owner in (builtins, io):
        patches.wrap_function(owner, "open", files.open_file)
    patches.wrap_function(os, "open", files.open_descriptor)
    patches.wrap_function(os, "listdir", files.list_directory)
    patches.wrap_function(os, "scandir", files.scan_directory)
    if sys.version_info[:2] == (3, 13):  # there, pathlib's globbing keeps its own references
        for name in ("lstat", "scandir"):
            patches.set_attribute(vars(glob)["_StringGlobber"], name, getattr(os, name))
    if os.name == "nt":
        windows_files.patch_native_functions(files.get_simulated_path, patches)
    return lambda: files.fs


def populate_filesystem(
    fs: FakeFilesystem, environment: SimulatedEnvironment, patches: Patches
) -> FakeFilesystem:
    """Add the simulated files to the filesystem of pyfakefs's `fs` fixture."""

    def remove_path(path: str) -> None:
        with contextlib.suppress(OSError):
            fs.remove_object(path)

    for path in (*environment.hidden, *environment.files):
        if fs.exists(path):
            patches.callback(fs.add_object, os.path.dirname(path), fs.get_object(path))
            remove_path(path)
    links = {alias: to for alias, to in ALIASES.items() if not fs.exists(alias, check_link=True)}
    for path in (*links, *environment.dirs, *environment.files):
        ancestor = path
        while not fs.exists(os.path.dirname(ancestor)):
            ancestor = os.path.dirname(ancestor)
        if not fs.exists(ancestor):
            patches.callback(remove_path, ancestor)
    for alias, directory in links.items():
        fs.create_symlink(alias, directory)
    _create_tree(fs, environment)
    return fs


def redirect_certificates(environment: SimulatedEnvironment, patches: Patches) -> None:
    """Pass simulated CA files to OpenSSL as text, because it opens paths without Python."""

    def load_locations(
        real: Any, context: Any, cafile: Any = None, capath: Any = None, cadata: Any = None
    ) -> Any:
        location = parse_path(cafile)
        if location and location[1] in environment.files:
            with open(cafile, encoding="ascii", errors="ignore") as file:
                real(context, cadata=file.read())
            return real(context, None, capath, cadata) if capath or cadata else None
        return real(context, cafile, capath, cadata)

    patches.wrap_function(ssl.SSLContext, "load_verify_locations", load_locations)


def _create_tree(fs: FakeFilesystem, environment: SimulatedEnvironment) -> None:
    """Build the tree directly, because `fs.create_file` takes 0.5 ms per file."""

    @functools.cache
    def ensure_directory(path: str) -> Any:
        if path == "/":
            return fs.root_dir
        parent, name = posixpath.split(path)
        try:
            entry = ensure_directory(parent).get_entry(name)
        except KeyError:
            ensure_directory(parent).add_entry(entry := FakeDirectory(name, filesystem=fs))
        return entry if isinstance(entry, FakeDirectory) else fs.resolve(path)

    for path in environment.dirs:
        ensure_directory(path)
    for path, content in environment.files.items():
        parent, name = posixpath.split(path)
        file = FakeFile(name, stat.S_IFREG | 0o644, content, fs)  # type: ignore[type-var]
        ensure_directory(parent).add_entry(file)


class _Overlay:
    """Sends each file operation to the fake filesystem or to the real one."""

    def __init__(self, environment: SimulatedEnvironment) -> None:
        self._environment = environment
        self._fs: FakeFilesystem | None = None
        self._top_level_names = {
            _normcase(path.split("/")[1]) for path in (*environment.files, *environment.dirs)
        }
        self._hidden = tuple(_normcase(f"{path}/") for path in environment.hidden)
        self._hidden_parents = {_normcase(posixpath.dirname(path)) for path in environment.hidden}

    @property
    def fs(self) -> FakeFilesystem:
        if self._fs is None:
            fs = FakeFilesystem(create_temp_dir=False)
            _create_tree(fs, self._environment)
            self._fs = fs
        return self._fs

    def route_call(self, name: str, real: Any, *args: Any, **kwargs: Any) -> Any:
        path = self.get_simulated_path(
            args[0] if args else kwargs.get("path"), kwargs.get("dir_fd")
        )
        if path is None:
            return real(*args, **kwargs)
        kwargs.pop("path", None)
        return getattr(FakeOsModule(self.fs), name)(path, *args[1:], **kwargs)

    def open_file(self, real: Any, file: Any, *args: Any, **kwargs: Any) -> Any:
        path = self.get_simulated_path(file)
        if path is None:
            return real(file, *args, **kwargs)
        kwargs.pop("opener", None)
        return FakeFileOpen(self.fs)(path, *args, **kwargs)

    def open_descriptor(self, real: Any, path: Any, flags: int, *args: Any, **kwargs: Any) -> Any:
        """Return a real descriptor for a copy, since os.read, fstat and mmap reject fake ones."""
        simulated = self.get_simulated_path(path, kwargs.get("dir_fd"))
        if simulated is None:
            return real(path, flags, *args, **kwargs)
        if flags & (os.O_WRONLY | os.O_RDWR | os.O_CREAT):
            raise OSError(errno.EROFS, "Simulated files are written with open()", path)
        with FakeFileOpen(self.fs)(simulated, "rb") as file, tempfile.TemporaryFile() as copy:
            copy.write(file.read())
            copy.seek(0)
            return os.dup(copy.fileno())

    def list_directory(self, real: Any, path: Any = ".") -> Any:
        if not self._is_altered(path):
            return real(path)
        with self.scan_directory(_real_scandir, path) as entries:
            return [entry.name for entry in entries]

    def scan_directory(self, real: Any, path: Any = ".") -> Any:
        location = parse_path(path)
        if location is None or not self._is_altered(path):
            return real(path)
        drive, directory = location
        entries = {}
        if self.get_simulated_path(path) is None:
            with real(path) as listing:
                entries = {os.fsdecode(entry.name): entry for entry in listing}
        elif not self.fs.isdir(directory):
            self.fs.listdir(directory)  # raises the fitting error
        names = self.fs.listdir(directory) if self.fs.isdir(directory) else []
        for name in (*entries, *names):
            if self.get_simulated_path(drive + posixpath.join(directory, name)):
                entries.pop(name, None)
                if name in names:
                    entries[name] = _DirectoryEntry(os.fspath(path), name)
        return _DirectoryListing(iter(entries.values()))

    def _is_altered(self, path: Any) -> bool:
        """Return True if the directory `path` has simulated or hidden entries."""
        location = parse_path(path)
        return location is not None and (
            self.get_simulated_path(path) is not None
            or self.fs.isdir(location[1])
            or _normcase(location[1]) in self._hidden_parents
        )

    def get_simulated_path(self, argument: Any, dir_fd: int | None = None) -> str | None:
        """Return the path in the fake filesystem, or None if `argument` is a real path."""
        location = parse_path(argument) if dir_fd is None else None
        if location is None:
            return None
        drive, path = location
        if _normcase(f"{path}/").startswith(self._hidden):
            return path
        if self._fs is None and _normcase(path.split("/")[1]) not in self._top_level_names:
            return None
        node: Any = self.fs.root_dir
        known = ""
        for name in path.split("/")[1:]:
            try:
                node, known = node.get_entry(name), f"{known}/{name}"
            except KeyError:
                break
            if not isinstance(node, FakeDirectory):
                return path
        try:
            _real_lstat(drive + (known or "/"))
        except OSError:  # inside a directory that only the simulation has
            return path
        return None


class _DirectoryEntry:
    """An os.DirEntry for a simulated path."""

    def __init__(self, directory: Any, name: str) -> None:
        self.name = os.fsencode(name) if isinstance(directory, bytes) else name
        self.path = os.path.join(directory, self.name)

    def __fspath__(self) -> Any:
        return self.path

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isdir(self)

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isfile(self)

    def is_symlink(self) -> bool:
        return os.path.islink(self)

    def is_junction(self) -> bool:
        return False

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self, follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return self.stat().st_ino


class _DirectoryListing(contextlib.AbstractContextManager[Any]):
    """A replacement for the iterator that os.scandir returns."""

    def __init__(self, entries: Iterator[Any]) -> None:
        self._entries = entries

    def __iter__(self) -> "_DirectoryListing":
        return self

    def __next__(self) -> Any:
        return next(self._entries)

    def close(self, *exception: object) -> None:
        self._entries = iter(())

    __exit__ = close
