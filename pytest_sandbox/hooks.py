"""The plugin's pytest hooks. The runner is imported only when a flag or marker needs it."""

from __future__ import annotations

import gc
import re
import sys
from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING, Any

import pytest

from pytest_sandbox import hookspecs, options
from pytest_sandbox.compat import config_files, launch, pytest_private
from pytest_sandbox.confined import is_confined
from pytest_sandbox.workspace import user_config

if TYPE_CHECKING:
    import argparse
    from pathlib import Path

    from pytest_sandbox.handle import SandboxHandle

#: True if marked tests run in this process: inside a sandbox, or with --no-sandbox.
IN_PROCESS = pytest.StashKey[bool]()
WHOLE_RUN = pytest.StashKey[bool]()
#: True if nothing chooses between the host and a sandbox for unmarked tests.
_HAS_NO_PROVIDER = pytest.StashKey[bool]()
_USER_DEFAULTS = pytest.StashKey[dict[str, object]]()
_MARKER = (
    "sandbox(provider, *, auto, duration, network, env, read, write, timeout, ...): run this test "
    "in a sandbox. It takes the same arguments as the --sandbox-* flags."
)


def pytest_addhooks(pluginmanager: pytest.PytestPluginManager) -> None:
    pluginmanager.add_hookspecs(hookspecs)


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("sandbox", "running tests in a sandbox")
    group.addoption("--no-sandbox", action="store_true", help="run every test on the host")
    for option in options.ALL:
        group.addoption(option.flag, **option.get_argparse_kwargs())
        parser.addini(option.ini, option.help)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_load_initial_conftests(
    early_config: pytest.Config, parser: pytest.Parser, args: list[str]
) -> Generator[None]:
    flags = early_config.known_args_namespace
    launch.record_state(early_config, args)
    provider, source = _find_provider(early_config, flags)
    if source and not _should_run_in_process(early_config, flags):
        _preload_worker(early_config, provider)
        from pytest_sandbox.runner.modes.whole_start import begin_whole_run

        early_config.stash[WHOLE_RUN] = begin_whole_run(early_config, parser, args)
    elif not (source or flags.no_sandbox or _is_inside(early_config)):
        config_files.refuse_shadowed_provider(early_config)
        early_config.stash[_HAS_NO_PROVIDER] = True
    gc.collect(0)  # restores the threshold that `early_start` raised, before any conftest loads
    return (yield)


def _preload_worker(config: pytest.Config, provider: object) -> None:
    """Start the fork server, unless `provider` names only providers that do not use it."""
    if not provider or re.search("(?i)auto|native|all", str(provider)):
        from pytest_sandbox.runner.node.agent_command import preload_worker

        preload_worker(str(config.invocation_params.dir))


def _find_provider(config: pytest.Config, flags: argparse.Namespace) -> tuple[object, str]:
    """Return the run's provider and the setting that names it, or an empty setting if none does."""
    if flags.sandbox_provider is not None:
        return flags.sandbox_provider, "--sandbox-provider"
    if provider := pytest_private.get_raw_ini(config, "sandbox_provider"):
        return provider, "sandbox_provider"
    if provider := _get_user_defaults(config).get("provider"):
        return provider, f"{user_config.get_config_path()}: [defaults] provider"
    return None, ""


def _get_user_defaults(config: pytest.Config) -> dict[str, object]:
    if _USER_DEFAULTS not in config.stash:
        try:
            config.stash[_USER_DEFAULTS] = {} if _is_inside(config) else user_config.load_defaults()
        except ValueError as error:
            raise pytest.UsageError(str(error)) from None
    return config.stash[_USER_DEFAULTS]


def _report_override(config: pytest.Config) -> None:
    """Print a notice if --no-sandbox overrides a configured provider."""
    provider, source = _find_provider(config, config.option)
    if source and not (_is_inside(config) or hasattr(config, "workerinput")):
        notice = f"sandbox: --no-sandbox overrides {source}={provider}, so tests run on the host"
        print(notice, file=sys.stderr)


