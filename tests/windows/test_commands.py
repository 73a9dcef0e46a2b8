"""What a Windows user sees. On any other system, these run on a mock server for Windows."""

import json
import sys
from pathlib import Path

import pytest

PYTHON = [
    sys.executable,
    "-m" if sys.platform == "win32" else Path(__file__).with_name("standin.py"),
]
PROVIDERS = ["native", "docker", "e2b", "daytona", "cubesandbox", "kubernetes"]
NO_NATIVE = "*native*it needs Linux or macOS, and this is win32*"


@pytest.fixture
def run(pytester, monkeypatch):
    """With every provider configured, at a closed port on loopback."""
    for name in ("E2B_API_KEY", "DAYTONA_API_KEY", "CUBE_TEMPLATE", "SANDBOX_KUBERNETES_NAMESPACE"):
        monkeypatch.setenv(name, "made-up")
    monkeypatch.setenv("DOCKER_HOST", "tcp://127.0.0.1:9")

    def run(*arguments):
        result = pytester.run(*PYTHON, *arguments)
        assert "Traceback" not in f"{result.stdout}{result.stderr}"
        return result

    return run


def test_detect(run, monkeypatch):
    monkeypatch.setenv("E2B_SANDBOX", "true")
    assert json.loads(run("pytest_sandbox", "detect", "--json").stdout.str())["provider"] == "e2b"


def test_doctor_says_why_each_provider_declines(run):
    providers = json.loads(run("pytest_sandbox", "doctor", "--json").stdout.str())["providers"]
    assert [entry["provider"] for entry in providers] == PROVIDERS
    assert all(
        "Linux or macOS" in entry["reason"] and "WSL 2" in entry["fix"] for entry in providers
    ), providers


def test_select(run):
    run("pytest_sandbox", "select").stdout.fnmatch_lines(["provider *none", NO_NATIVE])
    chosen = run("pytest_sandbox", "select", "--duration=45", "--available=docker,e2b")
    chosen.stdout.fnmatch_lines(["provider *e2b"])


@pytest.mark.parametrize("command", ["ls", "clean", "matrix", "record here", "run -- python -V"])
def test_other_commands_end_without_a_traceback(run, command):
    result = run("pytest_sandbox", *command.split())
    assert result.outlines or result.errlines


def test_what_needs_a_sandbox_is_reported_as_not_run(run, pytester):
    pytester.makepyfile("""
        import pytest

        def test_plain():
            pass

        @pytest.mark.sandbox
        def test_marked():
            pass

        @pytest.mark.sandbox(simulate="aws")
        def test_simulated_for_real():
            pass

        @pytest.mark.sandbox(duration=45)
        def test_for_a_cloud():
            pass

        def test_fixture(sandbox):
            sandbox.run("true")
    """)
    result = run("pytest")
    result.assert_outcomes(passed=1, errors=4)
    result.stdout.fnmatch_lines([NO_NATIVE] * 4)
    run("pytest", "--sandbox-unavailable=skip").assert_outcomes(passed=1, skipped=4)


@pytest.mark.parametrize(("provider", "refuses"), [("auto", "native"), ("host", "host")])
def test_a_whole_run_is_refused(run, pytester, provider, refuses):
    pytester.makepyfile("def test_plain():\n    pass")
    result = run("pytest", f"--sandbox-provider={provider}")
    assert result.ret != 0
    result.stdout.fnmatch_lines([f"*{refuses}: *Linux or macOS*"])


def test_simulation(run, pytester):
    pytester.makepyfile("""
        import os, socket
        import pytest
        from pytest_sandbox import detect

        def test_each(each_provider):
            assert detect().provider == each_provider.provider

        def test_lookalike(each_lookalike):
            assert detect().provider == "unknown"

        def test_account(fake_provider):
            fake_provider("daytona", hostname="box")
            assert os.getlogin() == os.environ["USERNAME"] == "daytona"
            assert os.environ["USERPROFILE"] == "/home/daytona"
            assert socket.gethostname() == os.environ["COMPUTERNAME"] == "box"

        def test_asyncio_is_diverted_too(fake_provider):
            from asyncio.windows_events import IocpProactor

            simulation = fake_provider("none")
            with socket.socket(type=socket.SOCK_DGRAM) as sender:
                with pytest.raises(ConnectionRefusedError):
                    IocpProactor().connect(sender, ("192.0.2.1", 1))
                with pytest.raises(ConnectionRefusedError):
                    IocpProactor().sendto(sender, b"", 0, ("192.0.2.1", 2))
            assert simulation.refused == [("192.0.2.1", 1), ("192.0.2.1", 2)]
    """)
    result = run("pytest")
    assert result.ret == 0 and result.parseoutcomes()["passed"] > 60
