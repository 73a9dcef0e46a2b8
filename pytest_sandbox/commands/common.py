"""Helpers for the commands that select a provider. They never read project configuration."""

import argparse
import os
from collections.abc import Iterable, Sequence
from functools import cache
from typing import TYPE_CHECKING

from pytest_sandbox import options
from pytest_sandbox.providers.registry import Registry
from pytest_sandbox.routing.routes import Route, Router
from pytest_sandbox.routing.selection import Choice
from pytest_sandbox.routing.settings import Settings
from pytest_sandbox.routing.traits import BUILT_IN
from pytest_sandbox.runner.sandboxes.manager import SandboxManager
from pytest_sandbox.workspace.download.journal import Journal
from pytest_sandbox.workspace.project import find_project
from pytest_sandbox.workspace.request import Request
from pytest_sandbox.workspace.user_config import load_ceiling

if TYPE_CHECKING:
    import pluggy


def add_options(
    parser: argparse.ArgumentParser, declared: Iterable[options.Option], **helps: str
) -> None:
    """Add the `declared` options without their --sandbox- prefix. `helps` overrides help text."""
    for option in declared:
        settings = option.get_argparse_kwargs()
        settings["help"] = helps.get(option.name, option.help)
        parser.add_argument(option.flag.replace("sandbox-", ""), **settings)


@cache
def load_plugins() -> "pluggy.PluginManager":
    import pluggy

    from pytest_sandbox import hookspecs

    manager = pluggy.PluginManager("pytest")
    manager.add_hookspecs(hookspecs)
    for entry_point in _load_dependent_plugins():
        manager.register(entry_point)
    return manager


def build_registry() -> Registry:
    """Return a registry of the built-in providers and those of installed plugins."""
    if not _load_dependent_plugins():
        return Registry()
    hook = load_plugins().hook
    return Registry(provider for added in hook.pytest_sandbox_providers() for provider in added)


@cache
def _load_dependent_plugins() -> list[object]:
    """Load only the pytest plugins that require this package. Loading all can take seconds."""
    from importlib.metadata import entry_points

    return [
        entry.load()
        for entry in entry_points(group="pytest11")
        if entry.dist
        and entry.module != "pytest_sandbox.plugin"
        and any(
            "pytest-sandbox" in requirement.lower().replace("_", "-")
            for requirement in entry.dist.requires or ()
        )
    ]


class _AvailabilityProbe(SandboxManager):
    """A `SandboxManager` that checks availability without pulling images."""

    def build_request(self, name: str, route: Route) -> Request:
        return super().build_request(name, route)._replace(may_pull=False)


def make_manager(arguments: argparse.Namespace, *, may_pull: bool = True) -> SandboxManager:
    named = (getattr(arguments, "sandbox_provider", None) or "").strip().lower()
    providers = Registry() if named in BUILT_IN else build_registry()
    cwd, environ = os.getcwd(), dict(os.environ)
    settings = Settings(
        {option.name: getattr(arguments, option.dest, None) for option in options.ALL},
        {},
        providers=providers.traits,
        rootdir=cwd,
        cwd=cwd,
        profiles=_resolve_profiles,
        flag_prefix="--",
        ceiling=load_ceiling(),
    )
    router = Router(settings, providers.traits, environ, _call_select_hook)
    manager = SandboxManager if may_pull else _AvailabilityProbe
    return manager(providers, router, find_project(cwd), environ, Journal())


def _call_select_hook(hints: object, candidates: Sequence[str]) -> Choice | None:
    if not _load_dependent_plugins():
        return None
    choice: Choice | None = load_plugins().hook.pytest_sandbox_select(
        hints=hints, candidates=candidates
    )
    return choice


def _resolve_profiles(names: Sequence[str]) -> tuple[str, ...]:
    from pytest_sandbox.simulation import catalog

    return catalog.resolve_names(names, list_plugin_profiles())


def list_plugin_profiles() -> list[str | os.PathLike[str]]:
    """Return the profile files and directories that installed plugins add."""
    added = load_plugins().hook.pytest_sandbox_profiles() if _load_dependent_plugins() else []
    return [path for paths in added for path in paths]
