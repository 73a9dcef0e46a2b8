"""Dispatches each simulated request to a user's respx route or to the simulated service.

Requests from all clients arrive through `sockets`, and from httpx also directly while respx patches
it. A user's route therefore applies to all clients, and the router's `calls` records them all.
"""

import contextlib
import functools
import threading
from collections.abc import Mapping
from typing import Any

import anyio
import httpx
import respx
from respx.mocks import HTTPCoreMocker
from respx.models import AllMockedAssertionError, PassThrough

from pytest_sandbox.simulation.in_process.patches import Patches
from pytest_sandbox.simulation.in_process.sockets import Sockets
from pytest_sandbox.simulation.metadata.documents import NoReply
from pytest_sandbox.simulation.metadata.server import TIMEOUT_SECONDS, Responder


class _PendingTimeout(httpx.ReadTimeout):
    """A read timeout that the handler must wait for before raising."""

    @property
    def seconds(self) -> float:
        return min(
            self.request.extensions.get("timeout", {}).get("read") or TIMEOUT_SECONDS,
            TIMEOUT_SECONDS,
        )


class Dispatcher:
    """The request dispatcher. It registers with respx as an additional router."""

    def __init__(self, sockets: Sockets, stopped: threading.Event) -> None:
        self._sockets = sockets
        self._stopped = stopped
        self._lock = threading.Lock()
        self._router: respx.Router | None = None
        self._registered: list[Any] = HTTPCoreMocker.routers

    @property
    def router(self) -> respx.Router:
        """The respx router, created lazily because it doubles a simulation's start-up time."""
        with self._lock:
            self._router = self._router or respx.Router(assert_all_called=False)
            return self._router

    def register_with_respx(self, patches: Patches) -> None:
        self._registered.append(self)
        patches.callback(HTTPCoreMocker.stop)  # does nothing while other routers remain
        patches.callback(self._registered.remove, self)

    def patch_httpx(self) -> None:
        """Let respx intercept httpx, so that routes work for hosts that the sockets refuse."""
        if self in self._registered:
            HTTPCoreMocker.start()

    def handler(self, request: httpx.Request) -> httpx.Response:
        try:
            return self._handle_request(request)
        except _PendingTimeout as timeout:
            self._stopped.wait(timeout.seconds)
            raise

    async def async_handler(self, request: httpx.Request) -> httpx.Response:
        for router in self._list_routers():
            with contextlib.suppress(AllMockedAssertionError):
                return await router.async_handler(request)
        try:
            return self._simulate_response(request)
        except _PendingTimeout as timeout:
            await anyio.sleep(timeout.seconds)
            raise

    def make_responder(self, address: str, port: int) -> Responder:
        return functools.partial(self._respond_to_socket, address, port)

    def _list_routers(self) -> list[respx.Router]:
        """Return later routers, then ours. respx tries the oldest first, so would skip them."""
        registered = list(self._registered)
        later = registered[registered.index(self) + 1 :] if self in registered else []
        return [*later, self.router]

    def _handle_request(self, request: httpx.Request) -> httpx.Response:
        for router in self._list_routers():
            with contextlib.suppress(AllMockedAssertionError):
                return router.handler(request)
        return self._simulate_response(request)

    def _simulate_response(self, request: httpx.Request) -> httpx.Response:
        if self._sockets.is_local(request.url.host):
            raise PassThrough("loopback is real", request=request, origin=respx.Route())
        response = None
        try:
            response = self._query_service(request)
            return response
        finally:
            self.router.record(request, response=response)

    def _query_service(self, request: httpx.Request) -> httpx.Response:
        url = request.url
        port = url.port or (443 if url.scheme == "https" else 80)
        service = self._sockets.get_service(url.host, port)
        if service is None:
            self._sockets.refused.append((url.host, port))
            raise httpx.ConnectError(self._sockets.format_refusal(url.host), request=request)
        with contextlib.suppress(NoReply):
            target = url.raw_path.decode()
            status, text, headers = service.handle_request(request.method, target, request.headers)
            return httpx.Response(status, text=text, headers=headers, request=request)
        raise _PendingTimeout("timed out", request=request)

    def _respond_to_socket(
        self,
        address: str,
        port: int,
        method: str,
        target: str,
        headers: Mapping[str, str],
        body: bytes,
    ) -> tuple[int, bytes, Any]:
        request_headers = httpx.Headers(headers, encoding="latin-1")
        # The socket sees only an address, but routes match the name in the Host header.
        host_header = request_headers.get("host", "").partition(":")[0]
        host = host_header if self._sockets.get_service(host_header, port) else address
        service = self._sockets.get_service(host, port)
        scheme = "https" if service and service.certificate else "http"
        try:
            url = httpx.URL(scheme=scheme, host=host, port=port, raw_path=target.encode())
            request = httpx.Request(method, url, headers=request_headers, content=body)
            try:
                response = self._handle_request(request)
            except PassThrough:  # a pass-through route falls back to the simulated service
                response = self._query_service(request)
        except httpx.TimeoutException:
            raise NoReply from None
        except (httpx.TransportError, httpx.InvalidURL, UnicodeError) as error:
            raise ConnectionAbortedError from error
        excluded = ("content-length", "content-encoding", "transfer-encoding")
        response_headers = {
            name.decode("latin-1"): value.decode("latin-1")
            for name, value in response.headers.raw
            if name.decode("latin-1").lower() not in excluded
        }
        return response.status_code, response.read(), response_headers
