"""Patches `socket` to record names that do not resolve and connections that fail."""

import errno
import select
import socket
from collections.abc import Callable
from typing import Any

from pytest_sandbox.guest.lookups.log import LookupLog
from pytest_sandbox.guest.lookups.wrapping import SOCKET_CLASS, observe_calls
from pytest_sandbox.protocol.to_host import LookupKind

_REFUSED = (errno.ECONNREFUSED, errno.ENETUNREACH, errno.EHOSTUNREACH, errno.EACCES, errno.EPERM)
_BIND_ERRORS = (errno.ENOENT, errno.EACCES, errno.EROFS)


def watch_sockets(log: LookupLog, record_path: Callable[[Any, LookupKind], None]) -> None:
    """Install the watchers. `record_path` receives missing or unbindable Unix socket paths."""

    def record_address(host: Any, port: object, *, is_found: bool) -> None:
        name = host.decode() if isinstance(host, bytes) else str(host)
        if host and (log.audits or not is_found):
            number = port if str(port).isdecimal() else 0
            log.record_lookup("address", f"{name.lower()}:{number}", name, is_found=is_found)

    def on_resolve(outcome: object, host: Any, port: object = 0, *_: Any, **kwargs: Any) -> None:
        if isinstance(outcome, socket.gaierror):
            record_address(host, port, is_found=False)

    def on_connect(outcome: object, sock: socket.socket, address: Any) -> None:
        code = outcome.errno if isinstance(outcome, OSError) else outcome
        if sock.family == socket.AF_UNIX:
            if code in (errno.ENOENT, errno.EACCES):
                record_path(address, "path")
        elif code == errno.EINPROGRESS:
            record_address(*address[:2], is_found=not _has_failed(sock))
        elif not code or code in _REFUSED:
            record_address(*address[:2], is_found=not code)

    def on_bind(error: OSError, sock: socket.socket, address: Any) -> None:
        if sock.family == socket.AF_UNIX and error.errno in _BIND_ERRORS:
            record_path(address, "write")

    observe_calls(SOCKET_CLASS, "bind", on_bind)
    for name in ("getaddrinfo", "gethostbyname"):
        observe_calls(socket, name, on_resolve)
    observe_calls(socket.socket, "connect", on_connect, on_success=log.audits)
    observe_calls(socket.socket, "connect_ex", on_connect, on_success=True)


def _has_failed(sock: socket.socket) -> bool:
    """Poll for a loopback refusal, which is immediate, without clearing the socket's error."""
    poller = select.poll()
    poller.register(sock, 0)
    return bool(poller.poll(0))
