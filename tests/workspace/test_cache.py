"""A damaged or unusable cache never stops a run or changes its result."""

import mmap
import os
import stat
import tempfile
import time
from pathlib import Path

import pytest

from pytest_sandbox.filesystem.cache import CacheDirectory
from pytest_sandbox.paths import ensure_cache_directory
from pytest_sandbox.providers.cloud.bindings import Bindings, LocalLock
from pytest_sandbox.workspace import cache
from tests.workspace.machine import Machine, write_files

pytestmark = pytest.mark.sandbox(provider="host")

KEY = "-----BEGIN PRIVATE KEY-----\nabcd\n-----END PRIVATE KEY-----\n"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(cache, "is_cacheable", lambda *_: True)
    machine = Machine(tmp_path, monkeypatch)
    write_files(machine.project, {"data": "text", "notes": KEY})
    machine.install_package("lib", {"lib.py": "print('installed')"})
    return machine


def assert_works(machine):
    machine.run_provision()
    assert {name: (machine.root / name).read_text() for name in machine.list_files()} == {
        "data": "text"
    }
    assert machine.run_python("import lib") == "installed"


def test_a_damaged_cache_is_rebuilt(machine):
    assert_works(machine)
    files = [file for file in (machine.directory / "cache").glob("**/*") if file.is_file()]
    assert {path.parent.name for path in files} == {"contents-v1"}
    valid = max((path.read_bytes() for path in files), key=len)
    for damage in (b"", b"{", b"\xff" * 64, valid[:-1], valid[:-9] + b"X" + valid[-8:]):
        for file in files:
            file.write_bytes(damage)
        assert_works(machine)
        assert not machine.installed_anything
    for file in files:
        file.unlink()
        file.mkdir()
    assert_works(machine)


@pytest.mark.parametrize("blocked", ["", "pytest-sandbox", "pytest-sandbox/staging"])
def test_a_cache_that_cannot_be_created(machine, blocked):
    write_files(machine.directory, {f"cache/{blocked}": "a file is in the way"})
    assert_works(machine)
    Bindings("e2b").bind_machine("key", "one")
    assert Bindings("e2b").list_machines() == ["one"]
    LocalLock("e2b", "one").release_lock()


def test_a_read_only_cache_gives_way_to_a_private_one(machine, monkeypatch):
    usual, access = ensure_cache_directory("a"), os.access
    # Modes would not stop root.
    monkeypatch.setattr(os, "access", lambda path, mode: path != usual and access(path, mode))
    fallback = Path(ensure_cache_directory("a")).parent
    assert (fallback.parent, stat.S_IMODE(fallback.stat().st_mode)) == (machine.directory, 0o700)
    assert ensure_cache_directory("a") == str(fallback / "a")
    fallback.chmod(0o777)
    assert Path(ensure_cache_directory("a")).parent not in (fallback, Path(usual).parent)


def test_entries_expire_by_count_and_by_age(tmp_path):
    for age_hours in range(5):
        write_files(tmp_path, {f"{age_hours}/file": ""})
        os.utime(tmp_path / str(age_hours), (0, time.time() - 3600 * age_hours))
    CacheDirectory(str(tmp_path), max_entries=4).remove_expired()
    assert sorted(os.listdir(tmp_path)) == ["0", "1", "2", "3"]
    CacheDirectory(str(tmp_path), ttl_seconds=5400).remove_expired()
    assert sorted(os.listdir(tmp_path)) == ["0", "1"]


def test_write_through_a_mapping_held_across_a_run_is_seen(tmp_path, monkeypatch):
    """Covers the digest cache, which Docker and the cloud providers use, and the secret scan's."""
    machine = Machine(tmp_path, monkeypatch)
    write_files(machine.project, {"data": "." * len(KEY)})
    real_time_ns = time.time_ns
    monkeypatch.setattr(time, "time_ns", lambda: real_time_ns() + 5 * 10**9)
    with open(machine.project / "data", "r+b") as file, mmap.mmap(file.fileno(), 0) as mapping:
        for content in (b"version1", b"version2"):
            mapping[: len(content)] = content
            machine.run_provision()
            assert (machine.root / "data").read_bytes().startswith(content)
        mapping[:] = KEY.encode()
        machine.run_provision()
        assert machine.list_files() == set()
