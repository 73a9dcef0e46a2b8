"""The host's part in deciding whether each plugin runs on the host or in the sandbox."""

import difflib
from collections.abc import Callable, Collection, Generator, Mapping
from functools import cached_property, partial
from typing import Any

import pytest

from pytest_sandbox.compat import pytest_private, split
from pytest_sandbox.compat.known import Side
from pytest_sandbox.compat.remote_item import make_failed_call
from pytest_sandbox.errors import InvalidValueError
from pytest_sandbox.routing.settings import Settings

_POST_COLLECTION_HOOKS = {"pytest_collection_finish", "pytest_sessionfinish"}


def get_configured_sides(config: pytest.Config, settings: Settings) -> dict[str, Side]:
    """Return the sides set by ini keys, which may name plugins that are not installed."""
    sides: dict[str, Side] = {}
    keys: dict[str, Side] = {"host_plugins": "host", "worker_plugins": "sandbox"}
    for key, side in keys.items():
        for name in settings.defaults.get(key, ()):
            packages = split.get_aliases(config)
            if package := packages.get(split.normalize_name(name)):
                sides[package] = side if sides.get(package, side) == side else "both"
            elif similar := difflib.get_close_matches(split.normalize_name(name), packages, 1, 0.8):
                raise InvalidValueError(
                    f"sandbox_{key}: there is no plugin {name!r}. Did you mean {similar[0]!r}?"
                )
    return sides


def compute_host_sides(
    config: pytest.Config, settings: Settings, *, is_distributed: bool
) -> dict[str, Side]:
    """Return the side of each plugin that is currently loaded on the host."""
    configured = get_configured_sides(config, settings)
    return split.assign_sides(
        config, split.list_installed(config), configured, is_distributed=is_distributed
    )


def needs_collected_items(config: pytest.Config, settings: Settings) -> bool:
    """Return True if a host plugin, such as an editor's, reads the collected items."""
    sides, hooks = (
        compute_host_sides(config, settings, is_distributed=False),
        _POST_COLLECTION_HOOKS,
    )
    reporters = (
        plugins
        for package, plugins in split.list_loaded(config).items()
        if sides.get(package) == "host"
    )
    return any(hooks & split.get_hook_names(config, plugins) for plugins in reporters)


def reject_host_only_plugins(config: pytest.Config, idle: Collection[str]) -> None:
    """Raise UsageError if a plugin that is `idle` in the sandbox runs tests on the host.

    Call after the host's plugins are configured.
    """
    for package, plugins in split.list_loaded(config).items():
        if package in idle and split.needs_tests(config, plugins):
            raise pytest.UsageError(
                f"the plugin {package} takes part in running tests, but has switched itself on "
                "only on the host. Pass the variables that it reads with sandbox_env, or if "
                f"reports are all that it needs, add: sandbox_host_plugins = {package}"
            )


def skip_protocol_wrappers(
    config: pytest.Config, sides: Mapping[str, Side], items: Collection[pytest.Item]
) -> None:
    """Skip worker-side plugins' protocol wrappers for `items`, which would record twice."""

    def wrap_hook(item_index: int, function: Any) -> Any:
        return lambda *args: _pass_through() if args[item_index] in items else function(*args)

    for hook in config.hook.pytest_runtest_protocol.get_hookimpls():
        runs_in_sandbox = sides.get(split.get_package(hook.plugin), "host") != "host"
        if runs_in_sandbox and (hook.wrapper or hook.hookwrapper) and "item" in hook.argnames:
            pytest_private.wrap_hook(hook, partial(wrap_hook, hook.argnames.index("item")))


def _pass_through() -> Generator[None, object, object]:
    return (yield)


class HostReporters:
    """A plugin that calls host plugins' hooks that replayed reports do not trigger."""

    def __init__(self, session: pytest.Session, sides: Mapping[str, Side]) -> None:
        self._session = session
        self._config = session.config
        self._plugins = [
            plugin
            for package, plugins in split.list_loaded(session.config).items()
            for plugin in plugins
            if sides.get(package) == "host"
        ]

    @cached_property
    def _items(self) -> dict[str, pytest.Item]:
        return {item.nodeid: item for item in self._session.items}

    def _get_hook_caller(self, hook_name: str, *, wrappers: bool = False) -> Any:
        plugins = [
            impl.plugin
            for impl in getattr(self._config.hook, hook_name).get_hookimpls()
            if any(impl.plugin is plugin for plugin in self._plugins)
            and (impl.wrapper or impl.hookwrapper or not wrappers)
        ]
        return plugins and split.make_subset_hook(self._config, hook_name, plugins)

    @cached_property
    def _protocol(self) -> Any:
        return self._get_hook_caller("pytest_runtest_protocol", wrappers=True)

    def begin_loop(self) -> None:
        if hook := self._get_hook_caller("pytest_runtestloop"):
            hook(session=self._session)

    def run_test_protocol(self, nodeid: str, replay: Callable[[], None]) -> None:
        def pytest_runtest_protocol() -> bool:
            replay()
            return True

        if self._protocol and (item := self._items.get(nodeid)):
            self._protocol.call_extra([pytest_runtest_protocol], {"item": item, "nextitem": None})
        else:
            replay()

    def show_failure(self, node: object, report: Any) -> None:
        if hook := self._get_hook_caller("pytest_exception_interact"):
            hook(node=node, call=make_failed_call(report), report=report)

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        is_sandbox_failure = report.failed and hasattr(report, "sandbox_provider")
        if (
            is_sandbox_failure
            and self._get_hook_caller("pytest_exception_interact")
            and (item := self._items.get(report.nodeid))
        ):
            self.show_failure(item, report)
