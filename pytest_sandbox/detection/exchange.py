"""Runs several short HTTP request sequences concurrently, under one deadline.

Uses plain sockets, because a client library would honour proxy variables, follow redirects, and
need threads that outlive the deadline.
"""

import contextlib
import errno
import selectors
import socket
import time
from collections.abc import Generator, Iterable, Mapping
from typing import NamedTuple, TypeVar

REPLY_LIMIT = 1 << 20
T = TypeVar("T")


class ProbeRequest(NamedTuple):
    """An HTTP request to a metadata service."""

    address: str
    path: str
    headers: Mapping[str, str] = {}
    method: str = "GET"


class ProbeResponse(NamedTuple):
    """The response to a `ProbeRequest`."""

    status: int
    headers: dict[str, str]
    text: str


Exchange = Generator[ProbeRequest, ProbeResponse, T | None]


def get_first_result(exchanges: Iterable[Exchange[T]], timeout_seconds: float) -> T | None:
    """Return the first non-None result of `exchanges`. An exchange that raises is dropped."""
    deadline = time.monotonic() + timeout_seconds
    with contextlib.suppress(OSError), contextlib.ExitStack() as sockets:
        selector = sockets.enter_context(selectors.DefaultSelector())

        def start_request(exchange: Exchange[T], request: ProbeRequest) -> None:
            connection = sockets.enter_context(socket.socket())
            connection.setblocking(False)
            if connection.connect_ex((request.address, 80)) in (
                0,
                errno.EINPROGRESS,
                errno.EWOULDBLOCK,
            ):
                selector.register(connection, selectors.EVENT_WRITE, (exchange, request, b""))

        for exchange in exchanges:
            with contextlib.suppress(Exception):
                start_request(exchange, next(exchange))
        while selector.get_map() and (remaining := deadline - time.monotonic()) > 0:
            for key, _ in selector.select(remaining):
                connection, (exchange, request, received) = key.fileobj, key.data
                assert isinstance(connection, socket.socket)
                selector.unregister(connection)
                try:
                    if key.events == selectors.EVENT_WRITE:
                        connection.sendall(_encode_request(request))
                        response = None
                    else:
                        chunk = connection.recv(1 << 16)
                        received += chunk
                        response = _decode_response(received, ended=not chunk)
                    if response:
                        start_request(exchange, exchange.send(response))
                    else:
                        state = exchange, request, received
                        selector.register(connection, selectors.EVENT_READ, state)
                except StopIteration as stop:
                    result: T | None = stop.value
                    if result is not None:
                        return result
                except Exception:  # an arbitrary server may be listening at this address
                    continue
    return None


def _encode_request(request: ProbeRequest) -> bytes:
    # HTTP/1.0 rules out chunked replies.
    headers = {"Host": request.address, "Content-Length": "0", **request.headers}
    lines = [f"{request.method} {request.path} HTTP/1.0", *map(": ".join, headers.items()), "", ""]
    return "\r\n".join(lines).encode("ascii")


def _decode_response(received: bytes, *, ended: bool) -> ProbeResponse | None:
    """Parse the response in `received`, or return None if it is incomplete."""
    head, blank_line, body = received.partition(b"\r\n\r\n")
    if len(received) > REPLY_LIMIT or (ended and not blank_line):
        raise ValueError("not a usable HTTP reply")
    if not blank_line:
        return None
    status, *lines = head.decode("latin-1").split("\r\n")
    fields = (line.partition(":") for line in lines)
    headers = {name.lower(): value.strip() for name, _, value in fields}
    if not ended and len(body) < int(headers.get("content-length", REPLY_LIMIT)):
        return None
    return ProbeResponse(int(status.split()[1]), headers, body.decode("utf-8", "replace"))
