"""A worker forked from the early-started fork server behaves like a new interpreter."""

import os
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.sandbox(provider="host"), pytest.mark.usefixtures("only_native")]

#: A plugin that reports whether the host had a fork server when plugins loaded.
EARLY_START_PLUGIN = """
    import os, sys

    SERVER = "pytest_sandbox.providers.native.forkserver"
    if "PYTEST_SANDBOX" not in os.environ:
        IS_EARLY = SERVER in sys.modules and bool(sys.modules[SERVER]._servers)
        def pytest_terminal_summary(terminalreporter):
            terminalreporter.line(f"early: {IS_EARLY}")
"""
#: A hidden file is missing or empty under namespaces, and unreadable under Landlock.
READ_OR_EMPTY = """
import os, pathlib, pytest
def read_or_empty(path):
    try: return pathlib.Path(path).read_text()
    except OSError: return ""
"""
#: A module whose import returns when the host's descendants, such as the fork server, are idle.
WAIT_FOR_FORK_SERVER = """
    import glob, os, pathlib, time
    def list_states(pid):
        for path in glob.glob(f"/proc/{pid}/task/*/children"):
            for child in pathlib.Path(path).read_text().split():
                yield pathlib.Path(f"/proc/{child}/stat").read_text().rpartition(") ")[2][0]
                yield from list_states(child)
    def is_busy():
        try: return bool({"R", "D"} & set(list_states(os.getpid())))
        except OSError: return True
    deadline = time.monotonic() + 120
    while is_busy():
        assert time.monotonic() < deadline
        time.sleep(0.01)
"""
PRINTS_IF_FORKED = """
    import sys
    def test_it(): print("forked:", "pytest_sandbox.guest.worker.preload" in sys.modules)
"""


@pytest.fixture(params=["namespaces", "landlock"])
def instrumented(request, whole, private_root):
    whole.env["PYTEST_SANDBOX_NATIVE"] = request.param
    whole.plugins.append("witness")
    whole.write(witness=EARLY_START_PLUGIN, test_it=PRINTS_IF_FORKED)
    return whole


@pytest.mark.parametrize("flags", [[], ["--sandbox-env=A=1", "--sandbox-network=on"]])
def test_any_policy_gets_a_fork(instrumented, flags):
    instrumented.run("-s", *flags).expect_exit(0, "early: True", "forked: True", passed=1)


def test_the_script_and_the_configuration_start_it_too(instrumented):
    instrumented.env["PYTHONPATH"] = str(instrumented.path)
    instrumented.write({"pytest.ini": "[pytest]\nsandbox_provider = auto"})
    script = os.path.join(os.path.dirname(sys.executable), "pytest")
    result = instrumented.run_command([script, "-s", "-p", "sandbox", "-p", "witness"])
    result.expect_exit(0, "early: True", "forked: True", passed=1)


def test_marked_tests_start_it_at_the_first_marker(instrumented):
    instrumented.write(
        test_it=PRINTS_IF_FORKED + "    pytestmark = __import__('pytest').mark.sandbox"
    )
    instrumented.run_bare("-s", "-p", "witness").expect_exit(
        0, "early: False", "forked: True", passed=1
    )


def test_the_off_switch(instrumented):
    instrumented.env["PYTEST_SANDBOX_EARLY_START"] = "0"
    instrumented.run("-s").expect_exit(0, "early: False", "forked: False", passed=1)


def test_another_program_gets_none(whole):
    whole.write(tool="import sys\nassert 'pytest_sandbox' not in sys.modules")
    for program in (["tool.py"], ["-m", "tool"], ["-c", "import tool"]):
        whole.run_command(
            [sys.executable, *program, "pytest", "--sandbox-provider=auto"]
        ).expect_exit(0)


def test_a_variable_that_python_reads_as_it_starts_takes_a_new_interpreter(instrumented):
    instrumented.write(test_it=PRINTS_IF_FORKED + "    assert sys.flags.dev_mode")
    instrumented.run("-s", "--sandbox-env=PYTHONDEVMODE=1").expect_exit(
        0, "forked: False", passed=1
    )


def test_what_a_startup_module_loads_from_the_host_stays_there(instrumented):
    secret = instrumented.path.parent / "secret"
    secret.write_text("PLANTED")
    instrumented.env["PYTHONPATH"] = str(instrumented.path)
    instrumented.write(
        sitecustomize=f"""
        import contextlib, os
        with contextlib.suppress(OSError), open({str(secret)!r}) as file:
            SECRET = file.read()
        """,
        test_it="""
        import sitecustomize
        def test_it(): assert not hasattr(sitecustomize, "SECRET")
        """,
    )
    instrumented.run().expect_exit(0, passed=1)


def test_a_fork_has_nothing_of_the_host_or_the_launcher(instrumented):
    instrumented.env["TOKEN"] = "PLANTED"
    instrumented.write(
        test_it="""
        import os, pytest, stat
        def test_variables():
            assert b"PLANTED" not in open("/proc/self/environ", "rb").read()
        def test_descriptors():
            paths = [f"/proc/self/fd/{it}" for it in os.listdir("/proc/self/fd")]
            assert not [it for it in paths if os.path.isdir(it) or "pidfd" in os.path.realpath(it)]
        def test_interpreter():
            with pytest.raises(OSError):
                os.chmod("/proc/self/exe", stat.S_IMODE(os.stat("/proc/self/exe").st_mode))
            assert os.path.exists(os.readlink("/proc/self/exe"))
        """
    )
    instrumented.run().expect_exit(0, passed=3)


