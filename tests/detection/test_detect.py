"""`detect()` is cached, cheap, honours overrides and never raises, on any machine."""

import asyncio
import json
import os
import subprocess
import sys

import pytest

from pytest_sandbox import cli, detect
from pytest_sandbox.detection import clear_cache, detect_async, machine


def test_cached_until_cleared(fake_provider, monkeypatch):
    fake_provider("fly.io")
    detect().metadata.clear()
    monkeypatch.setenv("E2B_SANDBOX", "true")
    assert (detect().provider, detect().metadata["region"]) == ("fly.io", "ams")
    clear_cache()
    assert detect().provider == "e2b"


@pytest.mark.parametrize(
    ("env", "provider", "method"),
    [
        ({"FORCE_PROVIDER": " Modal "}, "modal", "forced"),
        ({"FORCE_PROVIDER": "unknown"}, "unknown", "forced"),
        ({"DISABLE_PROVIDER_DETECTION": "True", "FORCE_PROVIDER": "e2b"}, "unknown", "disabled"),
        ({"DISABLE_PROVIDER_DETECTION": "false", "FORCE_PROVIDER": ""}, "aws", "dmi"),
    ],
)
def test_overrides(fake_provider, env, provider, method):
    simulation = fake_provider("aws", env=env)
    result = detect(network=True)
    assert (result.provider, result.method) == (provider, method)
    assert bool(simulation.requests) == (method == "dmi")


def create_huge_file(path):
    with open(path, "wb") as file:
        file.truncate(1 << (26 if sys.platform == "win32" else 36))  # NTFS writes the zeros


ODD_FILES = {
    "empty": lambda path: path.touch(),
    "binary": lambda path: path.write_bytes(bytes(range(256)) * 9),
    "huge": create_huge_file,
    "directory": os.mkdir,
}
if sys.platform != "win32":
    ODD_FILES |= {
        "pipe": os.mkfifo,
        "endless": lambda path: path.symlink_to("/dev/zero"),
        "loop": lambda path: path.symlink_to(path),
        "unreadable": lambda path: path.symlink_to("/proc/self/mem"),
    }


@pytest.mark.parametrize("make", ODD_FILES.values(), ids=ODD_FILES)
def test_an_odd_marker_file_is_passed_over(fake_provider, monkeypatch, tmp_path, make):
    fake_provider("none")
    make(tmp_path / "sys_vendor")
    (tmp_path / "product_name").write_text("Google Compute Engine\n")
    monkeypatch.setattr(machine, "DMI_DIRECTORY", f"{tmp_path}/")
    assert detect().provider == "gcp"


def test_no_account_no_home_and_no_working_directory(fake_provider, monkeypatch, tmp_path):
    pwd = pytest.importorskip("pwd")
    monkeypatch.chdir(tmp_path)
    tmp_path.rmdir()
    fake_provider("docker", env={"HOME": None, "USER": None})
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    assert detect().layers == ("docker",)


def test_imports_next_to_nothing():
    code = (
        "import sys; before = set(sys.modules); import pytest_sandbox; pytest_sandbox.detect();"
        "print(*set(sys.modules) - before)"
    )
    added = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "pytest_sandbox.detection" in added
    assert {name for name in added if not name.startswith("pytest_sandbox")} <= {"pwd"}


def test_async(fake_provider):
    fake_provider("cloud-run")
    assert asyncio.run(detect_async(network=True)).layers == ("cloud-run", "gcp")


def test_opentelemetry(fake_provider):
    from opentelemetry.sdk.resources import Resource

    fake_provider("kubernetes", "docker", "aws")
    attributes = detect(network=True, identifiers=True).resource_attributes()
    assert dict(Resource(attributes).attributes) == {
        "cloud.provider": "aws",
        "cloud.platform": "aws_ec2",
        "cloud.region": "us-east-1",
        "cloud.availability_zone": "us-east-1a",
        "cloud.account.id": "123456789012",
        "host.id": "i-0123456789abcdef0",
        "host.type": "m6i.large",
        "container.runtime.name": "docker",
        "k8s.namespace.name": "example",
    }


def test_a_region_is_never_given_to_the_wrong_provider(fake_provider):
    fake_provider("github-codespaces")
    assert "cloud.region" not in detect(network=True).resource_attributes()


def test_command(fake_provider, capsys):
    fake_provider("fly.io", "docker")

    def run_detect(*options):
        assert cli.main(["detect", *options]) == 0
        return capsys.readouterr().out

    assert "layers      fly.io, docker\n" in run_detect()
    assert run_detect("--otel").startswith("cloud.provider=fly.io,")
    printed = json.loads(run_detect("--json", "--identifiers"))
    assert (printed["version"], printed["provider"]) == (1, "fly.io")
    assert printed["metadata"]["app_name"] == "example-app"
