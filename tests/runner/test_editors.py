"""Editors discover, run and debug sandboxed tests."""

import json
import socketserver
import threading

import pytest

from tests.prerequisites import require_package
from tests.runner.debug_client import run_in_debugger

pytestmark = pytest.mark.sandbox(provider="host")

SUITE = '''
import pytest

@pytest.fixture
def broken(): raise KeyError("no")

@pytest.mark.parametrize("n", [1, 2])
def test_number(n):
    """Is one."""
    assert n == 1

class TestGroup:
    @pytest.mark.filterwarnings("ignore")
    def test_error(self, broken): ...
'''
EDITOR = """
import inspect, json, os, pytest

def log_event(*words):
    with open(os.environ["EDITOR_LOG"], "a") as log:
        print(json.dumps(words, default=str), file=log)

def pytest_collection_finish(session):
    for item in session.items:
        marks = [(it.name, it.args) for it in item.iter_markers("filterwarnings")]
        parents = [(type(it).__name__, it.name) for it in item.listchain()[1:]]
        log_event(item.nodeid, item.path, item.location, item.originalname, parents, marks)
        if isinstance(item.parent, pytest.Class):
            log_event(inspect.getsourcelines(item.parent.obj)[1])

def pytest_runtest_logreport(report):
    log_event(report.nodeid, report.when, report.outcome)
"""
WATCHING_THE_PROTOCOL = """
@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    log_event("before", item.nodeid)
    return (yield)

def pytest_exception_interact(node, call):
    log_event(node.nodeid, call.when, call.excinfo.typename)
"""


def collect_editor_logs(project, tmp_path, *flags):
    logs = []
    for run in (project.run, project.run_plain):
        project.env["EDITOR_LOG"] = str(log := tmp_path / run.__name__)
        result = run(*flags)
        assert log.exists(), result.text
        logs.append([json.loads(line) for line in log.read_text().splitlines()])
    return logs


@pytest.mark.parametrize("flags", [[], ["--collect-only"]], ids=["run", "discovery"])
def test_a_reporter_is_told_what_plain_pytest_tells_it(project, tmp_path, flags):
    project.write({"tests/test_it.py": SUITE}, editor=EDITOR)
    project.plugins.append("editor")
    sandboxed, plain = collect_editor_logs(project, tmp_path, *flags)
    assert sandboxed == plain


def test_discovery_prints_the_same_tree(whole, only_native, tmp_path):
    whole.write({"tests/test_it.py": SUITE}, editor=EDITOR)
    whole.env["EDITOR_LOG"] = str(tmp_path / "log")
    whole.assert_same_as_plain("-p", "editor", "--collect-only", "-v", ran=False)


def test_a_plugin_that_is_put_on_the_host_sees_tests_begin_and_fail(project, only_native, tmp_path):
    project.write({"tests/test_it.py": SUITE}, editor=EDITOR + WATCHING_THE_PROTOCOL)
    project.plugins.append("editor")
    sandboxed, plain = collect_editor_logs(project, tmp_path, "-o", "sandbox_host_plugins=editor")
    assert sandboxed == plain
    assert ["tests/test_it.py::TestGroup::test_error", "setup", "KeyError"] in plain


def test_teamcity_hears_of_each_test_once_even_of_a_crash(project, only_native):
    require_package("teamcity")
    project.plugins.append("pytest-teamcity")
    project.write(test_it="import os\ndef test_exit(): os._exit(1)\ndef test_next(): ...")
    out = project.run("--teamcity").expect_exit(1).out
    assert [out.count(f"##teamcity[test{event} ") for event in ("Started", "Failed")] == [2, 1]


def test_a_breakpoint_stops_or_the_run_says_that_it_will_not(project):
    require_package("debugpy")
    project.write(
        test_it="import os\ndef test_it():\n    where = os.environ['PYTEST_SANDBOX']\n    pass"
    )
    output, status, stops = run_in_debugger(project, "test_it.py", 4, "where")
    assert status == 0, output
    if project.provider == "native":
        assert stops == [(str(project.path / "test_it.py"), 4, "'native'")], output
    else:
        assert f"breakpoints will not stop on {project.provider}" in output


def test_what_a_launcher_puts_on_the_path_can_be_imported(project):
    project.write(
        {"lib/helper.py": ""},
        test_it="def test_it(): import helper",
        start="import pytest, sys\nsys.path.insert(0, 'lib')\nsys.exit(pytest.main(sys.argv[1:]))",
    )
    python, _, _, *flags = project.build_command()
    project.run_command([python, "start.py", *flags]).expect_exit(0, passed=1)


PATCHES = {
    "gevent": "from gevent import monkey; monkey.patch_all()",
    "eventlet": "import eventlet; eventlet.monkey_patch()",
}


@pytest.mark.parametrize("library", PATCHES)
@pytest.mark.parametrize("flag", ["--sandbox-scope=function", "--sandbox-workers=2"])
def test_green_threads_on_the_host(mixed, library, flag):
    require_package(library)
    if mixed.provider not in ("native", "docker"):
        pytest.skip("another machine cannot reach the host's ports")
    mixed.write(
        conftest=PATCHES[library],
        test_it="""
        import os, pytest, socket
        @pytest.mark.sandbox
        @pytest.mark.parametrize("n", range(2))
        def test_it(n):
            print("x" * 200_000)
            with socket.create_connection(("127.0.0.1", int(os.environ["PORT"]))) as link:
                assert link.recv(2) == b"hi"
        """,
    )
    with socketserver.TCPServer(("127.0.0.1", 0), lambda link, *_: link.sendall(b"hi")) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        port = server.server_address[1]
        result = mixed.run(flag, f"--sandbox-host-ports={port}", f"--sandbox-env=PORT={port}")
        server.shutdown()
    result.expect_exit(0, "2 passed")


@pytest.mark.parametrize("library", PATCHES)
def test_a_launcher_that_patches_is_honoured(project, only_native, library):
    require_package(library)
    project.write(
        test_it=f"import time\ndef test_it(): assert '{library}' in time.sleep.__module__",
        start=f"{PATCHES[library]}\nimport pytest, sys\nsys.exit(pytest.main(sys.argv[1:]))",
    )
    python, _, _, *flags = project.build_command()
    project.run_command([python, "start.py", *flags]).expect_exit(0, ": 1 test")
