"""Builds a run's settings, router and project from pytest's configuration."""

import argparse
import contextlib
import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path

import pytest

from pytest_sandbox import options
from pytest_sandbox.compat import pytest_private, xdist
from pytest_sandbox.errors import InvalidValueError
from pytest_sandbox.providers.registry import Registry
from pytest_sandbox.routing import ini, markers
from pytest_sandbox.routing.routes import Router
from pytest_sandbox.routing.settings import Settings
from pytest_sandbox.runner.node.job_builder import expand_testpaths
from pytest_sandbox.runner.sandboxes.manager import SandboxManager
from pytest_sandbox.workspace.download.journal import Journal
from pytest_sandbox.workspace.project import find_project
from pytest_sandbox.workspace.user_config import load_ceiling, load_defaults

_JOURNAL = pytest.StashKey[Journal]()


@contextlib.contextmanager
def convert_usage_errors() -> Iterator[None]:
    try:
        yield
    except InvalidValueError as error:
        raise pytest.UsageError(str(error)) from None


def get_ini_value(config: pytest.Config, key: str) -> object:
    value = pytest_private.get_raw_ini(config, key)
    is_toml = config.inipath is not None and config.inipath.suffix == ".toml"
    # A shell command has its own quotes and comments.
    return value if key == "sandbox_setup" else ini.clean_value(value, is_toml=is_toml)


def read_settings(config: pytest.Config, flags: argparse.Namespace, registry: Registry) -> Settings:
    def resolve_profiles(names: Sequence[str]) -> tuple[str, ...]:
        from pytest_sandbox.simulation import catalog

        return catalog.resolve_names(names, catalog.get_extra_paths(config))

    return Settings(
        options.get_raw_flags(flags),
        {option.name: get_ini_value(config, option.ini) for option in options.ALL},
        providers=registry.traits,
        rootdir=str(config.rootpath),
        cwd=str(config.invocation_params.dir),
        profiles=resolve_profiles,
        ceiling=load_ceiling(),
        user_defaults=load_defaults(),
    )


def make_manager(
    config: pytest.Config, flags: argparse.Namespace, not_paths: Collection[str] = ()
) -> SandboxManager:
    registry = _build_registry(config)
    environ = dict(os.environ)
    router = Router(
        read_settings(config, flags, registry),
        registry.traits,
        environ,
        lambda hints, names: config.hook.pytest_sandbox_select(hints=hints, candidates=names),
    )
    paths = (path for path in flags.file_or_dir or () if path not in not_paths)
    project = find_project(str(config.rootpath), _list_named_paths(config, paths))
    manager = SandboxManager(registry, router, project, environ, _get_journal(config))
    if "TOX_ENV_NAME" in environ:
        from pytest_sandbox.workspace.tox import find_setenv_variables

        for directory in {project.rootdir, project.root}:
            manager.declared_variables |= find_setenv_variables(directory, environ)
    return manager


def check_markers(config: pytest.Config, items: Iterable[pytest.Item]) -> None:
    """Validate markers of tests that run in this process, so that errors show everywhere."""
    with convert_usage_errors():
        settings = read_settings(config, config.option, _build_registry(config))
        for item in items:
            settings.get_requirements(markers.get_arguments(item) or {}, item.nodeid)


def _list_named_paths(config: pytest.Config, arguments: Iterable[str]) -> list[str]:
    """Return the config file, the paths to collect, and the conftest files above them."""
    cwd = config.invocation_params.dir
    arguments = list(arguments) or expand_testpaths(config)
    paths = [Path(os.path.abspath(cwd / arg.partition("::")[0])) for arg in arguments]
    confcutdir = Path(
        os.path.abspath(cwd / (config.known_args_namespace.confcutdir or config.rootpath))
    )
    parents = {directory for path in (config.rootpath, *paths) for directory in path.parents}
    conftests = (
        directory / "conftest.py" for directory in sorted(parents - set(confcutdir.parents))
    )
    return [
        str(path) for path in (config.inipath, *paths, *conftests) if path and os.path.exists(path)
    ]


def get_xdist_shared_path(config: pytest.Config, name: str) -> str | None:
    """In a worker of xdist, return the path `name` in the temp directory of all its workers."""
    basetemp = xdist.is_worker(config) and config.getoption("basetemp", None)
    if basetemp and os.name == "posix" and os.path.isdir(directory := os.path.dirname(basetemp)):
        return os.path.join(directory, name)
    return None


def _get_journal(config: pytest.Config) -> Journal:
    shared_file = get_xdist_shared_path(config, "sandbox-journal")
    return config.stash.setdefault(_JOURNAL, Journal(shared_file))


def _build_registry(config: pytest.Config) -> Registry:
    return Registry(
        provider for added in config.hook.pytest_sandbox_providers() for provider in added
    )
