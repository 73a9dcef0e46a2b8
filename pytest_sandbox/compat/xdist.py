"""xdist's options, and the emulation of an xdist worker for tests and plugins."""

import argparse
import os
import re
import sys
from collections.abc import Collection, Generator, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import CodeType, FrameType, SimpleNamespace
from typing import Any, NamedTuple

import pytest

from pytest_sandbox.compat import known, pytest_private, split

#: Option values that disable xdist, in a worker and on the host of a whole run.
DISABLED_OPTIONS = {
    "numprocesses": 0,
    "dist": "no",
    "distload": False,
    "tx": [],
    "looponfail": False,
}
MODES = ("load", "loadscope", "loadfile", "loadgroup", "worksteal")
#: A plugin that implements one of these expects a controller that communicates with workers.
_CONTROLLER_HOOKS = ("pytest_configure_node", "pytest_testnodedown")
#: A plugin that imports one of these helpers also expects a controller.
_CONTROLLER_CHECKS = ("is_xdist_controller", "is_xdist_master")
#: Only selects the conftest files that the summary warns of, so a wrong match is harmless.
_ROLE_CHECK = rb"worker(in|out)put|is_xdist_|get_xdist_worker_id|PYTEST_XDIST_WORKER"


def is_loaded(flags: argparse.Namespace) -> bool:
    return hasattr(flags, "numprocesses")


def accept_options(parser: pytest.Parser) -> None:
    for names in (("-n", "--numprocesses"), ("--dist",), ("--maxprocesses",)):
        pytest_private.accept_option(parser, *names)


def get_requested_workers(flags: argparse.Namespace) -> object:
    """Return the -n value, limited by --maxprocesses: a number, "auto", or None."""
    requested, maximum = getattr(flags, "numprocesses", None), getattr(flags, "maxprocesses", None)
    auto_count = os.environ.get("PYTEST_XDIST_AUTO_NUM_WORKERS", "").strip()
    if requested in ("auto", "logical"):
        requested = int(auto_count) if auto_count.isdecimal() else "auto"
    if maximum and requested:
        return min(maximum, requested if isinstance(requested, int) else os.cpu_count() or 1)
    return requested if requested and str(requested)[0] != "-" else None


def get_dist_mode(flags: argparse.Namespace) -> str:
    """Return the --dist mode for a distributed sandbox run. Raises pytest.UsageError."""
    requested = "load" if getattr(flags, "distload", False) else getattr(flags, "dist", "no")
    if requested not in ("no", *MODES):
        raise pytest.UsageError(
            f"--dist={requested} is not supported in sandboxes. Use one of {', '.join(MODES)}, or "
            "run xdist itself inside one: pytest-sandbox run -- pytest ..."
        )
    return "load" if requested == "no" else requested


def refuse_gateways(flags: argparse.Namespace) -> None:
    for flag, name in (("--tx", "tx"), ("--looponfail", "looponfail")):
        if getattr(flags, name, None):
            raise pytest.UsageError(
                f"{flag} would start workers outside the sandbox, so a whole run refuses it. Use "
                "-n, or run xdist itself inside one: pytest-sandbox run -- pytest ..."
            )


def get_group(item: pytest.Item) -> str:
    """Return the group name of `item` for --dist=loadgroup, or ""."""
    marks = item.iter_markers("xdist_group")
    names = {
        str(mark.args[0] if mark.args else mark.kwargs.get("name", "default")) for mark in marks
    }
    return "_".join(sorted(names))


def is_worker(config: pytest.Config) -> bool:
    return hasattr(config, "workerinput")


def send_to_controller(config: pytest.Config, key: str, value: object) -> None:
    vars(config)["workeroutput"][key] = value


