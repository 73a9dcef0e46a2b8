"""Tracks one sandbox's denials, attributes them to tests, and applies their effect on outcomes."""

import math
import posixpath
import re
from collections.abc import Collection, Iterable
from dataclasses import replace

import pytest

from pytest_sandbox.protocol.to_host import EnvironmentExposure, Lookup
from pytest_sandbox.reporting.advice import Syntax
from pytest_sandbox.reporting.denials import Denial, Effect, format_table, merge_denials
from pytest_sandbox.reporting.run_summary import iter_permissions
from pytest_sandbox.routing import subjects
from pytest_sandbox.routing.policy import Policy
from pytest_sandbox.routing.settings import SandboxRequirements
from pytest_sandbox.runner.denials.display import has_display_error
from pytest_sandbox.runner.denials.host import HostResource, HostView
from pytest_sandbox.runner.model import Test
from pytest_sandbox.runner.sandboxes.manager import StartedSandbox
from pytest_sandbox.text import escape_unprintable

TITLE = "sandbox policy"
#: Libraries seldom try these without needing them.
_LIKELY_CAUSES = ("network", "write")
_RESOLVED = ("allowed", "hidden")
#: A denial with one of these nouns fails the run if the project's own code names its subject.
_REQUESTED_BY_NAME = ("variable", "file", "folder", "socket")
#: What git, shells, readline and curses read at every start.
_PREFERENCE_FILES = re.compile(
    r"~/\.(config/git(/|$)|gitconfig|inputrc|editrc|terminfo|(bash_|z)?profile|(ba|z)shrc|zshenv)"
)
#: A program's own settings, which it reads at every start, such as `.curlrc` or `.npmrc`.
_STARTUP_FILES = re.compile(r"(^~/\.config/|(^|/)\.(?!env))[\w-]+rc$")
#: Libraries for audio, keyrings and windows connect to these when they are imported.
_DESKTOP_SOCKETS = re.compile(r"(/var)?/run/(dbus/|user/\d+/(?!docker|podman))")


class _DenialEvent:
    """One occurrence of a denial. `scope` has the same meaning as `Lookup.scope`."""

    def __init__(
        self, resource: HostResource, location: str, scope: str | None, *, by_project: bool
    ) -> None:
        self.resource, self.location, self.scope = resource, location, scope
        self.by_project = by_project
        #: False if it was only a library probing for an optional resource.
        self.is_significant = by_project or resource.is_in_project or _is_service(resource)
        is_probe = resource.kind == "read" and not self.is_significant
        #: True if a program read a user preference file unrequested, which cannot explain a skip.
        self.is_preference = is_probe and bool(_PREFERENCE_FILES.match(resource.name))
        #: True for preference files and a library's probes for directories, which are reported only
        #: if they had an effect.
        self.is_suppressed = self.is_preference or (is_probe and resource.noun == "folder")
        #: The program that made the lookup, or "" for pytest's process.
        self.command = ""
        self.in_collection = False
        self.effect: Effect = "listed"
        self.tests: list[str] = []

    def may_affect(self, nodeid: str) -> bool:
        """Return True if `nodeid` is inside the scope in which the denial occurred."""
        return self.scope is not None and contains_node(self.scope, nodeid)


