"""Locates an interpreter and its import paths on the host, without running it."""

import os
import re
import site
import sys
from collections.abc import Iterator
from contextlib import suppress

_PACKAGE_DIRECTORIES = ("site-packages", "dist-packages")


def get_prefixes() -> list[str]:
    """Return the prefixes of the virtual environment and of its base installation."""
    return list(dict.fromkeys((sys.prefix, sys.exec_prefix, sys.base_prefix, sys.base_exec_prefix)))


def get_user_base() -> str | None:
    """Return the `pip install --user` base directory, or None if it is not on sys.path."""
    return site.USER_BASE if site.USER_SITE in sys.path else None


def get_import_roots() -> list[str]:
    """Return the sys.path entries and editable sources, without resolving symlinks."""
    entries = [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)]
    roots = [*entries, os.path.dirname(os.path.dirname(os.path.abspath(__file__)))]
    for entry in filter(is_package_directory, entries):
        roots += _iter_link_targets(entry)
    # Iterate over a copy: sandboxes start in threads while the main thread imports.
    for name in [name for name in sys.modules.copy() if name.startswith("__editable__")]:
        # setuptools' finders, which may point outside the project that they came from
        for path in getattr(sys.modules[name], "MAPPING", {}).values():
            roots += (path, f"{path}.py")
    return [root for root in dict.fromkeys(roots) if os.path.exists(root)]


def is_venv(directory: str) -> bool:
    return os.path.isfile(os.path.join(directory, "pyvenv.cfg"))


def is_python_name(path: str) -> bool:
    return (
        re.fullmatch(r"(python|pypy|\U0001d70bthon)[\d.]*[dmt]?", os.path.basename(path))
        is not None
    )


def find_base_bin_directories(venv: str) -> list[str]:
    """Return each path to the `bin` directory of the base interpreter of `venv`.

    A project controls these paths, so only real Python installations are returned.
    """
    if not is_venv(venv):
        return []
    from glob import escape, glob

    directories = [os.path.dirname(os.path.realpath(f"{venv}/bin/python"))]
    with suppress(OSError), open(f"{venv}/pyvenv.cfg", "rb") as file:
        directories += map(
            os.fsdecode, re.findall(rb"(?m)^home *= *(/[^\0\r\n]*)", file.read(1 << 16))
        )
    return [
        directory
        for directory in dict.fromkeys(directories)
        if os.path.basename(real := os.path.realpath(directory)) == "bin"
        and glob(f"{escape(os.path.dirname(real))}/lib*/py*/os.py")
    ]


def find_editable_sources(venv: str) -> list[str]:
    """Return the source paths of the editable installs in `venv`."""
    from glob import escape, glob

    from pytest_sandbox.workspace import editables

    sources: list[str] = []
    for directory in glob(f"{escape(venv)}/lib/*/site-packages"):
        sources += _iter_link_targets(directory)
        for name in filter(editables.is_pointer, os.listdir(directory)):
            sources += editables.get_source_paths(f"{directory}/{name}")
    return [path for path in sources if os.path.exists(path)]


def find_linked_packages(venv: str | None = None) -> list[str]:
    """Return the directories that hold the files of packages that are installed as symlinks.

    uv and PDM can link each file to their cache, and Nix, Spack and Bazel to a store. One file of
    each package is probed. The site directories of `venv` are searched along with sys.path.
    """
    from glob import escape, glob

    site_directories = [path for path in map(str, sys.path) if is_package_directory(path)]
    site_directories += glob(f"{escape(venv)}/lib/*/site-packages") if venv else []
    directories = []
    for site_directory in dict.fromkeys(site_directories):
        for name in os.listdir(site_directory) if os.access(site_directory, os.R_OK) else ():
            is_metadata = name.endswith(".dist-info")
            suffix = f"/{name}/{'METADATA' if is_metadata else '__init__.py'}"
            with suppress(OSError):
                target = os.readlink(site_directory + suffix)
                target = os.path.join(site_directory, name, target)
                if target.endswith(suffix):  # the rest of the wheel is beside its metadata
                    directories.append(
                        target.removesuffix(suffix) if is_metadata else os.path.dirname(target)
                    )
    return directories


def find_editable_projects() -> list[str]:
    """Return the project directories that this interpreter has editable installs of."""
    from glob import escape, glob

    patterns = (
        f"{escape(path)}/*.dist-info/direct_url.json"
        for path in map(str, sys.path)
        if is_package_directory(path)
    )
    records = (record for pattern in patterns for record in glob(pattern))
    return list(filter(None, map(_read_editable_source, records)))


def is_package_directory(path: str) -> bool:
    return os.path.basename(path) in _PACKAGE_DIRECTORIES


def _iter_link_targets(directory: str) -> Iterator[str]:
    if not os.access(directory, os.R_OK):
        return
    for entry in list(os.scandir(directory)):
        if entry.is_symlink():
            yield entry.path
        if entry.name.endswith(".dist-info"):
            record = f"{entry.path}/direct_url.json"
            if os.access(record, os.R_OK) and (source := _read_editable_source(record)):
                yield source


def _read_editable_source(record: str) -> str | None:
    import json

    try:
        with open(record, "rb") as file:
            origin = json.load(file)
        url: str = origin["url"] if origin["dir_info"]["editable"] else ""
    except (ValueError, LookupError, TypeError):
        return None
    if "%" in url:
        from urllib.parse import unquote

        url = unquote(url)
    return url.removeprefix("file://") if url.startswith("file:///") else None
