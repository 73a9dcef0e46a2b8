"""Checks the side effects that a sandbox observed against the host, and applies `fail_on`."""

import os
from collections.abc import Iterator

import pytest

from pytest_sandbox.filesystem.digest import compute_digest
from pytest_sandbox.paths import get_home_directory, is_within
from pytest_sandbox.protocol.to_host import ObservedEffect, SideEffects
from pytest_sandbox.reporting.side_effects.formatting import format_failure
from pytest_sandbox.reporting.side_effects.model import SideEffect
from pytest_sandbox.runner.model import Test
from pytest_sandbox.text import to_single_line
from pytest_sandbox.workspace.project import Project

_MAX_COMMAND_LENGTH = 80


class SideEffectTracker:
    """Appends the side effects of one sandbox to `recorded`."""

    def __init__(self, project: Project, recorded: list[SideEffect]) -> None:
        self._project, self._recorded = project, recorded
        self._pending_errors: list[str] = []

    def add_effects(self, message: SideEffects, test: Test | None) -> str | None:
        """Record the effects of `test`. Return an error message if its `fail_on` matches any."""
        owner = test.nodeid if test else "(collection)" if message.index == -1 else "(unknown test)"
        effects = [
            effect
            for observed in message.effects
            for effect in self._resolve_effect(observed, owner, message.fixture[:200])
        ]
        self._recorded += effects
        fail_on = test.route.requirements.fail_on if test else ()
        return format_failure([effect for effect in effects if effect.kind in fail_on])

    def defer_error(self, error: str) -> None:
        """Keep `error` for the running test's teardown report."""
        self._pending_errors.append(error)

    def take_errors(self) -> str:
        errors, self._pending_errors = self._pending_errors, []
        return "\n".join(errors)

    def apply_errors(self, report: pytest.TestReport) -> None:
        if report.when == "teardown" and (errors := self.take_errors()):
            if report.failed:
                report.sections.append(("sandbox side effects", errors))
            else:
                report.outcome, report.longrepr = "failed", errors
                vars(report).pop("wasxfail", None)

    def _resolve_effect(
        self, observed: ObservedEffect, owner: str, fixture: str
    ) -> Iterator[SideEffect]:
        """Yield the `SideEffect` for `observed`, unless a project file has its original content."""
        kind, action, name = observed.kind, observed.action, observed.subject
        if kind == "process":
            yield SideEffect(
                kind, action, to_single_line(name, _MAX_COMMAND_LENGTH), owner, fixture
            )
            return
        if name.startswith("/") or ".." in name.split("/") or "\0" in name:
            raise ValueError(f"{name!r} is not a relative path")
        if kind == "home-write":
            exists = os.path.lexists(os.path.join(get_home_directory(), name.rstrip("/")))
            if not (exists and name.endswith("/")):  # the host has that directory already
                yield SideEffect(kind, action, f"~/{name}", owner, fixture, exists)
            return
        root = self._project.root
        path = os.path.join(root, name.rstrip("/"))
        is_comparable = observed.digests and is_within(
            os.path.realpath(os.path.dirname(path)), root
        )
        if not (is_comparable and compute_digest(path) in observed.digests):
            subject = os.path.relpath(path, os.path.realpath(self._project.rootdir))
            subject = subject.replace(os.sep, "/") + "/" * name.endswith("/")
            yield SideEffect(kind, action, subject, owner, fixture, os.path.lexists(path))
