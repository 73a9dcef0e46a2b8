"""The cached copy of a large project, which persists on the engine between runs."""

import json
import os
import subprocess
import sys

import pytest

from pytest_sandbox.providers.docker import confinement, provider
from pytest_sandbox.providers.docker.engine import connect_engine
from tests.providers.docker.engine import get_test_image, list_project_leftovers
from tests.providers.docker.test_provider import OWNER
from tests.waiting import read_line, wait_until
from tests.workspace.machine import write_files

pytestmark = pytest.mark.sandbox(provider="host")

DESCRIBE = """
import json
found = {}
for directory, directories, files in os.walk("."):
    for path in (os.path.join(directory, name) for name in directories + files):
        status = os.lstat(path)
        found[path] = os.readlink(path) if os.path.islink(path) else [
            status.st_mode, status.st_mtime_ns, os.listxattr(path),
            os.path.isfile(path) and open(path).read(),
        ]
print(json.dumps(found, sort_keys=True))
"""
MODIFY = """
import mmap, shutil
before = os.stat("data/1")
write("data/1", "X")
os.utime("data/1", ns=(before.st_atime_ns, before.st_mtime_ns))
with open("data/2", "r+b") as file:
    mmap.mmap(file.fileno(), 0)[0:1] = b"X"
os.chmod("data/3", 0o700)
os.remove("data/4")
os.link("data/5", "second name")
os.rename("left", "spare"), os.rename("right", "left"), os.rename("spare", "right")
shutil.rmtree("package"), os.symlink("data", "package")
os.remove("link"), os.mkdir("link")
os.makedirs("new/deep"), write("new/deep/token", "secret"), os.chmod("new/deep", 0)
os.setxattr("data", "user.note", b"secret")
os.chmod("data", 0o500), os.chmod(".", 0o100)
"""


@pytest.fixture(autouse=True)
def large(project, monkeypatch):
    monkeypatch.setattr(provider, "_CACHE_MIN_FILES", 300)
    write_files(project, {f"data/{number}": str(number) for number in range(300)})
    write_files(project, {"left/name": "left", "right/name": "right"})
    (project / "link").symlink_to("data/7")


def describe_on_host(project):
    command = [sys.executable, "-c", f"import os\n{DESCRIBE}"]
    return json.loads(subprocess.check_output(command, cwd=project))


def list_cached_copies(project):
    return [
        leftover.id
        for leftover in list_project_leftovers(project)
        if "-copy-" in leftover.id and leftover.state == "cached files"
    ]


def run_in_volume(project, script):
    [name] = list_cached_copies(project)
    options = ["--rm", "--network=none", f"--volume={name}:/copy", "--workdir=/copy"]
    command = ["docker", "run", *options, get_test_image(), "sh", "-c", script]
    return subprocess.check_output(command, text=True)


@pytest.mark.parametrize("uid", [0, 1234])
def test_the_next_run_gets_the_project_and_nothing_else(start, project, monkeypatch, uid):
    user = confinement.User(uid, uid, "me")
    monkeypatch.setattr(confinement, "get_container_user", lambda *_, **__: user)
    untouched = "os.stat('data/9').st_ctime_ns"
    with start() as guest:
        ctime = guest.get_value(untouched)
        guest.run(MODIFY)
    assert run_in_volume(project, "grep -rl -e secret -e X . ; cat data/9") == "9"
    (project / "data/6").unlink()
    (project / "data/7").chmod(0o755)
    (project / "data/8").unlink()
    write_files(project, {"data/8/inner": "", "data/10": "01", "data/added": ""})
    with start() as guest:
        assert json.loads(guest.run(DESCRIBE)) == describe_on_host(project)
        assert guest.get_value(untouched) == ctime


def test_a_copy_that_was_not_cleaned_is_checked_before_use(start, project):
    with start():
        pass
    run_in_volume(project, "printf X > data/1; touch left/over; rm -r right")
    with start() as guest:
        assert json.loads(guest.run(DESCRIBE)) == describe_on_host(project)


def test_sandboxes_at_the_same_time_share_no_files(start):
    with start() as first, start() as second:
        first.run("write('data/1', 'first')")
        second.run("write('data/2', 'second')")
        both = "read('data/1'), read('data/2')"
        assert (first.get_value(both), second.get_value(both)) == (("first", "2"), ("1", "second"))


def test_a_secret_is_never_put_in_it(start, project):
    write_files(project, {".env": "secret"})
    with start():
        pass
    assert run_in_volume(project, "grep -rl secret . ; true") == ""
    with start(read=(str(project / ".env"),)) as guest:
        assert guest.get_value("read('.env')") == "secret"
        assert list_cached_copies(project) == []


def test_it_goes_with_a_container_that_is_killed(start, project):
    with start() as guest:
        guest.run("write('token', 'secret')")
        [name] = list_cached_copies(project)
        connect_engine().kill(name)
    assert list_cached_copies(project) == []


def test_it_is_cleaned_or_removed_when_its_owner_is_killed(project, pytestconfig):
    write_files(project, {f"more/{number}": "" for number in range(700)})
    leave = 'sandbox.spawn(["touch", "token"], env={}, cwd=sandbox.root).wait()\npause()'
    command = [sys.executable, "-c", OWNER.replace("\npause()", f"\n{leave}"), project, "running"]
    with subprocess.Popen(command, cwd=pytestconfig.rootpath, stdout=subprocess.PIPE) as owner:
        assert read_line(owner) == ""
        copies = list_cached_copies(project)
        owner.kill()
    assert copies
    wait_until(
        lambda: all(
            leftover.state == "cached files" for leftover in list_project_leftovers(project)
        )
    )
    wait_until(
        lambda: not list_cached_copies(project) or "token" not in run_in_volume(project, "ls")
    )


def test_nothing_stays_of_a_project_that_has_become_small(start, project):
    with start():
        pass
    assert len(list_project_leftovers(project)) == 2
    for name in os.listdir(project / "data"):
        (project / "data" / name).unlink()
    with start():
        pass
    assert list_project_leftovers(project) == []
