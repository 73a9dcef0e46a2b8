"""`detect(network=True)`, against simulated services only."""

import httpx
import pytest

from pytest_sandbox import detect
from pytest_sandbox.detection.probes import PROBES

NO_FIRMWARE = {"/sys": None}


@pytest.mark.parametrize("profile", [*PROBES, "aws-imdsv1", "docker-on-aws"])
def test_the_service_alone_names_the_cloud(fake_provider, profile):
    fake_provider(profile, files=NO_FIRMWARE, env={"http_proxy": "http://proxy.invalid:3128"})
    cloud = profile if profile in PROBES else "aws"
    assert cloud not in detect().layers
    result = detect(network=True, identifiers=True)
    assert result.layers[-1] == cloud
    assert result.metadata["region"]


def test_nothing_is_sent_unasked(fake_provider):
    simulation = fake_provider("aws", files=NO_FIRMWARE)
    detect()
    assert simulation.requests == simulation.refused == []


def test_a_known_cloud_is_the_only_one_asked_and_gets_a_token(fake_provider):
    simulation = fake_provider("aws")
    assert detect(network=True).metadata["zone"] == "us-east-1a"
    assert all(request.url.path.startswith("/latest/") for request in simulation.requests)
    assert any("X-aws-ec2-metadata-token" in request.headers for request in simulation.requests)


@pytest.mark.parametrize("fault", ["timeout", "refused", "error"])
def test_a_broken_service_leaves_what_the_files_say(fake_provider, fault, default_probe_timeout):
    fake_provider("azure", metadata=fault)
    assert detect(network=True) == detect()
    assert detect().provider == "azure"


@pytest.mark.parametrize(
    "reply",
    [
        httpx.Response(200, text="<html>Sign in to use this network</html>"),
        httpx.Response(200, json={}),
        httpx.Response(200, json=[None]),
        httpx.Response(200, json={"compute": 3, "id": "x", "instanceId": "i-1"}),
        httpx.Response(200, content=b"\xff\r\nInjected: yes"),
        httpx.Response(200, content=b"[" * 2_000_000),
        httpx.Response(302, headers={"Location": "http://elsewhere.invalid/"}),
        httpx.ReadError("dropped"),
    ],
    ids=["portal", "empty", "list", "partial", "binary", "huge", "redirect", "dropped"],
)
def test_an_answer_to_everything_proves_nothing(fake_provider, reply):
    simulation = fake_provider("openstack")
    behaviour = "side_effect" if isinstance(reply, Exception) else "return_value"
    route = simulation.router.route(path__startswith="/").mock(**{behaviour: reply})
    assert detect(network=True).layers == ()
    assert route.called
    assert simulation.refused == [("100.100.100.200", 80)] * 2
