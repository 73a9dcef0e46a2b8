"""After a write-back is interrupted at any point, the host has each file's old or new content."""

import errno
import os
import random
import signal
import sys

import pytest

from pytest_sandbox.filesystem.snapshot import TreeSnapshot
from pytest_sandbox.guest.agent.files import Files
from pytest_sandbox.protocol.framing import FILE, FrameReader, MessageReader
from pytest_sandbox.protocol.to_guest import FilePlan
from pytest_sandbox.protocol.to_host import Change, FileData, FromAgent
from pytest_sandbox.workspace.download.journal import Journal
from pytest_sandbox.workspace.download.receiver import FileReceiver
from pytest_sandbox.workspace.download.withheld import WithheldPaths
from pytest_sandbox.workspace.download.writeback import WriteBack

pytestmark = pytest.mark.skipif(os.name != "posix", reason="it forks")
DISK_EVENTS = ("open", "os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.symlink", "os.chmod")


def generate_tree(rng, contents, depth=0):
    """Return a random tree. Names are few, so that two trees conflict in entry types."""
    tree = {}
    for name in rng.sample("abcd", rng.randint(1, 4)):
        kind = rng.choice(["file", "file", "link", "directory" if depth < 2 else "file"])
        if kind == "directory":
            tree |= {
                f"{name}/{k}": content
                for k, content in generate_tree(rng, contents, depth + 1).items()
            }
        else:
            tree[name] = rng.choice("abcd") if kind == "link" else contents()
    return tree


def create_tree(root, tree):
    for name, content in tree.items():
        (path := root / name).parent.mkdir(parents=True, exist_ok=True)
        path.symlink_to(content) if isinstance(content, str) else path.write_bytes(content)


def read_tree(root):
    paths = map(type(root), TreeSnapshot(str(root)).signatures)
    return {
        str(path.relative_to(root)): os.readlink(path) if path.is_symlink() else path.read_bytes()
        for path in paths
        if path.is_symlink() or path.is_file()
    }


def collect_changes(inside, old, new):
    """Return the messages that a real agent sends after a test turns `old` into `new`."""
    create_tree(inside, old)
    files = Files(
        FilePlan(
            str(inside), None, None, str(inside), [], {"it": str(inside)}, False, False, "", {}, {}
        ),
        "/none",
    )
    files.begin_watching()
    inside.rename(inside.with_name("gone"))
    create_tree(inside, new)
    frames = FrameReader().feed_bytes(b"".join(files.iter_frames(())))
    reader = MessageReader(FromAgent)
    return [
        FileData(payload) if kind == FILE else next(reader.feed_bytes(payload))
        for kind, payload in frames
    ]


def run_write_back(root, messages):
    written = WriteBack(str(root), TreeSnapshot(str(root)).signatures, WithheldPaths())
    receiver = FileReceiver({"it": written})
    yield
    for message in messages:
        receiver.receive_message(message)
    receiver.commit_changes()
    yield written.problems


def run_with_fault(root, messages, step, fault):
    """Write back in a fork, injecting `fault` at disk operation `step`.

    Return 0 if it succeeded.
    """
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    try:
        steps, count = run_write_back(root, messages), iter(range(1 << 30))
        next(steps)
        sys.addaudithook(lambda event, _: event in DISK_EVENTS and fault(next(count) - step))
        os._exit(bool(next(steps)))
    finally:
        os._exit(2)


def kill(past):
    if past == 0:
        os.kill(os.getpid(), signal.SIGKILL)


def fail_once(past):
    if past == 0:
        raise OSError(errno.EIO, "Input/output error")


def fill_disk(past):
    if past >= 0:
        raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("fault", [kill, fail_once, fill_disk])
@pytest.mark.parametrize("seed", range(4))
def test_no_interruption_loses_content(tmp_path, seed, fault):
    rng = random.Random(f"{seed} {fault.__name__}")
    for round in range(25):
        base = tmp_path.resolve() / str(round)
        old = generate_tree(rng, lambda: rng.randbytes(8))
        moved = [content for content in old.values() if type(content) is bytes]
        new = generate_tree(rng, lambda moved=moved: rng.choice([*moved, rng.randbytes(8)]))
        messages = collect_changes(base / "inside", old, new)
        create_tree(root := base / "host", old)
        status = run_with_fault(root, messages, rng.randrange(6 * len(messages)), fault)
        current = read_tree(root)
        if status == 0:
            assert {
                k: content for k, content in current.items() if not k.startswith(".sandbox-")
            } == new
        surviving = {
            content for name, content in current.items() if ".sandbox-incoming" not in name
        }
        assert {*moved} & {*new.values()} <= surviving, "a moved file is gone"
        for name in old.keys() & new.keys():
            assert surviving & {old[name], new[name]} or str in (type(old[name]), type(new[name]))
        assert all(
            content in (old.get(k), new.get(k)) for k, content in current.items() if k[0] != "."
        )


