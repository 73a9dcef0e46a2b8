"""A whole run that only prints a listing, such as --collect-only, using plain pytest inside."""

import argparse
import contextlib
import sys

import pytest

from pytest_sandbox.errors import SandboxError
from pytest_sandbox.protocol.to_guest import PluginPlan
from pytest_sandbox.runner.modes.config import convert_usage_errors
from pytest_sandbox.runner.node.command import CommandNode, run_to_end
from pytest_sandbox.runner.node.factory import WorkerFactory
from pytest_sandbox.runner.node.loop import EventLoop
from pytest_sandbox.runner.sandboxes.manager import SandboxManager


class Listing:
    """The pytest plugin that runs a standalone worker in place of the host's session."""

    def __init__(
        self, config: pytest.Config, flags: argparse.Namespace, sandboxes: SandboxManager
    ) -> None:
        self._sandboxes = sandboxes
        self._plan = PluginPlan([], {}, False, False, None, False)
        self._workers = WorkerFactory(
            config, flags, sandboxes, is_whole_run=True, workers=1, plan=self._plan
        )

    @pytest.hookimpl(tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> int | None:
        try:
            with convert_usage_errors():
                return self._run_worker()
        except SandboxError as error:
            print(f"ERROR: {error}", file=sys.stderr)
            if config.option.help:
                return None  # the host's help lacks only the options of conftest files
        except KeyboardInterrupt:
            pass
        return pytest.ExitCode.INTERRUPTED

    def _run_worker(self) -> int:
        sandboxes = self._sandboxes
        routes = sandboxes.build_routes(sandboxes.settings.get_requirements({}, "this run"))
        with contextlib.closing(sandboxes), contextlib.ExitStack() as stack:
            started = sandboxes.start_first(sandboxes.build_primary_route(routes, may_pay=False))
            stack.callback(started.sandbox.stop)
            session = self._workers.launch_worker(started, "standalone", None, self._plan)
            stack.callback(session.connection.close)
            stack.callback(session.transfer.close)
            session.node = node = CommandNode(None, session.paths.to_host)
            exited = run_to_end(session, EventLoop(sandboxes, None))
        if not node.done:
            raise SandboxError(f"pytest died in the sandbox: {exited.signal or exited.status}")
        return node.done.status
