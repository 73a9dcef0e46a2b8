"""Decides whether each plugin runs on the host or in the sandbox, so its effects happen once.

A plugin that only consumes reports runs on the host. Any other runs with the tests, and in a
distributed run also on the host, as on xdist's controller. A plugin here is a top-level package
with all of its registered objects.
"""

import types
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import pytest

from pytest_sandbox.compat import known, pytest_private
from pytest_sandbox.compat.known import Side

REPORT_HOOKS = frozenset(
    {"pytest_runtest_logstart", "pytest_runtest_logreport", "pytest_runtest_logfinish"}
)
_SETUP_HOOKS = {
    "pytest_addhooks", "pytest_addoption", "pytest_cmdline_main", "pytest_configure",
    "pytest_load_initial_conftests", "pytest_plugin_registered", "pytest_report_header",
    "pytest_unconfigure",
}  # fmt: skip
#: The host calls these as plain pytest would.
_REPLAYED_HOOKS = {
    *REPORT_HOOKS, *_SETUP_HOOKS, "pytest_collection_finish", "pytest_collectreport",
    "pytest_deselected", "pytest_internalerror", "pytest_keyboard_interrupt",
    "pytest_report_collectionfinish", "pytest_report_teststatus", "pytest_sessionfinish",
    "pytest_sessionstart", "pytest_terminal_summary", "pytest_warning_recorded",
}  # fmt: skip
_IGNORED_PACKAGES = {"_pytest", "pytest_sandbox", "xdist", "builtins", "__main__"}


def get_package(plugin: object) -> str:
    if isinstance(plugin, types.ModuleType):
        return get_top_level_package(plugin.__name__)
    return get_top_level_package(
        str((plugin if isinstance(plugin, type) else type(plugin)).__module__)
    )


def get_top_level_package(module: str) -> str:
    """Return the top-level package of `module`. Each conftest is its own package."""
    return module if module.endswith("conftest") else module.partition(".")[0]


def list_loaded(config: pytest.Config) -> dict[str, list[object]]:
    """Map each plugin package to its registered objects."""
    packages: dict[str, list[object]] = {}
    for _, plugin in config.pluginmanager.list_name_plugin():
        if plugin is not None and (package := get_package(plugin)) not in _IGNORED_PACKAGES:
            packages.setdefault(package, []).append(plugin)
    return packages


def list_installed(config: pytest.Config) -> list[str]:
    return [package for package in list_loaded(config) if not package.endswith("conftest")]


def get_aliases(config: pytest.Config) -> dict[str, str]:
    """Map each normalized plugin, distribution and package name to its package."""
    manager = config.pluginmanager
    named = [(name, plugin) for name, plugin in manager.list_name_plugin() if plugin is not None]
    named += ((dist.project_name, plugin) for plugin, dist in manager.list_plugin_distinfo())
    named += ((get_package(plugin), plugin) for _, plugin in list(named))
    return {normalize_name(name): get_package(plugin) for name, plugin in named}


def normalize_name(name: str) -> str:
    return name.lower().replace("-", "_").removeprefix("pytest_")


def get_hook_names(config: pytest.Config, plugins: list[object]) -> set[str]:
    """Return the hooks that `plugins` implement, except xdist's controller hooks."""
    callers = (
        hook for plugin in plugins for hook in config.pluginmanager.get_hookcallers(plugin) or ()
    )
    xdist_prefixes = (
        "pytest_xdist_",
        "pytest_testnode",
        "pytest_configure_node",
        "pytest_handlecrash",
    )
    return {hook.name for hook in callers if not hook.name.startswith(xdist_prefixes)}


def needs_tests(config: pytest.Config, plugins: list[object]) -> bool:
    """Return True if `plugins` implement a pytest hook that is called only where tests run."""
    specs = (
        getattr(config.hook, name).spec
        for name in get_hook_names(config, plugins) - _REPLAYED_HOOKS
    )
    return any(spec and get_package(spec.namespace) == "_pytest" for spec in specs)


