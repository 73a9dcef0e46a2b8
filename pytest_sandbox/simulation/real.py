"""Converts profiles to the real files and sockets with which the native sandbox simulates them."""

import functools
import os
import socket
import sysconfig
from collections.abc import Callable, Sequence

from pytest_sandbox.network.addresses import try_parse_address
from pytest_sandbox.routing.policy import Overrides
from pytest_sandbox.simulation import catalog, spec
from pytest_sandbox.simulation.environment import get_working_directory
from pytest_sandbox.simulation.metadata.server import Server
from pytest_sandbox.simulation.metadata.services import MetadataService
from pytest_sandbox.simulation.paths import ALIASES, normalize_path
from pytest_sandbox.simulation.profile import from_overrides

_SELF = "/proc/self/"
#: Python processes .pth files in name order, and this one needs the paths that others add.
_STUBS = "zz_pytest_sandbox_stubs.pth"


def build_simulation_spec(names: Sequence[str], overrides: Overrides) -> spec.SimulationSpec:
    """Build the spec for a policy's `simulate` and `overrides`."""
    others = overrides._asdict()
    layer = from_overrides(dict.fromkeys(others.pop("unset")), dict(others.pop("files")), **others)
    environment = catalog.load_environment(names, overrides=layer)
    home = normalize_path("/" + environment.env.get("HOME", spec.SimulationSpec().home))
    environment = environment.resolve_paths(home, get_working_directory())
    hidden = (path for path in environment.hidden if not path.startswith("/proc/"))
    files: dict[str, bytes | None] = {path: None for path in hidden if path not in environment.dirs}
    for path, content in environment.files.items():
        if _can_be_real(path):
            files |= dict.fromkeys(_expand_aliases(path), content)
    if environment.modules:
        files[os.path.join(sysconfig.get_path("purelib"), _STUBS)] = _format_stub_line(
            environment.modules
        )
    in_proc = {**dict.fromkeys(environment.hidden), **environment.files}.items()
    proc_self = {path[len(_SELF) :]: content for path, content in in_proc if path.startswith(_SELF)}
    used: set[tuple[str, int]] = set()
    services, hosts = [], []
    for service in environment.services:  # the most specific service wins a shared address
        addresses = {
            (host, service.port) for host in service.hosts if try_parse_address(host)
        } - used
        used |= addresses
        services.append(
            spec.ServiceSpec(tuple(addresses), functools.partial(_start_service, service))
        )
        hosts += [(service.hosts[0], host) for host in service.hosts if not try_parse_address(host)]
    return spec.SimulationSpec(
        files=files,
        proc_self=proc_self,
        directories=tuple(
            alias for path in environment.dirs if path != home for alias in _expand_aliases(path)
        ),
        env={name: value for name, value in environment.env.items() if name != "HOME"},
        user=environment.user,
        home=home,
        hostname=environment.hostname,
        hosts=tuple(hosts),
        services=tuple(services),
    )


def _can_be_real(path: str) -> bool:
    """Return False for new files in /proc, which cannot be mounted, and for /proc/self."""
    if not path.startswith("/proc/"):
        return True
    return not path.startswith(_SELF) and os.path.isfile(path)


def _format_stub_line(modules: list[str]) -> bytes:
    """Return a .pth line that installs stubs for `modules` at every interpreter start."""
    return (
        f"import pytest_sandbox.simulation.stub_modules as m; "
        f"m.install_stubs({modules!a})\n".encode()
    )


def _expand_aliases(path: str) -> list[str]:
    aliases = (item for item in ALIASES.items() if path.startswith(item[1] + "/"))
    return [path, *(alias + path[len(directory) :] for alias, directory in aliases)]


def _start_service(service: MetadataService, listeners: list[socket.socket]) -> Callable[[], None]:
    server = Server()
    for listener in listeners:
        if not service.listens:  # keep the address, so that connections are refused
            listener.close()
            continue
        listener.setblocking(True)
        server.serve_listener(
            listener,
            lambda method, target, headers, body: service.handle_request(method, target, headers),
            service.certificate,
        )
    return server.close
