"""A whole run: the primary worker collects, and the host imports no project code."""

import argparse
import gc
import platform
import sys
from collections.abc import Generator
from functools import partial
from typing import Any

import pytest

from pytest_sandbox.compat import plugins, pytest_private, split, xdist
from pytest_sandbox.compat.html_report import HtmlSettings
from pytest_sandbox.errors import InvalidValueError, NoProviderError, SandboxError
from pytest_sandbox.protocol.to_host import InternalFailure
from pytest_sandbox.routing import values
from pytest_sandbox.runner.controller import WorkerSession
from pytest_sandbox.runner.model import SandboxKey
from pytest_sandbox.runner.modes import debugging, host_plugins
from pytest_sandbox.runner.modes.base import Run
from pytest_sandbox.runner.modes.durations import select_durations
from pytest_sandbox.runner.modes.remote_collection import RemoteCollection
from pytest_sandbox.runner.sandboxes.manager import SandboxManager
from pytest_sandbox.text import format_count


class WholeRun(Run):
    """Takes over pytest's collection and its test loop."""

    def __init__(
        self, config: pytest.Config, flags: argparse.Namespace, sandboxes: SandboxManager
    ) -> None:
        # Only the host sees every failure that --stepwise must stop at.
        is_stepwise = any(
            value for name, value in vars(flags).items() if name.startswith("stepwise")
        )
        is_serial = is_stepwise or getattr(flags, "usepdb", False) or getattr(flags, "trace", False)
        requested = sandboxes.settings.defaults.get("workers") or values.parse_workers(
            xdist.get_requested_workers(flags) or 1
        )
        self._worker_count = 1 if is_serial or flags.collectonly else requested
        xdist.refuse_gateways(flags)
        super().__init__(
            config,
            flags,
            sandboxes,
            is_whole_run=True,
            workers=self._worker_count,
            run_ahead=not is_stepwise,
        )
        self.refuse_options(flags, is_whole_run=True)
        self.workers.is_default_key = self._is_default_key
        self._runs_tests = not (self.is_plan or flags.collectonly)
        self._primary: WorkerSession | None = None
        self._failure: SandboxError | KeyboardInterrupt | None = None
        self._collection = RemoteCollection(self)

    def start(self) -> None:
        """Start the primary and secondary workers, so that they collect concurrently."""
        routes = self.get_routes({}, "this run")
        primary_route = self.sandboxes.build_primary_route(routes, may_pay=self._runs_tests)

        def count_workers(sandbox_key: SandboxKey) -> int:
            """Estimate it from the arguments. The scheduler decides again after collection."""
            from pytest_sandbox.runner.scheduler.load import choose_worker_count

            arguments = self.config.known_args_namespace.file_or_dir or ()
            durations = select_durations(self.config, self.durations, arguments)
            return choose_worker_count(self._worker_count, durations, sandbox_key.traits)

        routes_by_key = {}
        for route in routes if self.is_parallel and self._runs_tests else ():
            try:
                routes_by_key[self.sandboxes.resolve_key(route)] = route
            except NoProviderError:
                continue
        try:
            primary_key = self.sandboxes.resolve_key(primary_route)
            for sandbox_key, route in routes_by_key.items():
                for _ in range(count_workers(sandbox_key) if sandbox_key != primary_key else 0):
                    self.scheduler.launch_slot(sandbox_key, route)
            self._primary = self.controller.start_primary(
                primary_route,
                lambda key: (
                    count_workers(key) if key == primary_key and key in routes_by_key else None
                ),
            )
        except InvalidValueError:
            raise
        # this early, pytest would show a traceback
        except (SandboxError, KeyboardInterrupt) as error:
            self._failure = error

    def _is_default_key(self, sandbox_key: SandboxKey) -> bool:
        try:
            return sandbox_key == self.sandboxes.resolve_key(self.get_routes({}, "this run")[0])
        except NoProviderError:
            return False

    @pytest.hookimpl(tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> int | None:
        """Return None, or an exit status if the primary worker's session failed to start."""
        plugins.replace_options(
            config.option, xdist.DISABLED_OPTIONS | self.workers.jobs.shared_options
        )
        if isinstance(self._failure, KeyboardInterrupt):
            return pytest.ExitCode.INTERRUPTED
        if not self._primary:
            return None
        primary = self._primary.node
        try:
            import pdb  # noqa: F401 (pytest is about to import it, and now is when we are idle)

            self.controller.run_until(lambda: primary.header or primary.is_closed)
        except KeyboardInterrupt:
            return pytest.ExitCode.INTERRUPTED
        if primary.header:
            split.disable_plugins(config, primary.header.sides, "sandbox")
            return None
        if primary.failure or not primary.done:
            print(
                f"ERROR: {primary.failure or 'pytest did not start in the sandbox'}",
                file=sys.stderr,
            )
            return pytest.ExitCode.INTERRUPTED
        errors = (
            f"INTERNALERROR> {event.text}\n"
            for event in primary.collection_events
            if type(event) is InternalFailure
        )
        print(*errors, *self.summaries.tracebacks, end="", file=sys.stderr)
        print(*(f"{line}\n" for line in self.format_denials()), sep="", end="", file=sys.stderr)
        return primary.done.status

    @pytest.hookimpl(trylast=True)
    def pytest_configure(self, config: pytest.Config) -> None:
        pytest_private.keep_saved_ids(config)
        if self._primary and (header := self._primary.node.header):
            config.pluginmanager.register(HtmlSettings(config, header.html))

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_sessionstart(self) -> Generator[None]:
        """Show the sandbox's Python version in the header, instead of the host's."""
        with pytest.MonkeyPatch.context() as patch:
            if self._primary and (header := self._primary.node.header):
                patch.setattr(platform, "python_version", lambda: header.python)
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_report_header(self) -> Generator[None, Any, Any]:
        results = yield
        if not (self._primary and (header := self._primary.node.header)):
            return results
        record = self._primary.record
        sandbox_line = f"sandbox: {record.provider} ({record.mechanism}), "
        sandbox_line += (
            f"allowed: {', '.join(record.permissions)}" if record.permissions else "default policy"
        )
        requested = {name for route in self.get_routes({}, "this run") for name, _ in route.chain}
        if record.provider not in requested:
            sandbox_line += ", used only for collection"
        cache = [
            line for line in pytest_private.flatten_lines(results) if line.startswith("cachedir: ")
        ]
        sides = (
            split.describe_sides(self.get_host_sides() | header.sides)
            if self.config.option.verbose > 0
            else ()
        )
        return [[*cache, *header.lines, sandbox_line, *sides]]

    @pytest.hookimpl(wrapper=True)
    def pytest_report_collectionfinish(self) -> Generator[None, Any, Any]:
        yield
        return [[*self._collection.lines, *debugging.get_warnings(self.scheduler.tests)]]

    def pytest_warning_recorded(self, warning_message: Any, when: str) -> None:
        if when == "config":
            self._collection.host_warnings.add(str(warning_message.message))

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(self, report: pytest.TestReport) -> Any:
        """Return the status that a conftest in the sandbox computed for `report`."""
        return vars(report).get("sandbox_status")

    def pytest_collection(self, session: pytest.Session) -> bool:
        session.items = []
        self._reporters = self.attach_reporters(session)
        if self._primary and (header := self._primary.node.header):
            host_plugins.reject_host_only_plugins(self.config, header.idle)
        try:
            if self._primary:
                self._collection.receive_collection(session, self._primary.node, self._reporters)
            elif isinstance(self._failure, SandboxError):
                self._collection.reject_all(session, self._failure)
        except KeyboardInterrupt:
            self.controller.stop(interrupted=True)
            raise
        finally:
            session.testscollected = len(session.items)
            self.config.hook.pytest_collection_finish(session=session)
        return True

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        with self.wrap_test_loop(session):
            if session.testsfailed and not self.config.option.continue_on_collection_errors:
                errors = format_count(session.testsfailed, "error")
                raise session.Interrupted(f"{errors} during collection")
            if self.is_plan:
                self.show_plan([])
            if not self._runs_tests:
                return True
            self._reporters.begin_loop()
            reporter = self.config.pluginmanager.get_plugin("terminalreporter")
            if reporter and self.is_parallel:
                # results are unordered, so do not group them by file
                reporter.showfspath = False
            for test in self.scheduler.tests:
                if self.is_parallel:
                    self.scheduler.awaited_test = test
                    self.controller.run_until(lambda: self.results.complete)
                    test = self.results.complete.popleft()
                self._reporters.run_test_protocol(
                    test.display_id, partial(self.replay_test, session, test)
                )
                self.replay_between_tests(session)
                if session.shouldfail:
                    raise session.Failed(session.shouldfail)
                if session.shouldstop:
                    raise session.Interrupted(session.shouldstop)
        return True

    def pytest_unconfigure(self) -> None:
        if self.config.invocation_params.plugins is None:
            gc.freeze()  # the process is about to end, and no test has left garbage in it
