"""The sandbox policy. Tests with the same provider and policy share a sandbox."""

from typing import NamedTuple

ANY_PROVIDER = "*"


class Overrides(NamedTuple):
    """A test's changes to the profiles that it simulates."""

    #: Variables to remove. Those to set are in the policy's `env`.
    unset: tuple[str, ...] = ()
    #: (path, content) pairs. None hides the path.
    files: tuple[tuple[str, bytes | None], ...] = ()
    dirs: tuple[str, ...] = ()
    user: str | None = None
    hostname: str | None = None
    modules: tuple[str, ...] = ()
    #: The failure mode of the metadata service.
    metadata: str | None = None


class Policy(NamedTuple):
    """The files, variables, network and limits that a sandbox gets."""

    #: Allow all external hosts, except the host's own addresses and link-local ones.
    network: bool = False
    #: The external hosts allowed when `network` is off. See `HostRule`.
    hosts: tuple[str, ...] = ()
    gpu: bool = False
    resources: str | None = None
    #: (provider name or ANY_PROVIDER, image) pairs.
    image: tuple[tuple[str, str], ...] = ()
    #: (name or glob, None) passes host variables in; (name, value) sets one.
    env: tuple[tuple[str, str | None], ...] = ()
    host_ports: tuple[int, ...] = ()
    #: Absolute host paths that the sandbox may read.
    read: tuple[str, ...] = ()
    #: Absolute host paths that the sandbox may write. Those in the project are copied back by the
    #: runner, so a provider only has to deal with those outside it.
    write: tuple[str, ...] = ()
    #: Globs under the rootdir. The runner copies them back.
    artifacts: tuple[str, ...] = ()
    #: The memory limit in bytes.
    memory: int | None = None
    #: Profile names, most specific first.
    simulate: tuple[str, ...] = ()
    overrides: Overrides = Overrides()
    #: For providers with images. "auto" mirrors the host's packages, "none" trusts the image.
    install: str = "auto"
    #: Requirement files (absolute paths) to install instead of the host's packages.
    requirements: tuple[str, ...] = ()
    #: A shell command that prepares the image instead.
    setup: str | None = None

    @property
    def ipv6_hosts(self) -> list[str]:
        return [host for host in self.hosts if host.startswith("[")]

    @property
    def mirrors_packages(self) -> bool:
        """True if a sandbox with an image gets all of the host's packages."""
        return self.install == "auto" and not self.setup and not self.requirements

    def image_for(self, provider: str) -> str | None:
        images = dict(self.image)
        return images.get(provider) or images.get(ANY_PROVIDER)
