"""The host's installed packages: their requirements, compatibility and files."""

import base64
import csv
import json
import os
import re
import shlex
from collections.abc import Callable, Iterable, Iterator
from importlib.metadata import Distribution, distributions
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.tags import parse_tag
from packaging.utils import canonicalize_name

from pytest_sandbox.workspace import editables
from pytest_sandbox.workspace.dependencies.target import TargetPython
from pytest_sandbox.workspace.upload.digests import compute_sha256
from pytest_sandbox.workspace.upload.tree import (
    UploadEntry,
    iter_files,
    make_file_entry,
    make_text_entry,
)

PLUGIN = "pytest-sandbox"
_PYTHON_SHEBANG = re.compile(rb"#!(.*python.*\n|/bin/sh\n'''exec' .*\n' '''\n)")
_SYSTEM_INSTALLERS = ("conda", "debian", "rpm")
_SCRIPT_TEMPLATE = """import sys
from {module} import {first}
if __name__ == "__main__":
    sys.exit({function}())
"""


class Package:
    """A distribution that is installed on the host."""

    def __init__(self, distribution: Distribution, site: str) -> None:
        self._distribution = distribution
        self.site = site
        self._metadata = distribution.metadata
        self.name = canonicalize_name(self._metadata["Name"])
        self.version: str = self._metadata["Version"]
        self._installer = (distribution.read_text("INSTALLER") or "").strip()
        origin = json.loads(distribution.read_text("direct_url.json") or "{}")
        self.editable = bool(origin.get("dir_info", {}).get("editable"))
        #: The direct URL it was installed from. An index's package of the same name may differ.
        self.url: str | None = origin.get("url")
        if self._installer in _SYSTEM_INSTALLERS:  # that URL is its packager's build directory
            self.url = None
        self.files = list(self._iter_recorded_files())

    def __str__(self) -> str:
        return f"{self.name}=={self.version}"

    def get_requirements(
        self, markers: dict[str, str], extras: Iterable[str] = ()
    ) -> list[Requirement]:
        """Return the requirements that apply under `markers`, which default to the host's."""
        names = ["", *extras]
        requirements = []
        for line in self._distribution.requires or ():
            try:
                requirement = Requirement(line)
            except InvalidRequirement:
                continue
            if not requirement.marker or any(
                requirement.marker.evaluate(markers | {"extra": x}) for x in names
            ):
                requirement.name, requirement.marker = canonicalize_name(requirement.name), None
                requirements.append(requirement)
        return requirements

    @property
    def extras(self) -> list[str]:
        return self._metadata.get_all("Provides-Extra", [])

    @property
    def is_loaded_at_startup(self) -> bool:
        """True if Python or pytest loads it without an import in the project."""
        is_plugin = "pytest11" in self._distribution.entry_points.groups
        return is_plugin or any(name.endswith(".pth") for name in self.files)

    @property
    def requires_python(self) -> SpecifierSet:
        try:
            return SpecifierSet(",".join(self._metadata.get_all("Requires-Python", [])))
        except InvalidSpecifier:
            return SpecifierSet()

    def can_be_copied(self, target: TargetPython) -> bool:
        """Return True if the host's installed files are compatible with `target`."""
        if self.editable:
            return True
        if self._is_system_package:
            return not any(map(_is_compiled, self.files))
        lines = re.findall(r"^Tag: *(\S+)", self._distribution.read_text("WHEEL") or "", re.M)
        return not lines or any(not target.tags.isdisjoint(parse_tag(line)) for line in lines)

    def iter_modules(self) -> Iterator[str]:
        """Yield the .py files now in the package's directories, relative to `site`."""
        for top_level in {name.partition("/")[0] for name in self.files} - {".."}:
            paths = (
                path
                for path in iter_files(os.path.join(self.site, top_level))
                if path.endswith(".py")
            )
            yield from (path[len(self.site) + 1 :].replace(os.sep, "/") for path in paths)

    def find_edited_files(self) -> list[str]:
        """Return the platform-independent files whose hash differs from RECORD."""
        if self._is_system_package:  # system installers patch files themselves
            return []
        edited = []
        for row in csv.reader((self._distribution.read_text("RECORD") or "").splitlines()):
            name, recorded, *_ = (*row, "", "")
            is_portable = not (_is_compiled(name) or name.startswith("..") or ".dist-info/" in name)
            if is_portable and recorded.startswith("sha256="):
                actual = bytes.fromhex(compute_sha256(os.path.join(self.site, name)) or "")
                if base64.urlsafe_b64encode(actual).decode().rstrip("=") != recorded[7:]:
                    edited.append(name)
        return edited

    @property
    def _is_system_package(self) -> bool:
        """True if installed by a system package manager, and so linked to host libraries."""
        return self._installer in ("", *_SYSTEM_INSTALLERS)

    def iter_entries(
        self, target: TargetPython, venv: str, map_path: Callable[[str], str]
    ) -> Iterator[UploadEntry]:
        scripts = {
            script.name: script
            for script in self._distribution.entry_points
            if _is_script(script.group)
        }
        for name, script in scripts.items():
            code = _SCRIPT_TEMPLATE.format(
                module=script.module, first=script.attr.split(".")[0], function=script.attr
            )
            yield make_text_entry(
                f"{venv}/bin/{name}", _format_shebang(venv) + code.encode(), 0o755
            )
        for name in self.files:
            below_prefix = re.sub(r"^(\.\./)+", "", name)
            source = os.path.normpath(os.path.join(self.site, name))
            if name == below_prefix:
                yield from iter_site_entries(source, name, target, map_path)
                continue
            # `pip --target` moves these without updating RECORD
            if not os.path.isfile(source):
                source = os.path.join(self.site, below_prefix)
            below_prefix = re.sub(r"^Scripts/", "bin/", below_prefix)
            is_entry_point = below_prefix.removeprefix("bin/").removesuffix(".exe") in scripts
            if os.path.isfile(source) and not is_entry_point:
                yield _make_program_entry(f"{venv}/{below_prefix}", source, venv)

    def _iter_recorded_files(self) -> Iterator[str]:
        """Yield the package's files relative to `site`, excluding bytecode."""
        if record := self._distribution.read_text("RECORD"):
            names = (row[0].replace("\\", "/") for row in csv.reader(record.splitlines()) if row)
        else:  # Linux distributions and old installers write no RECORD
            top_levels = (self._distribution.read_text("top_level.txt") or self.name).split()
            stem = re.sub("-", "[-_.]", self.name)
            pattern = (
                rf"({'|'.join(map(re.escape, top_levels))})(\..+)?|{stem}(-\d.*)?\.(egg|dist)-info"
            )
            roots = [
                path for path in Path(self.site).iterdir() if re.fullmatch(pattern, path.name, re.I)
            ]
            paths = (path for root in roots for path in (root, *root.glob("**/*")))
            names = (path.relative_to(self.site).as_posix() for path in paths)
        return (name for name in names if "__pycache__/" not in name and not os.path.isabs(name))