def test_a_plugin_that_changes_the_environment_is_followed(instrumented):
    instrumented.plugins.append("changer")
    instrumented.write(
        changer="import os\nif 'PYTEST_SANDBOX' not in os.environ: os.environ['TZ'] = 'JST-9'",
        test_it="import time\ndef test_it(): assert time.tzname[0] == 'JST'",
    )
    instrumented.run().expect_exit(0, passed=1)


def test_an_import_path_outside_the_project_is_followed(instrumented):
    instrumented.write(
        {"pytest.ini": "[pytest]\npythonpath = ../library", "../library/outside.py": ""},
        test_it="def test_it(): import outside",
    )
    instrumented.run().expect_exit(0, passed=1)


@pytest.mark.usefixtures("private_root")
def test_a_granted_directory_that_the_host_makes_anew_is_seen(mixed):
    mixed.write(
        {"../data/version": "old"},
        test_a="""
        import pytest
        @pytest.mark.sandbox(read="../data")
        def test_it(): assert open("../data/version").read() == "new"
        """,
        test_z="""
        import os, pathlib, shutil
        if "PYTEST_SANDBOX" not in os.environ:
            shutil.rmtree("../data")
            os.mkdir("../data")
            pathlib.Path("../data/version").write_text("new")
        """,
    )
    mixed.run_bare().expect_exit(0, passed=1)


@pytest.mark.parametrize("flags", [["--sandbox-provider=auto", "-p", "test_z"], []])
@pytest.mark.parametrize(
    ("late", "check"),
    [
        (".env", "not os.path.exists('.env')"),
        ("../library/.env", "not read_or_empty('../library/.env')"),
        ("generated.py", "__import__('generated').VALUE"),
    ],
)
def test_what_the_host_writes_meanwhile_is_seen_unless_it_is_a_secret(mixed, flags, late, check):
    mixed.env["PYTHONPATH"] = str(mixed.path.parent / "library")
    mixed.write(
        {"../library/module.py": ""},
        test_a=f"{READ_OR_EMPTY}@pytest.mark.sandbox\ndef test_it(): assert {check}",
        wait_for_fork_server=WAIT_FOR_FORK_SERVER,
        test_z=f"""
        import os, pathlib
        if "PYTEST_SANDBOX" not in os.environ:
            import wait_for_fork_server
            pathlib.Path({late!r}).write_text("VALUE = 1")
        """,
    )
    mixed.run_bare("--sandbox-hide=*", *flags).expect_exit(0, passed=1)


@pytest.mark.parametrize("before", [{}, {"build/generated.py": "VALUE = 0"}])
def test_a_directory_that_the_host_builds_meanwhile_is_seen(mixed, before):
    mixed.write(
        {"pytest.ini": "[pytest]\npythonpath = build", **before},
        test_a="""
        import pytest
        @pytest.mark.sandbox
        def test_it(): assert __import__("generated").VALUE == 100
        """,
        wait_for_fork_server=WAIT_FOR_FORK_SERVER,
        test_z="""
        import os, pathlib, shutil
        if "PYTEST_SANDBOX" not in os.environ:
            import wait_for_fork_server
            shutil.rmtree("build", ignore_errors=True)
            os.mkdir("build")
            pathlib.Path("build/generated.py").write_text("VALUE = 100")
        """,
    )
    mixed.run_bare().expect_exit(0, passed=1)


def test_a_secret_that_the_host_replaces_meanwhile_stays_hidden(mixed):
    mixed.env["PYTHONPATH"] = str(mixed.path.parent / "library")
    mixed.write(
        {"../library/.env": "old", "../library/next": "new"},
        test_a=f"{READ_OR_EMPTY}@pytest.mark.sandbox\n"
        "def test_it(): assert not read_or_empty('../library/.env')",
        test_z="""
        import os
        if "PYTEST_SANDBOX" not in os.environ:
            os.replace("../library/next", "../library/.env")
        """,
    )
    mixed.run_bare("--sandbox-hide=*").expect_exit(0, passed=1)


@pytest.mark.parametrize(("orig_argv", "argv"), [([], [""]), (["uwsgi"], ["a", "b"]), ([], [])])
def test_path_file_ignores_an_embedded_interpreter(monkeypatch, orig_argv, argv):
    """`Py_Initialize` leaves `sys.orig_argv` empty, and the application chooses `sys.argv`."""
    line = (Path(__file__).parents[2] / "pytest_sandbox.pth").read_text()
    monkeypatch.setattr(sys, "orig_argv", orig_argv)
    monkeypatch.setattr(sys, "argv", argv)
    assert eval(line.removeprefix("import sys; ")) is False


def test_marked_only_run_keeps_the_default_gc_threshold(whole):
    """The early start raises it, and here tests run in that process."""
    whole.write(
        test_gc="""
        import gc, subprocess, sys
        def test_threshold():
            command = [sys.executable, "-Sc", "import gc; print(gc.get_threshold(), [])"]
            default = subprocess.check_output(command, text=True)
            assert f"{gc.get_threshold()} {gc.callbacks}\\n" == default
        """
    )
    whole.run("--sandbox-marked-only").expect_exit(0, passed=1)
