"""Starts the sandbox behind the `sandbox` fixture."""

import contextlib
import os
from collections.abc import Iterator

import pytest

from pytest_sandbox.errors import NoProviderError, SandboxError
from pytest_sandbox.handle import SandboxHandle
from pytest_sandbox.routing import markers, values
from pytest_sandbox.runner.modes.config import make_manager


@contextlib.contextmanager
def open_sandbox(request: pytest.FixtureRequest) -> Iterator[SandboxHandle]:
    config = request.config
    # The marker keeps the test itself on the host. Its other arguments configure the sandbox.
    arguments = markers.get_arguments(request.node) or {}
    arguments.pop("provider", None)
    if hasattr(request, "param"):
        arguments |= (
            {"provider": request.param} if isinstance(request.param, str) else request.param
        )
    with contextlib.ExitStack() as stack:
        try:
            sandboxes = make_manager(config, config.option)
            sandboxes.observes_calls = False
            config.add_cleanup(sandboxes.registry.close)  # the next test may reuse a machine
            stack.callback(sandboxes.budget.close)
            route = sandboxes.build_routes(
                sandboxes.settings.get_requirements(arguments, request.node.nodeid)
            )[0]
            started = sandboxes.start_first(route)
        except SandboxError as error:
            if isinstance(error, NoProviderError) and sandboxes.skips_unavailable:
                pytest.skip(str(error))
            raise pytest.fail.Exception(str(error), pytrace=False) from None
        stack.callback(started.sandbox.stop)
        timeout = route.requirements.timeout
        if timeout is None and (limit := started.sandbox_key.traits.command_timeout):
            timeout = values.parse_seconds(os.environ.get(limit[0]) or limit[1])
        yield SandboxHandle(
            started.sandbox, started.paths.to_sandbox(sandboxes.project.rootdir), timeout
        )
    try:
        sandboxes.budget.check_exhausted()
    except SandboxError as error:
        raise pytest.fail.Exception(str(error), pytrace=False) from None
