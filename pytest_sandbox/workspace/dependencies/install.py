"""Builds a sandbox's venv. Imported only when the sandbox has no up-to-date one."""

import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from urllib.parse import unquote, urlsplit

from pytest_sandbox.errors import Unavailable
from pytest_sandbox.filesystem.cache import CacheDirectory
from pytest_sandbox.paths import ensure_cache_directory, is_within
from pytest_sandbox.text import format_truncated
from pytest_sandbox.workspace import editables
from pytest_sandbox.workspace.dependencies import deferred, packages, wheels
from pytest_sandbox.workspace.dependencies.import_listener import FIFO_DIRECTORY
from pytest_sandbox.workspace.dependencies.packages import PLUGIN, Package
from pytest_sandbox.workspace.dependencies.target import TargetPython
from pytest_sandbox.workspace.upload.layout import Layout
from pytest_sandbox.workspace.upload.remote import Remote
from pytest_sandbox.workspace.upload.tree import UploadEntry

_DAY = 24 * 3600


def install_dependencies(
    remote: Remote, layout: Layout, venv: str, key: str, *, defers_packages: bool = False
) -> None:
    """Recreate `venv`. If the policy has a setup command, upload the project first."""
    policy = layout.request.policy
    remote.progress("installing dependencies; later runs reuse them")
    remote.call_step("create_venv", venv)
    if policy.setup:
        remote.progress(f"running the setup command: {policy.setup}")
        remote.call_step(
            "run_setup", venv, policy.setup, layout.cwd, {**layout.request.env, **layout.env}
        )
    target = TargetPython(remote.call_step("probe_venv", venv))
    _reject_non_editable_project(target, layout.root)
    with _create_staging_directory() as staging:
        plan = _InstallPlan(layout, target, staging, remote.progress)
        entries = plan.iter_entries(venv)
        modules = (
            deferred.find_deferred_modules(plan.host_packages, target) if defers_packages else {}
        )
        if modules:
            entries = deferred.replace_with_stubs(entries, modules, target, venv)
        remote.copy_entries(list({entry.path: entry for entry in entries}.values()))
    fifos = [f"{venv}/{FIFO_DIRECTORY}/{module}" for module in modules]
    remote.call_step("finish_venv", venv, key, fifos)


