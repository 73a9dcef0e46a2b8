"""Redirects connections to simulated services to loopback, and refuses all other hosts.

Patching at the socket level covers requests, urllib3, urllib, aiohttp and other clients.
"""

import _socket
import errno
import functools
import os
import socket
import sys
import urllib.request
from collections.abc import Callable
from typing import Any

from pytest_sandbox.network.addresses import is_metadata_address, try_parse_address
from pytest_sandbox.simulation.environment import SimulatedEnvironment
from pytest_sandbox.simulation.in_process.patches import Patches
from pytest_sandbox.simulation.metadata.server import Responder, Server
from pytest_sandbox.simulation.metadata.services import MetadataService, find_service

_LOOPBACK = {socket.AF_INET: "127.0.0.1", socket.AF_INET6: "::1"}


class Sockets:
    """Patches `socket` to present the simulated machine's network."""

    def __init__(self, environment: SimulatedEnvironment, server: Server) -> None:
        self._environment = environment
        self._server = server
        #: The (host, port) of each refused connection or lookup.
        self.refused: list[tuple[str, int | None]] = []

    def is_local(self, host: str) -> bool:
        if address := try_parse_address(host):
            return address.is_loopback or address.is_unspecified
        name = host.lower().rstrip(".")
        return name in ("", "localhost", self._environment.hostname.lower()) or name.endswith(
            ".localhost"
        )

    def get_service(self, host: str, port: int) -> MetadataService | None:
        return find_service(self._environment.services, str(try_parse_address(host) or host), port)

    def is_metadata(self, host: str) -> bool:
        """Return True if `host` is a simulated service or a real cloud's metadata address."""
        address = try_parse_address(host)
        if address and is_metadata_address(address):
            return True
        return any(host in service.hosts for service in self._environment.services)

    def list_host_names(self) -> list[tuple[str, int, str]]:
        """Return (name, port, address) for each host name of each service."""
        return [
            (host, service.port, service.hosts[0])
            for service in self._environment.services
            for host in service.hosts
            if not try_parse_address(host)
        ]

    def open_connection(self, host: str, port: int) -> socket.socket:
        """Connect to a simulated service, whether or not the patches are active."""
        client = socket.socket()
        try:
            self._redirect_connect(_socket.socket.connect, client, (host, port))
        except OSError:
            client.close()
            raise
        return client

    def install_patches(self, patches: Patches, responder: Callable[[str, int], Responder]) -> None:
        self._responder = responder

        def connect_ex(real: Any, client: socket.socket, address: Any) -> Any:
            try:
                return self._redirect_connect(real, client, address)
            except ConnectionRefusedError:
                return errno.ECONNREFUSED

        patches.wrap_function(socket.socket, "connect", self._redirect_connect)
        patches.wrap_function(socket.socket, "connect_ex", connect_ex)
        patches.wrap_function(socket.socket, "sendto", functools.partial(self._redirect_send, 1))
        patches.wrap_function(socket.socket, "sendmsg", functools.partial(self._redirect_send, 3))
        patches.wrap_function(socket, "getaddrinfo", self._get_address_info)
        patches.wrap_function(socket, "gethostbyname", lambda real, host: self._resolve_host(host))
        patches.wrap_function(
            socket, "gethostbyname_ex", lambda real, host: (host, [], [self._resolve_host(host)])
        )
        patches.wrap_function(socket, "gethostbyaddr", self._get_host_by_address)
        patches.wrap_function(
            socket,
            "getnameinfo",
            lambda real, address, flags: real(address, flags | socket.NI_NUMERICHOST),
        )
        # With no proxy variable set, urllib, requests and httpx use the system's proxy.
        for name in ("getproxies_registry", "getproxies_macosx_sysconf"):
            patches.wrap_function(urllib.request, name, lambda real: {})
        if sys.platform == "win32":
            from asyncio.windows_events import IocpProactor

            self.patch_proactor(IocpProactor, patches)
        # With aiodns installed, aiohttp would send its own DNS packets.
        if connector := sys.modules.get("aiohttp.connector"):
            threaded = sys.modules["aiohttp.resolver"].ThreadedResolver
            patches.set_attribute(connector, "DefaultResolver", threaded)

    def patch_proactor(self, proactor: type, patches: Patches) -> None:
        """Patch asyncio's Windows proactor, which bypasses `socket.connect` and `sendto`."""

        def connect_proactor(real: Any, owner: Any, conn: socket.socket, address: Any) -> Any:
            return self._redirect_connect(functools.partial(real, owner), conn, address)

        def send_datagram(
            real: Any, owner: Any, conn: socket.socket, buf: Any, flags: int = 0, addr: Any = None
        ) -> Any:
            return self._redirect_send(2, functools.partial(real, owner), conn, buf, flags, addr)

        patches.wrap_function(proactor, "connect", connect_proactor)
        patches.wrap_function(proactor, "sendto", send_datagram)

    def _redirect_connect(self, real: Any, client: socket.socket, address: Any) -> Any:
        if client.family not in _LOOPBACK or not isinstance(address, tuple):
            return real(client, address)
        host, port = os.fsdecode(address[0]), address[1]
        if self.is_local(host):
            return real(client, self._to_loopback(client, address))
        service = self.get_service(host, port)
        if client.type != socket.SOCK_STREAM or not service:
            raise self._record_refusal(host, port)
        with socket.socket(client.family) as listener:
            listener.bind((_LOOPBACK[client.family], 0))
            listener.listen()
            listener.settimeout(5)
            try:
                outcome = real(client, listener.getsockname())
            except BlockingIOError:  # asyncio: the kernel completes it without the client's help
                outcome = None
            self._server.serve_connection(
                listener.accept()[0], self._responder(host, port), service.certificate
            )
        return outcome

    def _redirect_send(
        self, address_index: int, real: Any, sender: socket.socket, *args: Any
    ) -> Any:
        if sender.family in _LOOPBACK and len(args) > address_index and args[-1]:
            host, port = os.fsdecode(args[-1][0]), args[-1][1]
            if not self.is_local(host):
                raise self._record_refusal(host, port)
            args = (*args[:-1], self._to_loopback(sender, args[-1]))
        return real(sender, *args)

    def _to_loopback(self, client: socket.socket, address: tuple[Any, ...]) -> tuple[Any, ...]:
        """Replace a local host name with the loopback address, to avoid a real DNS lookup."""
        is_name = address[0] and not try_parse_address(os.fsdecode(address[0]))
        return (_LOOPBACK[client.family], *address[1:]) if is_name else address

    def _record_refusal(self, host: str, port: int) -> OSError:
        self.refused.append((host, port))
        return ConnectionRefusedError(errno.ECONNREFUSED, self.format_refusal(f"{host}:{port}"))

    def format_refusal(self, target: str) -> str:
        return f"{target} cannot be reached while {self._environment.name!r} is simulated"

    def _resolve_host(self, host: str | bytes) -> str:
        name = os.fsdecode(host).lower().rstrip(".")
        if try_parse_address(name):
            return name
        if self.is_local(name):
            return _LOOPBACK[socket.AF_INET]
        for service in self._environment.services:
            if name in service.hosts:
                return service.hosts[0]
        self.refused.append((name, None))
        raise socket.gaierror(socket.EAI_NONAME, self.format_refusal(name))

    def _get_address_info(self, real: Any, host: Any, port: Any, *args: Any, **kwargs: Any) -> Any:
        if not host or host in ("localhost", b"localhost"):
            return real(host, port, *args, **kwargs)
        resolved = self._resolve_host(host)
        if self.is_local(resolved):
            return real(resolved, port, *args, **kwargs)
        # Call the real function with a numeric placeholder address, which needs no lookup.
        placeholder = _LOOPBACK[socket.AF_INET6 if ":" in resolved else socket.AF_INET]
        entries = real(placeholder, port, *args, **kwargs)
        return [(*entry[:4], (resolved, *entry[4][1:])) for entry in entries]

    def _get_host_by_address(self, real: Any, host: str) -> tuple[str, list[str], list[str]]:
        if not self.is_local(host):
            raise socket.herror(1, self.format_refusal(host))
        name = host if host == self._environment.hostname else "localhost"
        return name, [], [self._resolve_host(host)]
