"""The host side of a native sandbox."""

import _socket
import copy
import os
import sys
from collections.abc import Callable, Mapping, Sequence

from pytest_sandbox.confined import OBSERVE_VARIABLE, is_observation_off
from pytest_sandbox.filesystem.mounts import is_memory_backed
from pytest_sandbox.filesystem.scratch import generate_scratch_path
from pytest_sandbox.kernel.id_maps import map_ids
from pytest_sandbox.paths import ensure_cache_directory, is_within
from pytest_sandbox.providers import protocol
from pytest_sandbox.providers.native import machine
from pytest_sandbox.providers.native.connection import (
    LaunchedProcess,
    Launcher,
    MechanismRefusedError,
)
from pytest_sandbox.providers.native.launcher import process_cap
from pytest_sandbox.providers.native.launcher.spec import (
    CACHED_COPIES,
    PRIVATE,
    WRITE,
    ScratchPaths,
    Spec,
)
from pytest_sandbox.providers.native.namespaces.ownership import can_copy_up
from pytest_sandbox.providers.native.network.start import serve_network
from pytest_sandbox.providers.native.plan import MountPlan
from pytest_sandbox.providers.native.uv_wrapper import install_uv_wrapper
from pytest_sandbox.providers.native.variables import build_machine_variables, remap_variables
from pytest_sandbox.routing.policy import Policy
from pytest_sandbox.simulation.spec import ServiceSpec, SimulationSpec
from pytest_sandbox.workspace.pathmap import PathMap

#: Later versions of Landlock are used as if they were this one.
NEWEST_LANDLOCK = 10
#: The mechanisms without a private root, and the policy fields that each cannot enforce.
_DECLINED = {"landlock": ("simulate",), "seatbelt": ("simulate", "memory", "gpu", "hosts")}
_DISPLAY_NAMES = {"hosts": "a list of hosts in `network`"}


class NativeSandbox(protocol.Sandbox):
    """Computes the mount plan and has a launcher build the sandbox."""

    def __init__(self, launcher: Launcher, mechanism: str, request: protocol.Request) -> None:
        """Finish starting `launcher`, which boots while the plan is computed."""
        self._launcher = launcher
        self._service_stops: list[Callable[[], None]] = []
        self.python = os.path.abspath(sys.executable)
        self.root = project = request.project.root
        policy = request.policy
        for name in _DECLINED.get(mechanism, ()):
            if getattr(policy, name):
                raise MechanismRefusedError(
                    f"it cannot hold {_DISPLAY_NAMES.get(name, f'`{name}`')}"
                )
        if mechanism not in _DECLINED and (ipv6 := policy.ipv6_hosts):
            raise MechanismRefusedError(
                f"it cannot reach an IPv6 address such as {ipv6[0]}, only a name for it"
            )
        program = _find_program(mechanism, project)
        layout = MountPlan(request)
        request.left_out(layout.hidden)
        scratch = machine.choose_scratch_path(project, policy.write)
        if mechanism in _DECLINED:
            simulation, services, paths = SimulationSpec(), [], ScratchPaths(scratch, project)
            self.root, self.mirror = paths.root, paths.mirror
            layout.home, layout.temp = paths.home, paths.temp
        else:
            simulation = get_simulation_spec(policy)
            services = _list_services(simulation, policy)
            layout.add_root_entries(simulation)
        self.shared_temp = request.shared_temp
        if self.shared_temp:
            layout.plan[self.shared_temp] = (WRITE, b"")
        self._layout, self._paths = layout, PathMap(project, self.root)
        variables = build_machine_variables(layout, request, simulation.user, mechanism)
        self._env = {**variables, **simulation.env, **request.env}
        self._spec = Spec(
            program=program,
            plan=layout.plan,
            project=project,
            can_overlay=_can_overlay(mechanism, project, layout),
            hidden=layout.hidden,
            scratch=scratch,
            shared_scratch=os.path.dirname(self.shared_temp),
            history=layout.history,
            cached_copies=_get_copy_cache(mechanism, request, scratch),
            revealed=layout.revealed,
            network=policy.network,
            reaches_outside=None if policy.simulate else bool(policy.network or policy.hosts),
            memory=policy.memory,
            hostname=simulation.hostname,
            proc_self=dict(simulation.proc_self),
            listeners=[address for service in services for address in service.addresses],
            host_ports=policy.host_ports,
            newest_landlock=NEWEST_LANDLOCK,
            observes=request.observes_calls
            and not is_observation_off(request.env.get(OBSERVE_VARIABLE)),
            sandbox_count=request.nesting.sandbox_count
            if request.nesting and mechanism == "namespaces"
            else 1,
            parent=None,
        )
        launcher.pid = int(launcher.wait_until_ready()[0])
        try:
            if mechanism == "namespaces":
                map_ids(launcher.pid)
        except OSError as error:
            raise MechanismRefusedError(f"mapping user ids: {error.strerror}") from None
        launcher.send_spec(self._spec)
        view, descriptors = launcher.wait_until_ready()
        if mechanism in _DECLINED and (path := self._env.get("PATH")):
            self._env["PATH"] = install_uv_wrapper(path, f"{paths.startup}/bin", self._paths)
        self.changes = layout.changes if view == "overlay" else None
        self.original = layout.original if view == "overlay" else None
        if mechanism == "landlock":  # the host's project is readable
            self.original = project
            self.private = paths.home, paths.temp, f"{scratch}/shm"
        elif mechanism not in _DECLINED:
            self.private = tuple(path for path, (kind, _) in layout.plan.items() if kind == PRIVATE)
        self.mechanism = mechanism if view == "overlay" else f"{mechanism}, project {view}"
        self.can_nest = self.mechanism == "namespaces"
        sockets = [_socket.socket(fileno=descriptor) for descriptor in descriptors]
        listeners = [sock.detach() for sock in sockets if sock.type == _socket.SOCK_STREAM]
        if not process_cap.is_possible(has_pid_namespace=mechanism not in _DECLINED):
            self.mechanism += ", no process cap"
        if services:
            self._start_services(services, listeners)
        #: True if the raw sockets that observe subprocesses' connections could not be created.
        self.is_degraded = False
        if others := [sock for sock in sockets if sock.fileno() >= 0]:
            self._service_stops.append(serve_network(request, others, launcher.create_socket))
        elif mechanism != "seatbelt" and (policy.network or policy.hosts):
            self.stop()
            raise MechanismRefusedError("it is refused the raw sockets that `network` takes")
        elif mechanism not in _DECLINED and not policy.simulate:
            self.is_degraded = True
            self.mechanism += ", subprocesses' blocked connections not reported"

    def start_nested(self, request: protocol.Request, init_pid: int) -> "NativeSandbox":
        """Start a sandbox with this one's plan around `init_pid`. It ends when this one does."""
        nested = copy.copy(self)
        nested._launcher = launcher = Launcher("nested", may_fork=True)
        nested._service_stops = []
        scratch = generate_scratch_path(self._spec.scratch)
        fields = {"scratch": scratch, "parent": (self._launcher.pid, init_pid)}
        try:
            launcher.wait_until_ready()
            launcher.send_spec(Spec(**vars(self._spec) | fields))
            view, descriptors = launcher.wait_until_ready()
            if sockets := [_socket.socket(fileno=descriptor) for descriptor in descriptors]:
                nested._service_stops.append(
                    serve_network(request, sockets, launcher.create_socket)
                )
            if view != "overlay" or not (sockets or self.is_degraded):
                raise MechanismRefusedError("it lacks an overlay or the raw sockets")
        except BaseException:
            nested.stop()
            raise
        request.left_out(self._layout.hidden)
        return nested

    def spawn(self, argv: Sequence[str], *, env: Mapping[str, str], cwd: str) -> LaunchedProcess:
        env = remap_variables({**self._env, **env}, self._layout, self._paths)
        return self._launcher.spawn(argv, env, cwd)

    def stop(self) -> None:
        self._launcher.stop()
        while self._service_stops:
            self._service_stops.pop()()

    def _start_services(self, services: list[ServiceSpec], descriptors: list[int]) -> None:
        import socket

        sockets = (socket.socket(fileno=descriptor) for descriptor in descriptors)
        listeners = {_normalize_address(*sock.getsockname()[:2]): sock for sock in sockets}
        for service in services:
            addresses = (_normalize_address(*address) for address in service.addresses)
            service_listeners = [
                listeners[address] for address in addresses if address in listeners
            ]
            self._service_stops.append(service.start(service_listeners))


