"""The static properties of a provider that selection uses."""

from typing import NamedTuple


class Traits(NamedTuple):
    """A provider's name, its kind in the selection table, and its capabilities."""

    name: str
    #: "native", "docker" or "cloud". Only clouds cost money.
    kind: str = "docker"
    #: Whether it supports each hard requirement. `start` may still raise Unavailable.
    gpu: bool = False
    image: bool = False
    host_ports: bool = False
    simulate: bool = False
    #: The variables that hold its credentials. No glob in `env` matches them.
    keys: tuple[str, ...] = ()
    #: The variable that limits a command of the `sandbox` fixture, and its default in seconds.
    command_timeout: tuple[str, float] | None = None
    #: If set, the provider is used only when it is named or this environment variable is set.
    offered_by: str | None = None
    #: Whether it can enforce a host list in `network` (`policy.hosts`).
    hosts: bool = False

    @property
    def is_paid(self) -> bool:
        return self.kind == "cloud"

    @property
    def is_local(self) -> bool:
        """True if a sandbox starts in milliseconds and sees the project's caches directly."""
        return self.kind == "native"

    @property
    def confines(self) -> bool:
        return self.name != UNCONFINED.name


#: The pseudo-provider for tests of a whole run that opt out of the sandbox.
UNCONFINED = Traits("host", "native")

BUILT_IN = {
    traits.name: traits
    for traits in (
        Traits("native", "native", gpu=True, host_ports=True, hosts=True, simulate=True),
        Traits("docker", "docker", gpu=True, image=True, host_ports=True, hosts=True),
        Traits("e2b", "cloud", image=True, hosts=True, keys=("E2B_ACCESS_TOKEN", "E2B_API_KEY")),
        Traits(
            "daytona",
            "cloud",
            gpu=True,
            image=True,
            hosts=True,
            keys=("DAYTONA_API_KEY", "DAYTONA_JWT_TOKEN"),
            command_timeout=("DAYTONA_TIMEOUT", 180),
        ),
        Traits("cubesandbox", "cloud", image=True, hosts=True, keys=("CUBE_API_KEY",)),
        # A kubeconfig alone must not enable it: its current context may be production.
        Traits(
            "kubernetes",
            "cloud",
            gpu=True,
            image=True,
            hosts=True,
            offered_by="SANDBOX_KUBERNETES_NAMESPACE",
        ),
    )
}
