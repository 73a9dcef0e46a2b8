"""Which lookups of paths count as the project's request, and which as a program's probe."""

import sys
from pathlib import Path

import pytest

from tests.runner.project import get_suggestion

pytestmark = [
    pytest.mark.sandbox(provider="host"),
    pytest.mark.skipif(sys.platform != "linux", reason="seccomp is Linux's"),
]
IMPORTS = """
import os, pathlib, subprocess, sys, pytest
HOME = pathlib.Path.home()
def shell(script, **options): return subprocess.run(script, shell=True, **options).returncode
"""


def test_requests_fail_the_run_and_probes_do_not(whole, tmp_path):
    whole.env["HOME"] = str(tmp_path / "home")
    names = ("passed", "inherited", "tool/settings", ".toolrc", ".loginrc", ".config/git/config")
    whole.write({f"../home/{name}": "" for name in names})
    whole.write(
        {".npmrc": "", ".pypirc": "", "../sibling/data.txt": ""},
        test_requests=IMPORTS
        + """
def test_env(): shell('cat "$F"', env={**os.environ, "F": str(HOME / "passed")})
def test_setenv(monkeypatch):
    monkeypatch.setenv("F", str(HOME / "inherited"))
    shell('cat "$F"')
def test_directory(): shell('cat "$D/settings"', env={"D": str(HOME / "tool")})
def test_named_settings(): shell("cat .pypirc; true")
def test_failed_command(): shell("cd; cat .log'inrc'") and pytest.skip()
def test_sibling(): (pathlib.Path(__file__).parent.parent / "sibling/data.txt").exists()
""",
        test_probes=IMPORTS
        + """
def test_settings_in_project(): shell("cat .n'pmrc'; true")
def test_settings_in_home(): shell("cd; cat .to'olrc'; true"), pytest.skip()
def test_base_directory(): shell('cat "$D/git/config"', env={"D": str(HOME / ".config")})
def test_standard_directories(): [os.path.exists(path) for path in ("/opt", "/srv", "/mnt")]
""",
    )
    whole.run("test_probes.py").expect_exit(0, "no effect on results", passed=3, skipped=1)
    result = whole.run("test_requests.py").expect_exit(1, passed=5, failed=1)
    expected = {"~/passed", "~/inherited", "~/tool/settings", "~/.loginrc", ".pypirc"}
    assert {*get_suggestion(result, "To allow").split()[2:]} == {*expected, "../sibling/data.txt"}
    whole.write(
        test_sibling="def test_read(): open('../sibling/data.txt').close()",
    )
    whole.run("test_sibling.py", "-o", "sandbox_read=../sibling/data.txt").expect_exit(0, passed=1)


def test_an_interval_timer_interrupts_no_call_of_a_child_python(whole, only_native):
    """The child runs this checkout's .pth file, since an installed one may be older."""
    whole.write(
        {
            "sandbox.pth": (Path(__file__).parents[2] / "pytest_sandbox.pth").read_text(),
            "child.py": """
                import os, signal, site
                site.addpackage(".", "sandbox.pth", set())
                signal.signal(signal.SIGALRM, lambda *_: None)
                signal.setitimer(signal.ITIMER_REAL, 0.0003, 0.0003)
                for _ in range(1000):
                    assert os.path.exists("child.py") and os.access(".", os.R_OK) and os.listdir()
                import decimal, sqlite3
                signal.setitimer(signal.ITIMER_REAL, 0)
                """,
        },
        test_child=IMPORTS + "def test_child(): assert not shell(f'{sys.executable} child.py')",
    )
    whole.run().expect_exit(0, passed=1)


def test_reports_say_what_was_not_observed(whole):
    whole.write(test_nothing="def test_nothing(): ...")
    reports = [f"report.{suffix}" for suffix in ("json", "md", "html")]
    flags = (f"--sandbox-report={name}" for name in reports)
    whole.run(*flags, env={"PYTEST_SANDBOX_OBSERVE": "0"}).expect_exit(0)
    for name in reports:
        assert "not observed for other processes" in (whole.path / name).read_text()
