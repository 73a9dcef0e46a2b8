"""A minimal HTTP client for the calls that every run makes to a local engine's socket.

Importing the SDK takes longer than all these calls together. The SDK handles every other call, and
every other kind of engine.
"""

import errno
import http.client
import json
import os
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlencode

_DEFAULT = "/var/run/docker.sock"


class EngineError(Exception):
    """An error response, with the attributes of the SDK's APIError."""

    def __init__(self, status_code: int, explanation: str) -> None:
        super().__init__(explanation)
        self.status_code, self.explanation = status_code, explanation


def find_local_socket() -> str | None:
    """Return the engine's Unix socket path, or None if only the SDK can determine it."""
    address = os.environ.get("DOCKER_HOST")
    if not address and not os.environ.get("DOCKER_CONTEXT"):
        directory = os.environ.get("DOCKER_CONFIG") or os.path.expanduser("~/.docker")
        try:
            context = json.loads(Path(directory, "config.json").read_bytes())["currentContext"]
        except (OSError, ValueError, LookupError, TypeError):
            context = None
        if context in (None, "", "default"):
            return next(filter(_is_listening, _iter_default_sockets()), _DEFAULT)
    return address.removeprefix("unix://") if address and address.startswith("unix:///") else None


def _iter_default_sockets() -> Iterator[str]:
    """Yield candidate socket paths: Docker's, then Podman's rootless, then its rootful."""
    runtime = os.environ.get("XDG_RUNTIME_DIR") or f"/run/user/{os.getuid()}"
    yield from (_DEFAULT, f"{runtime}/docker.sock")
    if (named := os.environ.get("CONTAINER_HOST", "")).startswith("unix:///"):
        yield named.removeprefix("unix://")
    yield from (f"{runtime}/podman/podman.sock", "/run/podman/podman.sock")
    if sys.platform == "darwin":  # `podman machine`, of version 5 and of 4
        yield os.path.join(
            os.environ.get("TMPDIR", "/tmp"), "podman/podman-machine-default-api.sock"
        )
        yield os.path.expanduser("~/.local/share/containers/podman/machine/qemu/podman.sock")


def _is_listening(path: str) -> bool:
    """Return True if `path` accepts connections. A stopped engine leaves a stale socket."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.setblocking(False)
        try:
            return connection.connect_ex(path) in (0, errno.EAGAIN)
        except OSError:  # the path is too long
            return False


class LocalEngine:
    """A partial `docker.APIClient`. Raises OSError if the engine does not respond."""

    def __init__(self, path: str, sdk_client: Callable[[], Any], timeout: float) -> None:
        self.path, self._sdk_client = path, sdk_client
        self.timeout = timeout
        self._prefix = ""
        with (
            self._open_connection() as connection,
            self._request(connection, "GET", "/_ping") as response,
        ):
            if version := response.getheader("Api-Version"):
                self._prefix = f"/v{version}"

    def __getattr__(self, name: str) -> Any:
        return getattr(self._sdk_client(), name)

    def inspect_image(self, name: str) -> Any:
        return self._request_json("GET", f"/images/{quote(name, safe='/:@')}/json")

    def create_container_from_config(self, config: dict[str, Any], name: str) -> Any:
        return self._request_json("POST", f"/containers/create?name={name}", json.dumps(config))

    def attach_socket(self, name: str, params: dict[str, Any]) -> socket.socket:
        path = f"/containers/{name}/attach?{urlencode(params)}"
        with self._open_connection() as connection:
            self._request(connection, "POST", path, upgrade=True).close()
            connection.settimeout(None)
            return connection.dup()

    def start(self, name: str) -> None:
        self._request_json("POST", f"/containers/{name}/start")

    def rename(self, container: str, name: str) -> None:
        self._request_json("POST", f"/containers/{container}/rename?name={name}")

    def create_volume(self, name: str, labels: dict[str, str]) -> None:
        self._request_json("POST", "/volumes/create", json.dumps({"Name": name, "Labels": labels}))

    def remove_volume(self, name: str) -> None:
        self._request_json("DELETE", f"/volumes/{name}")

    def wait(self, name: str, timeout: float, condition: str) -> None:
        self._request_json(
            "POST", f"/containers/{name}/wait?condition={condition}", timeout=timeout
        )

    def _request_json(
        self, method: str, path: str, body: str = "", timeout: float | None = None
    ) -> Any:
        with (
            self._open_connection(timeout) as connection,
            self._request(connection, method, path, body) as response,
        ):
            return json.loads(response.read() or "null")

    @contextmanager
    def _open_connection(self, timeout: float | None = None) -> Iterator[socket.socket]:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(timeout or self.timeout)
            connection.connect(self.path)
            try:
                yield connection
            except http.client.HTTPException as error:
                raise ConnectionError(f"the reply is not valid HTTP: {error!r}") from None

    def _request(
        self,
        connection: socket.socket,
        method: str,
        path: str,
        body: str = "",
        *,
        upgrade: bool = False,
    ) -> http.client.HTTPResponse:
        """Return the response with its body unread. Raises EngineError for an error status."""
        headers = {"Content-Type": "application/json"}
        headers |= {"Connection": "Upgrade", "Upgrade": "tcp"} if upgrade else {}
        client = http.client.HTTPConnection("docker")
        client.sock = connection
        client.request(method, self._prefix + path, body.encode(), headers)
        # `getresponse` would close the socket after a reply without a length, as an attach has.
        response = http.client.HTTPResponse(connection, method=method)
        if upgrade:  # a larger buffer would consume the start of the container's stream
            response.fp.close()
            response.fp = connection.makefile("rb", buffering=1)
        response.begin()
        if response.status >= 400:
            with response:
                raise EngineError(response.status, _parse_error_message(response.read()))
        return response


def _parse_error_message(reply: bytes) -> str:
    try:
        return str(json.loads(reply)["message"])
    except (ValueError, KeyError, TypeError):
        return reply.decode(errors="replace").strip()
