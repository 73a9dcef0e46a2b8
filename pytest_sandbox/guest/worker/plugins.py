"""The worker's part in deciding whether each plugin runs on the host or in the sandbox."""

import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import pytest

from pytest_sandbox.compat import html_report, known, plugins, pytest_private, split, xdist
from pytest_sandbox.guest.channel import copy_to_private_fd
from pytest_sandbox.guest.worker.renames import allow_renaming_between
from pytest_sandbox.protocol.to_guest import Job

# Bound now, because tests patch these while a report is being made.
_dup2 = os.dup2


class WorkerPlugins:
    """A plugin that disables in the worker whatever the host's plugin instances already do."""

    def __init__(self, config: pytest.Config, job: Job, workerinput: dict[str, Any] | None) -> None:
        """Call before the plugins are configured. `workerinput` is the job's, as they see it."""
        self._workerinput = workerinput
        self._config = config
        self._job = job
        self._plan = plan = job.plugins
        self._shared = set(plan.on_host)
        self.sides = self._compute_sides()
        switches = known.get_worker_options(
            [name for name in self.sides if self.sides[name] == "sandbox"]
        )
        self._switched_off = {name for name in switches if getattr(config.option, name, None)}
        plugins.replace_options(config.option, switches)
        #: (package, stream, text) printed by each shared plugin during pytest_configure.
        self._buffered: list[tuple[str, Any, str]] = []
        for hook in _list_plain_hooks(config, "pytest_configure") if job.role == "primary" else ():
            if (package := split.get_package(hook.plugin)) in self._shared:
                pytest_private.wrap_hook(hook, partial(self._buffer_output, package))
        if plan.is_parallel and not job.host_has_conftests:
            xdist.refuse_custom_scheduler(config)
        if workerinput:
            is_authoritative = not job.host_has_conftests
            role = xdist.WorkerRole(
                config, workerinput, self._shared, is_authoritative=is_authoritative
            )
            config.pluginmanager.register(role)
            if not plan.is_parallel:
                xdist.hide_worker_variable(config)

    def set_workerinput(self, workerinput: dict[str, Any]) -> None:
        """Give a forked worker its own id."""
        for current in filter(None, (self._workerinput, self._plan.workerinput)):
            current.update(workerinput)

    def _compute_sides(self) -> dict[str, known.Side]:
        plan = self._plan
        return split.assign_sides(
            self._config, self._shared, plan.configured, is_distributed=plan.is_distributed
        )

    @pytest.hookimpl(trylast=True)
    def pytest_configure(self, config: pytest.Config) -> None:
        """Recompute the sides, now that each plugin has registered its objects for this run."""
        self.sides = self._compute_sides()
        split.disable_plugins(config, self.sides, "host")
        # Nest only where xdist would, since Unix socket paths have a short length limit.
        if self._plan.is_parallel and (worker := self._plan.workerinput):
            pytest_private.use_nested_base_temp(config, lambda: f"popen-{worker['workerid']}")
            if self._job.basetemps and (basetemp := config.getoption("basetemp", None)):
                allow_renaming_between(os.environ.get("TMPDIR", "/tmp"), os.path.dirname(basetemp))
        for package, stream, text in self._buffered:
            if self.sides.get(package) == "sandbox":  # the host configures the others too
                stream.write(text)

    def _buffer_output(self, package: str, function: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap `function` to buffer its output.

        Patches `write` instead of replacing the streams, since a plugin may keep one or call
        `isatty`.
        """

        def buffer_write(stream: Any, text: str) -> int:
            self._buffered.append((package, stream, text))
            return len(text)

        def call_buffered(*arguments: Any) -> Any:
            with pytest.MonkeyPatch.context() as patch:
                for stream in (sys.stdout, sys.stderr):
                    patch.setitem(vars(stream), "write", partial(buffer_write, stream))
                return function(*arguments)

        return call_buffered

    @property
    def idle(self) -> list[str]:
        return [
            package
            for package in split.list_loaded(self._config)
            if package in self._shared - self.sides.keys()
        ]

    @property
    def needs_outline(self) -> bool:
        return self._plan.needs_outline or "host" in self.sides.values()

    def is_worker_only(self, plugin: object) -> bool:
        package = split.get_package(plugin)
        is_local = package not in self._shared or self.sides.get(package) == "sandbox"
        return is_local and not self._job.host_has_conftests

    def get_summary_name(self, plugin: object) -> str:
        """Return the name of `plugin` for `Summary.sections`."""
        if (package := split.get_package(plugin)) not in self._shared:
            return "conftest.py"
        return (
            "" if known.get_quirks(package).side == self.sides.get(package) == "both" else package
        )

    def make_status_predicate(self) -> Callable[[pytest.TestReport], bool] | None:
        """Return a predicate for reports whose status a worker-only plugin sets, or None."""
        config, name = self._config, "pytest_report_teststatus"
        local = [
            plugin
            for plugin in pytest_private.list_implementers(config, name, False)
            if self.is_worker_only(plugin)
        ]
        local = [plugin for plugin in local if split.get_package(plugin) != "pytest_sandbox"]
        hook = split.make_subset_hook(config, name, local)
        if any(impl.wrapper or impl.hookwrapper for impl in hook.get_hookimpls()):
            return lambda report: True
        return (lambda report: hook(report=report, config=config) is not None) if local else None

    def suppress_duplicate_output(self) -> None:
        """Silence the report hooks of plugins whose host instance prints the same output."""
        hooks = (
            impl for name in split.REPORT_HOOKS for impl in _list_plain_hooks(self._config, name)
        )
        internal = ("_pytest", "pytest_sandbox")
        others = (impl for impl in hooks if split.get_package(impl.plugin) not in internal)
        if duplicates := [impl for impl in others if not self.is_worker_only(impl.plugin)]:
            silencer = _Silencer()
            for hook in duplicates:
                pytest_private.wrap_hook(hook, silencer.wrap_function)

    def list_notes(self) -> list[str]:
        """Return a summary note for each project hook that a whole run never called."""
        config, notes = self._config, []
        for hook, owner in sorted(set(split.iter_extension_hooks(config, self._shared))):
            is_switched_off = not self._switched_off.isdisjoint(
                known.get_quirks(owner).worker_options
            )
            is_for_host = self.sides.get(owner) == "host" or is_switched_off
            is_called = hook in html_report.FORWARDED_HOOKS or "_runtest_" in hook
            if is_for_host and not is_called:
                notes.append(f"the project's {hook} was not called: {owner} ran on the host")
        for conftest in (
            xdist.find_controller_conftests(config) if self._plan.is_distributed else ()
        ):
            file = os.path.relpath(conftest.__file__, config.rootpath)
            notes.append(f"{file} expects xdist's controller, but no copy of it saw the whole run")
        return notes


def _list_plain_hooks(config: pytest.Config, name: str) -> list[Any]:
    hooks = getattr(config.hook, name).get_hookimpls()
    return [impl for impl in hooks if not (impl.wrapper or impl.hookwrapper)]


class _Silencer:
    """Redirects descriptors 1 and 2 to /dev/null while a wrapped function runs."""

    def __init__(self) -> None:
        with open(os.devnull, "wb") as null:
            self._null = copy_to_private_fd(null.fileno())
        self._backups = {fd: copy_to_private_fd(fd) for fd in (1, 2)}
        self._streams = (sys.stdout, sys.stderr)

    def wrap_function(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def call_silenced(*arguments: Any) -> Any:
            self._flush_streams()
            try:
                for fd, backup in self._backups.items():
                    _dup2(fd, backup, inheritable=False)
                    _dup2(self._null, fd)
            except OSError:  # a test has closed it
                pass
            try:
                return function(*arguments)
            finally:
                self._flush_streams()
                for fd, backup in self._backups.items():
                    _dup2(backup, fd)

        return call_silenced

    def _flush_streams(self) -> None:
        for stream in self._streams:
            if not stream.closed:
                stream.flush()
