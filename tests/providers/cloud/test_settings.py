"""The effect of each environment variable, as observed by a mock server."""

import contextlib
import importlib.metadata
import re
import subprocess
import sys
import time
import tomllib

import pytest

from pytest_sandbox.errors import InvalidValueError, Unavailable
from pytest_sandbox.providers.registry import Registry
from tests.providers.cloud.support import get_output, make_request, on_each, on_service
from tests.standins import NAMES
from tests.standins.machine import REPOSITORY

pytestmark = [pytest.mark.sandbox(provider="host"), pytest.mark.usefixtures("no_account")]

PROVIDERS = {"E2B": "e2b", "DAYTONA": "daytona", "CUBE": "cubesandbox", "SANDBOX": "e2b"}
on_envd = pytest.mark.parametrize("standin", ["e2b", "cubesandbox"], indirect=True)


@pytest.fixture
def env(monkeypatch):
    def set_variables(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))

    return set_variables


@pytest.fixture
def created(standin, new_run):
    """Returns the configuration of the machine that a new run creates."""
    return lambda **policy: standin.machines[new_run().acquire_lease(**policy).machine.id].terms


@pytest.fixture
def daytona_sdk(monkeypatch, env):
    """Pretend that a version is installed, for the checks that come before any SDK is used."""
    env(DAYTONA_API_KEY="key")
    for name in ("DAYTONA_API_URL", "DAYTONA_V2_API_URL"):
        monkeypatch.delenv(name, raising=False)
    return lambda version: monkeypatch.setattr(importlib.metadata, "version", lambda _: version)


def is_legacy(standin):
    return "DAYTONA_SERVER_URL" in standin.env


def get_prefix(standin):
    return {name: word for word, name in PROVIDERS.items() if word != "SANDBOX"}[standin.name]


def test_without_a_key_the_answer_is_no_and_no_sdk_is_imported(tmp_path):
    code = f"""
import sys
from pytest_sandbox.errors import Unavailable
from pytest_sandbox.providers.registry import Registry
for name in {NAMES}:
    try:
        Registry()[name].check(None)
    except Unavailable as refusal:
        print(refusal.reason)
print([it for it in (*{NAMES}, "httpx", "subprocess") if it in sys.modules])
"""
    printed = subprocess.check_output([sys.executable, "-S", "-c", code], cwd=REPOSITORY, text=True)
    needed = ("E2B_API_KEY", "DAYTONA_API_KEY", "CUBE_TEMPLATE")
    assert printed.splitlines() == [*(f"{name} is not set" for name in needed), "[]"]


def test_a_missing_sdk_gives_the_install_command(env, monkeypatch, tmp_path):
    env(E2B_API_KEY="key")
    monkeypatch.setitem(sys.modules, "e2b", None)
    with pytest.raises(Unavailable, match=re.escape("pip install 'pytest-sandbox[e2b]'")):
        Registry()["e2b"].check(make_request(tmp_path))


@pytest.mark.parametrize("name", NAMES)
def test_each_extra_brings_the_pip_that_a_uv_venv_lacks(name):
    declared = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    assert "pip" in declared["optional-dependencies"][name]


