"""Exposes the programs on PATH, with the rest of their installations."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Protocol

from pytest_sandbox.filesystem.mounts import list_mounts
from pytest_sandbox.filesystem.walk import list_entries
from pytest_sandbox.paths import get_home_directory
from pytest_sandbox.providers.native import machine
from pytest_sandbox.workspace import interpreter
from pytest_sandbox.workspace.secrets.names import ORDINARY, SECRET, classify_name
from pytest_sandbox.workspace.secrets.scan import SecretScan

#: What a program in PREFIX/bin may need. Credentials lie in PREFIX itself, or in PREFIX/etc.
_PARTS = ("lib", "lib64", "libexec", "share", "conf", "ssl", "include", "pyvenv.cfg")
_SYSTEM = ("/usr/", "/bin/", "/sbin/", "/lib/", "/nix/store/")
_SYSTEM_DIRECTORIES = ("/usr/bin", "/usr/sbin", "/bin", "/sbin")
#: The file system types with which WSL mounts a Windows drive.
_DRIVE_TYPES = ("9p", "virtiofs", "drvfs")
#: Version managers that locate toolchains through HOME: name -> (variable, default path).
_TOOLCHAINS = {
    "rustup": ("RUSTUP_HOME", "~/.rustup"),
    "volta": ("VOLTA_HOME", "~/.volta"),
    "uv": ("UV_PYTHON_INSTALL_DIR", "~/.local/share/uv/python"),
    "pyenv": ("PYENV_ROOT", "~/.pyenv"),
    "rbenv": ("RBENV_ROOT", "~/.rbenv"),
    "asdf": ("ASDF_DATA_DIR", "~/.asdf"),
    "mise": ("MISE_DATA_DIR", "~/.local/share/mise"),
}
_VERSION_VARIABLES = ("PYENV_VERSION", "RBENV_VERSION", "NODENV_VERSION", "RUSTUP_TOOLCHAIN")
#: Matches a script's interpreter, or the program that it wraps with `exec`.
_INTERPRETER_PATTERN = rb"""(?m)(?:\A#!|\bexec'?)[ \t]*(?:['"](/[^'"\n]+)|(/[^\s'"]+))"""


class View(Protocol):
    """The methods of `MountPlan` that `Programs` uses."""

    def is_visible(self, path: str) -> bool: ...
    def locate_program_path(self, path: str) -> str | None: ...
    def expose_program_path(self, path: str) -> bool: ...
    def mask_path(self, real: str) -> None: ...


class Programs:
    """Adds programs to a view, read-only and with adjacent credentials masked."""

    def __init__(self, view: View) -> None:
        self._view = view
        self._seen: set[str] = set()
        self._windows_drives = _list_windows_drives()
        #: Variables that the programs need because HOME differs inside the sandbox.
        self.variables = {
            name: os.environ[name] for name in _VERSION_VARIABLES if name in os.environ
        }

    def add_directory(self, path: str) -> None:
        """Expose the programs in the directory `path`."""
        directory = self._view.locate_program_path(path)
        if not directory or directory in self._seen:
            return
        self._seen.add(directory)
        prefix, name = os.path.split(directory)
        if f"{directory}/".startswith(self._windows_drives) and not interpreter.is_venv(prefix):
            return  # Windows programs cannot run in a sandbox, and scanning them takes minutes
        entries = list_entries(directory)
        if name == "shims" and prefix != _get_local_prefix():
            self._add_toolchains(prefix)
        if is_new := self._view.expose_program_path(directory):
            if not all(map(_is_plain_program, entries)):
                self._mask_secrets(directory)
            if name in ("bin", "sbin") and self._view.locate_program_path(prefix):
                self._add_prefix(prefix)
        reads_scripts = is_new or directory == "/usr/local/bin"
        for entry in entries:
            if entry.name in _TOOLCHAINS:
                variable, default = _TOOLCHAINS[entry.name]
                if self._add_toolchains(home := os.environ.get(variable) or default):
                    self.variables[variable] = os.path.expanduser(home)
            if entry.is_symlink():
                if _may_link_outside(entry.path):
                    self._add_program(entry.path)
            elif reads_scripts and entry.is_file():
                self._add_interpreters(entry.path)

    def _add_program(self, path: str) -> None:
        real = os.path.realpath(path)
        if not (
            _is_executable(real) and self._view.locate_program_path(path)
        ) or self._view.is_visible(real):
            return
        directory = os.path.dirname(real)
        if "/node_modules/" in real:
            self._view.expose_program_path("".join(real.partition("/node_modules")[:2]))
        elif os.path.basename(directory) in ("bin", "sbin") or any(
            ".so." in f"{entry.name}." for entry in list_entries(directory)
        ):
            self.add_directory(directory)
        self._view.expose_program_path(real)
        self._add_interpreters(real)

    def _add_interpreters(self, script: str) -> None:
        with suppress(OSError), open(script, "rb", buffering=0) as file:
            if (start := file.read(1024)).startswith(b"#!"):
                for quoted, bare in re.findall(_INTERPRETER_PATTERN, start):
                    if (path := os.fsdecode(quoted or bare)) not in self._seen:
                        self._seen.add(path)
                        if interpreter.is_venv(os.path.dirname(directory := os.path.dirname(path))):
                            # its python is a symlink to the base install
                            self.add_directory(directory)
                        self._add_program(path)

    def _add_prefix(self, prefix: str) -> None:
        # Python's library is too large to scan at each start, and is unlikely to hold secrets.
        has_python = any(
            entry.name.startswith(("python", "pypy")) for entry in list_entries(f"{prefix}/lib")
        )
        # Applications keep their users' data in ~/.local/share.
        for part in ("lib", "libexec") if prefix == _get_local_prefix() else _PARTS:
            path = f"{prefix}/{part}"
            # Skip symlinks, which could expose an arbitrary directory.
            is_added = not os.path.islink(path) and self._view.expose_program_path(path)
            if is_added and not has_python and part != "include":
                self._mask_secrets(path)
        if os.path.islink(f"{prefix}/lib64"):
            self._view.locate_program_path(f"{prefix}/lib64")
        if has_python and prefix == _get_local_prefix():
            self.variables["PYTHONUSERBASE"] = prefix
        for directory in interpreter.find_base_bin_directories(prefix):
            self.add_directory(directory)

    def _add_toolchains(self, path: str) -> bool:
        """Expose a version manager's whole directory. Return True if it is visible inside."""
        directory = self._view.locate_program_path(os.path.abspath(os.path.expanduser(path)))
        if directory and self._view.expose_program_path(directory):
            for entry in list_entries(directory):
                if entry.name == ".git" or classify_name(entry.name, "") != ORDINARY:
                    self._view.mask_path(entry.path)
            for version in list_entries(f"{directory}/versions"):
                for secret in machine.find_installer_secrets(version.path):
                    self._view.mask_path(secret)
        return bool(directory and self._view.is_visible(directory))

    def _mask_secrets(self, directory: str) -> None:
        for path in _find_secrets(directory):
            self._view.mask_path(path)


def _find_secrets(directory: str) -> Iterator[str]:
    if os.path.isdir(directory):
        scan = SecretScan(directory, in_git=False, search_generated=False)
        yield from scan.repositories
        for path in scan.get_hidden_paths():
            if classify_name(os.path.basename(path), "") != ORDINARY or not _is_executable(path):
                yield path


def _list_windows_drives() -> tuple[str, ...]:
    """Return the mount points of WSL's Windows drives, each with a trailing slash."""
    if not (os.environ.get("WSL_DISTRO_NAME") or os.path.isdir("/run/WSL")):
        return ()
    return tuple(f"{path}/" for path, _, type_name in list_mounts() if type_name in _DRIVE_TYPES)


def _may_link_outside(link: str) -> bool:
    """Cheaply rule out links within their own or a system directory, which are numerous."""
    with suppress(OSError):
        target = os.readlink(link)
        if target.startswith("/etc/alternatives/"):
            target = os.readlink(target)
        if os.path.dirname(link) in _SYSTEM_DIRECTORIES:
            return target.startswith(("/", "../../")) and not target.startswith(_SYSTEM)
        return "/" in target
    return False


def _is_plain_program(entry: os.DirEntry[str]) -> bool:
    is_program = entry.is_symlink() or _is_executable(entry.path)
    return is_program and classify_name(entry.name, "") != SECRET


def _is_executable(path: str) -> bool:
    return os.access(path, os.X_OK) and os.path.isfile(path)


def _get_local_prefix() -> str:
    return os.path.realpath(f"{get_home_directory()}/.local")
