"""The plugin that reports lookups to the host, each with its test or collector."""

import contextlib
import os
import posix
from collections.abc import Generator
from functools import partial
from pathlib import Path
from typing import Any

import pytest

from pytest_sandbox.compat import pytest_private
from pytest_sandbox.guest.channel import Channel
from pytest_sandbox.guest.lookups.files import FileWatcher
from pytest_sandbox.guest.lookups.log import LookupLog
from pytest_sandbox.guest.lookups.processes import ProcessWatcher
from pytest_sandbox.guest.lookups.programs import watch_programs
from pytest_sandbox.guest.lookups.sockets import watch_sockets
from pytest_sandbox.guest.lookups.sqlite import SqliteWatcher
from pytest_sandbox.guest.lookups.variables import AuditedVariables, Variables
from pytest_sandbox.guest.output_mirror import OutputMirror
from pytest_sandbox.protocol.to_host import Lookups


class LookupReporter:
    """Installs the lookup watchers on construction, and sends what they record."""

    def __init__(
        self, channel: Channel, root: str, mirror: OutputMirror, *, audits: bool, filter_error: str
    ) -> None:
        #: True if this worker's collection selects the run's tests.
        self.is_primary = False
        self._channel = channel
        self._log = log = LookupLog(root, audits=audits)
        self._variables = (AuditedVariables if audits else Variables)(log)
        self._files = FileWatcher(log, mirror)
        SqliteWatcher(self._files.record_path)
        watch_programs(log, self._files.record_path)
        watch_sockets(log, self._files.record_path)
        self.processes = ProcessWatcher(log, self._files, filter_error)

    def _set_scope(self, scope: str | None) -> None:
        if scope != self._log.scope:
            self.processes.collect_records()
            self._log.scope = scope

    def flush(self) -> None:
        self.processes.collect_records()
        lookups, exposures = self._log.take_pending(), self._variables.exposures.take_exposures()
        if lookups or exposures:
            self._channel.queue_message(Lookups(lookups, exposures))

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        self._files.base_temp = partial(pytest_private.get_base_temp, session.config)

    def resume_in_fork(self) -> None:
        """Observe this fork's new sandbox, and drop the lookups made while entering it."""
        self.is_primary = False
        self.processes.reopen_observer_pipe()
        self._log.take_pending()

    def release_session(self) -> None:
        """Drop the references to pytest's objects, since the watchers outlive finalization."""
        base_temp = self._files.base_temp()
        self._files.base_temp = lambda: base_temp
        self._variables.exposures.item = None

    def pytest_collectstart(self, collector: pytest.Collector) -> None:
        self._set_scope(collector.nodeid)
        self.processes.test_file = str(collector.path)
        if self.is_primary and isinstance(collector, pytest.Directory) and _is_searched(collector):
            config = collector.config
            patterns = [*config.getini("python_files"), "conftest.py"]
            patterns += (f"!{glob}" for glob in config.getini("norecursedirs"))
            ignored = config.option.ignore or ()
            patterns += (f"!{os.path.basename(path.rstrip('/'))}" for path in ignored)
            with contextlib.suppress(OSError):  # pytest reports the error
                self._files.record_listing(str(collector.path), "\n".join(patterns), "", True)

    def pytest_ignore_collect(self, collection_path: Path) -> bool | None:
        """Ignore symlinks that leave the sandbox, which under Landlock would raise an error."""
        path = str(collection_path)
        return path in self._files.list_broken_links(os.path.dirname(path)) or None

    @pytest.hookimpl(tryfirst=True)
    def pytest_collectreport(self) -> None:
        self.flush()
        self._log.scope = ""

    @pytest.hookimpl(trylast=True)
    def pytest_collection_finish(self) -> None:
        self._variables.exposures.add_extension_modules()
        self.flush()

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logstart(self) -> None:
        self._log.pid = posix.getpid()  # with a narrow scope, a fork runs the test and reports
        self._set_scope(None)
        self._variables.begin_test()

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        self._variables.exposures.begin_test(item)
        self.processes.test_file = str(item.path)

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, request: pytest.FixtureRequest) -> Generator[None, Any, Any]:
        __tracebackhide__ = True
        previous = self._log.scope
        if request.scope != "function":
            self._set_scope(request.node.nodeid)
        try:
            return (yield)
        finally:
            self._set_scope(previous)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "teardown" or not report.passed:
            self.flush()


def _is_searched(directory: pytest.Directory) -> bool:
    """Return True if `directory` is searched for tests, not just traversed to an argument."""
    config = directory.config
    roots = (config.invocation_params.dir / arg.partition("::")[0] for arg in config.args)
    return any(directory.path.is_relative_to(Path(os.path.abspath(root))) for root in roots)