class DenialTracker:
    """Records one sandbox's denials. `defaults` holds the requirements of an unmarked test."""

    def __init__(
        self, host: HostView, started: StartedSandbox, defaults: SandboxRequirements, syntax: Syntax
    ) -> None:
        self._host, self._sandbox_key = host, started.sandbox_key
        self._defaults, self._syntax, self._refusals = defaults, syntax, started.refusals
        self._are_refusals_ordered = getattr(started.sandbox, "orders_refusals", False)
        self._permissions = self._list_permissions(started.sandbox_key.policy)
        self._events: list[_DenialEvent] = []
        #: The running test's events, and the events that may affect later tests.
        self._test_events: list[_DenialEvent] = []
        self._scoped_events: list[_DenialEvent] = []
        #: The processes whose lookups the worker cannot report, each with the reason.
        self.observation_gaps: list[str] = []
        #: The resources already attributed through a test's lookups. The provider may report them
        #: again.
        self._attributed: set[HostResource] = set()
        self._probes: dict[HostResource, _DenialEvent] = {}
        self._is_collecting = True
        self._has_collected = False
        #: The last report that did not pass, and its test.
        self._last_problem: tuple[pytest.TestReport, Test] | None = None

    def add_lookups(self, lookups: Iterable[Lookup]) -> None:
        for lookup in lookups if self._sandbox_key.traits.confines else ():
            if lookup.kind == "unobserved" and lookup.subject not in self.observation_gaps:
                self.observation_gaps.append(lookup.subject)
            for resource in self._host.find_resources(
                lookup, {host for _, host, _ in [*self._refusals]}
            ):
                if lookup.is_found and not self._is_covered(self._permissions, resource):
                    continue
                self._record_event(self._create_event(lookup, resource), is_found=lookup.is_found)

    def add_exposures(self, exposures: Iterable[EnvironmentExposure]) -> None:
        for exposure in exposures if self._sandbox_key.traits.confines else ():
            self.add_lookups(self._host.inference.infer_lookups(exposure))

    def begin_collection(self) -> None:
        self._is_collecting = True

    def end_collection(self) -> None:
        self._has_collected = True
        self._process_refusals(math.inf, "")
        self._is_collecting = False

    def process_collect_report(self, report: pytest.CollectReport) -> None:
        """Attribute denials to a collector. A skip stays a skip: an error would abort the run."""
        self._add_display_denials(report, self._defaults.hide, report.nodeid)
        causes = [event for event in self._scoped_events if event.may_affect(report.nodeid)]
        for event in causes:
            if report.skipped and _is_skip_cause(event, report):
                event.effect = "skipped"
        if report.failed:
            self._explain_failure(report, causes)

    def process_report(self, report: pytest.TestReport, test: Test) -> bool:
        """Add the preceding denials to a failed report. Return True if a skip became a failure."""
        if self._refusals and (report.when == "teardown" or not report.passed):
            self._process_refusals(math.inf if self._are_refusals_ordered else report.stop, None)
        self._add_display_denials(report, test.route.requirements.hide, None)
        events, hide = self._test_events, test.route.requirements.hide
        if report.when == "teardown" and events:
            self._test_events = []
        for event in events:
            event.tests = event.tests or [test.nodeid]
            if event.location:
                self._attributed.add(event.resource)
            if (
                event.scope is None
                and event.effect != "allowed"
                and self._is_covered(hide, event.resource)
            ):
                event.effect = "hidden"
        if report.passed:
            return False
        self._last_problem = report, test
        earlier = (
            event
            for event in self._scoped_events
            if event.is_significant and event.may_affect(test.nodeid)
        )
        causes = [
            event for event in dict.fromkeys((*events, *earlier)) if event.effect not in _RESOLVED
        ]
        causes = [event for event in causes if not self._is_covered(hide, event.resource)]
        if report.failed:
            self._explain_failure(report, causes)
        elif causes := [
            event for event in causes if report.skipped and _is_skip_cause(event, report)
        ]:
            for event in causes:
                event.effect = "skipped"
                event.tests.append(test.nodeid)
            _fail_skip(report, causes)
            self._explain_failure(report, causes)
            return True
        elif report.skipped and _is_runtime_skip(report):
            self._mark_earlier_probes(test)
        return False

    def list_collection_denials(self, nodeid: str) -> list[str]:
        """Return the titles of the resources denied while `nodeid` was collected."""
        events = (
            event for event in self._events if event.in_collection and event.may_affect(nodeid)
        )
        return sorted(
            {
                self._to_denial(event).title
                for event in events
                if event.is_significant and event.effect != "allowed"
            }
        )

    def finalize_denials(self, tests: Collection[Test]) -> list[Denial]:
        """Return the sandbox's merged denials. `tests` holds all tests of the run."""
        self._process_refusals(math.inf, "")
        for event in self._test_events:  # after the last test, so no report can name it
            if event.by_project and event.resource.kind == "write" and event.effect == "listed":
                event.effect = "diverged"
        for event in () if self._has_collected else self._scoped_events:  # a plugin failed to start
            if event.effect == "listed" and event.resource.kind in _LIKELY_CAUSES:
                event.effect = "failed"
        for diverged in (event for event in self._scoped_events if event.effect == "diverged"):
            resolved = (
                self._is_resolved_by_marker(test, diverged)
                for test in tests
                if diverged.may_affect(test.nodeid)
            )
            if next(resolved, False) and all(resolved):
                diverged.effect = "hidden"
        denials = merge_denials(
            self._to_denial(event)
            for event in self._events
            if not event.is_suppressed or event.effect not in ("listed", "hidden")
        )
        # Drop a DNS lookup if a connection to the same host was also denied.
        with_ports = {
            denial.name.rpartition(":")[0] for denial in denials if denial.kind == "network"
        }
        return [
            denial
            for denial in denials
            if denial.kind != "network" or denial.name not in with_ports
        ]

    def _create_event(self, lookup: Lookup, resource: HostResource) -> _DenialEvent:
        by_project = lookup.by_project
        if lookup.kind in ("listing", "entry") and not by_project:
            # An unfiltered listing requests no particular file, but it may supply parameters.
            by_project = self._is_collecting
            resource = resource._replace(is_in_project=by_project and resource.is_in_project)
        is_startup_file = bool(
            lookup.command
            and not (by_project or lookup.has_command_failed)
            and resource.noun == "file"
            and _STARTUP_FILES.search(resource.name)
        )
        if is_startup_file:  # the command succeeded without it
            resource = resource._replace(is_in_project=False)
        location = self._host.format_location(lookup.location)
        event = _DenialEvent(resource, location, lookup.scope, by_project=by_project)
        event.command = lookup.command
        event.is_preference |= is_startup_file
        if lookup.has_command_failed and self._is_collecting and not event.is_preference:
            event.is_significant = True  # its exit status may be the condition of a `skipif`
        return event

    def _record_event(self, event: _DenialEvent, *, is_found: bool = False) -> None:
        event.in_collection = self._is_collecting
        # A lookup during collection may determine which tests exist.
        is_named = (
            event.by_project
            and event.resource.noun in _REQUESTED_BY_NAME
            and not event.resource.is_parent
        )
        is_decisive = (
            event.is_significant
            if event.in_collection and event.resource.kind != "call"
            else is_named
        )
        if is_found:
            event.effect = "allowed"
        elif self._is_covered(self._defaults.hide, event.resource):
            event.effect = "hidden"
        elif is_decisive or event.resource.is_in_project:
            event.effect = "diverged"
        self._events.append(event)
        if not event.in_collection:
            self._test_events.append(event)
            if event.by_project and event.resource.kind in ("read", "host_ports"):
                self._probes[event.resource] = event
        if event.scope is not None and event.effect not in _RESOLVED:
            self._scoped_events.append(event)

    def _add_display_denials(
        self,
        report: pytest.TestReport | pytest.CollectReport,
        hide: Iterable[subjects.Subject],
        scope: str | None,
    ) -> None:
        """If `report` has an X client's error, add a denial for each resource of the display.

        Nothing is added if `hide` covers DISPLAY.
        """
        traits = self._sandbox_key.traits
        # A provider that cannot reach the host's ports cannot reach its display either.
        if report.passed or not (traits.confines and traits.host_ports):
            return
        is_hidden = self._is_covered(hide, HostResource("env", "DISPLAY", "variable"))
        if is_hidden or not has_display_error(report):
            return
        for resource in self._host.list_display_resources():
            if not self._is_covered(self._permissions, resource):
                event = _DenialEvent(resource, "", scope, by_project=False)
                event.is_significant = True
                self._record_event(event)

    def _process_refusals(self, until: float, scope: str | None) -> None:
        """Add the connections that the provider had refused by the time `until`.

        A provider reports an external host before the client's `connect` fails, but a loopback
        port only afterwards. Ports are therefore taken from the worker's lookups, if complete.
        """
        refused: dict[tuple[str, int], None] = {}
        while self._refusals and self._refusals[0][0] <= until:
            refused[self._refusals.popleft()[1:]] = None
        are_ports_observed = self._has_collected and not self.observation_gaps
        for resource in (
            match for address in refused for match in self._host.find_blocked_address(*address)
        ):
            is_port = resource.kind == "host_ports"
            is_known = resource in self._attributed and (is_port or scope is not None)
            is_known |= any(event.resource == resource for event in self._test_events)
            if not is_known and not (is_port and are_ports_observed):
                self._record_event(event := _DenialEvent(resource, "", scope, by_project=False))
                self._assign_late_denial(event)

    def _mark_earlier_probes(self, test: Test) -> None:
        """Attribute a skip to earlier denials that test code may have cached.

        The test stays skipped, but the run fails.
        """
        for probe in self._probes.values():
            # Like a conftest, a module applies to the tests in and below its own directory.
            is_applicable = contains_node(posixpath.dirname(probe.location), test.nodeid)
            is_hidden = self._is_covered(test.route.requirements.hide, probe.resource)
            if probe.effect == "listed" and is_applicable and not is_hidden:
                probe.effect = "skipped"
                probe.tests.append(test.nodeid)

    def _assign_late_denial(self, event: _DenialEvent) -> None:
        """Attribute `event` to an already reported test. The outcome stands, but the run fails."""
        if (
            not self._last_problem
            or event.resource.kind != "host_ports"
            or event.effect != "listed"
        ):
            return
        report, test = self._last_problem
        is_cause = report.failed or _is_skip_cause(event, report)
        if is_cause and not self._is_covered(test.route.requirements.hide, event.resource):
            event.effect = "failed" if report.failed else "skipped"
            event.tests.append(report.nodeid)

    def _is_resolved_by_marker(self, test: Test, event: _DenialEvent) -> bool:
        """Return True if `test`'s marker hides or allows a resource denied during collection."""
        requirements = test.route.requirements
        # The test's sandbox gets the resource, but cannot add parameters to this collection.
        allowed = () if test.nodeid.endswith("]") else self._list_permissions(requirements.policy)
        return self._is_covered((*requirements.hide, *allowed), event.resource)

    def _explain_failure(
        self, report: pytest.TestReport | pytest.CollectReport, causes: list[_DenialEvent]
    ) -> None:
        if not causes:
            return
        text = str(report.longrepr)
        for event in causes:
            event.is_suppressed &= event.scope is not None
            is_likely = (
                event.is_significant
                or event.resource.kind in _LIKELY_CAUSES
                or event.resource.name in text
            )
            if event.effect == "listed" and is_likely:
                event.effect = "failed"
        denials = merge_denials(replace(self._to_denial(event), tests=[]) for event in causes)
        lines = ["The sandbox blocked:", *format_table(denials, show_all=False)]
        advice = "\n".join(map(escape_unprintable, [*lines, *self._syntax.suggest_allow(denials)]))
        if add_section := getattr(report.longrepr, "addsection", None):
            add_section(TITLE, advice)
        else:
            report.sections.append((TITLE, advice))

    def _to_denial(self, event: _DenialEvent) -> Denial:
        kind, name, noun, *_ = event.resource
        in_marker = getattr(self._sandbox_key.policy, kind, None) != getattr(
            self._defaults.policy, kind, None
        )
        where = (
            f"{event.location or 'a command'} ({event.command})"
            if event.command
            else event.location
        )
        collector = [f"collecting {event.scope}"] if event.scope not in (None, "", ".") else []
        return Denial(kind, name, noun, event.effect, where, event.tests or collector, in_marker)

    def _list_permissions(self, policy: Policy) -> list[subjects.Subject]:
        allowed = [
            permission.partition(":")[::2]
            for permission in iter_permissions(policy, self._host.project)
        ]
        return [*allowed, *(("read", name) for kind, name in allowed if kind == "write")]

    def _is_covered(self, entries: Iterable[subjects.Subject], resource: HostResource) -> bool:
        # A connection to a socket needs `write`, but `hide` may name it as a path to read.
        kinds = ("read", "write") if resource.noun == "socket" else (resource.kind,)
        rootdir, entries = self._host.project.rootdir, list(entries)
        return any(subjects.matches_any(entries, kind, resource.name, rootdir) for kind in kinds)


