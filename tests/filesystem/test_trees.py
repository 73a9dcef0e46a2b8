"""Walks, snapshots and removal."""

import os

import pytest

from pytest_sandbox.filesystem.removal import remove_tree
from pytest_sandbox.filesystem.snapshot import TreeSnapshot
from pytest_sandbox.filesystem.walk import walk_directories
from tests.workspace.machine import create_nested_directories, write_files

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX modes and ctimes")


@posix_only
def test_diff_reports_each_kind_of_change(tmp_path):
    write_files(tmp_path, {"edited": "old", "same": "", "old/file": "", "cache/file": ""})
    original = os.stat(tmp_path / "edited")
    snapshot = TreeSnapshot(str(tmp_path), {"cache"})
    (tmp_path / "edited").write_text("new")
    while os.stat(tmp_path / "edited").st_ctime_ns == original.st_ctime_ns or (
        os.stat(tmp_path / "edited").st_mtime_ns != original.st_mtime_ns
    ):
        os.utime(tmp_path / "edited", ns=(original.st_atime_ns, original.st_mtime_ns))
    (tmp_path / "old").rename(tmp_path / "new")
    write_files(tmp_path, {"cache/other": ""})
    changed, deleted = snapshot.compute_diff()
    names = [os.path.relpath(path, tmp_path) for path in changed]
    assert (sorted(names), names[-1]) == (["edited", "new", "new/file"], "new/file")
    assert deleted == [f"{tmp_path}/old/file", f"{tmp_path}/old"]


@posix_only
def test_walk_is_pruned_by_the_caller_and_follows_no_symlink(tmp_path):
    write_files(tmp_path, {"pruned/inner/file": "", "visited/file": ""})
    (tmp_path / "symlink").symlink_to("pruned")
    visited = []
    for directory, entries in walk_directories(str(tmp_path)):
        visited.append(directory)
        entries[:] = [entry for entry in entries if entry.name != "pruned"]
    assert visited == [str(tmp_path), str(tmp_path / "visited")]


@posix_only
def test_removal_handles_any_depth_and_mode_and_follows_no_symlink(tmp_path):
    write_files(tmp_path, {"tree/locked/file": "", "outside/file": ""})
    (tmp_path / "tree/symlink").symlink_to(tmp_path / "outside")
    (tmp_path / "tree/locked").chmod(0)
    create_nested_directories(tmp_path / "tree", 1100)
    for name in ("tree", "missing", "outside/file/missing"):
        remove_tree(str(tmp_path / name))
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["file", "outside"]


@posix_only
def test_removal_lists_each_directory_once(tmp_path, monkeypatch):
    write_files(tmp_path / "tree", {f"{number}/inner/file": "" for number in range(50)})
    listed, scandir = [], os.scandir
    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", lambda path: listed.append(path) or scandir(path))
        remove_tree(str(tmp_path / "tree"))
    assert (len(listed), list(tmp_path.iterdir())) == (101, [])
