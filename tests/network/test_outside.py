"""Runs the tests that need an external host, in namespaces that simulate one."""

import shutil
import subprocess
import sys

import pytest

from pytest_sandbox.conformance import outside
from tests.prerequisites import require_condition

pytestmark = pytest.mark.sandbox(provider="host")


@pytest.mark.parametrize(
    "selection",
    [
        "tests/providers/native/test_conformance.py -k outside",
        "tests/providers/docker/test_conformance.py -k outside",
        "tests/providers/cloud/test_conformance.py -k outside",
        "tests/network/with_outside.py -k native",
        "tests/network/with_outside.py -k docker",
    ],
)
def test_with_an_outside(selection, pytestconfig, tmp_path):
    require_condition(sys.platform == "linux" and shutil.which("ip"), "Linux and iproute2")
    require_condition(not outside.is_present(), "to make the outside itself")
    if "docker" in selection:
        from tests.providers.docker.engine import get_test_image

        get_test_image()
    command = [sys.executable, "-m", "pytest_sandbox.conformance.namespaces", sys.executable]
    command += ["-m", "pytest", "-q", "--timeout=120", f"--basetemp={tmp_path}/t"]
    command += ["--disable-plugin-autoload", "-p", "sandbox", "-p", "timeout", "-p", "asyncio"]
    result = subprocess.run(
        [*command, "-p", "no:cacheprovider", *selection.split()],
        cwd=pytestconfig.rootpath,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert "skipped" not in result.stdout.splitlines()[-1]