def find_installed(sites: Iterable[str]) -> dict[str, Package]:
    by_name: dict[str, Package] = {}
    for site in sites:
        for distribution in distributions(path=[site]):
            if "Name" in distribution.metadata:
                package = Package(distribution, site)
                by_name.setdefault(package.name, package)
    return by_name


def collect_requested_extras(
    packages: dict[str, Package], markers: dict[str, str]
) -> dict[str, set[str]]:
    """Map each package to the extras that the other `packages` require under `markers`."""
    requested: dict[str, set[str]] = {name: set() for name in packages}
    pending = list(packages)
    for name in pending:  # extended during iteration
        for requirement in packages[name].get_requirements(markers, requested[name]):
            if (
                requirement.name in requested
                and not requirement.extras <= requested[requirement.name]
            ):
                requested[requirement.name] |= requirement.extras
                pending.append(requirement.name)
    return requested


def find_host_only_packages(packages: dict[str, Package], target: TargetPython) -> set[str]:
    """Return packages that are required on the host but not on `target`, such as pywin32."""
    on_host = {
        requirement.name
        for package in packages.values()
        for requirement in package.get_requirements({}, package.extras)
    }
    dropped: set[str] = set()
    while True:
        remaining = (package for name, package in packages.items() if name not in dropped)
        on_target = {
            requirement.name
            for package in remaining
            for requirement in package.get_requirements(target.markers, package.extras)
        }
        unneeded = (on_host & packages.keys()) - on_target - dropped
        # Keep compatible packages, because tests may import them directly.
        unneeded = {name for name in unneeded if not packages[name].can_be_copied(target)}
        if not unneeded:
            return dropped
        dropped |= unneeded


def iter_site_entries(
    source: str, name: str, target: TargetPython, map_path: Callable[[str], str]
) -> Iterator[UploadEntry]:
    """Yield the entry for one site-packages file, and for its bytecode if `target` can use it."""
    path = f"{target.site}/{name}"
    if not os.path.isfile(source):
        return
    if editables.is_pointer(name) and "/" not in name:
        yield make_text_entry(path, editables.rewrite_pointer(source, map_path))
        return
    yield _make_world_readable(make_file_entry(path, source))
    if name.endswith(".py"):
        cached = f"__pycache__/{os.path.basename(name)[:-3]}.{target.cache_tag}.pyc"
        if os.path.isfile(bytecode := os.path.join(os.path.dirname(source), cached)):
            yield _make_world_readable(
                make_file_entry(f"{path.rpartition('/')[0]}/{cached}", bytecode)
            )


def _make_program_entry(path: str, source: str, venv: str) -> UploadEntry:
    with open(source, "rb") as file:
        if shebang := _PYTHON_SHEBANG.match(file.read(1024)):
            file.seek(shebang.end())
            return make_text_entry(path, _format_shebang(venv) + file.read(), 0o755)
    return _make_world_readable(make_file_entry(path, source))


def _format_shebang(venv: str) -> bytes:
    python = f"{venv}/bin/python"
    if python == shlex.quote(python) and len(python) < 120:
        return f"#!{python}\n".encode()
    return f"#!/bin/sh\n'''exec' {shlex.quote(python)} \"$0\" \"$@\"\n' '''\n".encode()


def _make_world_readable(entry: UploadEntry) -> UploadEntry:
    """Normalize the mode, because tests may run as a different user than the installer."""
    return entry._replace(mode=0o755 if entry.mode & 0o100 else 0o644)


def _is_script(group: str) -> bool:
    return group in ("console_scripts", "gui_scripts")


def _is_compiled(name: str) -> bool:
    return re.search(r"\.(so(\.\d+)*|pyd|dylib|dll)$", name) is not None
