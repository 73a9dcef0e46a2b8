"""--sandbox-plan: prints the provider that each test would run on, and why."""

from collections.abc import Iterator, Sequence

from pytest_sandbox.errors import SandboxError
from pytest_sandbox.reporting.run_summary import iter_permissions
from pytest_sandbox.routing.routes import Route
from pytest_sandbox.runner.model import Test
from pytest_sandbox.runner.results.events import NotRun
from pytest_sandbox.runner.results.queue import ResultQueue
from pytest_sandbox.runner.sandboxes.manager import SandboxManager
from pytest_sandbox.text import format_count


def format_plan(
    sandboxes: SandboxManager, tests: Sequence[Test], results: ResultQueue, on_host: Sequence[str]
) -> Iterator[str]:
    by_route: dict[tuple[int, str], list[Test]] = {}
    for test in tests:
        refusal = "".join(
            event.reason for event in results.pending.get(test, ()) if type(event) is NotRun
        )
        by_route.setdefault((id(test.route), refusal), []).append(test)
    for (_, refusal), group in by_route.items():
        if refusal:
            yield f"not run: {format_count(len(group), 'test')}: {refusal}"
        else:
            yield from _explain_route(sandboxes, group[0].route, len(group))
        yield from (f"    {test.display_id}" for test in group)
    if on_host:
        yield f"host: {format_count(len(on_host), 'test')}: not sent to a sandbox"
        yield from (f"    {nodeid}" for nodeid in on_host)


def _explain_route(sandboxes: SandboxManager, route: Route, count: int) -> Iterator[str]:
    try:
        traits, policy, _ = sandboxes.resolve_key(route, probe=True)
    except SandboxError as error:
        yield f"not run: {format_count(count, 'test')}: {error}"
        return
    provider = traits.name
    mechanism = sandboxes.probe_mechanism(provider, route)
    yield f"{provider} ({mechanism}): {format_count(count, 'test')}: {route.reason}"
    for name, refusal in sandboxes.get_refusals(route, provider).items():
        yield f"  {name} not used: {refusal}"
    if permissions := list(iter_permissions(policy, sandboxes.project)):
        yield f"  allowed: {', '.join(permissions)}"
    if traits.is_paid:
        rate = sandboxes.registry[provider].hourly_rate(sandboxes.build_request(provider, route))
        estimate = sandboxes.estimate_cost(provider, route) * count
        total = f", up to ${estimate:.2f} by the durations given" if estimate else ""
        yield f"  estimated cost: ${rate:.3f} an hour{total} (cap: ${sandboxes.budget.cap:.2f})"
