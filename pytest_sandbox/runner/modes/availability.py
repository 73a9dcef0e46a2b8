"""Checks whether a provider is available.

As a plugin (`-p`), it checks with the project's settings, such as its image, and exits before any
conftest is loaded. The nox sessions use the result to run or skip.
"""

import pytest

from pytest_sandbox.errors import NoProviderError, Unavailable
from pytest_sandbox.reporting.jobs import UNAVAILABLE
from pytest_sandbox.routing.routes import Route
from pytest_sandbox.runner.modes.config import convert_usage_errors, make_manager
from pytest_sandbox.runner.sandboxes.manager import SandboxManager


def get_refusal(sandboxes: SandboxManager, route: Route) -> Unavailable | None:
    """Return why the only provider on `route` is unavailable, or None."""
    try:
        sandboxes.resolve_key(route, probe=True)
    except NoProviderError as error:
        return next(iter(error.refusals.values()))
    return None


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    with convert_usage_errors():
        sandboxes = make_manager(early_config, early_config.known_args_namespace)
        route = sandboxes.build_routes(sandboxes.settings.get_requirements({}, "this run"))[0]
        refusal = get_refusal(sandboxes, route)
    raise SystemExit(f"{UNAVAILABLE}{refusal}" if refusal else 0)
