"""Finds a config file that asks for a sandbox, but that pytest does not read for this run.

Every pytest run without a provider calls this, so it parses only files that mention the setting.
"""

import os
from collections.abc import Iterator
from glob import iglob
from pathlib import Path
from typing import NoReturn

import pytest

from pytest_sandbox.compat import pytest_private

_CONFIG_NAMES = (
    "pytest.toml", ".pytest.toml", "pytest.ini", ".pytest.ini", "pyproject.toml", "tox.ini",
    "setup.cfg",
)  # fmt: skip
_KEY, _FLAG = "sandbox_provider", "--sandbox-provider"


class RefusedDirectory(pytest.Collector):
    """Replaces a directory's collector, so that neither its conftest nor its tests are imported."""

    message = ""

    def collect(self) -> NoReturn:
        raise self.CollectError(self.message)


def refuse_shadowed_provider(config: pytest.Config) -> None:
    """Raise pytest.UsageError if the config file in use hides another one's `sandbox_provider`.

    This covers the directories whose conftest pytest imports before it collects.
    """
    if pytest_private.get_raw_ini(config, _KEY) is not None:
        return
    cwd = config.invocation_params.dir
    directories = [*_list_repository_ancestors(config.inipath, cwd)] if config.inipath else []
    for directory in dict.fromkeys((*directories, *_list_initial_directories(config))):
        if message := _explain_unread_provider(config, directory):
            raise pytest.UsageError(message)


def refuse_directory(path: Path, parent: pytest.Collector) -> RefusedDirectory | None:
    """Return a failing collector if `path` has an unread config file that names a provider."""
    if pytest_private.get_raw_ini(parent.config, _KEY) is not None:
        return None
    if not (message := _explain_unread_provider(parent.config, path)):
        return None
    collector = RefusedDirectory.from_parent(parent, name=path.name, path=path)
    collector.message = message
    return collector


def _explain_unread_provider(config: pytest.Config, directory: Path) -> str | None:
    for name in _CONFIG_NAMES:
        if not os.path.isfile(os.path.join(directory, name)):
            continue
        if (path := directory / name) != config.inipath and (
            setting := _find_whole_run_setting(path)
        ):
            used = f"only {config.inipath}" if config.inipath else "no config file"
            return (
                f"{path} sets {setting}, but pytest reads {used} for this run, so its tests would "
                f"run on the host. Add the sandbox settings to {config.inipath or 'a pytest.ini'}, "
                f"or pass -c {path}, {_FLAG} or --no-sandbox."
            )
    return None


def _list_initial_directories(config: pytest.Config) -> Iterator[Path]:
    """Yield each test path, its parents below the rootdir, and its `test*` directories."""
    cwd, arguments = config.invocation_params.dir, config.known_args_namespace.file_or_dir
    if not arguments and cwd == config.rootpath:
        patterns = config.getini("testpaths")
        arguments = [
            path for glob in patterns for path in iglob(glob, root_dir=cwd, recursive=True)
        ]
    for argument in arguments or ["."]:
        path = Path(os.path.abspath(cwd / argument.partition("::")[0]))
        if os.path.isdir(path):
            yield from (path, *(child for child in path.glob("test*") if child.is_dir()))
        if os.path.exists(path):
            yield from (parent for parent in path.parents if config.rootpath in parent.parents)


def _list_repository_ancestors(inipath: Path, cwd: Path) -> Iterator[Path]:
    """Yield the parent directories of `inipath`, up to the repository's root.

    The root of a submodule below `cwd` does not end the search.
    """
    for directory in inipath.parents:
        yield directory
        if os.path.lexists(directory / ".git") and cwd not in directory.parents:
            return


def _find_whole_run_setting(path: Path) -> str | None:
    """Return the name of the setting by which `path` sends the whole run to a sandbox."""
    try:
        content = path.read_bytes()
    except OSError:
        return None
    if _KEY.encode() not in content and _FLAG.encode() not in content:
        return None
    settings = pytest_private.load_config_file(path)
    addopts = str(settings.get("addopts", ""))
    marked_only = str(settings.get("sandbox_marked_only", "")).strip().lower()
    if marked_only.startswith(("1", "t", "y", "on")) or "--sandbox-marked-only" in addopts:
        return None
    if settings.get(_KEY):
        return _KEY
    return next((f"{name} in addopts" for name in (_FLAG, f"{_KEY}=") if name in addopts), None)