@pytest.mark.parametrize("seed", range(30))
def test_left_alone_it_makes_an_exact_copy(tmp_path, seed):
    rng = random.Random(seed)
    old, new = (generate_tree(rng, lambda: rng.randbytes(8)) for _ in range(2))
    create_tree(root := tmp_path.resolve() / "host", old)
    assert (
        list(run_write_back(root, collect_changes(tmp_path.resolve() / "inside", old, new)))[-1]
        == []
    )
    assert read_tree(root) == new


@pytest.mark.parametrize(
    ("content", "is_rewritten", "is_conflict"),
    [(b"0,1", False, True), (b"1", False, True), (b"0,1", True, True), (b"0", False, False)],
    ids=["appended", "incremented", "rewritten", "touched"],
)
def test_identical_content_from_two_sandboxes(tmp_path, content, is_rewritten, is_conflict):
    create_tree(top := tmp_path.resolve() / "host", {"file": b"0"})
    journal, before = Journal(), TreeSnapshot(str(top)).signatures
    for _ in range(2):
        write_back = WriteBack(str(top), dict(before), WithheldPaths())
        receiver = FileReceiver({"label": write_back}, journal)
        receiver.receive_message(Change("file", "label", "file", is_rewritten=is_rewritten))
        receiver.receive_message(FileData(content))
        receiver.commit_changes()
    assert bool(write_back.problems) == is_conflict
    assert [path.read_bytes() for path in top.rglob("file")] == [content] * (1 + is_conflict)


@pytest.mark.parametrize("is_new", [True, False], ids=["created", "incremented"])
def test_identical_content_from_the_host_is_a_conflict(tmp_path, is_new):
    create_tree(root := tmp_path.resolve() / "host", {"other" if is_new else "file": b"0"})
    write_back = WriteBack(str(root), TreeSnapshot(str(root)).signatures, WithheldPaths())
    create_tree(root, {"new": b"1"})
    os.replace(root / "new", root / "file")
    receiver = FileReceiver({"label": write_back})
    receiver.receive_message(Change("file", "label", "file", is_rewritten=is_new))
    receiver.receive_message(FileData(b"1"))
    receiver.commit_changes()
    assert "changed it meanwhile" in write_back.problems[0]
    assert [path.read_bytes() for path in root.rglob("file")] == [b"1", b"1"]


def test_a_file_that_the_host_holds_open_is_not_replaced(tmp_path):
    messages = collect_changes(tmp_path / "inside", {"log": b"old"}, {"log": b"old new"})
    create_tree(top := tmp_path.resolve() / "host", {"log": b"old"})
    with open(top / "log", "ab") as file:
        problems = list(run_write_back(top, messages))[-1]
        file.write(b" host")
    assert "open for writing" in problems[0]
    assert (top / "log").read_bytes() == b"old host"


def test_the_next_run_clears_what_a_killed_one_had_staged(tmp_path):
    messages = collect_changes(tmp_path / "inside", {"a": b"old"}, {"a": b"new", "b": b"new"})
    create_tree(
        root := tmp_path.resolve() / "host", {"a": b"old", ".sandbox-incoming-0/new/host/a": b"n"}
    )
    assert list(run_write_back(root, messages))[-1] == []
    assert read_tree(root) == {"a": b"new", "b": b"new"}


@pytest.mark.parametrize(
    "target", ["/etc", "../outside", "here/..", "out", "later/x", ".git/config"]
)
def test_a_link_that_leaves_is_refused_and_nothing_is_deleted(tmp_path, target):
    create_tree(root := tmp_path.resolve() / "host", {"here": ".", "out": "..", "old": b"old"})
    messages = [
        Change("removed", "it", "old"),
        Change("link", "it", "new", target),
        Change("link", "it", "later", "here/out"),
    ]
    problems = list(run_write_back(root, messages))[-1]
    assert any(problem.startswith(f"{root}/new (") for problem in problems)
    assert read_tree(root) == {"here": ".", "out": "..", "old": b"old"}