class _InstallPlan:
    """The packages to install in addition to those in the sandbox's image."""

    def __init__(
        self, layout: Layout, target: TargetPython, staging: str, progress: Callable[[str], None]
    ) -> None:
        self._layout, self._target = layout, target
        self._staging, self._progress = staging, progress
        self.host_packages = packages.find_installed(editables.get_site_directories())
        self._selected: dict[str, Package] = {}
        self._recorded_files = {
            name for package in self.host_packages.values() for name in package.files
        }
        #: Files edited or added since installation, as (site directory, relative path).
        self._changes: set[tuple[str, str]] = set()
        policy = layout.request.policy
        self._mirror = policy.mirrors_packages
        if policy.requirements:
            files = [f"--requirement={path}" for path in policy.requirements]
            self._fetch_wheels(files, ", ".join(policy.requirements))
        if self._mirror:
            skipped = packages.find_host_only_packages(self.host_packages, target)
            self._add_packages(
                package for name, package in self.host_packages.items() if name not in skipped
            )
        else:
            self._add_packages(
                package for package in self.host_packages.values() if self._is_essential(package)
            )
        self._add_missing_requirements()

    def iter_entries(self, venv: str) -> Iterator[UploadEntry]:
        map_path = self._layout.map_path
        for package in self._selected.values():
            yield from package.iter_entries(self._target, venv, map_path)
        for site, name in (*sorted(self._changes), *self._iter_unowned_files()):
            yield from packages.iter_site_entries(
                os.path.join(site, name), name, self._target, map_path
            )

    def _iter_unowned_files(self) -> Iterator[tuple[str, str]]:
        """Yield files in no RECORD: added manually, by `conda develop` or `setup.py develop`."""
        for site in reversed(editables.get_site_directories()):
            for name in sorted(set(os.listdir(site)) - self._recorded_files):
                is_unowned = name.endswith((".py", ".pth")) and not name.startswith("_virtualenv.")
                if is_unowned and (
                    self._mirror or self._is_source_pointer(os.path.join(site, name))
                ):
                    yield site, name

    def _is_essential(self, package: Package) -> bool:
        """Return True for this plugin, and for editable packages whose sources are uploaded."""
        paths = (os.path.join(package.site, name) for name in package.files)
        return package.name == PLUGIN or any(map(self._is_source_pointer, paths))

    def _is_source_pointer(self, path: str) -> bool:
        if not editables.is_pointer(os.path.basename(path)) or not os.path.isfile(path):
            return False
        return any(map(self._layout.has_source, editables.get_source_paths(path)))

    def _add_packages(self, requested: Iterable[Package]) -> None:
        """Add the host's version of each package: its files if compatible, otherwise a wheel."""
        target = self._target
        pins = []
        for package in requested:
            if target.version not in package.requires_python:
                reason = f"it needs Python {package.requires_python}"
                # Distributions keep an old patch number and backport the fixes.
                if f"{target.markers['python_version']}.99" not in package.requires_python:
                    raise wheels.make_install_error(str(package), target, reason)
                self._progress(
                    f"installing {package} on Python {target.version}, although {reason}"
                )
            changed = set(package.iter_modules()) - self._recorded_files
            if package.can_be_copied(target):
                self._selected[package.name] = package
            elif package.url:
                reason = f"it was built for the host, from {_strip_credentials(package.url)}"
                raise wheels.make_install_error(str(package), target, reason)
            else:
                changed.update(package.find_edited_files())
                if changed or target.installed.get(package.name) != package.version:
                    pins.append(str(package))
            self._changes.update((package.site, name) for name in changed)
        if pins:
            self._fetch_wheels(
                ["--no-deps", "--ignore-requires-python", *pins], format_truncated(pins, 3)
            )

    def _add_missing_requirements(self) -> None:
        """Add the plugin's dependencies, and those required only on the sandbox's platform."""
        markers, host_extras = (
            self._target.markers,
            packages.collect_requested_extras(self.host_packages, {}),
        )
        visited: dict[str, set[str]] = {}
        while (requested := packages.collect_requested_extras(self._selected, markers)) != visited:
            pending = [
                self._selected[name] for name in requested if requested[name] != visited.get(name)
            ]
            visited = requested
            for package in pending:
                extras = host_extras.get(package.name)
                host_requirements = (
                    set()
                    if extras is None
                    else {requirement.name for requirement in package.get_requirements({}, extras)}
                )
                for requirement in package.get_requirements(markers, requested[package.name]):
                    present = self._selected.get(requirement.name)
                    version = (
                        present.version if present else self._target.installed.get(requirement.name)
                    )
                    if version and requirement.specifier.contains(version, prereleases=True):
                        continue
                    if self._mirror:
                        # A requirement that is missing on the host is omitted here too.
                        if (
                            requirement.name not in host_requirements
                            and not present
                            and not requirement.url
                        ):
                            self._fetch_wheels(["--no-deps", str(requirement)], str(requirement))
                    elif requirement.name in self.host_packages and package.name in (
                        PLUGIN,
                        "pytest",
                    ):
                        self._add_packages([self.host_packages[requirement.name]])

    def _fetch_wheels(self, arguments: list[str], description: str) -> None:
        self._progress(f"fetching {description} for {self._target}")
        directory = tempfile.mkdtemp(dir=self._staging)
        wheels.fetch_wheels(arguments, self._target, directory, description)
        self._selected |= packages.find_installed([directory])


def _reject_non_editable_project(target: TargetPython, root: str) -> None:
    """Reject a non-editable install of the project, which would make tests run stale code."""
    for name, origin in target.origins.items():
        dir_info = origin.get("dir_info")
        path = unquote(urlsplit(origin.get("url", "")).path)
        if dir_info is not None and not dir_info.get("editable") and is_within(path, root):
            raise Unavailable(
                f"the sandbox has a fixed copy of the project's {name}, which would miss changes",
                "install it with `pip install -e`",
            )


def _create_staging_directory() -> tempfile.TemporaryDirectory[str]:
    """Create a temporary directory in the cache, and remove those left by killed runs."""
    staging = CacheDirectory(ensure_cache_directory("staging"), ttl_seconds=_DAY)
    staging.remove_expired()
    return tempfile.TemporaryDirectory(dir=staging.path)


def _strip_credentials(url: str) -> str:
    parts = urlsplit(url)
    return parts._replace(netloc=parts.netloc.rpartition("@")[2], query="").geturl()
