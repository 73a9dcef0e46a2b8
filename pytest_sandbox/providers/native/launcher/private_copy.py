"""The private project copy for Landlock and Seatbelt, which cannot mount an overlay."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager

from pytest_sandbox.filesystem.removal import remove_tree
from pytest_sandbox.providers.native.launcher.cached_copy import CachedProjectCopy
from pytest_sandbox.providers.native.launcher.project_copy import ProjectCopy
from pytest_sandbox.providers.native.launcher.spec import (
    DEVICE,
    DIRECTORY,
    FILE,
    LINK,
    PROJECT,
    READ,
    WRITE,
    ScratchPaths,
    Spec,
)


class AccessRules:
    """A mount plan expressed as path permissions."""

    def __init__(self, spec: Spec) -> None:
        def filter_paths(*kinds: str) -> list[str]:
            return [path for path, (kind, _) in spec.plan.items() if kind in kinds]

        paths = ScratchPaths(spec.scratch, spec.project)
        #: The host's project stays readable, for code that still refers to its original path.
        self.readable = [*filter_paths(READ, PROJECT), paths.startup, paths.mirror]
        self.writable = [*filter_paths(WRITE), paths.root, paths.home, paths.temp]
        self.devices = filter_paths(DEVICE)
        #: Exceptions to `readable`. A readable path may be nested inside one.
        self.denied = sorted(
            {*filter_paths(FILE, DIRECTORY), *spec.hidden}.difference(self.readable)
        )
        for directory in filter_paths(WRITE):
            for path in (*filter_paths(READ, PROJECT), *self.denied):
                if path.startswith(f"{directory}/"):
                    raise OSError(
                        f"cannot protect {path} while `write` names {directory} around it"
                    )


@contextmanager
def use_cached_copy(spec: Spec) -> Iterator[None]:
    """Create the copy and cache it on exit. The mechanism must kill all sandbox processes."""
    cached = create_copy(spec)
    try:
        yield
    finally:
        cached.release_copy()


def create_copy(spec: Spec) -> CachedProjectCopy:
    paths = ScratchPaths(spec.scratch, spec.project)
    for directory in (paths.root, paths.home, paths.temp, paths.startup):
        os.makedirs(directory, 0o700)
    copy = ProjectCopy(spec, paths.root, is_relocated=True)
    cached = CachedProjectCopy(spec, copy.mirror)
    cached.acquire_copy()
    copy.sync_files()
    _add_plan_entries(spec, paths)
    copy.set_directory_attributes()
    cached.record_baseline(copy.transient_paths + ["/.git"] * bool(spec.history))
    _copy_git_directories(spec, paths.mirror)
    _link_outside_paths(spec, paths.mirror)
    with open(os.path.join(os.path.dirname(__file__), "redirect_imports.py")) as source:
        code = f"{source.read()}\nredirect_to_copy({spec.project!a}, {paths.root!a})\n"
        code += f"redirect_home({paths.home!a})\nrun_next_sitecustomize()\n"
    with open(f"{paths.startup}/sitecustomize.py", "w") as file:
        file.write(code)
    return cached


def _add_plan_entries(spec: Spec, paths: ScratchPaths) -> None:
    """Add the plan's entries that lie inside the project."""
    shared: list[str] = []
    for path, (kind, data) in sorted(spec.plan.items()):
        if path.startswith(f"{spec.project}/") and not path.startswith(tuple(shared)):
            target = paths.root + path.removeprefix(spec.project)
            os.makedirs(os.path.dirname(target), exist_ok=True)
            if kind == FILE:
                _write_file(target, data)
            else:  # such as a virtual environment
                os.symlink(_get_link_target(spec, paths, path), target)
                shared.append(f"{path}/")
    if spec.history:
        remove_tree(pointer := f"{paths.root}/.git")
        if os.path.islink(f"{spec.project}/.git"):
            os.symlink(paths.mirror + spec.history[0], pointer)
        else:
            _write_file(pointer, os.fsencode(f"gitdir: {paths.mirror}{spec.history[0]}\n"))


def _get_link_target(spec: Spec, paths: ScratchPaths, path: str) -> str:
    """Return the target for `path`, keeping links inside the project within the copy."""
    real = os.path.realpath(path)
    is_inner = spec.plan[path][0] == LINK and f"{real}/".startswith(f"{spec.project}/")
    return paths.mirror + real if is_inner else path


def _copy_git_directories(spec: Spec, mirror: str) -> None:
    """Recreate git directories outside the project, so that credentials can be scrubbed.

    Their relative paths then also resolve to the copy instead of the original.
    """
    for directory in spec.history:  # the inner one first
        os.makedirs(mirror + directory, exist_ok=True)
        for entry in os.scandir(directory):
            kind, data = spec.plan.get(entry.path, ("", b""))
            if kind == FILE:
                _write_file(mirror + entry.path, data)
            elif entry.is_file(follow_symlinks=False):
                shutil.copy2(entry.path, mirror + entry.path)
            elif not os.path.lexists(mirror + entry.path):
                os.symlink(entry.path, mirror + entry.path)


def _write_file(path: str, data: bytes) -> None:
    with open(path, "wb") as file:
        file.write(data)


def _link_outside_paths(spec: Spec, mirror: str) -> None:
    """Symlink each exposed path outside the project at the same location under `mirror`."""
    pending = [path for path, (kind, _) in spec.plan.items() if kind in (READ, WRITE)]
    linked = [f"{root}/" for root in (spec.project, *spec.history)]
    pending.sort(reverse=True)
    while pending:
        path = pending.pop()
        if f"{path}/".startswith(tuple(linked)):
            continue
        if any(root.startswith(f"{path}/") for root in (spec.project, *spec.history)):
            pending += (entry.path for entry in os.scandir(path))
        else:
            os.makedirs(os.path.dirname(mirror + path), exist_ok=True)
            os.symlink(path, mirror + path)
            linked.append(f"{path}/")


def verify_confinement(scratch: str) -> None:
    """Raise OSError if `scratch` is writable: no rule allows that directory itself."""
    try:
        os.mkdir(f"{scratch}/unconfined")
    except PermissionError:
        return
    raise OSError("the kernel accepted the rules but does not enforce them")
