"""Copies the project where there is no overlay."""

import os
import shutil
import stat
from contextlib import suppress

from pytest_sandbox.filesystem.manifest import Listing, read_listing
from pytest_sandbox.filesystem.mirror import TreeMirror
from pytest_sandbox.filesystem.signature import is_cacheable
from pytest_sandbox.filesystem.walk import walk_directories
from pytest_sandbox.providers.native.launcher.spec import Spec

#: A larger file is copied by the kernel, and is never treated as a script.
_MAX_BUFFERED_SIZE = 1 << 20
_MAX_PROCESSES = 8


def copy_under_skeleton(spec: Spec, skeleton_root: str) -> str:
    """Return a copy of the project to mount at the project's path."""
    destination = f"{spec.scratch}/copy"
    shutil.copytree(skeleton_root + spec.project, destination, symlinks=True)
    for directory, _ in walk_directories(destination):
        os.chmod(directory, stat.S_IRWXU)  # a failed overlay gave it the project's mode
    copy = ProjectCopy(spec, destination, is_relocated=False)
    copy.sync_files()
    copy.set_directory_attributes()
    return destination


class ProjectCopy:
    """A copy of the project without the hidden paths and those that have their own plan entry.

    `is_relocated` means that tests see it at `destination`, so symlinks and scripts are adjusted.
    """

    def __init__(self, spec: Spec, destination: str, *, is_relocated: bool) -> None:
        self._project, self._destination = spec.project, destination
        self._is_relocated = is_relocated
        self.mirror = TreeMirror(destination, max_processes=_MAX_PROCESSES)
        self._skipped_names: dict[str, set[str]] = {}
        for path in (*spec.hidden, *spec.plan, spec.scratch):
            if path.startswith(f"{spec.project}/"):
                directory, _, name = path.removeprefix(spec.project).rpartition("/")
                self._skipped_names.setdefault(directory, set()).add(name)
        #: Relative paths that a later sandbox must not reuse: the content refers to `destination`,
        #: or the source file can change without getting a new signature.
        self.transient_paths: list[str] = []

    def sync_files(self) -> None:
        """Copy what the mirror lacks. The updated directories stay writable."""
        for path in self.mirror.sync_entries(self._list_source, self._skipped_names):
            # A test on the host could not read such a file either.
            with suppress(PermissionError, FileNotFoundError):
                self._copy_entry(path)

    def set_directory_attributes(self) -> None:
        for directory in reversed(self.mirror.updated_directories):
            with suppress(OSError):
                _set_attributes(self._destination + directory, os.stat(self._project + directory))

    def _list_source(self, directory: str) -> Listing:
        listing = read_listing(self._project + directory)
        for name in self._skipped_names.get(directory, ()):
            listing.pop(name, None)
        return listing

    def _copy_entry(self, path: str) -> None:
        source, copy = self._project + path, self._destination + path
        if stat.S_ISLNK((status := os.lstat(source)).st_mode):
            os.symlink(self._get_link_target(path), copy)
            os.utime(copy, ns=(status.st_atime_ns, status.st_mtime_ns), follow_symlinks=False)
        elif stat.S_ISREG(status.st_mode):
            if not is_cacheable(source):
                self.transient_paths.append(path)
            if status.st_size > _MAX_BUFFERED_SIZE:
                shutil.copyfile(source, copy)
            else:
                with open(source, "rb", buffering=0) as source_file, open(copy, "wb") as copy_file:
                    copy_file.write(self._relocate_script(path, source_file.read()))
            _set_attributes(copy, status)

    def _get_link_target(self, path: str) -> str:
        target = os.readlink(link := self._project + path)
        if not self._is_relocated:
            return target
        absolute_target = os.path.normpath(os.path.join(os.path.dirname(link), target))
        if not f"{absolute_target}/".startswith(f"{self._project}/"):
            return absolute_target
        if not os.path.isabs(target):
            return target
        self.transient_paths.append(path)
        return self._destination + absolute_target.removeprefix(self._project)

    def _relocate_script(self, path: str, content: bytes) -> bytes:
        """If `path` is a venv script, point the venv paths in `content` to the copy."""
        venv, separator, name = path.rpartition("/bin/")
        if not (self._is_relocated and separator) or "/" in name or b"\0" in content:
            return content
        old, new = os.fsencode(self._project + venv), os.fsencode(self._destination + venv)
        if old not in content or not os.path.exists(f"{self._project}{venv}/pyvenv.cfg"):
            return content
        self.transient_paths.append(path)
        return content.replace(old, new)


def _set_attributes(path: str, status: os.stat_result) -> None:
    os.chmod(path, stat.S_IMODE(status.st_mode))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
