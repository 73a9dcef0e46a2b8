"""Simulated services: their addresses and request handling."""

import os
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import parse_qsl, unquote

from pytest_sandbox.simulation.metadata.documents import Documents, HTTPRequest, NoReply, Reply
from pytest_sandbox.simulation.metadata.protocols import PROTOCOLS, handle_kubernetes

LINK_LOCAL = "169.254.169.254"


class MetadataService:
    """A metadata service. Its arguments are the keys of a profile's [metadata] table."""

    #: The path of the TLS certificate and key, or None for plain HTTP.
    certificate: str | None = None

    def __init__(
        self,
        protocol: str,
        hosts: Sequence[str] = (LINK_LOCAL,),
        port: int = 80,
        tokens: str = "optional",
        documents: Mapping[str, Any] = {},
        fault: str | None = None,
    ) -> None:
        #: An IPv4 address, then other addresses and names.
        self.hosts = [host.lower() for host in hosts]
        self.port = port
        #: False if it refuses connections. Its names still resolve.
        self.listens = fault != "refused"
        self._fault = fault
        self._protocol = PROTOCOLS[protocol]
        self._documents = Documents(documents, tokens)

    def handle_request(self, method: str, target: str, headers: Mapping[str, str]) -> Reply:
        if self._fault == "timeout":
            raise NoReply
        if self._fault == "error":
            return Reply(500, "Internal Server Error")
        path, _, query = target.partition("?")
        lowered = {name.lower(): value for name, value in headers.items()}
        method = "GET" if method == "HEAD" else method
        request = HTTPRequest(method, unquote(path), dict(parse_qsl(query)), lowered)
        return self._protocol(self._documents, request)


class KubernetesApi(MetadataService):
    """A cluster's API server as a pod sees it. It only serves the profile's documents."""

    certificate = os.path.join(os.path.dirname(os.path.abspath(__file__)), "kubernetes-api.pem")

    def __init__(self, documents: Mapping[str, Any]) -> None:
        domains = ("", ".default", ".default.svc", ".default.svc.cluster.local")
        hosts = ["10.96.0.1", *(f"kubernetes{domain}" for domain in domains)]
        super().__init__("plain", hosts, 443, documents=documents)
        self._protocol = handle_kubernetes


def find_service(
    services: Sequence[MetadataService], host: str, port: int
) -> MetadataService | None:
    host = host.lower().rstrip(".")
    service = next(
        (entry for entry in services if host in entry.hosts and port == entry.port), None
    )
    return service if service and service.listens else None
