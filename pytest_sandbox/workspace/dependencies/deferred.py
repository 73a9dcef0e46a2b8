"""Selects the packages that are uploaded only when a process in the sandbox imports them.

The providers' SDKs are most of a small environment, and tests rarely use them. Such a package is
installed as its metadata, its scripts and a stub `__init__.py`. The stub opens a FIFO, at which
`import_listener` requests the package from `import_server`. It then runs the real `__init__.py`.
"""

import json
import os
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from pytest_sandbox.workspace import editables
from pytest_sandbox.workspace.dependencies.import_listener import (
    FIFO_DIRECTORY,
    PENDING_SUFFIX,
    PROBE_FILE,
)
from pytest_sandbox.workspace.dependencies.packages import (
    PLUGIN,
    Package,
    collect_requested_extras,
    find_installed,
    iter_site_entries,
)
from pytest_sandbox.workspace.dependencies.target import TargetPython
from pytest_sandbox.workspace.upload.tree import UploadEntry, make_text_entry

# Self-contained, and without `os`, which a test may have mocked.
_STUB = """\
# pytest-sandbox uploads this package when it is first imported.
def _load_deferred_package():
    import importlib.machinery, posix, select
    fifo = posix.open({fifo!r}, posix.O_RDONLY | posix.O_NONBLOCK)
    try:
        select.select([fifo], [], [], 600)
    finally:
        posix.close(fifo)
    code = importlib.machinery.SourceFileLoader(__name__, __file__).get_code(__name__)
    if "_load_deferred_package" in code.co_names:  # not ImportError, which callers suppress
        raise RuntimeError("pytest-sandbox failed to upload the package {module} to the sandbox")
    del globals()["_load_deferred_package"]
    return code
exec(_load_deferred_package())
"""


def find_deferred_modules(packages: dict[str, Package], target: TargetPython) -> dict[str, Package]:
    """Map each top-level Python package that only this plugin's extras require to its owner."""
    optional = _find_optional_packages(packages)
    top_levels = {
        name: {path.partition("/")[0] for path in package.files}
        for name, package in packages.items()
    }
    owner_counts = Counter(module for modules in top_levels.values() for module in modules)
    return {
        module: packages[name]
        for name in optional
        if packages[name].can_be_copied(target) and not packages[name].editable
        for module in top_levels[name]
        if owner_counts[module] == 1 and _has_source_init(packages[name], module)
    }


def replace_with_stubs(
    entries: Iterable[UploadEntry], modules: Collection[str], target: TargetPython, venv: str
) -> Iterator[UploadEntry]:
    """Yield `entries` without the files of `modules`, and then a stub for each of `modules`."""
    prefixes = tuple(f"{target.site}/{module}/" for module in modules)
    yield from (entry for entry in entries if not entry.path.startswith(prefixes))
    for module in modules:
        source = _STUB.format(module=module, fifo=f"{venv}/{FIFO_DIRECTORY}/{module}")
        yield make_text_entry(f"{target.site}/{module}/__init__.py", source.encode())
    yield make_text_entry(f"{venv}/{PROBE_FILE}", json.dumps(target.probe).encode())


def list_module_entries(module: str, probe: dict[str, Any]) -> list[UploadEntry]:
    """Return the files of a deferred `module`. Raise KeyError for any other name."""
    target = TargetPython(probe)
    packages = find_installed(editables.get_site_directories())
    package = find_deferred_modules(packages, target)[module]
    init = f"{target.site}/{module}/__init__.py"
    return [
        entry._replace(path=init + PENDING_SUFFIX) if entry.path == init else entry
        for name in sorted({*package.files, *package.iter_modules()})
        if name.startswith(f"{module}/")
        for entry in iter_site_entries(os.path.join(package.site, name), name, target, str)
    ]


def _find_optional_packages(packages: dict[str, Package]) -> set[str]:
    """Return the packages that this plugin's extras require, and no other package does."""
    if PLUGIN not in packages:
        return set()
    extras = collect_requested_extras(packages, {})
    optional = _collect_requirements(packages, [PLUGIN], extras | {PLUGIN: packages[PLUGIN].extras})
    required = (
        name
        for name, package in packages.items()
        if name not in optional or package.is_loaded_at_startup
    )
    return optional - _collect_requirements(packages, [PLUGIN, *required], extras | {PLUGIN: []})


def _collect_requirements(
    packages: dict[str, Package], roots: list[str], extras: Mapping[str, Iterable[str]]
) -> set[str]:
    """Return `roots` and the installed packages that they require, transitively."""
    names = list(dict.fromkeys(roots))
    for name in names:  # extended during iteration
        required = {entry.name for entry in packages[name].get_requirements({}, extras[name])}
        names += (required & packages.keys()).difference(names)
    return set(names)


def _has_source_init(package: Package, module: str) -> bool:
    """Return True if `module` has an `__init__.py`, and no compiled `__init__` that precedes it."""
    names = {path for path in package.files if path.startswith(f"{module}/__init__.")}
    return names - {f"{module}/__init__.pyi"} == {f"{module}/__init__.py"}