@on_each
def test_check_asks_the_service_nothing(standin, new_run, project):
    assert new_run().provider.check(make_request(project))
    with pytest.raises(Unavailable, match="cannot provide `simulate`"):
        new_run().provider.check(make_request(project, simulate=("aws",)))
    assert standin.log == []


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("E2B_TIMEOUT", "1h30"),
        ("E2B_TIMEOUT", "0"),
        ("E2B_AUTO_PAUSE", "maybe"),
        ("E2B_AUTO_RESUME", "2"),
        ("E2B_PLAN_LIMIT", "pro"),
        ("E2B_API_URL", "api.e2b.app"),
        ("E2B_HOURLY_RATE", "nan"),
        ("DAYTONA_SERVER_URL", "http://[bad"),
        ("DAYTONA_TIMEOUT", "-5"),
        ("DAYTONA_AUTO_STOP_INTERVAL", "0"),
        ("DAYTONA_AUTO_ARCHIVE_INTERVAL", "1.5"),
        ("DAYTONA_AUTO_DELETE_INTERVAL", "never"),
        ("DAYTONA_HOURLY_RATE", "$1"),
        ("CUBE_API_URL", "http://host:port"),
        ("CUBE_TIMEOUT", "1e9"),
        ("CUBE_PROXY_NODE_IP", "http://10.0.0.1/"),
        ("CUBE_PROXY_PORT_HTTP", "70000"),
        ("CUBE_SANDBOX_DOMAIN", "cube app"),
        ("CUBE_REQUEST_TIMEOUT", "2m"),
        ("CUBE_AUTO_PAUSE", "y e s"),
        ("CUBE_AUTO_RESUME", "none"),
        ("SANDBOX_RECONNECT_TIMEOUT", "inf"),
    ],
)
def test_a_bad_value_names_itself(env, daytona_sdk, tmp_path, name, value):
    daytona_sdk("0.245.0")
    env(E2B_API_KEY="key", CUBE_TEMPLATE="template", **{name: value})
    provider = Registry()[PROVIDERS[name.split("_")[0]]]
    with pytest.raises(InvalidValueError, match=re.escape(f"{name} is {value!r}. Set it to ")):
        provider.load_settings()
        provider.hourly_rate(make_request(tmp_path))


def test_a_malformed_key_is_not_quoted(env):
    env(E2B_API_KEY="first\nsecond")
    with pytest.raises(InvalidValueError, match="E2B_API_KEY") as error:
        Registry()["e2b"].load_settings()
    assert "second" not in str(error.value)


@pytest.mark.parametrize(
    ("words", "meaning"),
    [(["True", "1", "yes", " ON ", ""], True), (["False", "0", "no", " off"], False)],
)
def test_the_spellings_of_a_switch(env, words, meaning):
    for word in words:
        env(E2B_API_KEY="key", E2B_AUTO_PAUSE=word)
        assert Registry()["e2b"].load_settings().keep is meaning


@on_each
def test_the_key_goes_to_the_api_and_spaces_around_it_do_not(standin, created, env):
    env(**{f"{get_prefix(standin)}_API_KEY": f" {standin.key}\n"})
    assert created().labels["pytest_sandbox"] == "1"


@on_each
def test_the_service_blocks_the_network_unless_it_is_asked_for(created):
    assert (created().network, created(network=True).network) == (False, True)


@on_envd
def test_the_defaults_pause_and_resume(created):
    terms = created()
    assert (terms.ttl_seconds, terms.on_timeout, terms.auto_resume) == (300, "paused", True)


@on_envd
def test_timeout_caps_each_renewal(standin, new_run, env):
    env(**{f"{get_prefix(standin)}_TIMEOUT": 4})
    machine = standin.machines[(lease := new_run().acquire_lease()).machine.id]
    while "renew_sandbox" not in standin.get_actions():
        assert get_output(lease, "sleep 0.2; echo up") == "up"
    assert machine.terms.ttl_seconds == 4
    assert machine.deadline <= time.time() + 4


@on_envd
def test_without_auto_pause_the_machine_is_deleted(standin, new_run, env):
    env(**{f"{get_prefix(standin)}_AUTO_PAUSE": "false"})
    run = new_run()
    terms = standin.machines[run.acquire_lease().machine.id].terms
    assert (terms.on_timeout, terms.auto_resume) == ("gone", False)
    run.close()
    assert standin.machines == {}


@on_envd
def test_without_auto_resume_only_we_resume_it(standin, new_run, env):
    env(**{f"{get_prefix(standin)}_AUTO_RESUME": "false"})
    name = new_run().use_machine_once()
    assert standin.machines[name].terms.auto_resume is False
    assert new_run().use_machine_once() == name


