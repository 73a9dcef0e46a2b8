"""Checks the profile against a small model of Seatbelt's path rules; running it needs macOS."""

import json
import re

import pytest

from pytest_sandbox.errors import Unavailable
from pytest_sandbox.paths import is_within
from pytest_sandbox.providers.native import provider as native
from pytest_sandbox.providers.native import sandbox, seatbelt
from pytest_sandbox.providers.native.launcher.spec import Spec
from pytest_sandbox.providers.native.plan import MountPlan
from tests.providers.native.machines import make_request

pytestmark = pytest.mark.sandbox(provider="host")

STRING = r'"(?:[^"\\]|\\.)*"'
NETSTAT = """\
Proto Recv-Q Send-Q  Local Address          Foreign Address        (state)
tcp4       0      0  192.0.2.5.50123        192.0.2.9.443          ESTABLISHED
tcp6       0      0  ::1.5432               *.*                    LISTEN
tcp46      0      0  *.6379                 *.*                    LISTEN
udp4       0      0  *.5353                 *.*
udp4       0      0  *.*                    *.*
"""


def make_profile(project, network=False, host_ports=(), in_use=(), **policy):
    layout = MountPlan(make_request(project, **policy))
    fields = {"network": network, "host_ports": host_ports, "scratch": "/scratch"}
    return seatbelt.build_profile(
        Spec(plan=layout.plan, project=str(project), hidden=layout.hidden, **fields), set(in_use)
    )


def get_allowed_access(profile, path):
    """Return the subset of {"read", "write"} that the last matching rules allow."""
    actions = {}
    rules = re.findall(rf"^\((allow|deny) ([^(]*) \(subpath ({STRING})\)\)$", profile, re.M)
    for verdict, operations, directory in rules:
        for access in ("read", "write"):
            covers = {"file*", f"file-{access}*"}.intersection(operations.split())
            if covers and is_within(str(path), json.loads(directory)):
                actions[access] = verdict
    return {access for access, verdict in actions.items() if verdict == "allow"}


def test_files_follow_the_policy(project, tmp_path):
    for name in ("shown", "changed"):
        (tmp_path / name).mkdir()
    profile = make_profile(project, read=(f"{tmp_path}/shown",), write=(f"{tmp_path}/changed",))
    expected = {
        f"/scratch/root{project}/data.txt": {"read", "write"},
        "/scratch/tmp/file": {"read", "write"},
        "/scratch/profile.sb": set(),
        "/usr/bin/env": {"read"},
        pytest.__file__: {"read"},
        project / "data.txt": {"read"},
        project / ".env": set(),
        tmp_path / "shown/file": {"read"},
        tmp_path / "changed/file": {"read", "write"},
        tmp_path / "other": set(),
    }
    assert profile.startswith("(version 1)\n(deny default)\n")
    assert {path: get_allowed_access(profile, path) for path in expected} == expected


def test_the_network_is_only_what_was_asked_for(project):
    def list_remote_rules(**policy):
        profile = make_profile(project, in_use=seatbelt.parse_listening_ports(NETSTAT), **policy)
        return re.findall(r"\((\w+) network-outbound \(remote (.*?)\)", profile)

    loopback = ("allow", 'ip "localhost:*"')
    redis, postgres = ("deny", 'tcp "localhost:6379"'), ("deny", 'tcp "localhost:5432"')
    mdns = ("deny", 'udp "localhost:5353"')
    assert list_remote_rules() == [loopback, postgres, redis, mdns]
    assert list_remote_rules(host_ports=(5432,)) == [loopback, redis, mdns]
    assert list_remote_rules(network=True) == [
        loopback,
        ("allow", 'ip "*:*"'),
        postgres,
        redis,
        mdns,
    ]


def test_a_path_cannot_add_rules(project):
    odd = project.rename(project.with_name('x\\")) (allow default) ("'))
    profile = make_profile(odd)
    code = re.sub(STRING, "", profile)
    assert "allow default" not in code
    assert code.count("(") == code.count(")")
    assert get_allowed_access(profile, odd / "data.txt") == {"read"}


def test_a_sandbox_exec_that_does_not_confine_is_refused(project, tmp_path, monkeypatch):
    program = tmp_path / "sandbox-exec"
    program.write_text('#!/bin/sh\nshift 2; exec "$@"\n')
    program.chmod(0o755)
    monkeypatch.setattr(native, "_list_mechanisms", lambda: ("seatbelt",))
    monkeypatch.setattr(sandbox, "_find_program", lambda *_: str(program))
    with pytest.raises(Unavailable, match="does not enforce them"):
        native.PROVIDER.check(make_request(project))
    with pytest.raises(Unavailable, match="cannot hold a list of hosts"):
        native.PROVIDER.check(make_request(project, hosts=("api.example.com",)))
    with pytest.raises(Unavailable, match="cannot hold `memory`"):
        native.PROVIDER.check(make_request(project, memory=1 << 30))