class WorkerNumbering(NamedTuple):
    """Numbers a run's sandbox workers, starting after xdist's own workers if it has any."""

    total: int
    run_id: str
    first: int = 0
    step: int = 1

    @classmethod
    def from_config(cls, config: pytest.Config, total: int) -> "WorkerNumbering":
        if not (workerinput := getattr(config, "workerinput", None)):
            return cls(total, os.urandom(16).hex())
        digits = "".join(filter(str.isdecimal, workerinput["workerid"]))
        count, number = workerinput["workercount"], int(digits or 0)
        return cls(2 * count, workerinput["testrunuid"], count + number, count)

    def make_workerinput(self, index: int) -> dict[str, Any]:
        number = self.first + index * self.step
        count = max(self.total, number + 1)
        return {"workerid": f"gw{number}", "workercount": count, "testrunuid": self.run_id}


def get_variables(workerinput: dict[str, Any]) -> dict[str, str]:
    names = {"WORKER": "workerid", "WORKER_COUNT": "workercount", "TESTRUNUID": "testrunuid"}
    return {f"PYTEST_XDIST_{name}": str(workerinput[key]) for name, key in names.items()}


class WorkerRole:
    """The plugin that gives a process xdist's `workerinput`.

    There is no controller. So `workerinput` is hidden from a plugin that expects one, and a
    conftest that expects one has its controller hooks called in this process.
    """

    def __init__(
        self,
        config: pytest.Config,
        workerinput: dict[str, Any],
        shared: Collection[str],
        *,
        is_authoritative: bool,
    ) -> None:
        """`is_authoritative` is True if only this process's conftest files can set the status."""
        self._shared = shared
        self._is_authoritative = is_authoritative
        self._input = workerinput
        workerinput["mainargv"] = sys.argv
        self._output: dict[str, Any] = {}
        #: By code object, the conftest of each `pytest_sessionfinish` that is being observed.
        self._finish_hooks: dict[CodeType | None, object] = {}
        #: The conftests whose hook has asked whether this process is a worker.
        self._role_checkers: set[object] = set()
        self._is_acting_as_controller = False
        self._local_controllers = {
            package: plugins
            for package, plugins in split.list_loaded(config).items()
            if package not in shared
            and any(hasattr(plugin, _CONTROLLER_HOOKS[0]) for plugin in plugins)
        }
        attributes = {
            "workerinput": property(lambda _: self._get_if_visible(self._input, sys._getframe(1))),
            "workeroutput": property(
                lambda _: self._get_if_visible(self._output, sys._getframe(1))
            ),
        }
        config.__class__ = type("Config", (type(config),), attributes)
        if not is_loaded(config.option):
            config.pluginmanager.import_plugin(f"{__package__}.xdist_fixtures")

    def _get_if_visible(self, value: dict[str, Any], frame: FrameType) -> dict[str, Any]:
        self._record_role_check()
        # pytest itself would defer its cache and JUnit attributes to a controller.
        is_pytest = _get_frame_package(frame) == "_pytest"
        while _get_frame_package(frame) == "xdist" and frame.f_back:
            frame = frame.f_back  # the caller of the xdist helper
        package = _get_frame_package(frame)
        expects_controller = package in self._local_controllers or (
            package in self._shared and _has_controller_code(package)
        )
        if is_pytest or expects_controller or self._is_acting_as_controller:
            raise AttributeError("'Config' object has no attribute 'workerinput'")
        return value

    @pytest.hookimpl(trylast=True)
    def pytest_configure(self, config: pytest.Config) -> None:
        self._notify_controllers(config, "pytest_configure_node")
        self._local_controllers = {}

    @pytest.hookimpl(wrapper=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None]:
        """Call again, as in a controller, each conftest's hook that was seen to check its role.

        Otherwise a conftest that sets the exit status only in the controller could not fail a run.
        """
        config = session.config
        self._finish_hooks = {
            getattr(hook.function, "__code__", None): hook.plugin
            for hook in config.hook.pytest_sessionfinish.get_hookimpls()
            if self._is_authoritative and split.get_package(hook.plugin).endswith("conftest")
        }
        with self._observe_role_variables():
            result = yield
        conftests, self._finish_hooks = [*self._role_checkers], {}
        self._role_checkers.clear()
        if conftests:
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(self, "_is_acting_as_controller", True)
                for name in get_variables(self._input):
                    patch.delenv(name, raising=False)
                self._local_controllers = {
                    split.get_package(plugin): [plugin] for plugin in conftests
                }
                self._notify_controllers(config, "pytest_testnodedown", error=None)
                finish = split.make_subset_hook(config, "pytest_sessionfinish", conftests)
                finish(session=session, exitstatus=session.exitstatus)
        return result

    def _record_role_check(self) -> None:
        """Record a role check for each conftest whose `pytest_sessionfinish` is running."""
        frame = sys._getframe() if self._finish_hooks else None
        while frame:
            if conftest := self._finish_hooks.get(frame.f_code):
                self._role_checkers.add(conftest)
            frame = frame.f_back

    @contextmanager
    def _observe_role_variables(self) -> Iterator[None]:
        """Patch `os.environ.encodekey` to record reads of PYTEST_XDIST_WORKER as role checks."""
        encode_key = getattr(os.environ, "encodekey", None)

        def observe_lookup(name: str) -> object:
            if name == "PYTEST_XDIST_WORKER":
                self._record_role_check()
            return encode_key and encode_key(name)

        with pytest.MonkeyPatch.context() as patch:
            if encode_key and self._finish_hooks:
                patch.setattr(os.environ, "encodekey", observe_lookup)
            yield

    def _notify_controllers(self, config: pytest.Config, hook_name: str, **kwargs: object) -> None:
        plugins = [plugin for group in self._local_controllers.values() for plugin in group]
        if plugins and is_loaded(config.option):
            node = SimpleNamespace(
                config=config, workerinput=self._input, workeroutput=self._output
            )
            node.gateway = SimpleNamespace(id=self._input["workerid"])
            split.make_subset_hook(config, hook_name, plugins)(node=node, **kwargs)