@on_service("e2b")
def test_e2b_template_and_size(created, env):
    terms = created(resources="high")
    assert (terms.image, terms.cpus, terms.raw["pausedRetentionSeconds"]) == ("base", 2, 86400)
    env(E2B_TEMPLATE="flexible")
    terms = created(resources="high")
    assert (terms.image, terms.cpus, terms.memory_mb) == ("flexible", 4, 8192)
    assert created(memory=3 << 30).memory_mb == 4096
    with pytest.raises(Unavailable, match=r"'missing' not found.*E2B_TEMPLATE"):
        created(image=(("e2b", "missing"),))


@on_service("e2b")
def test_e2b_debug_cannot_send_tests_to_this_computer(standin, created, env):
    env(E2B_DEBUG="true")
    assert created().image == "base"


@on_service("e2b")
def test_a_test_longer_than_the_plan_is_refused_before_it_starts(standin, new_run, project, env):
    run = new_run()
    with (
        pytest.raises(Unavailable, match=r"120 min.*after 60 min"),
        run.start_sandbox(duration=7200),
    ):
        pass
    assert [machine.deadline <= time.time() + 300 for machine in standin.machines.values()] == [
        True
    ]
    assert run.provider.check(make_request(project, 7200))
    with pytest.raises(Unavailable, match="after 1440 min"):
        run.provider.check(make_request(project, 25 * 3600))
    env(E2B_PLAN_LIMIT=3600)
    with pytest.raises(Unavailable, match="after 60 min"):
        run.provider.check(make_request(project, 7200))


@on_service("e2b")
@pytest.mark.parametrize(
    ("plan", "age", "minutes", "restarts"),
    [(1, 0, 45, False), (1, 1800, 45, True), (24, 1800, 45, False), (24, 0, 120, False)],
)
def test_a_long_test_gets_its_time_in_one_piece(standin, new_run, plan, age, minutes, restarts):
    standin.plan_limit, standin.mutes_paused_commands = plan * 3600, True
    run = new_run()
    machine = standin.machines[run.acquire_lease().machine.id]
    machine.started -= age
    run.release_leases()
    with run.start_sandbox(duration=minutes * 60):
        assert machine.started + standin.plan_limit >= time.time() + minutes * 60
        assert ("pause_sandbox" in standin.get_actions(), [*standin.machines]) == (
            restarts,
            [machine.id],
        )


@on_service("cubesandbox")
def test_cube_template_proxy_and_domain(standin, new_run, env):
    standin.domain = "sandboxes.test"
    env(CUBE_TEMPLATE="tpl-other", CUBE_SANDBOX_DOMAIN="sandboxes.test")
    name = new_run().acquire_lease().machine.id
    assert standin.machines[name].terms.image == "tpl-other"
    hosts = {entry.headers["Host"] for entry in standin.log if entry.action == "start"}
    assert hosts == {f"49983-{name}.sandboxes.test"}


@on_service("cubesandbox")
@pytest.mark.parametrize(
    "wrong",
    [
        {"CUBE_API_URL": "http://127.0.0.1:9"},
        {"CUBE_PROXY_PORT_HTTP": 9},
        {"CUBE_PROXY_NODE_IP": "127.0.0.2"},
    ],
    ids=lambda variables: next(iter(variables)),
)
def test_cube_goes_where_it_is_told(new_run, env, wrong):
    env(SANDBOX_RECONNECT_TIMEOUT=2, **wrong)
    with pytest.raises(Unavailable, match="Connection refused"):
        new_run().acquire_lease()


@on_service("cubesandbox")
@pytest.mark.parametrize("action", ["create_sandbox", "start"])
def test_cube_request_timeout_bounds_what_the_sdk_does_not(standin, new_run, env, action):
    env(CUBE_REQUEST_TIMEOUT=1)
    standin.inject_failure(None, on=action)
    with pytest.raises(Unavailable, match="did not answer within 1 s"):
        new_run().acquire_lease()


