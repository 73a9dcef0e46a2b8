"""Denials are reported whichever process meets them."""

import shutil
import socket
import sys

import pytest

from tests.prerequisites import require_condition
from tests.providers.native.machines import use_mechanism

pytestmark = [
    pytest.mark.sandbox(provider="host"),
    pytest.mark.skipif(sys.platform != "linux", reason="seccomp is Linux's"),
]


@pytest.fixture
def home(whole, tmp_path):
    (directory := tmp_path / "home").mkdir()
    whole.env["HOME"] = str(directory)
    return directory


def test_a_skip_after_a_denial_in_any_process_is_an_error(whole, home):
    for name in ("shell", "script", "fork", "library", "samples/a.txt"):
        (home / name).parent.mkdir(exist_ok=True)
        (home / name).touch()
    with socket.socket(socket.AF_UNIX) as unix, socket.create_server(("127.0.0.1", 0)) as tcp:
        unix.bind(str(home / "s"))
        port = tcp.getsockname()[1]
        whole.write(
            {"probe.sh": 'test -f "$HOME/script"'},
            test_probes=f"""
            import ctypes, multiprocessing, os, subprocess, sys, pytest
            def skip_unless(command):
                if subprocess.run(command, shell=isinstance(command, str)).returncode:
                    pytest.skip()
            def connect(arguments):
                code = "import os; from socket import *; socket({{}}).connect({{}})"
                skip_unless([sys.executable, "-c", code.format(*arguments)])
            def test_shell(): skip_unless("test -f ~/shell")
            def test_unrelated(): skip_unless("test -f ~/absent")
            def test_script(): skip_unless(["sh", "probe.sh"])
            def test_glob(): skip_unless("ls ~/samples/*.txt")
            def test_socket(): connect(("AF_UNIX", "os.path.expanduser('~/s')"))
            def test_port(): connect(("", ("127.0.0.1", {port})))
            def test_after_port(): pytest.skip()
            def exists(name): return os.path.exists(os.path.expanduser("~/" + name))
            def test_fork():
                with multiprocessing.get_context("fork").Pool(1) as pool:
                    pool.apply(exists, ["fork"]) or pytest.skip()
            def test_c_library():
                path = os.path.expanduser("~/library")
                ctypes.CDLL(None).fopen(path.encode(), b"r") or pytest.skip()
            """,
        )
        result = whole.run("--tb=no").expect_exit(1, failed=7, skipped=2)
    result.expect_exit(
        1,
        "file ~/shell, requested at test_probes.py:3 (sh)\n      test_probes.py::test_shell\n",
        "file ~/script, requested at test_probes.py:3 (sh probe.sh)\n",
        "~/samples, requested at test_probes.py:3 (sh)\n      test_probes.py::test_glob\n",
        "socket ~/s, ",
        f"port {port}, ",
        "file ~/fork, requested at test_probes.py:15\n      test_probes.py::test_fork\n",
        "file ~/library\n      test_probes.py::test_c_library\n",
    )


def test_a_subprocess_fails_a_passing_run_only_for_what_the_project_names(whole, home):
    for name in ("named", "probed", "created/old"):
        (home / name).parent.mkdir(exist_ok=True)
        (home / name).touch()
    whole.write(
        {".env": "KEY=1"},
        test_named="""
        import subprocess
        def test_path(): subprocess.run("cat ~/named --token=s3cret", shell=True)
        def test_cat(): subprocess.run("cat ~/named", shell=True)
        def test_secret(): subprocess.run("[ -f .env ] || touch .env", shell=True)
        """,
        test_probed="""
        import subprocess
        def test_probe(): subprocess.run("cd; test -f pro'bed'", shell=True)
        def test_create(): subprocess.run("test -d ~/created || mkdir ~/created", shell=True)
        def test_listing(): subprocess.run("ls -la . ~ && id", shell=True, check=True)
        """,
    )
    result = whole.run("test_named.py").expect_exit(1, "file ~/named", "file .env", passed=3)
    assert "s3cret" not in result.text
    result = whole.run("test_probed.py").expect_exit(0, "no effect on results: file ~/probed (")


def test_a_path_that_a_script_builds_fails_the_run(whole, home):
    names = (".toolrc", ".config/tool/settings", "sourced", "documented")
    whole.write({f"{home}/{name}": "" for name in names})
    whole.write(
        {
            ".env": "KEY=1",
            "tool/__main__.py": "import pathlib\n(pathlib.Path.home() / '.toolrc').exists()",
            "scripts/main.sh": """
                . "$(dirname "$0")/common.sh"
                test -f "${XDG_CONFIG_HOME:-$HOME/.config}/tool/settings"
                """,
            "scripts/common.sh": "test -f ~/sourced",
        },
        test_scripts="""
        import asyncio, os, subprocess, sys
        def test_module(): subprocess.run([sys.executable, "-m", "tool"])
        def test_script(): subprocess.run(["sh", "scripts/main.sh"])
        def test_thread(): asyncio.run(asyncio.to_thread(os.path.exists, ".env"))
        def test_comment(): os.system("cd; test -f docu'mented'")  # not ~/documented
        """,
    )
    expected = (f"  file {name}" for name in (".env", *(f"~/{name}" for name in names[:3])))
    result = whole.run().expect_exit(1, *expected, passed=4)
    assert "read:~/documented" not in result.text


