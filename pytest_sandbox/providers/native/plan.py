"""The mount plan: what each path is inside a sandbox. Every mechanism starts from it."""

import os
import sys

from pytest_sandbox.errors import InvalidValueError
from pytest_sandbox.paths import get_home_directory, is_within, list_temp_directories
from pytest_sandbox.providers.native import machine
from pytest_sandbox.providers.native.launcher import spec
from pytest_sandbox.providers.native.launcher.spec import (
    DIRECTORY,
    FILE,
    LINK,
    PRIVATE,
    READ,
    WRITE,
)
from pytest_sandbox.providers.native.programs import Programs
from pytest_sandbox.providers.protocol import Request
from pytest_sandbox.simulation.spec import SimulationSpec
from pytest_sandbox.workspace import git, interpreter, xauthority
from pytest_sandbox.workspace.secrets.scan import SecretScan, scrub_git_directory

_PREFIX_PARTS = ("bin", "include", "lib", "lib64", "pyvenv.cfg")
_MAX_SYMLINKS = 40


class MountPlan:
    """The host paths that a sandbox gets. `add_root_entries` completes a private root."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._project = request.project.root
        self._real: dict[str, str] = {"/": "/"}
        self._traversed: set[str] = set()
        self._personal = {get_home_directory(), *list_temp_directories()} - {"/"}
        self.plan: spec.Plan = {self._project: (spec.PROJECT, b"")}
        #: The project's secrets that the policy lets this sandbox see.
        self.revealed: list[str] = []
        self.hidden, self._scrubbed = self._scan_project_secrets()
        self._hidden = set(self.hidden)
        #: Virtual environments named by `write` count as part of the project, even the current one.
        self._written_venvs = {
            os.path.realpath(path) for path in request.policy.write if interpreter.is_venv(path)
        } - {self._project}
        #: Set by `add_root_entries`.
        self.home = self.temp = self.changes = self.original = ""

        #: The git directories if `.git` is only a pointer: worktree first, then common.
        self.history: list[str] = []

        self._resolve_path(request.project.rootdir)
        self._expose_system()
        self._mask_personal_directories()
        self._expose_python()
        self._expose_imports()
        #: Environment variables that the programs on PATH need.
        self.variables = self._expose_programs()
        self._expose_repository()
        self._hide_secrets()
        self._expose_granted()

    def is_visible(self, path: str) -> bool:
        """Return True if the host's real `path` is visible in the sandbox."""
        return self._get_kind(path) in (READ, WRITE, spec.PROJECT)

    def filter_search_path(self, variable: str, first: tuple[str, ...] = ()) -> str:
        """Return `first` plus the host's search path `variable`, limited to visible entries."""
        directories = dict.fromkeys((*first, *machine.get_search_path(variable, relative=True)))
        return os.pathsep.join(
            entry
            for entry in directories
            if not os.path.isabs(entry) or self.is_visible(self._resolve_path(entry, record=False))
        )

    def is_copied(self, path: str) -> bool:
        """Return True if the absolute host `path` resolves into the disposable project view."""
        return self._get_kind(self._resolve_path(path, record=False)) == spec.PROJECT

    def locate_program_path(self, path: str) -> str | None:
        """Return the real path of `path` if it may be exposed for a program, else None.

        The project must not control that decision, so `path` may not resolve through it.
        """
        directory = path
        while directory != (directory := os.path.dirname(directory)):
            if is_within(self._resolve_path(directory, record=False), self._project):
                return None
        if is_within(real := self._resolve_path(path, record=False), self._project):
            return None
        is_kernel = real.split("/")[1] in ("proc", "dev", "sys")
        return None if is_kernel or self._is_too_wide(real) else self._resolve_path(path)

    def expose_program_path(self, path: str) -> bool:
        """Expose part of a program read-only. Return True if the plan changed."""
        return (
            os.path.exists(path)
            and bool(real := self.locate_program_path(path))
            and self._expose_path(real or "")
        )

    def add_root_entries(self, simulation: SimulationSpec) -> None:
        self.plan |= machine.KERNEL_DIRECTORIES
        for directory in ("/tmp", "/var/tmp", "/dev/shm"):
            if self._get_kind(directory := self._resolve_path(directory)) not in (
                WRITE,
                spec.PROJECT,
            ):
                self.plan.setdefault(directory, (PRIVATE, b""))
        in_sys = () if self._request.policy.simulate else machine.list_sysfs_directories()
        for directory in {"/run", *in_sys, *self._traversed} - {"/"}:  # `a/../b` needs an `a`
            if not self.is_visible(directory):
                self.plan.setdefault(directory, (DIRECTORY, b""))
        self.temp = self._claim_path(PRIVATE, "/tmp", "/tmp/t", "/var/tmp", "/run/tmp")
        self.home = self._claim_path(
            PRIVATE, simulation.home, f"{simulation.home}-home", "/run/home"
        )
        self.plan[self.home] = (PRIVATE, b"700")
        self.changes = self._claim_path(spec.CHANGES, "/run/sandbox-changes", "/.sandbox-changes")
        self.original = self._claim_path(
            spec.CHANGES, "/run/sandbox-original", "/.sandbox-original"
        )
        self.plan[self.original] = (spec.CHANGES, b"lower")  # the view without its changes
        identity = machine.build_identity_files(simulation, self.home, self._request.policy.network)
        authority = xauthority.find_authority_file()
        if authority and self._get_kind(authority := os.path.realpath(authority)) == READ:
            identity[authority] = xauthority.add_hostname(authority, simulation.hostname)
        for directory in simulation.directories:
            if (
                not (self.is_visible(directory) and os.path.isdir(directory))
                and directory not in self.plan
            ):
                self._put_entry(directory, (DIRECTORY, b""))
        for path, content in {**identity, **simulation.files}.items():
            self._put_entry(path, None if content is None else (FILE, content))

    def _scan_project_secrets(self) -> tuple[list[str], dict[str, bytes]]:
        if self._request.project.is_screened:
            return [], {}
        policy = self._request.policy
        scan = SecretScan(self._project, in_git=self._request.project.in_git)
        hidden, scrubbed = (
            scan.get_hidden_paths((*policy.read, *policy.write)),
            scan.scrub_git_configs(),
        )
        self.revealed = [*set(scan.get_hidden_paths()).difference(hidden), *scrubbed]
        return hidden, scrubbed

    def _expose_system(self) -> None:
        policy = self._request.policy
        for path in machine.iter_system_paths(network=policy.network):
            self._expose_path(path)
        for path in machine.iter_system_secrets():
            self.mask_path(path)
        for path in machine.list_devices(gpu=policy.gpu):
            self.plan[path] = (spec.DEVICE, b"")
        if policy.gpu:
            self._expose_path("/sys")

    def _expose_python(self) -> None:
        for prefix in interpreter.get_prefixes():
            real = self._resolve_path(prefix)
            if self._is_too_wide(real) or real in (self._project, f"{get_home_directory()}/.local"):
                for part in _PREFIX_PARTS:
                    self._expose_path(os.path.join(prefix, part), over_project=True)
            else:
                self._expose_path(prefix, over_project=True)
                for path in machine.find_installer_secrets(real):
                    self.mask_path(path)
        self._expose_path(os.path.abspath(sys.executable))
        if base := interpreter.get_user_base():
            self._expose_path(os.path.join(base, "bin"), over_project=True)
        for path in machine.get_search_path("LD_LIBRARY_PATH"):
            if not self._is_too_wide(self._resolve_path(path)):
                self._expose_path(path)

    def _expose_imports(self) -> None:
        scanned = [self._resolve_path(os.path.dirname(os.__file__))]
        roots = [*interpreter.get_import_roots(), *self._request.project.named]
        # A venv inside the project is project-controlled, so its editable sources are not trusted.
        venv = self._request.project.venv
        if venv := venv if venv and self.locate_program_path(venv) else None:
            roots += interpreter.find_editable_sources(venv)
        # These are installed packages, which are not searched for secrets.
        packages = {self._resolve_path(path) for path in interpreter.find_linked_packages(venv)}
        for real in sorted(packages):
            if not self._is_too_wide(real) and self._expose_path(real):
                scanned.append(real)
        for real in sorted({self._resolve_path(root) for root in roots}):
            if self._is_too_wide(real):
                continue
            self._expose_path(real, over_project=interpreter.is_package_directory(real))
            if self._get_kind(real) != READ or any(
                is_within(real, directory) for directory in scanned
            ):
                continue
            scanned.append(real)
            is_source = not (
                interpreter.is_package_directory(real) or machine.is_program_directory(real)
            )
            if is_source and not self._request.project.is_screened:
                scan = SecretScan(real, in_git=True)
                for path in (*scan.get_hidden_paths(), *scan.repositories):
                    self.mask_path(path)

    def _expose_programs(self) -> dict[str, str]:
        programs, directories = Programs(self), machine.get_search_path("PATH")
        if venv := self._request.project.venv:
            directories += (f"{venv}/bin", *interpreter.find_base_bin_directories(venv))
            if directories[-1] != f"{venv}/bin" and os.path.islink(python := f"{venv}/bin/python"):
                self._resolve_path(os.path.join(f"{venv}/bin", os.readlink(python)))
        for directory in directories:
            programs.add_directory(os.path.normpath(directory))
        return programs.variables

    def _mask_personal_directories(self) -> None:
        for directory in self._personal:  # such as /usr/home/me
            if not machine.is_program_directory(directory):
                self.mask_path(directory)

    def _expose_repository(self) -> None:
        """Expose git directories and alternate object stores outside the project."""
        directories = [
            self._resolve_path(directory)
            for directory in git.find_linked_git_directories(self._project)
        ]
        if directories and not self._is_too_wide(directories[-1]):
            if self.plan.get(directories[-1]) == (DIRECTORY, b""):
                del self.plan[directories[-1]]  # it was masked as part of an import root
            self._expose_path(directories[-1])
            for path, content in scrub_git_directory(directories[-1]).items():
                self.plan[path] = (FILE, content)
            self.history = directories
        shared = self.history[-1] if self.history else f"{self._project}/.git"
        for directory in git.find_alternates(self._project, shared):
            if not self._is_too_wide(self._resolve_path(directory)):
                self._expose_path(directory)

    def _hide_secrets(self) -> None:
        for path in self.hidden:  # those in a directory that is bound over the project
            self.mask_path(path)
        for path, content in self._scrubbed.items():
            if path not in self._request.policy.read and self.is_visible(path):
                self.plan[path] = (FILE, content)

    def _expose_granted(self) -> None:
        policy = self._request.policy
        for kind, paths in ((READ, policy.read), (WRITE, policy.write)):
            for path in paths:
                real = self._resolve_path(path)
                inside = is_within(real, self._project)
                if not os.path.exists(real) and not (inside and kind == WRITE):
                    raise InvalidValueError(
                        f"`{kind}` names {path}, which does not exist. Create it, or correct the "
                        "path in the marker, flag or ini key."
                    )
                if real == "/" or real.split("/")[1] == "proc":
                    raise InvalidValueError(
                        f"`{kind}` cannot expose {path}. Name the directories you need."
                    )
                if not inside or (kind == READ and not self.is_visible(real)):
                    self._grant_path(real, spec.DEVICE if machine.is_device(real) else kind)

    def _grant_path(self, real: str, kind: str) -> None:
        for path, (other, _) in list(self.plan.items()):
            # A path that is read-only by default yields to an enclosing writable directory.
            if kind == WRITE and other == READ and is_within(path, real):
                is_python = any(
                    is_within(path, self._resolve_path(prefix))
                    for prefix in interpreter.get_prefixes()
                )
                if not is_python and not is_within(path, self._project):
                    del self.plan[path]
        self.plan[real] = (kind, b"")

    def _is_too_wide(self, real: str) -> bool:
        return real == "/" or any(is_within(directory, real) for directory in self._personal)

    def _get_kind(self, real: str) -> str:
        """Return the kind of the nearest entry at or above `real`, or DIRECTORY if none."""
        is_hidden = False
        while real and real not in self.plan:
            is_hidden |= real in self._hidden
            real = real.rpartition("/")[0]
        kind = self.plan[real][0] if real else DIRECTORY
        return DIRECTORY if is_hidden and kind == spec.PROJECT else kind

    def _expose_path(self, path: str, *, over_project: bool = False) -> bool:
        """Expose a host path read-only. Return True if the plan changed."""
        real = self._resolve_path(path)
        if real in self.plan or not os.path.exists(real):
            return False
        over_project &= not any(is_within(real, venv) for venv in self._written_venvs)
        if self.is_visible(real) and not (over_project and self._get_kind(real) == spec.PROJECT):
            return False
        self.plan[real] = (READ, b"")
        return True

    def mask_path(self, real: str) -> None:
        if self._get_kind(real) == READ and real not in self.plan and not os.path.islink(real):
            self.plan[real] = (DIRECTORY if os.path.isdir(real) else FILE, b"")

    def _resolve_path(self, path: str, *, record: bool = True, depth: int = 0) -> str:
        """Return the real path. With `record`, add each symlink traversed to the plan."""
        if known := self._real.get(path):
            return known
        directory, name = os.path.split(path)
        parent = (
            self._resolve_path(directory, record=record, depth=depth) if directory != path else "/"
        )
        real = os.path.normpath(os.path.join(parent, name))
        if record and name == os.pardir:
            self._traversed.add(parent)
        if depth < _MAX_SYMLINKS and os.path.islink(real):
            target = os.readlink(real)
            if record and real.split("/")[1] != "proc":
                self.plan[real] = (LINK, os.fsencode(target))
            real = self._resolve_path(os.path.join(parent, target), record=record, depth=depth + 1)
        if record:
            self._real[path] = real
        return real

    def _claim_path(self, kind: str, *candidates: str) -> str:
        """Add and return the first of `candidates` that can be a new, empty directory."""
        for path in candidates:
            is_free = not any(other != path and is_within(other, path) for other in self.plan)
            if is_free and self._get_kind(path) in (DIRECTORY, PRIVATE):
                self.plan[path] = (kind, b"")
                return path
        raise InvalidValueError(f"`read` and `write` leave no room for {candidates[0]}. Name less.")

    def _put_entry(self, path: str, entry: tuple[str, bytes] | None) -> None:
        """Add or replace `path`, or remove it if `entry` is None, even in a host directory."""
        directory, name = os.path.split(path)
        path = os.path.join(self._follow_links(directory), name)
        if entry and (obstacle := self._find_conflict(path)):
            raise InvalidValueError(
                f"cannot simulate {path}: {obstacle} cannot hold it. Name another path."
            )
        can_overmount = (
            entry and entry[0] == FILE and os.path.isfile(path) and not os.path.islink(path)
        )
        if not can_overmount and (entry or os.path.lexists(path)):
            while (
                self.plan.get(parent := spec.find_parent_entry(self.plan, path), ("",))[0] == READ
            ):
                self._split_bind_mount(parent, excluded=path)
        if entry:
            self.plan[path] = entry
        else:
            self._remove_entry(path)

    def _follow_links(self, path: str, depth: int = 0) -> str:
        """Resolve `path` as in the sandbox, since the launcher would follow links on the host."""
        if not path.strip("/"):
            return "/"
        if depth > _MAX_SYMLINKS:
            raise InvalidValueError(
                f"a simulated path leads through {path}, a loop of links. Correct it."
            )
        directory, name = os.path.split(path)
        parent = self._follow_links(directory, depth)
        path = os.path.normpath(os.path.join(parent, name))
        kind, target = self.plan.get(path, ("", b""))
        if not kind and self.is_visible(path) and os.path.islink(path):
            kind, target = LINK, os.fsencode(os.readlink(path))
        if kind != LINK:
            return path
        return self._follow_links(os.path.join(parent, os.fsdecode(target)), depth + 1)

    def _find_conflict(self, path: str) -> str | None:
        """Return what prevents creating `path`: an ancestor that is a file, or /proc."""
        if is_within(path, "/proc"):
            return None if os.path.isfile(path) and "/self/" not in path else "/proc"
        while (path := os.path.dirname(path)) != "/":
            if self._get_kind(path) == FILE or (self.is_visible(path) and os.path.isfile(path)):
                return path
        return None

    def _remove_entry(self, path: str) -> None:
        # removing the entry would only unmask it
        if self._get_kind(os.path.dirname(path)) == WRITE:
            return
        for inner, (kind, _) in list(self.plan.items()):
            if inner == path or (kind in (READ, LINK) and is_within(inner, path)):
                del self.plan[inner]
        if self._get_kind(path) == spec.PROJECT and os.path.lexists(path):
            self.hidden = [path, *(other for other in self.hidden if not is_within(other, path))]
            self._hidden.add(path)

    def _split_bind_mount(self, directory: str, excluded: str) -> None:
        """Bind each entry except `excluded`, since a bound directory's entries cannot change."""
        self.plan[directory] = (DIRECTORY, b"")
        for entry in list(os.scandir(directory)):
            if entry.path != excluded:
                link = os.fsencode(os.readlink(entry)) if entry.is_symlink() else b""
                self.plan.setdefault(entry.path, (LINK if link else READ, link))