def iter_extension_hooks(
    config: pytest.Config, shared: Collection[str]
) -> Iterator[tuple[str, str]]:
    """Yield (hook name, declaring plugin) for each plugin hook that the project implements.

    `shared` holds the plugins that the host also has. The rest came from a conftest.
    """
    for package, plugins in list_loaded(config).items():
        for plugin in plugins if package not in shared else ():
            for hook in config.pluginmanager.get_hookcallers(plugin) or ():
                if hook.spec and (owner := get_package(hook.spec.namespace)) != "_pytest":
                    yield hook.name, owner
                elif not hook.spec:  # some are declared only once their plugin is configured
                    word = hook.name.split("_")[1]
                    owners = (
                        name
                        for name in shared
                        if known.get_quirks(name).worker_options and word in name
                    )
                    yield from ((hook.name, name) for name in owners)


def assign_sides(
    config: pytest.Config,
    shared: Collection[str],
    configured: Mapping[str, Side],
    *,
    is_distributed: bool,
) -> dict[str, Side]:
    """Return the side of each `shared` plugin, omitting those that are inactive in this run."""
    extended = (
        () if is_distributed else {owner for _, owner in iter_extension_hooks(config, shared)}
    )
    reporter = config.pluginmanager.get_plugin("terminalreporter")
    methods = (getattr(reporter, name, None) for name in REPORT_HOOKS)
    on_terminal = {method.__module__.partition(".")[0] for method in methods if method}
    sides: dict[str, Side] = {}
    for package, plugins in list_loaded(config).items():
        if package not in shared:
            continue
        hooks, quirks = get_hook_names(config, plugins), known.get_quirks(package)
        if package in configured:
            sides[package] = configured[package]
        elif package in extended and (quirks.worker_options or not quirks.side):
            sides[package] = "sandbox"
        elif quirks.side:
            sides[package] = quirks.side
        elif package in on_terminal or "pytest_report_from_serializable" in hooks:
            sides[package] = "both"
        elif hooks <= _SETUP_HOOKS:
            continue  # a variable set only on the host may still activate it there
        elif hooks & REPORT_HOOKS and not (needs_tests(config, plugins) or _has_fixtures(plugins)):
            sides[package] = "host"
        else:
            sides[package] = "both" if is_distributed else "sandbox"
    return sides


def _has_fixtures(plugins: list[object]) -> bool:
    return any(map(pytest_private.has_fixtures, plugins))


def disable_plugins(config: pytest.Config, sides: Mapping[str, Side], side: Side) -> None:
    """Disable, in this process, the hooks of plugins that run only on `side`."""
    for package, plugins in list_loaded(config).items():
        for plugin in plugins if sides.get(package) == side else ():
            pytest_private.disable_hooks(config, plugin, keep_header=side == "host")


def make_subset_hook(config: pytest.Config, hook_name: str, plugins: Collection[object]) -> Any:
    """Return a hook caller for only `plugins`, among the plugins registered now."""
    hooks = getattr(config.hook, hook_name).get_hookimpls()
    others = [impl.plugin for impl in hooks if not any(impl.plugin is plugin for plugin in plugins)]
    return config.pluginmanager.subset_hook_caller(hook_name, others)


def describe_sides(sides: Mapping[str, Side]) -> Iterator[str]:
    labels = {"host": "on the host", "sandbox": "in the sandbox", "both": "on both sides"}
    for side, label in labels.items():
        if names := sorted(package for package, value in sides.items() if value == side):
            yield f"sandbox: plugins {label}: {', '.join(names)}"


def uses_passing_output(config: pytest.Config) -> bool:
    """Return True if -rP, JUnit or a host plugin may read the sections of a passed report."""
    hooks = ("runtest_logreport", "sessionfinish", "terminal_summary", "report_teststatus")
    others = (
        pytest_private.list_implementers(config, f"pytest_{name}", builtin=False) for name in hooks
    )
    flags = vars(config.option)
    return bool(
        {"P", "A"}.intersection(flags.get("reportchars") or "")
        or flags.get("xmlpath")
        or any(get_package(plugin) != "pytest_sandbox" for plugins in others for plugin in plugins)
    )