def test_a_probe_in_a_skipif_condition_is_an_error(whole, home):
    whole.write({f"{home}/{name}": "" for name in ("token", "settings", ".gitconfig")})
    template = """
        import os, subprocess, pytest, client
        @pytest.mark.skipif({}, reason="unavailable")
        def test_probe(): ...
        """
    whole.write(
        {
            "site-packages/lib/client.py": """
                import os, socket
                PATH = os.path.expanduser("~/s")
                def ping(): return socket.socket(socket.AF_UNIX).connect_ex(PATH)
                """
        },
        test_socket=template.format("client.ping()"),
        test_failure=template.format("""subprocess.call("cd; cat to'ken'", shell=True)"""),
        test_success=template.format("""os.system("cd; cat set'tings'; true") == 0"""),
        test_preference=template.format("""os.system("cd; cat .git'config'")"""),
    )
    with socket.create_server(str(home / "s"), family=socket.AF_UNIX):
        result = whole.run("-o", "pythonpath=site-packages/lib")
    result.expect_exit(1, "ERROR test_socket.py", "ERROR test_failure.py", "2 skipped, 2 errors")


def test_background_jobs_do_not_interrupt_a_shell(whole):
    """dash, the usual `sh`, handles SIGCHLD without SA_RESTART."""
    whole.write(
        {
            "jobs.sh": """
                for job in $(seq 200); do
                    true &
                    for attempt in 1 2 3 4 5 6; do test -f jobs.sh || exit 1; done
                done
                wait
                """
        },
        test_jobs="import os\ndef test_jobs(): assert os.system('sh jobs.sh') == 0",
    )
    whole.run().expect_exit(0, passed=1)


def test_a_repeated_call_is_recorded_for_each_test_also_without_aslr(whole, home, only_native):
    """Without ASLR, a child Python has its C library at the addresses of pytest's."""
    require_condition(shutil.which("setarch"), "setarch")
    (home / "token").touch()
    whole.write(
        test_repeated="""
        import subprocess, sys, pytest
        CODE = "import os; [os.path.exists(os.environ['HOME'] + '/to' 'ken') for _ in 'abc']"
        @pytest.mark.parametrize("repetition", range(3))
        def test_probe(repetition):
            subprocess.run([sys.executable, "-c", CODE], check=True)
            pytest.skip()
        def test_unrelated(): pytest.skip()
        """
    )
    for launcher in ([], ["setarch", "--addr-no-randomize"]):
        result = whole.run_command([*launcher, *whole.build_command()])
        result.expect_exit(1, "file ~/token", failed=3, skipped=1)


def test_the_audit_says_when_subprocesses_were_not_observed(whole):
    whole.write(test_nothing="def test_nothing(): ...")
    assert "not observed" not in whole.run("--sandbox-audit").expect_exit(0).text
    result = whole.run("--sandbox-audit", env={"PYTEST_SANDBOX_OBSERVE": "0"})
    result.expect_exit(0, "not observed", "other processes: PYTEST_SANDBOX_OBSERVE is off")


@pytest.mark.own_mechanism
def test_a_call_that_landlock_refuses_is_a_denial(whole, only_native, monkeypatch):
    use_mechanism("landlock", monkeypatch, whole.path)
    whole.write(
        test_calls="""
        import ctypes, pytest, threading
        def test_refused():
            if ctypes.CDLL(None).msgget(0, 0) < 0: pytest.skip()
        def test_retried_by_libc():
            threading.Thread().start(), pytest.skip()
        """
    )
    whole.env["PYTEST_SANDBOX_NATIVE"] = "landlock"
    whole.run().expect_exit(
        1, "system call msgget", "namespaces", "call:msgget", failed=1, skipped=1
    )
    whole.run("--sandbox-hide=call:msgget").expect_exit(0, skipped=2)


def test_simulations_and_nested_sandboxes_share_the_listener(whole, only_native, private_root):
    profile = 'version = 1\n[metadata]\nprotocol = "plain"\nhosts = ["192.0.2.1"]\n'
    whole.write(
        {"acme.toml": profile},
        test_listeners="""
        import os, subprocess, sys, pytest
        FETCH = "import socket; socket.create_connection(('192.0.2.1', 80), 20).close()"
        @pytest.mark.parametrize("repetition", range(2))
        def test_simulated_metadata(fake_provider, repetition):
            fake_provider("acme.toml")
            subprocess.run([sys.executable, "-c", FETCH], check=True)
        def test_nested_landlock(tmp_path):
            command = [sys.executable, "-m", "pytest_sandbox", "run", "--", "true"]
            env = os.environ | {"PYTEST_SANDBOX_NATIVE": "landlock"}
            subprocess.run(command, cwd=tmp_path, env=env, check=True)
        """,
    )
    whole.run().expect_exit(0, passed=3)
