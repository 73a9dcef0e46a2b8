"""A run of marked tests: the host collects everything, and runs the unmarked tests itself."""

from collections.abc import Generator
from dataclasses import asdict
from typing import Any

import pytest

from pytest_sandbox import options
from pytest_sandbox.compat import plugins, pytest_private, split, xdist
from pytest_sandbox.errors import InvalidValueError, SandboxError
from pytest_sandbox.routing import markers
from pytest_sandbox.routing.settings import HOST
from pytest_sandbox.runner.model import Test
from pytest_sandbox.runner.modes import debugging, host_plugins
from pytest_sandbox.runner.modes.base import Run
from pytest_sandbox.runner.modes.config import (
    convert_usage_errors,
    get_xdist_shared_path,
    make_manager,
)
from pytest_sandbox.text import format_count

_HOST_FAILURE_NOTE = (
    "--sandbox-bisect does not replay tests that ran on the host: add --sandbox-provider=auto"
)


class MarkedRun(Run):
    """Replaces pytest's runtest protocol for each marked test."""

    def __init__(self, config: pytest.Config) -> None:
        sandboxes = make_manager(config, config.option)
        self._under_xdist = xdist.is_worker(config)
        # Another plugin's loop may run the tests in any order, or only some of them.
        in_order = not plugins.find_other_test_loops(config)
        runs_ahead = in_order and not self._under_xdist and not config.getoption("stepwise", False)
        debugging = config.getoption("usepdb", False) or config.getoption("trace", False)
        requested = sandboxes.settings.defaults.get("workers", 1)
        workers = requested if runs_ahead and not debugging else 1
        super().__init__(
            config,
            config.option,
            sandboxes,
            is_whole_run=False,
            workers=workers,
            run_ahead=runs_ahead,
        )
        if link_path := get_xdist_shared_path(config, "sandbox-temp"):
            sandboxes.shared_temp.join_processes(link_path)
        if self.is_matrix and xdist.get_requested_workers(config.option):
            raise InvalidValueError(
                "xdist cannot run one test on several providers. Drop -n, and use "
                "--sandbox-workers, or drop --sandbox-marked-only."
            )
        if self.is_plan:
            plugins.replace_options(config.option, xdist.DISABLED_OPTIONS)
        self._tests: dict[pytest.Item, list[Test]] = {}
        self._items: dict[Test, pytest.Item] = {}
        self._replayed: set[pytest.Item] = set()
        self._for_host: set[pytest.Item] = set()

    @classmethod
    def get_or_register(cls, config: pytest.Config) -> Any:
        if not (run := config.pluginmanager.get_plugin(options.RUNNER)):
            with convert_usage_errors():
                run = cls(config)
            config.pluginmanager.register(run, options.RUNNER)
        return run

    def route_items(self, session: pytest.Session, marked: list[pytest.Item]) -> None:
        """Create routed tests for the `marked` items."""
        # Re-register, so that these hooks precede those of plugins that conftests added.
        manager = self.config.pluginmanager
        manager.register(manager.unregister(self), options.RUNNER)
        indices = {item: index for index, item in enumerate(session.items)}
        if others := {item: None for item in marked if not self._route_item(item, indices[item])}:
            self.config.hook.pytest_deselected(items=list(others))
            session.items[:] = (item for item in session.items if item not in others)
        if self._tests:
            _ = self.workers.jobs.plugin_names  # raises for plugins that cannot be sent
            self.refuse_options(self.config.option, is_whole_run=False)
            plugins.on_partial_run(self.config)
            self.attach_reporters(session)
            host_plugins.skip_protocol_wrappers(self.config, self.get_host_sides(), self._tests)
        if self.config.option.collectonly:
            return
        self.schedule_tests(session, list(self._items))
        first = next((test for test in self._items if test.sandbox_key), None)
        is_awaited = not (
            self.is_plan or self._under_xdist or self.is_parallel or session.testsfailed
        )
        if first and first.sandbox_key and first.sandbox_key.traits.is_local and is_awaited:
            self.scheduler.launch_slot(first.sandbox_key, first.route)
            self.controller.run_pending()  # it collects while the host runs its own tests

    def _route_item(self, item: pytest.Item, index: int) -> bool:
        """Create the tests for `item`. Return False if it is pinned to another run's provider."""
        problem = None
        try:
            routes = self.get_routes(markers.get_arguments(item) or {}, item.nodeid)
        except (InvalidValueError, pytest.UsageError) as error:
            if not self._under_xdist:  # which would show a usage error as a crashed worker
                raise pytest.UsageError(str(error)) from None
            routes, problem = self.get_routes({}, item.nodeid), SandboxError(str(error))
        if self.settings.is_for_another_run(routes[0].requirements):
            return False
        if not problem and [name for route in routes for name, _ in route.chain] == [HOST]:
            self._for_host.add(item)
        elif problem or not markers.is_skipped(item):  # the host can skip it
            indices = markers.format_parameter_indices(item)
            self._tests[item] = self.create_tests(
                index, item.nodeid, str(item.path), indices, routes
            )
            for test in self._tests[item]:
                self._items[test], test.group = item, xdist.get_group(item)
                if problem:
                    self.scheduler.reject_test(test, problem)
        return True

    def refuse_unless_for_host(self, item: pytest.Item) -> None:
        __tracebackhide__ = True
        if (
            item not in self._for_host
            and (markers.get_arguments(item) or {}).get("provider") != HOST
        ):
            pytest.fail(
                "this test has the sandbox marker, but was about to run on the host. Add the "
                "marker no later than pytest_collection_modifyitems, and let plugins run tests "
                "through pytest_runtest_protocol.",
                pytrace=False,
            )

    def get_hook_relay(self, test: Test | None) -> Any:
        return self._items[test].ihook if test in self._items else self.config.hook

    def pytest_report_collectionfinish(self) -> list[str]:
        verbosity = self.config.option.verbose if self._tests else -1
        return [
            *[f"sandbox: {format_count(len(self._tests), 'marked test')}"] * (verbosity >= 0),
            *(split.describe_sides(self.get_host_sides()) if verbosity > 0 else ()),
            *debugging.get_warnings(self._items),
        ]

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        """Wrap the test loop innermost, so that coverage data arrives before pytest-cov reports."""
        session.testscollected += len(self._items) - len(self._tests)
        if self.is_plan:
            self.show_plan([item.nodeid for item in session.items if item not in self._tests])
            session.items = []
        try:
            with self.wrap_test_loop(session):
                result = yield
                for test in self.scheduler.tests:
                    if test not in self._items and not self._under_xdist:  # a worker has added it
                        self.replay_test(session, test)
                return result
        finally:
            if self._under_xdist:
                self.bisect_failures()
                records = [asdict(record) for record in self.run_summary.sandboxes]
                xdist.send_to_controller(self.config, options.RUNNER, records)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> Any:
        if not (tests := self._tests.get(item)):
            return None
        session = item.session
        for test in tests:
            if item in self._replayed:  # another plugin's loop repeats it
                self.scheduler.rerun_test(test)
            self.replay_test(session, test)
        self._replayed.add(item)
        # Tear down host fixtures as if this test had run on the host.
        stopping = session.shouldfail or session.shouldstop
        if report := pytest_private.tear_down_for(item, None if stopping else nextitem):
            item.ihook.pytest_runtest_logreport(report=report)
        if not self.is_parallel:
            self.controller.await_closing()  # the next test may read what was written back
        elif nextitem and nextitem not in self._tests:
            self.controller.await_threads()  # a host test may patch what they use, such as socket
        self.replay_between_tests(session, tests[0] if self._under_xdist else None)
        return True

    @pytest.hookimpl(specname="pytest_runtest_protocol", wrapper=True)
    def pytest_end_under_xdist(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> Generator[None, object, object]:
        """Attach remaining events to the last test, since xdist rejects another test's reports."""
        result = yield
        if nextitem is None and self._under_xdist and self._items:
            placeholder = Test(-1, item.nodeid, "", "", next(iter(self._items)).route)
            for test in [
                candidate for candidate in self.scheduler.tests if candidate not in self._items
            ]:
                test.display_id = item.nodeid
                self.replay_test(item.session, test)
            self.controller.stop(interrupted=False)
            self._items[placeholder] = item
            self.replay_between_tests(item.session, placeholder)
        return result

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        is_host_failure = report.failed and not hasattr(report, "sandbox_provider")
        is_skipped_by_bisect = is_host_failure and self.settings.defaults.get("bisect")
        if is_skipped_by_bisect and _HOST_FAILURE_NOTE not in self.run_summary.notes:
            self.run_summary.notes.append(_HOST_FAILURE_NOTE)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        if item in self._tests:
            self.refuse_unless_for_host(item)
