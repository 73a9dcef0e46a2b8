"""The user's ceiling is enforced against flags, project configuration and markers."""

import sys

import pytest

from pytest_sandbox.errors import InvalidValueError
from pytest_sandbox.routing.settings import Settings
from pytest_sandbox.workspace.user_config import load_ceiling
from tests.providers.native.machines import write_files
from tests.runner.project import Project

pytestmark = pytest.mark.sandbox(provider="host")

CEILING = """[ceiling]
network = false
timeout = "10m"
memory = "1G"
env = ["DB_*"]
read = []
write = [".venv"]
host_ports = [5432]
"""


@pytest.fixture
def configure(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    return lambda text: write_files(tmp_path, {"pytest-sandbox/config.toml": text})


def get_requirements(source, **arguments):
    flags, ini, marker = (arguments if name == source else {} for name in ("flag", "ini", "marker"))
    context = {"providers": ["native"], "rootdir": "/project", "cwd": "/project"}
    return Settings(flags, ini, ceiling=load_ceiling(), **context).get_requirements(
        marker, "the test"
    )


@pytest.mark.parametrize("source", ["flag", "ini", "marker"])
def test_it_can_be_narrowed_but_not_widened(configure, source):
    configure(CEILING)
    assert (get_requirements(source).timeout, get_requirements(source).policy.memory) == (
        600,
        1 << 30,
    )
    narrow = {"timeout": 5, "memory": "64M", "env": "DB_URL A=b", "write": ".venv/lib"}
    assert get_requirements(source, host_ports=5432, **narrow).timeout == 5
    wider = {"network": "on", "timeout": "11m", "memory": "2G", "env": "*", "read": "/etc"}
    for name, value in (wider | {"write": ".", "host_ports": 22, "provider": "host"}).items():
        with pytest.raises(
            InvalidValueError, match=r"the ceiling in .*config\.toml does not allow"
        ):
            get_requirements(source, **{name: value})


def test_a_list_of_hosts(configure):
    configure("[ceiling]\nnetwork = ['*.example.org', 'db.test:5432', 'localhost:3141']")
    for hosts in ("a.example.org:443", "*.eu.example.org", "db.test:5432 localhost:3141", "off"):
        get_requirements("flag", network=hosts)
    for hosts in ("example.org", "*.org", "db.test", "db.test:22", "localhost:22", "on"):
        with pytest.raises(InvalidValueError, match="the ceiling in"):
            get_requirements("flag", network=hosts)


def test_a_marker_cannot_lift_a_limit(configure):
    configure(CEILING)
    assert get_requirements("marker", timeout=None).timeout == 600


def test_the_host_can_be_allowed(configure):
    configure("\ufeff[ceiling]\r\nNetwork = 'Off'\r\nhost = true\r\n")
    assert get_requirements("marker", provider="host").provider == "host"


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        ("network = false", "under a .ceiling. line"),
        ("[ceiling]\nnetwrok = false", "Did you mean 'network'"),
        ("[ceiling]\ntimeout = 'soon'", "timeout='soon': expected seconds"),
        ("[ceiling", "cannot read"),
    ],
)
def test_a_mistake_is_an_error(configure, text, phrase):
    configure(text)
    with pytest.raises(InvalidValueError, match=phrase):
        load_ceiling()


def test_the_plugin_and_the_command_enforce_the_ceiling(configure, tmp_path):
    configure("[ceiling]\nnetwork = false\ntimeout = 0.3")
    project = Project(tmp_path / "project", "native", "whole")
    run = [sys.executable, "-m", "pytest_sandbox", "run"]
    project.run_command([*run, "sleep", "60"]).expect_exit(124)
    project.run_command([*run, "--network=on", "true"]).expect_exit(2, "the ceiling in")
    project.run_command([*run[:-1], "doctor", "--provider=native"]).expect_exit(0, "native: works")
    project.write({"pytest.ini": "[pytest]\nsandbox_network = on"}, test_it="def test_it(): pass")
    project.run().expect_exit(4, "the ceiling in")
