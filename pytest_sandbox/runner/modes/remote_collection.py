"""Converts the primary worker's collection into routed tests and placeholder items on the host."""

import pytest

from pytest_sandbox.compat import debuggers, pytest_private
from pytest_sandbox.compat.remote_item import RemoteItem, RemoteTree
from pytest_sandbox.errors import SandboxError
from pytest_sandbox.protocol.to_host import Selection
from pytest_sandbox.routing.grants import find_missing_grants
from pytest_sandbox.runner.model import Test
from pytest_sandbox.runner.modes.base import Run
from pytest_sandbox.runner.modes.config import convert_usage_errors
from pytest_sandbox.runner.modes.host_plugins import HostReporters
from pytest_sandbox.runner.node.worker import WorkerNode
from pytest_sandbox.runner.results.events import CollectorReport, Warned
from pytest_sandbox.runner.results.replay import Replay


class RemoteCollection:
    """The collection phase of a whole run, on the host."""

    def __init__(self, run: Run) -> None:
        #: The collection summary lines from the primary worker's plugins.
        self.lines: list[str] = []
        #: The host's warnings. The primary worker loads the same plugins, and so repeats them.
        self.host_warnings: set[str] = set()
        self._run = run

    def reject_all(self, session: pytest.Session, error: SandboxError) -> None:
        """Report one placeholder test as not run, because no sandbox could collect."""
        test = Test(0, "(every test)", "", "", self._run.get_routes({}, "this run")[0])
        self._run.scheduler.reject_test(test, error)
        self._run.schedule_tests(session, [test])
        session.items = [RemoteItem.from_nodeid(session, test.nodeid)]

    def receive_collection(
        self, session: pytest.Session, primary: WorkerNode, reporters: HostReporters
    ) -> None:
        run, hook = self._run, self._run.config.hook
        run.controller.run_until(lambda: primary.collection or primary.is_closed)
        selection, events = (
            primary.collection and primary.collection.selection,
            primary.collection_events,
        )
        tests = (
            self._route_tests(primary.collection.items, selection)
            if primary.collection and selection
            else []
        )
        is_listing = run.config.option.collectonly
        run.schedule_tests(session, [] if is_listing else tests)
        has_errors = any(type(event) is CollectorReport and event.report.failed for event in events)
        if tests and not (has_errors or run.is_plan or is_listing or debuggers.is_attached()):
            run.scheduler.awaited_test = tests[0]
            # start the first test while the host replays the collection
            run.controller.run_pending()
        replay, host_warnings = Replay(session, hook, None), set(self.host_warnings)
        tree = RemoteTree(session, selection.outline if selection else ())
        #: In a matrix run, each collected id's display ids, one per provider.
        copies: dict[str, dict[str, None]] = {}
        for test in tests if run.is_matrix else ():
            copies.setdefault(test.nodeid, {})[test.display_id] = None
        for event in events:
            if isinstance(event, CollectorReport):
                id_pairs = (
                    (nodeid, display_id)
                    for nodeid in event.tests
                    for display_id in copies.get(nodeid, (nodeid,))
                )
                event.report.result = [tree.get_item(*pair) for pair in id_pairs]
                if event.report.failed:
                    reporters.show_failure(tree.get_item(event.report.nodeid), event.report)
                hook.pytest_collectreport(report=event.report)
            elif not isinstance(event, Warned) or str(event.warning.message) not in host_warnings:
                replay.replay_event(event)
        if not selection:
            reason = primary.failure or "pytest ended in the sandbox before it had collected"
            hook.pytest_collectreport(report=pytest.CollectReport("", "failed", reason, []))
            return
        self.lines = selection.lines
        pytest_private.adopt_stepwise_state(run.config, selection.stepwise)
        if deselected := [
            RemoteItem.from_nodeid(session, nodeid) for nodeid in selection.deselected
        ]:
            hook.pytest_deselected(items=deselected)
        if not selection.is_complete:
            raise session.Failed(session.shouldfail or "collection was stopped")
        session.items = [tree.get_item(test.nodeid, test.display_id) for test in tests]

    def _route_tests(self, items: list[tuple[str, str, str]], selection: Selection) -> list[Test]:
        run, tests = self._run, []
        markers, skipped = dict(selection.markers), set(selection.skipped)
        groups = dict(selection.groups)
        unmarked = run.get_routes({}, "this run")
        with convert_usage_errors():
            for index, (nodeid, file, indices) in enumerate(items):
                marker = markers.get(index)
                routes = run.get_routes(marker, nodeid) if marker else unmarked
                if marker and run.settings.is_for_another_run(routes[0].requirements):
                    selection.deselected.append(nodeid)
                    continue
                if marker and index in skipped:  # any worker can skip it
                    marker, routes = None, unmarked[: len(routes)]
                tests += (copies := run.create_tests(index, nodeid, file, indices, routes))
                for test in copies if index in groups else ():
                    test.group = groups[index]
                if marker and (refusal := self._check_grants(marker, nodeid)):
                    for test in copies:
                        run.scheduler.reject_test(test, refusal)
        return tests

    def _check_grants(self, marker: dict[str, object], nodeid: str) -> SandboxError | None:
        settings = self._run.settings
        arguments = settings.parse_marker(marker, nodeid)
        missing = find_missing_grants(
            arguments, settings.defaults, settings.grants, settings.rootdir
        )
        if not missing:
            return None
        grants = ", ".join(missing)
        return SandboxError(
            f"its marker asks for {grants}, and in a whole run a marker cannot open the host on "
            f"its own. To allow it, add this line to pytest's configuration:\n"
            f"    sandbox_allow = {missing!r}    (in an ini file: sandbox_allow = {grants})\n"
            f"or pass --sandbox-allow={','.join(missing)}"
        )