@on_service("daytona")
def test_daytona_stop_interval(created, env):
    assert (created().ttl_seconds, created().on_timeout) == (300, "stopped")
    env(DAYTONA_AUTO_STOP_INTERVAL=2)
    assert created().ttl_seconds == 120


@on_service("daytona")
def test_daytona_archive_and_delete_intervals(standin, created, env):
    if not is_legacy(standin):
        pytest.skip("needs the 0.x SDK")
    names = ("autoArchiveInterval", "autoDeleteInterval")
    assert [created().raw[name] for name in names] == [5, 1440]
    env(DAYTONA_AUTO_ARCHIVE_INTERVAL=30, DAYTONA_AUTO_DELETE_INTERVAL=-1)
    assert [created().raw[name] for name in names] == [30, -1]


@on_service("daytona")
def test_daytona_deletes_at_once_with_an_interval_of_zero(standin, new_run, env):
    env(DAYTONA_AUTO_DELETE_INTERVAL=0)
    run = new_run()
    assert standin.machines[run.acquire_lease().machine.id].terms.on_timeout == "gone"
    run.close()
    assert standin.machines == {}


@on_service("daytona")
def test_daytona_image(created, env):
    assert "python:{}.{}".format(*sys.version_info) in created().image
    env(DAYTONA_IMAGE="daytona-base")
    assert created().image == "daytona-base"
    env(DAYTONA_IMAGE="python:3.12")
    assert "python:3.12" in created().image
    env(DAYTONA_IMAGE="missing")
    with pytest.raises(Unavailable, match=r"missing.*DAYTONA_IMAGE"):
        created()


@on_service("daytona")
def test_daytona_gpu_and_size(standin, created):
    terms = created(gpu=True)
    assert is_legacy(standin) or terms.raw["gpu_type"] == "h100"
    assert (terms.gpu, terms.on_timeout) == (True, "gone")
    assert (terms.cpus, terms.memory_mb) == (4, 16384)
    terms = created(resources="high")
    assert (terms.cpus, terms.memory_mb) == (4, 8192)
    assert ((terms := created()).cpus, terms.memory_mb) == (1, 1024)


@on_service("daytona")
def test_daytona_waits_for_an_image_that_another_run_is_importing(standin, created, env):
    if is_legacy(standin):
        pytest.skip("needs the 2.x SDK")
    env(DAYTONA_IMAGE="python:3.12")
    standin.importing.add("pytest-sandbox-python-3-12")
    assert "python:3.12" in created().image
    assert [entry.status for entry in standin.log if entry.action == "create_sandbox"] == [409, 200]


@on_service("daytona")
@pytest.mark.parametrize("code", ["FEATURE_NOT_ENABLED", "GPU_ACCESS_UNDER_REVIEW"])
def test_daytona_gives_its_reason_for_a_403(standin, created, code):
    if is_legacy(standin):
        pytest.skip("needs the 2.x SDK")
    standin.gpu_refusal = code
    with pytest.raises(
        Unavailable, match=f"does not allow this .*{code.lower().replace('_', ' ')}"
    ):
        created(gpu=True)


@on_service("daytona")
def test_daytona_machines_that_fail_to_start_are_deleted(standin, created):
    if not hasattr(standin, "fails_to_start"):
        pytest.skip("only the 0.x SDK raises without a status")
    standin.fails_to_start = True
    with pytest.raises(Unavailable, match="entered error state"):
        created()
    assert standin.machines == {}


@on_service("e2b")
def test_e2b_builds_a_template_once_where_base_has_another_python(standin, created, monkeypatch):
    monkeypatch.setattr("pytest_sandbox.providers.e2b.provider._PYTHON_OF_BASE", "2.7")
    first, second = created(), created(network=True)
    assert standin.builds == {first.image: "python:{}.{}".format(*sys.version_info)}
    assert (second.image, standin.get_actions().count("start_build")) == (first.image, 1)


