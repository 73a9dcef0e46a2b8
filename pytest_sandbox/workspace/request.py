"""The request for one sandbox."""

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, NamedTuple

from pytest_sandbox.routing.policy import Policy
from pytest_sandbox.workspace.project import Project

if TYPE_CHECKING:
    from pytest_sandbox.network.firewall import Firewall


class Nesting(NamedTuple):
    """The part that a sandbox has in a run with forked workers. See `Sandbox.can_nest`."""

    #: The most sandboxes that the parent will contain at once.
    sandbox_count: int
    #: For a nested sandbox, its parent, and the pid there of the init process to build it around.
    parent: object = None
    init_pid: int = 0


class Request(NamedTuple):
    """Everything that a provider needs to start one sandbox."""

    project: Project
    policy: Policy
    #: The variables that every process inside gets. The provider adds PATH, HOME and TMPDIR.
    env: Mapping[str, str]
    #: Seconds that the longest test is expected to take.
    duration: float | None = None
    #: Displays a one-line progress message for a slow operation.
    progress: Callable[[str], None] = lambda line: None
    #: Called with the host and port (or 0) of each blocked connection. Thread-safe.
    refused: Callable[[str, int], None] = lambda host, port: None
    #: Called with the host paths of the project files and directories that are not uploaded.
    left_out: Callable[[Iterable[str]], None] = lambda paths: None
    #: How many such sandboxes the run may use at once.
    workers: int = 1
    #: False if `check` must not download an image.
    may_pull: bool = True
    #: False if nothing will ask for the failing system calls, as for the `sandbox` fixture.
    observes_calls: bool = True
    #: A host directory that parallel sandboxes with this policy may share, or "".
    shared_temp: str = ""
    nesting: Nesting | None = None

    def create_firewall(self, *, is_remote: bool = False) -> "Firewall":
        from pytest_sandbox.network.firewall import Firewall

        rules = self.policy.network, self.policy.hosts, self.policy.host_ports
        return Firewall(*rules, self.refused, is_remote=is_remote)