def contains_node(collector: str, nodeid: str) -> bool:
    return collector in ("", ".", nodeid) or nodeid.startswith((f"{collector}::", f"{collector}/"))


def _is_service(resource: HostResource) -> bool:
    """Return True for a host port, or a socket that is not part of the desktop session."""
    is_socket = resource.noun == "socket" and not _DESKTOP_SOCKETS.match(resource.name)
    return is_socket or resource.kind == "host_ports"


def _is_skip_cause(event: _DenialEvent, report: pytest.TestReport | pytest.CollectReport) -> bool:
    if event.in_collection:
        # A conftest's denial cannot be tied to one test. It fails the run anyway.
        is_same_file = bool(event.scope) and report.nodeid.partition("::")[0] == event.scope
        is_plain_mark = report.when == "setup" and "skip" in report.keywords
        is_empty = "empty parameter set" in _get_skip_reason(report)
        return event.is_significant and is_same_file and (is_empty or not is_plain_mark)
    if _is_runtime_skip(report):
        return not event.is_preference
    # A library's probe rarely causes an xfail, a skip mark or an import failure.
    return event.scope is None and (event.is_significant or event.resource.kind == "network")


def _is_runtime_skip(report: pytest.TestReport | pytest.CollectReport) -> bool:
    """Return True if a test or a fixture called `pytest.skip`."""
    is_marked = report.when == "setup" and {"skip", "skipif"}.intersection(report.keywords)
    return not (
        is_marked or hasattr(report, "wasxfail") or "could not import" in _get_skip_reason(report)
    )


def _get_skip_reason(report: pytest.TestReport | pytest.CollectReport) -> str:
    return str(report.longrepr[2]) if isinstance(report.longrepr, tuple) else ""


def _fail_skip(report: pytest.TestReport, causes: list[_DenialEvent]) -> None:
    was_xfail = vars(report).pop("wasxfail", None)
    reason = _get_skip_reason(report).removeprefix("Skipped: ") or was_xfail or "none"
    names = ", ".join(dict.fromkeys(event.resource.name for event in causes))
    report.outcome = "failed"
    report.longrepr = (
        f"{'skipped' if was_xfail is None else 'xfailed'} after the sandbox blocked {names}\n"
        f"Original reason: {reason}"
    )
