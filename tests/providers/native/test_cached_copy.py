"""Under Landlock, a large project's cached copy is reused, and is never stale or modified."""

import json
import mmap
import random
import shutil
import subprocess
import sys
import time

import pytest

from tests.providers.native.machines import start_guest, use_mechanism, write_files

pytestmark = pytest.mark.sandbox(provider="host")

DESCRIBE = """
import os
def describe(top):
    found = {}
    for directory, directories, files in os.walk(top):
        for path in (os.path.join(directory, it) for it in directories + files if it != ".env"):
            it = os.lstat(path)
            if os.path.islink(path):
                what = os.readlink(path).replace(top, "")
            elif os.path.isdir(path):
                what = it.st_mode, it.st_mtime_ns
            else:
                what = it.st_mode, it.st_mtime_ns, open(path).read(99)
            found[path[len(top):]] = what
    return repr(sorted(found.items()))
"""
CHANGE = """
import contextlib, os, random, shutil
def change(top, seed):
    choose = random.Random(seed).choice
    for step in range(8):
        path, other = (f"{top}/{choose('abc')}" + choose(["", "/x", "/y", "/x/z"]) for _ in "12")
        def rewrite():
            before = os.stat(path)
            open(path, "w").write(f"{seed % 100:02}{step}")
            os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        with contextlib.suppress(OSError):
            choose([
                rewrite, rewrite, lambda: open(path, "x").write("new"), lambda: os.makedirs(path),
                lambda: os.unlink(path), lambda: shutil.rmtree(path),
                lambda: os.rename(path, other),
                lambda: os.chmod(path, choose([0o700, 0o755])), lambda: os.symlink(other, path),
            ])()
"""


@pytest.fixture
def copies(project, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("TMPDIR", str(write_files(tmp_path / "temp", {"file": ""})))
    use_mechanism("landlock", monkeypatch, project)
    write_files(project, {f"many/{number}": "" for number in range(1000)})
    return tmp_path / "cache/pytest-sandbox/copies"


def wait_for_clock_tick():
    """Wait, because a file written within the last clock tick is always copied again."""
    time.sleep(0.06)


def test_what_has_not_changed_is_not_copied_again(project, copies):
    (project / ".env").unlink()  # a directory with a hidden file is always updated
    wait_for_clock_tick()
    seen = []
    for _ in range(2):
        with start_guest(project) as guest:
            seen.append(guest.get_value("os.stat('many/7').st_ctime_ns, os.stat('.').st_mode"))
    assert seen[0] == seen[1]
    assert len(list(copies.iterdir())) == 1


def test_it_equals_the_project_whatever_either_side_did(project, copies):
    exec(DESCRIBE + CHANGE, tools := {})
    write_files(project, {"a/x/z": "old", "a/y": "old", "b/x": "old", "c": "old"})
    for seed in random.Random(0).sample(range(1000), 12):
        wait_for_clock_tick()
        with start_guest(project) as guest:
            code = f"{DESCRIBE}{CHANGE}print(describe(os.getcwd())); change(os.getcwd(), {seed})"
            assert guest.run(code).strip() == tools["describe"](str(project))
        tools["change"](str(project), seed + 1)


def test_it_holds_no_secret(project, copies):
    write_files(project, {"later.txt": "harmless"})
    wait_for_clock_tick()
    with start_guest(project, read=(str(project / ".env"),)) as guest:
        code = "[write(it, read('.env')) for it in ('new', 'data.txt', 'directory/new')]"
        assert guest.get_value(code) == [True] * 3
        guest.run("os.chmod('directory', 0)")
    files = [path for path in copies.rglob("*") if path.is_file()]
    assert len(files) > 1000
    assert [path for path in files if path.read_bytes() == b"secret"] == []
    (project / "later.txt").rename(project / "id_rsa")
    with start_guest(project) as guest:
        assert guest.get_value("read('.env'), read('id_rsa'), read('later.txt')") == (None,) * 3
        assert (
            guest.get_value(f"[read(it) for it in {[str(path) for path in files[:3]]}]")
            == [None] * 3
        )


def test_copies_for_several_workers_go_when_they_are_not_used(project, copies):
    with start_guest(project), start_guest(project):
        pass
    assert len(list(copies.iterdir())) == 2
    with start_guest(project):
        pass
    assert len(list(copies.iterdir())) == 1
    shutil.rmtree(project / "many")
    with start_guest(project):
        pass
    assert list(copies.iterdir()) == []


def test_a_damaged_one_is_replaced(project, copies):
    with start_guest(project):
        pass
    next(copies.glob("*/manifests")).write_bytes(b"\xff")
    with start_guest(project) as guest:
        assert guest.get_value("read('data.txt'), len(os.listdir('many'))") == ("original", 1000)


def test_ls_and_clean(project, copies):
    def list_projects(command):
        argv = [sys.executable, "-m", "pytest_sandbox", command, "--provider=native", "--json"]
        return [item["project"] for item in json.loads(subprocess.check_output(argv))["items"]]

    with start_guest(project):
        pass
    assert list_projects("ls") == list_projects("clean") == [str(project)]
    assert list(copies.iterdir()) == []


def test_write_through_a_mapping_held_across_a_run_is_seen(project, copies):
    with open(project / "data.txt", "r+b") as file, mmap.mmap(file.fileno(), 0) as mapping:
        for content in ("version1", "version2"):
            mapping[:] = content.encode()
            wait_for_clock_tick()
            with start_guest(project) as guest:
                assert guest.get_value("read('data.txt')") == content
