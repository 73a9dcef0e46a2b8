"""The provider interface. All other functionality is built on these three classes."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from pytest_sandbox.protocol.process import Process
from pytest_sandbox.routing.traits import Traits
from pytest_sandbox.workspace.request import Request

__all__ = ["Leftover", "Process", "Provider", "Request", "Sandbox"]


class Sandbox(Protocol):
    """A running sandbox. Subclass it to inherit the optional parts."""

    #: A short description of the isolation mechanism, for the session header.
    mechanism: str
    #: Where the sandbox's copy of `project.root` is. Need not be the host's path.
    root: str
    #: An interpreter inside that can import pytest, pytest_sandbox and the project's packages.
    python: str
    #: Optional: a directory inside that holds only what changed under `root`, laid out as an
    #: overlay's upper layer. It saves a scan of the project.
    changes: str | None = None
    #: Optional: a read-only directory inside that shows `root` as it was at the start. Changed
    #: files are restored from it, so a module or function `scope` need not back them up.
    original: str | None = None
    #: Optional: every directory besides `root` that is writable inside. Name them only if nothing
    #: but this sandbox uses them and it has a /proc. A module or function `scope` then costs a fork
    #: and a reset, not a new sandbox.
    private: tuple[str, ...] = ()
    #: Optional: a directory inside that mirrors `/`, with symlinks to the readable paths outside
    #: `root`. Set this if their real parent directories cannot be listed, which pytest requires.
    mirror: str = ""
    #: Optional: true if each call of `Request.refused` is in order with the processes' output, as
    #: when one stream carries both. Otherwise the sandbox is taken to share the host's clock.
    orders_refusals: bool = False
    #: Internal to `native`: true if `Request.nesting` may name this sandbox as its parent.
    can_nest: bool = False
    #: Optional: the path inside of `Request.shared_temp`, if the sandbox can write to it.
    shared_temp: str = ""

    def spawn(self, argv: Sequence[str], *, env: Mapping[str, str], cwd: str) -> Process:
        """Start `argv`, with `env` overriding `request.env`. Processes may run concurrently."""

    def stop(self) -> None:
        """Terminate every process and release all resources. Idempotent."""

    def cost(self) -> float:
        """Return the cost so far, in US dollars."""
        return 0.0


class Leftover(NamedTuple):
    """A resource created by this plugin that still exists at a provider."""

    id: str
    state: str
    project: str
    #: True if a live run uses the resource; `clean` then skips it.
    in_use: bool


class Provider(Protocol):
    """A source of sandboxes. Subclass it to inherit the optional parts."""

    traits: Traits

    def check(self, request: Request) -> str:
        """Return the mechanism that `start` would use, or raise Unavailable. Incurs no cost."""

    def start(self, request: Request) -> Sandbox:
        """Start a sandbox that enforces the whole policy, or raise Unavailable.

        May be called concurrently. The sandbox must terminate itself if this process is killed.
        """

    def hourly_rate(self, request: Request) -> float:
        """Return the cost of a sandbox for `request`, in US dollars per hour."""
        return 0.0

    def close(self) -> None:
        """Release the resources cached for reuse. Called at the end of the run."""
        return

    def leftovers(self) -> Sequence[Leftover]:
        """List this plugin's existing sandboxes, or raise Unavailable if the query fails."""
        return ()

    def remove(self, leftover: Leftover) -> None:
        """Delete one of `leftovers()`."""
        return
