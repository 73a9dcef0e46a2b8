"""Processes that a test starts under `fake_provider`."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.prerequisites import require_condition

pytestmark = pytest.mark.sandbox(provider="host")

OFFLINE = Path(__file__).parents[2] / "fixtures/offline/offline.py"


@pytest.mark.skipif(sys.platform != "linux", reason="needs a network namespace")
def test_none_reaches_the_machines_own_metadata_service():
    require_condition(shutil.which("curl") and shutil.which("unshare"), "curl and unshare")
    # `nox -s detectors` has those two, and runs the rest.
    command = [sys.executable, OFFLINE, "-q", "test_leaks.py", "-k", "not pycurl and not uvloop"]
    command += ["--disable-plugin-autoload", "-p", "sandbox"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert result.returncode == 0, result.stdout + result.stderr


def test_a_failure_after_one_points_to_real_simulation(pytester):
    pytester.makepyfile("""
        import subprocess, sys

        def test_with(fake_provider):
            fake_provider("docker")
            subprocess.run([sys.executable, "-c", "exit(1)"], check=True)

        def test_without(fake_provider):
            fake_provider("docker")
            assert False
    """)
    result = pytester.runpytest_subprocess()
    result.assert_outcomes(failed=2)
    assert result.stdout.str().count("@pytest.mark.sandbox(simulate=...)") == 1
