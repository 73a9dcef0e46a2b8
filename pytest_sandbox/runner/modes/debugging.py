"""Lets an editor's debugger attach to tests in `native` sandboxes."""

from collections.abc import Collection

from pytest_sandbox.compat import debuggers
from pytest_sandbox.routing.routes import Route
from pytest_sandbox.runner.model import Test


def allow_debugger(route: Route) -> Route:
    """Return `route` with the adapter's port and debugpy's files added to its policy."""
    adapter, policy = debuggers.find_adapter(), route.requirements.policy
    first = next((name for name, ruled_out in route.chain if not ruled_out), None)
    if not adapter or first != "native" or policy.simulate:
        return route
    policy = policy._replace(
        host_ports=(*policy.host_ports, adapter.port), read=(*policy.read, adapter.directory)
    )
    # Disable the timeout, since a test may wait at a breakpoint.
    return route._replace(requirements=route.requirements._replace(policy=policy, timeout=None))


def get_warnings(tests: Collection[Test]) -> list[str]:
    """Return warnings for `tests` that the attached debugger cannot stop in."""
    if not tests or not debuggers.is_attached():
        return []
    if not (adapter := debuggers.find_adapter()):
        reason = "only debugpy, on this machine and with subProcess on, can follow tests there"
        return [f"sandbox: breakpoints will not stop in a sandbox: {reason}. Use --no-sandbox."]
    unsupported = {
        test.provider if test.provider != "native" else "a simulated machine"
        for test in tests
        if test.provider != "native"
        or adapter.port not in test.route.requirements.policy.host_ports
    }
    fix = "Debug with --sandbox-provider=native or --no-sandbox."
    return [
        f"sandbox: breakpoints will not stop on {provider}. {fix}"
        for provider in sorted(unsupported)
    ]
