"""Plain-data records of each sandbox of a run."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field

from pytest_sandbox.paths import is_within
from pytest_sandbox.reporting.denials import Denial, merge_denials
from pytest_sandbox.reporting.side_effects.bisection import Bisection
from pytest_sandbox.reporting.side_effects.model import SideEffect, merge_side_effects
from pytest_sandbox.routing.policy import Policy
from pytest_sandbox.workspace.project import Project


@dataclass
class SandboxRecord:
    """The record of one sandbox: its provider, its cost and the files that it changed."""

    provider: str
    mechanism: str
    startup_seconds: float
    #: The permissions beyond the default policy.
    permissions: list[str]
    #: The version of the Python that ran its tests, such as "3.12.1". Empty if none started.
    python: str = ""
    #: Routing reason to the number of tests that ran here for that reason.
    reasons: dict[str, int] = field(default_factory=dict)
    #: Each earlier provider on those tests' routes, to the reason that it was unavailable.
    skipped_providers: dict[str, str] = field(default_factory=dict)
    #: The cost in US dollars.
    cost: float = 0.0
    #: The first few project files whose changes were discarded, and the total count.
    discarded: list[str] = field(default_factory=list)
    discarded_count: int = 0
    #: The first few files that were deleted in the sandbox but remain on the host, and the total
    #: count.
    undeleted: list[str] = field(default_factory=list)
    undeleted_count: int = 0
    #: Downloaded files, relative to the rootdir.
    artifacts: list[str] = field(default_factory=list)
    written: list[str] = field(default_factory=list)
    #: Artifacts that were rejected, each with the reason.
    refused: list[str] = field(default_factory=list)
    #: Rejected changes to `write` paths and outputs, each with the reason. These fail the run.
    unwritten: list[str] = field(default_factory=list)
    #: The values of `write` that would have permitted the overwrites in `unwritten`.
    required_writes: list[str] = field(default_factory=list)
    denials: list[Denial] = field(default_factory=list)
    #: The processes whose denials could not be observed, each with the reason.
    observation_gaps: list[str] = field(default_factory=list)
    side_effects: list[SideEffect] = field(default_factory=list)
    bisections: list[Bisection] = field(default_factory=list)
    #: True if its worker only collected, and other workers were forked from it.
    is_template: bool = False

    def __post_init__(self) -> None:
        """Rebuild `denials`, which xdist transfers as dicts."""
        self.denials = [
            Denial(**denial) if isinstance(denial, dict) else denial for denial in self.denials
        ]
        self.side_effects = [
            SideEffect(**effect) if isinstance(effect, dict) else effect
            for effect in self.side_effects
        ]
        self.bisections = [
            Bisection(**bisection) if isinstance(bisection, dict) else bisection
            for bisection in self.bisections
        ]


class RunSummary:
    """The records of all stopped sandboxes. Only the main thread modifies it."""

    def __init__(self) -> None:
        self.sandboxes: list[SandboxRecord] = []
        #: Further lines for the terminal summary.
        self.notes: list[str] = []

    def collect_denials(self) -> list[Denial]:
        return merge_denials(denial for record in self.sandboxes for denial in record.denials)

    def list_side_effects(self) -> list[SideEffect]:
        return merge_side_effects(record.side_effects for record in self.sandboxes)

    @property
    def has_fatal_denial(self) -> bool:
        return any(denial.is_fatal for denial in self.collect_denials())


def iter_permissions(policy: Policy, project: Project) -> Iterator[str]:
    rootdir = project.rootdir
    if policy.network:
        yield "network"
    yield from (f"network:{host}" for host in policy.hosts)
    if policy.gpu:
        yield "gpu"
    yield from (f"env:{name}" for name, value in policy.env if value is None)
    yield from (f"host_ports:{port}" for port in policy.host_ports)
    for kind, paths in (("read", policy.read + project.named), ("write", policy.write)):
        for path in paths:
            yield f"{kind}:{os.path.relpath(path, rootdir) if is_within(path, rootdir) else path}"