def get_simulation_spec(policy: Policy) -> SimulationSpec:
    if policy.simulate:
        from pytest_sandbox.simulation.real import build_simulation_spec

        return build_simulation_spec(policy.simulate, policy.overrides)
    return SimulationSpec()


def _normalize_address(host: str, port: int) -> tuple[bytes, int]:
    import socket

    return socket.inet_pton(socket.AF_INET6 if ":" in host else socket.AF_INET, host), port


def _list_services(simulation: SimulationSpec, policy: Policy) -> list[ServiceSpec]:
    if policy.simulate and (policy.network or policy.hosts):
        raise MechanismRefusedError(
            "a simulated service needs a private network, which `network` rules out"
        )
    if not policy.host_ports:
        return list(simulation.services)
    from pytest_sandbox.providers.native.network.host_ports import create_host_ports_service

    return [*simulation.services, create_host_ports_service(policy.host_ports)]


def _find_program(mechanism: str, project: str) -> str:
    if mechanism != "bubblewrap":
        return "/usr/bin/sandbox-exec" if mechanism == "seatbelt" else ""
    for directory in machine.get_search_path("PATH"):
        path = os.path.join(directory, "bwrap")
        # bwrap runs unconfined, so never use one from the project.
        if os.access(path, os.X_OK) and not is_within(os.path.realpath(path), project):
            return path
    raise MechanismRefusedError("bwrap is not installed")


def _can_overlay(mechanism: str, project: str, layout: MountPlan) -> bool:
    if mechanism in _DECLINED:
        return False
    maps_all_ids = mechanism == "namespaces" and os.geteuid() == 0
    return maps_all_ids or can_copy_up(project, {*layout.plan, *layout.hidden})


def _get_copy_cache(mechanism: str, request: protocol.Request, scratch: str) -> str:
    """Return the cache directory for project copies, or "" if caching does not apply.

    On tmpfs a copy would consume memory, and writes to mapped files would not be detected.
    """
    if mechanism != "landlock" or request.project.is_screened:
        return ""
    device = os.stat(os.path.dirname(scratch)).st_dev
    return "" if is_memory_backed(device) else ensure_cache_directory(CACHED_COPIES)
