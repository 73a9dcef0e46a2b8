"""Routes uvloop and pycurl, which make their own system calls, through Python's sockets."""

import functools
import importlib
import os
import socket
from contextlib import suppress
from typing import Any

from pytest_sandbox.simulation.in_process.patches import Patches
from pytest_sandbox.simulation.in_process.sockets import Sockets
from pytest_sandbox.simulation.in_process.subprocesses import Subprocesses

_ALREADY_CONNECTED = 2


def patch_clients(sockets: Sockets, subprocesses: Subprocesses, patches: Patches) -> None:
    if uvloop := _import_optional("uvloop"):
        _patch_uvloop(uvloop.Loop, sockets, subprocesses, patches)
    if pycurl := _import_optional("pycurl"):
        _patch_pycurl(pycurl, sockets, patches)


@functools.cache
def _import_optional(name: str) -> Any:
    """Import `name` if installed. Done eagerly, since the test may import it mid-simulation."""
    with suppress(ImportError):
        return importlib.import_module(name)
    return None


def _patch_uvloop(
    loop_class: type, sockets: Sockets, subprocesses: Subprocesses, patches: Patches
) -> None:
    async def getaddrinfo(real: Any, loop: Any, host: Any, port: Any, **options: Any) -> Any:
        return socket.getaddrinfo(host, port, **options)

    async def create_connection(
        real: Any,
        loop: Any,
        protocol_factory: Any,
        host: Any = None,
        port: Any = None,
        **options: Any,
    ) -> Any:
        if host is None or sockets.is_local(os.fsdecode(host)):
            return await real(loop, protocol_factory, host, port, **options)
        address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][4]
        if options.get("ssl") and options.get("server_hostname") is None:
            options["server_hostname"] = host
        options["sock"] = sockets.open_connection(str(address[0]), int(address[1]))
        return await real(loop, protocol_factory, **options)

    async def sock_connect(real: Any, loop: Any, sock: socket.socket, address: Any) -> Any:
        if isinstance(address, tuple) and not sockets.is_local(os.fsdecode(address[0])):
            return sock.connect(address)  # at once, or refused
        return await real(loop, sock, address)

    async def spawn(
        real: Any, loop: Any, protocol_factory: Any, *command: Any, **options: Any
    ) -> Any:
        options["env"] = subprocesses.build_environment(command, options.get("env"))
        # Only with this does uvloop run Python's fork hooks, which give the child its filter.
        options["preexec_fn"] = options.get("preexec_fn") or (lambda: None)
        return await real(loop, protocol_factory, *command, **options)

    for name in ("subprocess_exec", "subprocess_shell"):
        patches.wrap_function(loop_class, name, spawn)
    for replacement in (getaddrinfo, create_connection, sock_connect):
        patches.wrap_function(loop_class, replacement.__name__, replacement)


def _patch_pycurl(pycurl: Any, sockets: Sockets, patches: Patches) -> None:
    """Configure each handle when it is used, since it may predate the simulation."""
    names = sockets.list_host_names()
    opened: dict[int, tuple[socket.socket, bool]] = {}

    def open_socket(key: int, purpose: int, address: Any) -> Any:
        if is_remote := isinstance(address.addr, tuple) and not sockets.is_local(address.addr[0]):
            try:
                connection = sockets.open_connection(*address.addr[:2])
            except OSError:
                return pycurl.SOCKET_BAD
        else:
            connection = socket.socket(address.family, address.socktype, address.protocol)
        opened[key] = connection, is_remote
        return connection

    def take_socket(key: int, descriptor: int, purpose: int) -> int:
        if key not in opened:  # one that libcurl accepted
            return 0
        connection, is_connected = opened.pop(key)
        connection.close()  # pycurl has made a copy
        return _ALREADY_CONNECTED if is_connected else 0

    def restore_handle(handle: Any) -> None:
        with suppress(pycurl.error):  # it is closed
            handle.unsetopt(pycurl.OPENSOCKETFUNCTION)
            handle.unsetopt(pycurl.SOCKOPTFUNCTION)
            handle.setopt(pycurl.RESOLVE, [f"-{name}:{port}" for name, port, _ in names])
            handle.setopt(pycurl.FRESH_CONNECT, False)

    def prepare_handle(handle: Any) -> None:
        handle.setopt(pycurl.OPENSOCKETFUNCTION, functools.partial(open_socket, id(handle)))
        handle.setopt(pycurl.SOCKOPTFUNCTION, functools.partial(take_socket, id(handle)))
        handle.setopt(pycurl.RESOLVE, [":".join(map(str, entry)) for entry in names])
        # a pooled connection may be to the real service
        handle.setopt(pycurl.FRESH_CONNECT, True)
        patches.callback(restore_handle, handle)

    def run_transfer(real: Any, handle: Any) -> Any:
        prepare_handle(handle)
        return real(handle)

    def add_handle(real: Any, multi: Any, handle: Any) -> Any:
        prepare_handle(handle)
        return real(multi, handle)

    for name in ("perform", "perform_rb", "perform_rs"):
        patches.wrap_function(pycurl.Curl, name, run_transfer)
    patches.wrap_function(pycurl.CurlMulti, "add_handle", add_handle)
