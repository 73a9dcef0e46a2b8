import re
import subprocess

import pytest

from pytest_sandbox.errors import InvalidValueError
from pytest_sandbox.handle import Match, SandboxHandle
from pytest_sandbox.providers.protocol import Request
from pytest_sandbox.providers.registry import Registry
from pytest_sandbox.routing.policy import Policy
from pytest_sandbox.workspace.project import find_project
from tests.providers.docker.engine import make_image_policy

pytestmark = pytest.mark.sandbox(provider="host")


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    directory = tmp_path_factory.mktemp("project")
    (directory / "src").mkdir()
    (directory / "src" / "app.py").write_text("x = 1\r\n# TODO: é\n")
    (directory / "notes.txt").write_text("todo later\n")
    (directory / "binary").write_bytes(b"\0TODO")
    return directory


@pytest.fixture(scope="module", params=["native", "docker"])
def running_sandbox(request, project):
    policy = make_image_policy() if request.param == "docker" else Policy()
    sandbox = Registry()[request.param].start(Request(find_project(str(project)), policy, {}))
    yield sandbox
    sandbox.stop()


@pytest.fixture
def handle(running_sandbox):
    return SandboxHandle(running_sandbox, running_sandbox.root)


def test_a_string_runs_in_a_shell(handle):
    result = handle.run("cat; ls; echo $A >&2; exit 3", input="in\n", env={"A": "b"}, cwd="src")
    assert (result.returncode, result.stdout, result.stderr) == (3, "in\napp.py\n", "b\n")


def test_a_list_is_never_interpreted(handle):
    assert handle.run(["echo", "$HOME; `id`"]).stdout == "$HOME; `id`\n"


def test_check_raises_with_the_output(handle):
    with pytest.raises(subprocess.CalledProcessError) as caught:
        handle.run("echo why >&2; false", check=True)
    assert caught.value.stderr == "why\n"


def test_input_that_is_not_read_does_no_harm(handle):
    assert handle.run(["true"], input=bytes(5 << 20)).returncode == 0


@pytest.mark.parametrize("command", ["sleep 600", "exec sleep 600 >&- 2>&-"])
def test_a_timeout_kills_and_the_sandbox_lives_on(running_sandbox, command):
    handle = SandboxHandle(running_sandbox, running_sandbox.root, default_timeout=0.3)
    with pytest.raises(subprocess.TimeoutExpired):
        handle.run(command)
    assert handle.run("echo alive", timeout="1m").stdout == "alive\n"


def test_files_cross_both_ways_and_stay_inside(handle, project):
    content = bytes(range(256)) * 10_000
    handle.write("new/-odd $name'é", content)
    assert handle.read("new/-odd $name'é", text=False) == content
    assert handle.read("src/app.py") == "x = 1\r\n# TODO: é\n"
    assert not (project / "new").exists()


def test_file_errors_are_pythons_own(handle):
    with pytest.raises(FileNotFoundError, match="absent"):
        handle.read("absent")
    with pytest.raises(IsADirectoryError):
        handle.write("src", "text")
    with pytest.raises(FileNotFoundError):
        handle.grep("x", "absent")


def test_grep(handle):
    in_app = Match("src/app.py", 2, "# TODO: é")
    assert handle.grep("TODO") == handle.grep("é$", "src/app.py") == [in_app]
    assert handle.grep(re.compile("todo", re.I), glob="*.txt") == [("notes.txt", 1, "todo later")]
    assert handle.grep("nowhere") == []


def test_grep_is_bounded(handle, monkeypatch):
    handle.write("slow/text", "a" * 100)
    monkeypatch.setenv("SANDBOX_GREP_TIMEOUT", "0.3")
    with pytest.raises(subprocess.TimeoutExpired, match="SANDBOX_GREP_TIMEOUT"):
        handle.grep("(a+)+b", "slow")
    monkeypatch.setenv("SANDBOX_GREP_TIMEOUT", "soon")
    with pytest.raises(InvalidValueError, match="SANDBOX_GREP_TIMEOUT is 'soon'"):
        handle.grep("a")
