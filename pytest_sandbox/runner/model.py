"""The runner's data model: a sandboxed test, and the key of its sandbox."""

from enum import Enum
from typing import NamedTuple

from pytest_sandbox.routing.policy import Policy
from pytest_sandbox.routing.routes import Route
from pytest_sandbox.routing.traits import Traits


class SandboxKey(NamedTuple):
    """A provider, a policy and a scope. Tests with equal keys share a sandbox."""

    traits: Traits
    policy: Policy
    scope: str

    @property
    def provider(self) -> str:
        return self.traits.name


TestState = Enum("TestState", "UNRESOLVED WAITING ASSIGNED ENDED")


class Test:
    """One test on one route. Only the scheduler sets `state`, `sandbox_key` and `next_test`."""

    __test__ = False
    __slots__ = (
        "display_id", "file", "group", "index", "indices", "next_test", "nodeid", "route",
        "sandbox_key", "state",
    )  # fmt: skip

    def __init__(self, index: int, nodeid: str, file: str, indices: str, route: Route) -> None:
        #: The index among all tests of the run, including host tests.
        self.index = index
        #: The id in a worker, and the id in reports, to which a matrix run adds the provider.
        self.nodeid = self.display_id = nodeid
        self.file = file
        self.indices = indices
        self.route = route
        #: The `xdist_group` name, or "".
        self.group = ""
        self.state = TestState.UNRESOLVED
        self.sandbox_key: SandboxKey | None = None
        #: The test expected to run next in the same worker, which determines fixture teardown.
        self.next_test: Test | None = None

    @property
    def provider(self) -> str:
        """The assigned provider, or the first provider on the route if none is assigned."""
        return self.sandbox_key.provider if self.sandbox_key else self.route.chain[0][0]

    def add_provider_suffix(self, name: str) -> str:
        """Return the test id or title `name` with the provider appended as a parameter."""
        provider = self.route.chain[0][0]
        return f"{name[:-1]}-{provider}]" if name.endswith("]") else f"{name}[{provider}]"