def _get_frame_package(frame: FrameType) -> str:
    return split.get_top_level_package(frame.f_globals.get("__name__", ""))


@cache
def _has_controller_code(package: str) -> bool:
    """Scan `package`'s modules, since controller hooks are often registered only in one."""
    modules = [
        module for name, module in sys.modules.copy().items() if name.partition(".")[0] == package
    ]
    classes = [
        value for module in modules for value in vars(module).values() if isinstance(value, type)
    ]
    markers = (*_CONTROLLER_HOOKS, *_CONTROLLER_CHECKS)
    return any(name in vars(owner) for owner in (*modules, *classes) for name in markers)


def hide_worker_variable(config: pytest.Config) -> None:
    """Hide PYTEST_XDIST_WORKER from plugins that disable themselves under xdist.

    Call before they are configured, in a worker that does not run in parallel with others.
    """

    def wrap_hook(function: Any) -> Any:
        def call_without_variable(*arguments: Any) -> Any:
            with pytest.MonkeyPatch.context() as patch:
                patch.delenv("PYTEST_XDIST_WORKER", raising=False)
                return function(*arguments)

        return call_without_variable

    for hook in config.hook.pytest_configure.get_hookimpls():
        if known.get_quirks(split.get_package(hook.plugin)).is_disabled_by_xdist:
            pytest_private.wrap_hook(hook, wrap_hook)


def refuse_custom_scheduler(config: pytest.Config) -> None:
    for package, plugins in split.list_loaded(config).items():
        if package.endswith("conftest") and hasattr(plugins[0], "pytest_xdist_make_scheduler"):
            raise pytest.UsageError(
                f"{package}.py has its own pytest_xdist_make_scheduler, which a whole run cannot "
                "follow. Use xdist_group with --dist=loadgroup, or run xdist itself inside a "
                "sandbox: pytest-sandbox run -- pytest ..."
            )


def find_controller_conftests(config: pytest.Config) -> list[Any]:
    """Return the conftest files that may end a session differently in a controller."""
    sources = []
    for package, (plugin, *_) in split.list_loaded(config).items():
        hooks = ("pytest_sessionfinish", "pytest_terminal_summary", "pytest_unconfigure")
        if package.endswith("conftest") and any(hasattr(plugin, hook) for hook in hooks):
            path = Path(getattr(plugin, "__file__", ""))
            if path.is_file() and re.search(_ROLE_CHECK, path.read_bytes()):
                sources.append(plugin)
    return sources
