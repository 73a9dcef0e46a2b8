"""Starts serving the sockets that a launcher has sent for its network."""

import _socket
import functools
from collections.abc import Callable

from pytest_sandbox.providers.native.network.watcher import Watcher
from pytest_sandbox.workspace.request import Request


def serve_network(
    request: Request, sockets: list[_socket.socket], new_socket: Callable[[], int]
) -> Callable[[], None]:
    """Serve the capture sockets, or one socket to Landlock's supervisor; return `stop`."""
    watcher = Watcher(request)

    @functools.cache
    def get_handler() -> Callable[[bytes], None]:
        if sockets[0].family == _socket.AF_UNIX:
            from pytest_sandbox.providers.native.network.supervisor_queries import (
                SupervisorQueryHandler,
            )

            return SupervisorQueryHandler(sockets[0], watcher).handle_query
        from pytest_sandbox.network.gateway import Gateway
        from pytest_sandbox.providers.native.network.namespace import NativeNamespace

        namespace = NativeNamespace(sockets[0], new_socket, watcher.threads)
        return Gateway(watcher.firewall, namespace, watcher.threads).route_packet

    for socket in sockets:
        watcher.watch_socket(socket, lambda message, _: get_handler()(message))
    return watcher.start()
