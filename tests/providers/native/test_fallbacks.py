import os
import subprocess
import sys

import pytest

from pytest_sandbox.errors import InvalidValueError, Unavailable
from pytest_sandbox.providers.native import PROVIDER
from tests.providers.native import machines
from tests.providers.native.machines import (
    make_request,
    run_host,
    start_guest,
    use_mechanism,
    write_files,
)
from tests.waiting import read_line

pytestmark = pytest.mark.sandbox(provider="host")

CHANGE = "import os; open('data.txt', 'w').write('changed'); print(sorted(os.listdir()))"


@pytest.fixture
def unforced(monkeypatch, project):
    def require_mechanism(mechanism):
        use_mechanism(mechanism, monkeypatch, project)
        monkeypatch.delenv("PYTEST_SANDBOX_NATIVE")

    return require_mechanism


@pytest.mark.parametrize(
    ("machine", "expected"),
    [
        pytest.param("", "namespaces", id="ordinary"),
        pytest.param(machines.ONLY_BUBBLEWRAP, "bubblewrap", id="only-bubblewrap"),
        pytest.param(machines.NO_NAMESPACES, "landlock", id="no-namespaces"),
    ],
)
def test_the_first_mechanism_that_works_is_used(unforced, project, machine, expected):
    unforced(expected)
    mechanism, listing = run_host(project, CHANGE, machine=machine)
    assert (mechanism.split(",")[0], listing) == (expected, "['data.txt', 'directory']")
    assert (project / "data.txt").read_text() == "original"


@pytest.mark.parametrize("script", ["exit 0", "echo broken >&2; exit 1", "kill -9 $$"])
def test_a_broken_bubblewrap_is_passed_over(unforced, project, tmp_path, script):
    unforced("landlock")
    directory = write_files(tmp_path / "bin", {"bwrap": f"#!/bin/sh\n{script}\n"})
    (directory / "bwrap").chmod(0o755)
    env = {"PATH": f"{directory}:{os.environ['PATH']}"}
    assert "landlock" in run_host(project, "", machine=machines.ONLY_BUBBLEWRAP, env=env)[0]


def test_the_projects_own_bwrap_is_never_run(project, monkeypatch):
    write_files(project, {"bin/bwrap": "#!/bin/sh\n"})
    (project / "bin/bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", str(project / "bin"))
    monkeypatch.setenv("PYTEST_SANDBOX_NATIVE", "bubblewrap")
    with pytest.raises(Unavailable, match="bwrap is not installed"):
        PROVIDER.check(make_request(project))


def test_every_refusal_is_listed_with_a_fix(unforced, project):
    unforced("landlock")
    (line,) = run_host(project, CHANGE, machine=machines.NOTHING_WORKS)
    assert "namespaces: creating a user namespace: Operation not permitted; bubblewrap: " in line
    assert "landlock: the kernel does not offer it. Fix: allow user namespaces" in line


def test_landlock_declines_what_it_cannot_hold(project, monkeypatch):
    use_mechanism("landlock", monkeypatch, project)
    with pytest.raises(Unavailable, match="cannot hold `simulate`"):
        PROVIDER.check(make_request(project, simulate=("aws",)))


def test_landlock_declines_write_around_the_project(project, monkeypatch):
    use_mechanism("landlock", monkeypatch, project)
    with pytest.raises(Unavailable, match="cannot protect"):
        PROVIDER.check(make_request(project, write=(str(project.parent),)))


def test_a_project_with_a_mount_inside_is_copied(namespaces, project):
    machine = f"""
import os
from pytest_sandbox.kernel import linux
ids = os.geteuid(), os.getegid()
linux.call_libc("unshare", linux.NEW_USER | linux.NEW_MOUNT)
for name, text in ("setgroups", "deny"), ("uid_map", f"0 {{ids[0]}} 1"), ("gid_map", f"0 {{ids[1]}} 1"):
    with open(f"/proc/self/{{name}}", "w") as file:
        file.write(text)
linux.mount_filesystem("tmpfs", "{project}/directory", "tmpfs", 0)
open("{project}/directory/mounted", "w").close()
"""  # noqa: E501
    lines = run_host(project, f"{CHANGE}; print(os.listdir('directory'))", machine=machine)
    assert lines == ["namespaces, project copy", "['data.txt', 'directory']", "['mounted']"]
    assert (project / "data.txt").read_text() == "original"


def test_without_extended_attributes_the_project_is_copied(namespaces, project):
    lines = machines.run_host(project, CHANGE, machine=machines.NO_XATTRS)
    assert lines == ["namespaces, project copy", "['data.txt', 'directory']"]


def test_the_changes_are_on_disk(namespaces, project, tmp_path):
    (temp := tmp_path / "temp").mkdir()
    code = f"{CHANGE}; input()"
    with machines.start_host(project, code, env={"TMPDIR": str(temp)}) as host:
        try:
            assert read_line(host) == "namespaces"
            assert read_line(host) == "['data.txt', 'directory']"
            assert [path.read_text() for path in temp.glob("*/overlay/upper/*")] == ["changed"]
        finally:
            host.kill()


def test_it_can_be_switched_off(project, monkeypatch):
    monkeypatch.setenv("PYTEST_SANDBOX_NATIVE", "off")
    with pytest.raises(Unavailable, match="Fix: unset PYTEST_SANDBOX_NATIVE"), start_guest(project):
        pass


def test_a_misspelled_mechanism_is_an_error(project, monkeypatch):
    monkeypatch.setenv("PYTEST_SANDBOX_NATIVE", "landlok")
    with pytest.raises(
        InvalidValueError, match=r"PYTEST_SANDBOX_NATIVE is 'landlok'.*mean 'landlock'"
    ):
        PROVIDER.check(make_request(project))


def test_on_windows_it_imports_and_is_unavailable():
    code = """
import sys
sys.platform = "win32"
sys.modules.update(dict.fromkeys(["pwd", "fcntl", "resource"]))
from pytest_sandbox.providers.native import PROVIDER
PROVIDER.check(None)
"""
    stderr = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert "Unavailable: it needs Linux or macOS, and this is win32" in stderr
