"""The `[defaults]` table of the user's config file."""

import pytest

from pytest_sandbox.errors import InvalidValueError
from pytest_sandbox.routing.settings import Settings
from pytest_sandbox.routing.traits import BUILT_IN
from pytest_sandbox.workspace.user_config import load_ceiling, load_defaults
from tests.providers.native.machines import write_files
from tests.runner.project import Project
from tests.test_docs import read_code_blocks

pytestmark = pytest.mark.sandbox(provider="host")


@pytest.fixture
def write_config(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    return lambda text: write_files(tmp_path, {"pytest-sandbox/config.toml": text})


def resolve_needs(ini):
    user_config = {"ceiling": load_ceiling(), "user_defaults": load_defaults()}
    settings = Settings({}, ini, providers=BUILT_IN, rootdir="/project", cwd="/", **user_config)
    return settings.get_requirements({}, "the test")


def test_project_overrides_values_and_extends_lists(write_config):
    write_config(
        "[defaults]\ntimeout = 5\nMemory = '1G'\nhost-ports = [1]\nenv = ['A=user', 'B']\n"
        "network = ['a.test']\nhide = ['env:X']"
    )
    ini = {"timeout": "9", "host_ports": "2", "env": "A=ini", "network": "off", "hide": "env:Y"}
    needs = resolve_needs(ini)
    assert (needs.timeout, needs.policy.memory, needs.policy.host_ports) == (9, 1 << 30, (1, 2))
    assert dict(needs.policy.env) == {"A": "ini", "B": None}
    assert (needs.policy.hosts, needs.hide) == ((), (("env", "X"), ("env", "Y")))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[defaults]\nsandbox_provider = 'auto'", "Did you mean 'provider'"),
        ("[defaults]\ntimeout = 'soon'", r"config\.toml: \[defaults\] timeout='soon'"),
        ("[ceiling]\nenv = []\n[defaults]\nenv = ['A']", "the ceiling in"),
    ],
)
def test_invalid_defaults(write_config, text, message):
    write_config(text)
    with pytest.raises(InvalidValueError, match=message):
        resolve_needs({})


def test_provider_sandboxes_a_bare_pytest_unless_overridden(write_config, tmp_path, only_native):
    write_config(read_code_blocks("docs/settings.md", "toml")[0])
    project = Project(tmp_path / "project", "native", "mixed")
    project.write(test_inside="import os\ndef test_inside(): assert os.getenv('PYTEST_SANDBOX')")
    project.run_bare().expect_exit(0, "1 test ran on native", passed=1)
    notice = ("--no-sandbox overrides", "[defaults] provider=auto")
    project.run_bare("--no-sandbox", "-q").expect_exit(1, *notice, failed=1)
