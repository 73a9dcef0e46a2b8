"""The plugin that tells the monitor which test or fixture is running."""

from collections.abc import Generator
from functools import partial
from typing import Any

import pytest

from pytest_sandbox.compat import pytest_private
from pytest_sandbox.guest.monitor import client
from pytest_sandbox.guest.monitor.requests import COLLECTION, AttributeChanges, Owner
from pytest_sandbox.guest.status import Status


class SideEffectReporter:
    """Attributes side effects to their owner: the running test or fixture.

    An owner is reported once every wider-scoped fixture that could undo its changes is torn down.
    """

    def __init__(self, config: pytest.Config, status: Status) -> None:
        self.__name__ = "sandbox-side-effects"  # the benchmark measures it with `-p no:NAME`
        self._config, self._status = config, status
        self._monitor = client.connection
        #: The innermost owner is last. Changes between tests go to the next test.
        self._owners: list[Owner | None] = [COLLECTION]
        self._owners_with_changes: set[Owner] = set()
        #: The wider fixtures that have a teardown to come, and those that each owner waits for.
        self._active_fixtures: set[pytest.FixtureDef[Any]] = set()
        self._deferred: dict[Owner, set[pytest.FixtureDef[Any]]] = {}

    @pytest.hookimpl(trylast=True)
    def pytest_collection_finish(self) -> None:
        self._send_request([])
        self._owners = [None]

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logstart(self) -> None:
        self._owners = [(self._status.read()[1], "")]

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "teardown":
            self._finish_owner()
            self._owners = [None]

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_fixture_setup(
        self, fixturedef: pytest.FixtureDef[Any], request: pytest.FixtureRequest
    ) -> Generator[None, Any, Any]:
        __tracebackhide__ = True
        if request.scope == "function":
            return (yield)
        owner = self._status.read()[1], f"{request.scope} fixture {request.fixturename!r}"
        # Finalizers run in reverse order, so this one follows the fixture's own.
        request.addfinalizer(partial(self._end_teardown, fixturedef))
        finalizer_count = pytest_private.count_finalizers(fixturedef)
        self._enter_owner(owner)
        try:
            return (yield)
        finally:
            if pytest_private.count_finalizers(fixturedef) > finalizer_count:
                self._active_fixtures.add(fixturedef)
                request.addfinalizer(partial(self._enter_owner, owner))
            self._finish_owner()
            self._owners.pop()

    @pytest.hookimpl(trylast=True)
    def pytest_unconfigure(self) -> None:
        if self._monitor.is_own_process():
            self._monitor.stop_watching()

    def _enter_owner(self, owner: Owner) -> None:
        self._send_changes()
        self._owners.append(owner)

    def _end_teardown(self, fixturedef: pytest.FixtureDef[Any]) -> None:
        if fixturedef in self._active_fixtures:
            self._active_fixtures.remove(fixturedef)
            for fixtures in self._deferred.values():
                fixtures.discard(fixturedef)
            self._finish_owner()
            self._owners.pop()

    def _finish_owner(self) -> None:
        """Attribute the latest changes, and report each owner that waits for no fixture."""
        if not (owner := self._owners[-1]):
            return
        finished_owners = []
        if owner[1]:  # only a fixture's teardown releases other owners
            finished_owners = [key for key, fixtures in self._deferred.items() if not fixtures]
            for key in finished_owners:
                del self._deferred[key]
        has_changes = owner in self._owners_with_changes
        if finished_owners or has_changes or self._monitor.may_have_changes():
            self._send_request(finished_owners + [owner] * (not self._active_fixtures))
        if owner in self._owners_with_changes:
            self._owners_with_changes.remove(owner)
            if self._active_fixtures:
                self._deferred[owner] = set(self._active_fixtures)

    def _send_changes(self) -> None:
        if self._monitor.may_have_changes():
            self._send_request([])

    def _send_request(self, finished_owners: list[Owner]) -> None:
        monitor, owner = self._monitor, self._owners[-1]
        if monitor.is_own_process():
            base_temp = pytest_private.get_base_temp(self._config)
            request = AttributeChanges(
                owner, finished_owners, str(base_temp) if base_temp else None, monitor.is_exact
            )
            if monitor.send_request(request).has_changes and owner:
                self._owners_with_changes.add(owner)
