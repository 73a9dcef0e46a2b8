"""When content may be cached under a file's signature."""

import mmap
import os
import sys
import tempfile
import time

import pytest

from pytest_sandbox.filesystem.mounts import is_memory_backed
from pytest_sandbox.filesystem.signature import is_cacheable

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs leases and a tmpfs")


def is_cacheable_at_age(path, age_seconds, monkeypatch):
    now_ns = os.stat(path).st_ctime_ns + int(age_seconds * 1e9)
    with monkeypatch.context() as patch:
        patch.setattr(time, "time_ns", lambda: now_ns)
        return is_cacheable(str(path))


def test_recently_written_or_mapped_file_is_not_cacheable(tmp_path, monkeypatch):
    if is_memory_backed(tmp_path.stat().st_dev):
        pytest.skip("the temp directory is a tmpfs")
    (path := tmp_path / "data").write_bytes(b"old")
    assert not is_cacheable_at_age(path, 0.001, monkeypatch)
    with open(path, "r+b") as file:
        mapping = mmap.mmap(file.fileno(), 0)
    with mapping:
        mapping[:] = b"new"
        assert not is_cacheable_at_age(path, 5, monkeypatch)
    assert is_cacheable_at_age(path, 5, monkeypatch)


def test_file_on_a_tmpfs_is_never_cacheable(monkeypatch):
    with tempfile.NamedTemporaryFile(dir="/dev/shm") as file:
        assert not is_cacheable_at_age(file.name, 10**6, monkeypatch)
