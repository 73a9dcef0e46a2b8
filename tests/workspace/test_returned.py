"""Files from a sandbox are written inside their destination, or not at all."""

import contextlib
import os
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_sandbox.filesystem.snapshot import TreeSnapshot
from pytest_sandbox.protocol.framing import WireError
from pytest_sandbox.protocol.to_host import Change, FileData
from pytest_sandbox.workspace.download.receiver import Destination, FileReceiver
from pytest_sandbox.workspace.download.withheld import WithheldPaths
from pytest_sandbox.workspace.download.writeback import WriteBack

PARTS = [
    "..",
    ".",
    "",
    "a",
    "link",
    "file-link",
    "precious",
    ".git",
    ".GIT",
    "\0",
    "\ud800",
    "x" * 300,
]
NAMES = st.lists(st.sampled_from(PARTS) | st.text(max_size=3), max_size=4).map("/".join)


def send(receiver, name, content=b"new", executable=False):
    receiver.receive_message(Change("file", "it", name, mode=0o755 if executable else 0o644))
    receiver.receive_message(FileData(content))
    receiver.commit_changes()


def snapshot_outside(directory):
    return {
        str(path): path.is_file() and path.read_bytes()
        for path in directory.rglob("*")
        if "top" not in path.parts
    }


@settings(derandomize=True, database=None, deadline=None, max_examples=150)
@given(
    st.lists(
        st.tuples(st.sampled_from(["file", "removed", "directory", "link"]), NAMES, NAMES),
        max_size=5,
    ),
    st.booleans(),
)
def test_nothing_outside_the_destination_changes(tmp_path_factory, steps, is_written):
    base = tmp_path_factory.mktemp("base").resolve()
    (root := base / "top").mkdir()
    (base / "precious").write_text("precious")
    (root / "link").symlink_to(base)
    (root / "file-link").symlink_to(base / "precious")
    before = snapshot_outside(base)
    written = WriteBack(str(root), TreeSnapshot(str(root)).signatures, WithheldPaths())
    receiver = FileReceiver({"it": written if is_written else Destination(str(root), bool)})
    for action, name, target in steps:
        with contextlib.suppress(WireError):
            receiver.receive_message(Change(action, "it", name, target))
            receiver.receive_message(FileData(b"new"))
    receiver.commit_changes()
    new_links = [path for path in map(Path, written.applied) if path.is_symlink()]
    assert all(Path(os.path.realpath(path)).is_relative_to(root) for path in new_links)
    assert snapshot_outside(base) == before
    assert not {".git", ".GIT"} & set(os.listdir(root) if root.exists() else ())


@pytest.mark.parametrize("name", ["../out", "/etc/out", "a//b", "a/" * 200 + "b"])
def test_a_name_that_leaves_is_an_error(tmp_path, name):
    with pytest.raises(WireError, match="leaves its directory"):
        send(FileReceiver({"it": Destination(str(tmp_path))}), name)


def test_by_default_only_data_arrives(tmp_path):
    receiver = FileReceiver({"it": Destination(str(tmp_path))})
    for name in (
        "conftest.py",
        "a.PYC",
        "x.pth",
        "lib.so.1",
        ".envrc",
        ".git/hooks/pre-commit",
        "data",
    ):
        send(receiver, name, executable=True)
    assert os.listdir(tmp_path) == ["data"]
    assert not os.access(tmp_path / "data", os.X_OK)


def test_a_broken_transfer_keeps_the_old_file(tmp_path):
    (tmp_path / "file").write_text("old")
    receiver = FileReceiver({"it": Destination(str(tmp_path))})
    receiver.receive_message(Change("file", "it", "file"))
    receiver.receive_message(FileData(b"half"))
    receiver.discard_changes()
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"file": "old"}


def test_one_sandbox_does_not_overwrite_the_artifact_of_another(tmp_path):
    receiver = FileReceiver({"it": Destination(str(tmp_path), numbered=True)})
    for content in (b"one", b"two", b"one"):
        send(receiver, "shot.png", content)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {
        "shot.png": "one",
        "shot~2.png": "two",
    }


@pytest.mark.parametrize(("limit", "message"), [("MAX_BYTES", "GiB"), ("MAX_FILES", "5 files")])
def test_limits(tmp_path, monkeypatch, limit, message):
    monkeypatch.setattr(f"{FileReceiver.__module__}.{limit}", 5)
    receiver = FileReceiver({"it": Destination(str(tmp_path))})
    with pytest.raises(WireError, match=message):
        for number in range(6):
            send(receiver, str(number))
    receiver.discard_changes()
