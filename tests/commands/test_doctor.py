import json

import pytest

from pytest_sandbox.cli import main
from pytest_sandbox.commands import doctor as doctor_module
from pytest_sandbox.detection import detect
from tests.prerequisites import require_mock_server
from tests.providers.docker.engine import get_test_image
from tests.standins import run_server

pytestmark = pytest.mark.sandbox(provider="host")


@pytest.fixture
def doctor(capsys):
    def run_doctor(*arguments):
        status = main(["doctor", "--json", *arguments])
        report = json.loads(capsys.readouterr().out)
        assert report["version"] == 1
        return status, {finding["provider"]: finding for finding in report["providers"]}

    return run_doctor


@pytest.fixture
def no_engine(tmp_path, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none.sock")


def test_each_provider_works_or_has_a_fix(doctor, no_engine, monkeypatch):
    monkeypatch.chdir("/")
    status, findings = doctor("--start")
    native = findings.pop("native")
    assert status == 0 and native["works"] and native["mechanism"] and native["startup_seconds"]
    assert native["limits"][0].startswith("`image` is not supported")
    assert list(findings) == ["docker", "e2b", "daytona", "cubesandbox", "kubernetes"]
    assert all(
        not finding["works"] and finding["reason"] and finding["fix"]
        for finding in findings.values()
    )


def test_it_fails_if_a_named_provider_or_every_one_does(doctor, no_engine, monkeypatch):
    assert doctor("--provider=native,e2b")[0] == 1
    monkeypatch.setenv("PYTEST_SANDBOX_NATIVE", "off")
    assert doctor()[0] == 1


def test_a_bad_variable_is_a_finding(doctor, no_engine, monkeypatch):
    monkeypatch.setenv("E2B_API_KEY", "key")
    monkeypatch.setenv("E2B_TIMEOUT", "long")
    assert "E2B_TIMEOUT" in doctor()[1]["e2b"]["reason"]


def test_metadata_services_are_asked_only_on_request(monkeypatch, capsys):
    calls = []
    monkeypatch.setattr(doctor_module, "detect", lambda network: calls.append(network) or detect())
    main(["doctor", "--provider=e2b"])
    main(["doctor", "--provider=e2b", "--network"])
    assert calls == [False, True]
    out = capsys.readouterr().out
    assert out.startswith(f"running on: {detect().provider}")
    assert "e2b: does not work\n  reason: E2B_API_KEY is not set\n  fix: set E2B_API_KEY" in out


def test_a_clouds_key_is_tried(doctor, monkeypatch):
    require_mock_server("e2b")
    with run_server("e2b") as standin:
        for name, value in standin.env.items():
            monkeypatch.setenv(name, value)
        findings = doctor("--provider=e2b", "--start")[1]["e2b"]
        assert findings["works"] and findings["hourly_rate"] and findings["startup_seconds"] is None
        monkeypatch.setenv("E2B_API_KEY", standin.env["E2B_API_KEY"][:-4] + "abcd")
        status, findings = doctor("--provider=e2b")
    assert status == 1 and "E2B_API_KEY" in findings["e2b"]["fix"]


def test_advice_names_the_commands_flags(doctor):
    get_test_image()
    status, findings = doctor("--provider=docker", "--image=Not/A/Name")
    assert (status, findings["docker"]["fix"]) == (1, "correct --image")


def test_docker(doctor):
    image = get_test_image()
    status, findings = doctor("--provider=docker", f"--image={image}")
    assert (status, findings["docker"]["mechanism"]) == (0, f"container of {image}")
