"""Parsing of `network` entries, and the firewall's decisions. No packets are sent."""

import random
import socket

import pytest

from pytest_sandbox import Hints, NoProviderError, Traits, select_provider
from pytest_sandbox.errors import InvalidValueError
from pytest_sandbox.network import dns, firewall, packets, resolver_files
from pytest_sandbox.network.addresses import parse_address
from pytest_sandbox.routing import values
from pytest_sandbox.routing.grants import find_missing_grants, parse_grants
from pytest_sandbox.routing.settings import Settings

QUERY = b"id\1\0\0\1\0\0\0\0\0\0%b\0\0\1\0\1"


def make_settings(flags=None, ini=None):
    return Settings(flags or {}, ini or {}, providers=["native"], rootdir="/", cwd="/")


@pytest.mark.parametrize(
    ("written", "parsed"),
    [
        (" API.Example.COM. ", ("api.example.com",)),
        ("b.test:0443,a.test\r\n*.C.test  a.test", ("*.c.test", "a.test", "b.test:443")),
        (
            ["bücher.example", "db", "my_service:80"],
            ("db", "my_service:80", "xn--bcher-kva.example"),
        ),
        (("2001:DB8:0::1", "[::ffff:10.0.0.5]:80"), ("10.0.0.5:80", "[2001:db8::1]")),
        ("db.", ("db",)),
        ([], False),
        (["ON"], True),
    ],
)
def test_spellings(written, parsed):
    assert values.parse_network(written) == parsed
    assert values.parse_network(parsed) == parsed


@pytest.mark.parametrize(
    "entry",
    [
        *("https://a.test", "a.test/path", "me@a.test", "10.0.0.0/8", "a.test:", "a.test:0"),
        *("a.test:65536", "a.test:http", "a.test:80:90", "a.test:٨٠", ":80", "5432", "10.0.0.256"),
        *("*", "*.", "*a.test", "a.*.test", "*.*.test", "a.test:*", "a..test", "-a.test", "[::2"),
        *("[a.test]:80", "fe80::1%eth0", "a" * 64 + ".test", "a." * 200 + "test", "onn", "*.1.2.3"),
    ],
)
def test_a_malformed_entry_shows_the_right_form(entry):
    with pytest.raises(InvalidValueError, match=r"--sandbox-network=.*\*\.example\.org:443"):
        make_settings({"network": [entry]})


@pytest.mark.parametrize("entry", ["localhost", "127.0.0.1", "127.0.0.2:80", "0.0.0.0:80", "::1"])
def test_loopback_as_a_whole_points_to_host_ports(entry):
    with pytest.raises(InvalidValueError, match="host_ports"):
        Hints(network=[entry])


def test_a_switch_cannot_go_with_hosts():
    with pytest.raises(InvalidValueError, match="'on' cannot go with"):
        make_settings({"network": ["on", "a.test"]})


def test_a_list_never_turns_the_whole_outside_on():
    run = make_settings(ini={"network": ["a.test", "localhost:5432"], "host_ports": "80"})
    policy = run.get_requirements({}, "test").policy
    assert (policy.network, policy.hosts, policy.host_ports) == (False, ("a.test",), (80, 5432))
    assert run.get_requirements({"network": False}, "test").policy.hosts == ()


def test_a_list_is_a_need_and_no_hint():
    hints, available = Hints(network=["a.test"], duration=10), ["docker", "native"]
    assert select_provider(hints, available=available).provider == "native"
    with pytest.raises(NoProviderError, match="list of hosts"):
        select_provider(hints, available=[Traits("toy")])


def test_a_listed_port_of_the_host_needs_its_grant():
    marker = {"network": values.parse_network(["a.test", "[::1]:80", "localhost:81"])}
    assert find_missing_grants(marker, {}, parse_grants("host_ports:81"), "/") == ["host_ports:80"]


def test_a_name_that_leads_to_the_host_or_a_metadata_service_is_refused(monkeypatch):
    known = {b"good": "203.0.113.5", b"own": "203.0.113.6", b"link": "::ffff:169.254.7.7"}
    monkeypatch.setattr(socket, "getaddrinfo", lambda name, *_, **__: [[0] * 4 + [[known[name]]]])
    monkeypatch.setattr(firewall, "is_local_address", lambda address: str(address) == known[b"own"])
    monkeypatch.setattr(resolver_files, "read_host_entries", list)
    refusals = []
    instance = firewall.Firewall(
        False, ["good:80", "own", "link"], (), lambda *endpoint: refusals.append(endpoint)
    )
    assert not instance.is_permitted(parse_address(known[b"good"]), 80)
    replies = [
        instance.resolve_query(QUERY % (bytes([len(name)]) + name), has_ipv6=True) for name in known
    ]
    assert [reply[3] & 0xF for reply in replies] == [0, dns.NO_SUCH_NAME, dns.NO_SUCH_NAME]
    assert [instance.is_permitted(parse_address(address), 80) for address in known.values()] == [
        True,
        False,
        False,
    ]
    assert refusals == [("own", 0), ("link", 0)]


def test_a_label_cannot_hide_a_dot_or_a_nul():
    assert dns.parse_question(QUERY % b"\1A\4test").name == "a.test"
    assert dns.parse_question(QUERY % b"\6a.test") is None
    assert dns.parse_question(QUERY % b"\2x\0\1a\4test") is None


def test_garbage_from_a_sandbox_raises_nothing():
    generator = random.Random(0)
    samples = [QUERY % b"\1a\4test", b"\x45" + bytes(8) + b"\6" + bytes(30)]
    for sample in samples * 2000:
        data = bytearray(sample[: generator.randrange(len(sample) * 2)] or b"\0")
        data[generator.randrange(len(data))] = generator.randrange(256)
        if question := dns.parse_question(bytes(data)):
            assert dns.parse_question(question.build_query()).name == question.name
        if packet := packets.parse_packet(bytes(data)):
            assert packet.build_refusal(packets.NO_NETWORK)[16:20] == packet.source.packed
