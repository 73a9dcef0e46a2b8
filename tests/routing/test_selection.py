from datetime import timedelta

import pytest

from pytest_sandbox import Hints, NoProviderError, Traits, select_provider

ALL_PROVIDERS = ["cubesandbox", "daytona", "e2b", "docker", "kubernetes", "native"]
CLOUD = ["e2b", "daytona", "cubesandbox", "kubernetes"]
FREE_FIRST = ["native", "docker", *CLOUD]
CLOUD_THEN_DOCKER = [*CLOUD, "docker", "native"]
CLOUD_THEN_NATIVE = [*CLOUD, "native", "docker"]
DOCKER_FIRST = ["docker", *CLOUD, "native"]


def sort_providers(hints, available=ALL_PROVIDERS, environ=None, **options):
    choice = select_provider(Hints(**hints), available, environ=environ or {}, **options)
    assert choice.reason
    return [choice.provider, *choice.fallbacks]


@pytest.mark.parametrize(
    ("hints", "expected"),
    [
        ({"gpu": True, "prefer": "cost"}, ["daytona", "kubernetes", "docker", "native"]),
        ({"prefer": "speed", "duration": 1}, CLOUD_THEN_DOCKER),
        ({"prefer": "cost", "duration": 45}, FREE_FIRST),
        ({"prefer": " Security "}, FREE_FIRST),
        ({"duration": 30.1, "cost_sensitive": True}, CLOUD_THEN_NATIVE),
        ({"duration": "2h"}, CLOUD_THEN_NATIVE),
        ({"duration": timedelta(seconds=299), "network": "full"}, FREE_FIRST),
        ({"cost_sensitive": True, "resources": "high"}, FREE_FIRST),
        ({"network": "full", "duration": 5}, CLOUD_THEN_DOCKER),
        ({"resources": "high", "network": True}, CLOUD_THEN_DOCKER),
        ({"network": True, "resources": "low"}, DOCKER_FIRST),
        ({"resources": "medium", "duration": 30}, DOCKER_FIRST),
        ({"resources": "low"}, FREE_FIRST),
        ({"duration": 5}, FREE_FIRST),
        ({"duration": 30}, FREE_FIRST),
        ({}, CLOUD_THEN_NATIVE),
        ({"image": "python:3.13", "duration": 1}, ["docker", *CLOUD]),
        ({"image": {"e2b": "mine", "docker": "mine"}}, ["e2b", "docker"]),
        ({"host_ports": [5432]}, ["native", "docker"]),
        ({"simulate": "aws"}, ["native"]),
    ],
)
def test_the_table(hints, expected):
    assert sort_providers(hints) == expected


def test_sandbox_platform_sorts_first_among_clouds():
    assert sort_providers({}, environ={"SANDBOX_PLATFORM": " CubeSandbox"})[:2] == [
        "cubesandbox",
        "e2b",
    ]
    assert sort_providers({}, environ={"ENABLE_SANDBOX": "Yes"})[0] == "daytona"
    assert sort_providers({}, environ={"ENABLE_SANDBOX": "false"}) == ["native", "docker"]


@pytest.mark.parametrize("name", ["SANDBOX_PLATFORM", "ENABLE_SANDBOX"])
def test_a_bad_variable_is_named(name):
    with pytest.raises(ValueError, match=f"{name}='e2v'"):
        sort_providers({}, environ={name: "e2v"})


def test_gpu_providers_adds_a_gpu_provider():
    assert sort_providers({"gpu": True}, gpu_providers=["e2b"])[:2] == ["e2b", "daytona"]


def test_other_providers_follow_their_kind():
    available = [Traits("fleet", "cloud"), "toy", "docker", "e2b", "native"]
    assert sort_providers({"duration": 1}, available) == ["native", "docker", "toy", "e2b", "fleet"]


def test_with_nothing_left_each_provider_has_a_reason():
    with pytest.raises(NoProviderError) as caught:
        sort_providers({"gpu": True}, ["e2b"])
    assert caught.value.refusals.keys() == set(ALL_PROVIDERS)
    assert "e2b: it has no GPU. Fix: " in str(caught.value)


@pytest.mark.parametrize("hints", [{"duration": "soon"}, {"duration": True}, {"prefer": "cheap"}])
def test_bad_hints(hints):
    with pytest.raises(ValueError, match=f"Hints\\({next(iter(hints))}="):
        Hints(**hints)