def _is_inside(config: pytest.Config) -> bool:
    return is_confined() or _is_worker(config)


def _should_run_in_process(config: pytest.Config, flags: argparse.Namespace) -> bool:
    return config.stash.setdefault(IN_PROCESS, bool(flags.no_sandbox or _is_inside(config)))


def _is_worker(config: pytest.Config) -> bool:
    return config.pluginmanager.has_plugin(options.WORKER_PLUGIN)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", _MARKER)
    if undeclared := pytest_private.list_undeclared_ini_keys(config):
        from pytest_sandbox.routing.ini import reject_misspelled_keys

        try:
            reject_misspelled_keys(undeclared)
        except ValueError as error:
            raise pytest.UsageError(f"{config.inipath or '-o'}: {error}") from None
    if config.option.no_sandbox:
        _report_override(config)
    if _should_run_in_process(config, config.option) or config.pluginmanager.has_plugin(
        options.RUNNER
    ):
        return
    has_flag = any(getattr(config.option, option.dest) is not None for option in options.ALL)
    has_report = pytest_private.get_raw_ini(config, "sandbox_report")
    if has_flag or has_report or _get_user_defaults(config).get("report"):
        from pytest_sandbox.runner.modes.marked import MarkedRun

        MarkedRun.get_or_register(config)


def pytest_ignore_collect(collection_path: Path) -> bool | None:
    # Ignore sandbox-written artifacts, regardless of norecursedirs.
    return collection_path.name == options.ARTIFACTS_DIRECTORY or None


@pytest.hookimpl(tryfirst=True)
def pytest_collect_directory(path: Path, parent: pytest.Collector) -> pytest.Collector | None:
    is_unchosen = parent.config.stash.get(_HAS_NO_PROVIDER, False)
    return config_files.refuse_directory(path, parent) if is_unchosen else None


def pytest_collectreport(report: pytest.CollectReport) -> None:
    """Preload a worker at the first sandbox marker, in parallel with host collection."""
    nodes = report.result
    if (
        not nodes
        or (config := nodes[0].config).stash[IN_PROCESS]
        or config.stash.get(WHOLE_RUN, False)
    ):
        return
    marks = (*nodes[0].iter_markers(), *(mark for node in nodes for mark in node.own_markers))
    if any(mark.name == "sandbox" for mark in marks) and not config.option.collectonly:
        _preload_worker(config, config.option.sandbox_provider)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_finish(session: pytest.Session) -> None:
    config = session.config
    if config.stash.get(WHOLE_RUN, False):
        return
    marked = [item for item in session.items if item.get_closest_marker("sandbox")]
    if not config.stash[IN_PROCESS]:
        if marked or config.option.sandbox_plan:
            from pytest_sandbox.runner.modes.marked import MarkedRun

            MarkedRun.get_or_register(config).route_items(session, marked)
    elif marked and (config.option.collectonly or not _is_worker(config)):
        from pytest_sandbox.runner.modes.config import check_markers

        check_markers(config, marked)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_call(item: pytest.Item) -> None:
    """Last check that a marked test does not run on the host by accident."""
    if item.get_closest_marker("sandbox") and not item.config.stash[IN_PROCESS]:
        from pytest_sandbox.runner.modes.marked import MarkedRun

        MarkedRun.get_or_register(item.config).refuse_unless_for_host(item)


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node: Any) -> None:
    """Collect each xdist worker's sandbox records in the xdist controller."""
    if records := getattr(node, "workeroutput", {}).get(options.RUNNER):
        from pytest_sandbox.reporting.run_summary import SandboxRecord
        from pytest_sandbox.runner.modes.marked import MarkedRun

        MarkedRun.get_or_register(node.config).run_summary.sandboxes += (
            SandboxRecord(**record) for record in records
        )


@pytest.fixture
def sandbox(request: pytest.FixtureRequest) -> Iterator[SandboxHandle]:
    """A sandbox controlled by a host test, with `run`, `read`, `write` and `grep`."""
    from pytest_sandbox.fixture import open_sandbox

    with open_sandbox(request) as handle:
        yield handle