@on_each
@pytest.mark.parametrize("times", [2, 99])
def test_a_creation_whose_answer_is_lost_leaves_no_second_machine(standin, new_run, times):
    if standin.name == "daytona":
        new_run().use_machine_once(network=True)  # which pulls the image
    before = set(standin.machines)
    # CubeSandbox's API gives up on a request after 30 s with this status.
    status = 408 if standin.name == "cubesandbox" else 500
    standin.inject_failure(status, on="create_sandbox", after=True, times=times)
    with contextlib.suppress(Unavailable):
        before.add(new_run().acquire_lease().machine.id)
    assert set(standin.machines) == before
    assert len(before) == (standin.name == "daytona") + (times == 2)


@on_service("daytona")
def test_daytona_timeout_bounds_set_up(new_run, env):
    env(DAYTONA_TIMEOUT=1)
    refusal = pytest.raises(Unavailable, match=r"more than 1 s. Fix: raise DAYTONA_TIMEOUT")
    with refusal, new_run().start_sandbox(setup="sleep 600"):
        pass


@pytest.mark.parametrize(
    "variables",
    [
        {"DAYTONA_SERVER_URL": "https://daytona.example.com"},
        {"DAYTONA_SERVER_URL": "https://notdaytona.io", "DAYTONA_V2_API_URL": "http://localhost"},
        {"DAYTONA_API_URL": "https://own.test", "DAYTONA_V2_API_URL": "https://eu.api.daytona.com"},
        {"DAYTONA_API_URL": "https://daytona.example.com"},
        {"DAYTONA_AUTO_ARCHIVE_INTERVAL": "5"},
        {"DAYTONA_AUTO_DELETE_INTERVAL": "60"},
    ],
    ids=lambda variables: "+".join(variables),
)
def test_the_2x_sdk_refuses_what_it_would_ignore(daytona_sdk, env, variables):
    daytona_sdk("2.24.0")
    env(**variables)
    with pytest.raises(Unavailable, match=rf"{next(iter(variables))}.*pip install 'daytona<1'"):
        Registry()["daytona"].load_settings()


def test_the_0x_sdk_goes_to_the_server_that_is_named(daytona_sdk, env):
    daytona_sdk("0.245.0")
    env(DAYTONA_V2_API_URL="https://own.test")
    with pytest.raises(Unavailable, match="ignores DAYTONA_V2_API_URL"):
        Registry()["daytona"].load_settings()
    env(DAYTONA_SERVER_URL="https://own.test/api/", DAYTONA_API_URL="https://app.daytona.io/api")
    assert Registry()["daytona"].load_settings().endpoint == "https://own.test/api"


def test_rates_follow_the_size_and_can_be_overridden(env, tmp_path):
    def get_rate(name, **policy):
        return Registry()[name].hourly_rate(make_request(tmp_path, **policy))

    assert get_rate("e2b") == pytest.approx(3600 * (2 * 0.000014 + 0.5 * 0.0000045))
    assert get_rate("e2b") < get_rate("e2b", resources="high") < get_rate("daytona", gpu=True)
    assert get_rate("cubesandbox") == 0
    env(E2B_HOURLY_RATE=0, DAYTONA_HOURLY_RATE=2, CUBE_HOURLY_RATE=" 0.5 ")
    assert [get_rate(name) for name in NAMES] == [0, 2, 0.5]


def test_every_variable_has_a_row_in_the_docs():
    pattern = r"\b(?:E2B|DAYTONA|CUBE|SANDBOX)_[A-Z0-9_]+"
    directories = [REPOSITORY / "pytest_sandbox" / "providers" / name for name in (*NAMES, "cloud")]
    code = "".join(path.read_text() for directory in directories for path in directory.glob("*.py"))
    lines = (REPOSITORY / "docs" / "providers.md").read_text().splitlines()
    rows = " ".join(line.split("|")[1] for line in lines if line.startswith("|"))
    assert set(re.findall(f'"({pattern})"', code)) <= set(re.findall(pattern, rows))
