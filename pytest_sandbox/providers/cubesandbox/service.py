"""The `cubesandbox` SDK as a `CloudAPI`, with plain HTTP for what the SDK lacks."""

import contextlib
from collections.abc import Iterator
from datetime import datetime
from typing import Any

import cubesandbox  # type: ignore[import-untyped]
import httpx

from pytest_sandbox.providers.cloud.service import CloudAPI, Machine, MachineSpec, RemoteCommand
from pytest_sandbox.providers.cubesandbox.envd import PORT, Envd, EnvdCommand, check_response
from pytest_sandbox.providers.cubesandbox.settings import CubeSettings

# Since 0.8.0 the server rejects a larger `limit`. Earlier versions send no second page.
_MAX_PAGE_SIZE = 1000


class CubeService(CloudAPI):
    """The adapter for CubeSandbox's API."""

    is_idempotent = False

    def __init__(self, settings: CubeSettings) -> None:
        self._settings = settings
        self._connected: dict[str, Any] = {}
        self._config = cubesandbox.Config(
            api_url=settings.endpoint,
            api_key=settings.key or None,
            proxy_node_ip=settings.proxy_node or None,
            proxy_port=settings.proxy_port,
            sandbox_domain=settings.domain,
            request_timeout=settings.request_timeout,
        )
        headers = {"X-API-Key": settings.key} if settings.key else {}
        self._api = httpx.Client(
            base_url=settings.endpoint, headers=headers, timeout=settings.request_timeout
        )
        # Like the SDK's own, sandbox traffic goes straight to the cluster's proxy.
        self._proxy = httpx.Client(
            headers=headers, timeout=settings.request_timeout, trust_env=False
        )

    def create_machine(self, spec: MachineSpec, labels: dict[str, str], token: str) -> Machine:
        sandbox = cubesandbox.Sandbox.create(
            spec.image,
            timeout=self._settings.ttl_seconds,
            metadata=labels,
            allow_internet_access=spec.network,
            lifecycle={
                "on_timeout": "pause" if spec.keep else "kill",
                "auto_resume": self._settings.auto_resume,
            },
            config=self._config,
        )
        self._connected[sandbox.sandbox_id] = sandbox
        return Machine(sandbox.sandbox_id, "running", labels)

    def find_machines(self, labels: dict[str, str]) -> Iterator[Machine]:
        metadata = "&".join(f"{name}={value}" for name, value in labels.items())
        query = {"metadata": metadata, "limit": str(_MAX_PAGE_SIZE)}
        while True:
            response = check_response(self._api.get("/v2/sandboxes", params=query))
            yield from map(_parse_machine, response.json())
            if not (next_token := response.headers.get("x-next-token")):
                return
            query["nextToken"] = next_token

    def get_machine(self, machine: str) -> Machine:
        return _parse_machine(self._get_handle(machine).get_info())

    def wake_machine(self, machine: str) -> None:
        ttl = self._settings.ttl_seconds
        self._connected[machine] = cubesandbox.Sandbox.connect(machine, ttl, config=self._config)

    def renew_machine(self, machine: str) -> None:
        self._get_handle(machine).set_timeout(self._settings.ttl_seconds)

    def run(self, machine: str, command: str) -> RemoteCommand:
        return EnvdCommand(lambda: self._create_envd_client(machine), f"exec {command}")

    def pause_machine(self, machine: str) -> None:
        self._get_handle(machine).pause(timeout=self._settings.request_timeout, interval=0.2)

    def delete_machine(self, machine: str) -> None:
        self._get_handle(machine).kill()

    def _get_handle(self, machine: str) -> Any:
        """Return an SDK handle without calling `connect`, which would resume the machine."""
        known = self._connected.get(machine)
        return known or cubesandbox.Sandbox({"sandboxID": machine}, self._config)

    def _create_envd_client(self, machine: str) -> Envd:
        sandbox, settings = self._connected[machine], self._settings
        host = sandbox.get_host(PORT)
        headers = {
            "Host": host,
            # The SDK has no public name for this token.
            "X-Access-Token": sandbox._data.get("envdAccessToken"),
            "e2b-traffic-access-token": sandbox.traffic_access_token,
        }
        url = httpx.URL(scheme="http", host=settings.proxy_node or host, port=settings.proxy_port)
        return Envd(self._proxy, url, {name: value for name, value in headers.items() if value})


def _parse_machine(info: dict[str, Any]) -> Machine:
    ended = None
    with contextlib.suppress(KeyError, TypeError, ValueError):
        ended = datetime.fromisoformat(info["endAt"]).timestamp()
    labels = info.get("metadata") or {}
    return Machine(info["sandboxID"], str(info.get("state")), labels, idle_since=ended)
