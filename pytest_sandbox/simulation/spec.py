"""The files, identity and services that a sandbox needs to implement `policy.simulate`."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    import socket


class ServiceSpec(NamedTuple):
    """A service that the host serves on the sandbox's private loopback interface."""

    #: (IP address, port) pairs. The addresses are added to the loopback device; an IPv6 one is
    #: left out on a machine without IPv6.
    addresses: tuple[tuple[str, int], ...]
    #: Takes over the listening sockets, and returns a function that stops and closes them.
    start: "Callable[[list[socket.socket]], Callable[[], None]]"


class SimulationSpec(NamedTuple):
    """The files, identity and services that a sandbox simulates. The defaults match no provider."""

    #: Absolute path -> content, added or replaced; None removes the path. Content that starts
    #: with `#!` is executable. Under /proc a file can only be replaced.
    files: Mapping[str, bytes | None] = {}
    #: Like `files`, for every process's /proc/self, keyed by relative path.
    proc_self: Mapping[str, bytes | None] = {}
    directories: tuple[str, ...] = ()
    #: Variables to set. `Request.env` takes precedence.
    env: Mapping[str, str] = {}
    #: The name in the user database. The numeric id stays the host user's.
    user: str | None = None
    #: A suffix is added if the project or the interpreter is under this path.
    home: str = "/home/sandbox"
    hostname: str = "sandbox"
    #: (IP address, name) pairs added to /etc/hosts.
    hosts: tuple[tuple[str, str], ...] = ()
    services: tuple[ServiceSpec, ...] = ()
