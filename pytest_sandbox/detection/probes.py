"""Queries each cloud's metadata service for a document that only that cloud serves.

Status 200 alone is not enough: OpenStack and Hetzner imitate EC2's paths, Firecracker issues EC2's
tokens, and UpCloud uses DigitalOcean's path.
"""

import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from pytest_sandbox.detection.exchange import (
    Exchange,
    ProbeRequest,
    ProbeResponse,
    get_first_result,
)
from pytest_sandbox.detection.matching import Layer
from pytest_sandbox.detection.rules import CLOUD

TIMEOUT_SECONDS = 0.45  # leaves room for the rest of detect() within 500 ms
LINK_LOCAL = "169.254.169.254"
_IDENTITY = "/latest/dynamic/instance-identity/document"


def _parse_json(response: ProbeResponse) -> Any:
    return json.loads(response.text) if response.status == 200 else {}


def _parse_flat_yaml(response: ProbeResponse) -> dict[str, str]:
    fields = (line.partition(": ") for line in response.text.splitlines())
    return {name: value.strip("'\" ") for name, _, value in fields if response.status == 200}


def _parse_google_zone(response: ProbeResponse) -> dict[str, str]:
    zone = response.text.strip().rpartition("/")[2] if response.status == 200 else ""
    flavor = response.headers.get("metadata-flavor", "")
    return {"Metadata-Flavor": flavor, "zone": zone, "region": zone.rpartition("-")[0]}


class Probe(NamedTuple):
    """The request and expected response that identify one cloud's metadata service."""

    request: ProbeRequest
    #: Required response fields and the prefix of each value. A dot selects a nested field.
    required_prefixes: Mapping[str, str]
    #: Detail key -> response field.
    fields: Mapping[str, str]
    parse: Callable[[ProbeResponse], Any] = _parse_json
    #: The header that carries a session token, where the service has them.
    token: str | None = None


PROBES = {
    "aws": Probe(
        ProbeRequest(LINK_LOCAL, _IDENTITY),
        {"instanceId": "i-", "imageId": "ami-", "region": ""},
        {
            "region": "region",
            "zone": "availabilityZone",
            "instance_type": "instanceType",
            "instance_id": "instanceId",
            "account_id": "accountId",
        },
        token="X-aws-ec2-metadata-token",
    ),
    "gcp": Probe(
        ProbeRequest(
            LINK_LOCAL, "/computeMetadata/v1/instance/zone", {"Metadata-Flavor": "Google"}
        ),
        {"Metadata-Flavor": "Google"},
        {"region": "region", "zone": "zone"},
        _parse_google_zone,
    ),
    "azure": Probe(
        ProbeRequest(LINK_LOCAL, "/metadata/instance?api-version=2021-02-01", {"Metadata": "true"}),
        {"compute.vmId": ""},
        {
            "region": "compute.location",
            "zone": "compute.zone",
            "instance_type": "compute.vmSize",
            "instance_id": "compute.vmId",
            "account_id": "compute.subscriptionId",
        },
    ),
    "alibaba": Probe(
        ProbeRequest("100.100.100.200", _IDENTITY),
        {"instance-id": "i-", "region-id": ""},
        {
            "region": "region-id",
            "zone": "zone-id",
            "instance_type": "instance-type",
            "instance_id": "instance-id",
            "account_id": "owner-account-id",
        },
        token="X-aliyun-ecs-metadata-token",
    ),
    "digitalocean": Probe(
        ProbeRequest(LINK_LOCAL, "/metadata/v1.json"),
        {"droplet_id": ""},
        {"region": "region", "instance_id": "droplet_id"},
    ),
    "oracle": Probe(
        ProbeRequest(LINK_LOCAL, "/opc/v2/instance/", {"Authorization": "Bearer Oracle"}),
        {"id": "ocid1.instance."},
        {"region": "canonicalRegionName", "instance_type": "shape", "instance_id": "id"},
    ),
    "hetzner": Probe(
        ProbeRequest(LINK_LOCAL, "/hetzner/v1/metadata"),
        {"instance-id": "", "hostname": ""},
        {"region": "region", "zone": "availability-zone", "instance_id": "instance-id"},
        _parse_flat_yaml,
    ),
    "vultr": Probe(
        ProbeRequest(LINK_LOCAL, "/v1.json"),
        {"instanceid": ""},
        {"region": "region.regioncode", "instance_id": "instanceid"},
    ),
}


def identify_cloud(only: str | None = None) -> Layer | None:
    """Return the cloud whose metadata service responds. If `only` is set, probe just that one."""
    selected = {name: probe for name, probe in PROBES.items() if only in (None, name)}
    # With and without a token at once: in a container, the token's reply may never arrive.
    exchanges = [_run_probe(name, probe, None) for name, probe in selected.items()]
    exchanges += [_run_probe(name, p, p.token) for name, p in selected.items() if p.token]
    return get_first_result(exchanges, TIMEOUT_SECONDS)


def _run_probe(name: str, probe: Probe, token_header: str | None) -> Exchange[Layer]:
    request = probe.request
    if token_header:
        ttl_header = {f"{token_header}-ttl-seconds": "60"}
        granted = yield ProbeRequest(request.address, "/latest/api/token", ttl_header, "PUT")
        token = granted.text.strip()
        if granted.status != 200 or not token.isprintable():
            return None
        request = request._replace(headers={token_header: token})
    document = probe.parse((yield request))
    for field, prefix in probe.required_prefixes.items():
        if not (value := _get_field(document, field)) or not value.startswith(prefix):
            return None
    layer = Layer(name, CLOUD, "high", "metadata", f"http://{request.address}{request.path}")
    for key, field in probe.fields.items():
        if value := _get_field(document, field):
            (layer.identifiers if key.endswith("_id") else layer.details)[key] = value
    return layer


def _get_field(document: Any, path: str) -> str:
    for key in path.split("."):
        document = document.get(key) if isinstance(document, dict) else None
    return str(document) if isinstance(document, str | int) else ""
