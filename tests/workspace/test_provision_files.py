import os
import random
import shutil

import pytest

from pytest_sandbox.errors import Unavailable
from pytest_sandbox.workspace import dependencies
from tests.workspace.machine import Machine, git, write

pytestmark = pytest.mark.sandbox(provider="host")


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.setattr(dependencies, "install", lambda *_: None)  # these are about files
    return Machine(tmp_path, monkeypatch)


@pytest.fixture
def repository(machine):
    ignored = "*.log\n*.so\n_version.py\ndata/\nnode_modules\n.pytest_cache\n"
    write(machine.project, {".gitignore": ignored, "app/a.py": "", "fixture/pyvenv.cfg": ""})
    git(machine.project, "init")
    git(machine.project, "add", ".")
    git(machine.project, "commit", "-m", "first")
    git(machine.project, "remote", "add", "o", "https://me:hunter2@example.invalid/a.git")
    names = """untracked.txt .env debug.log app/_version.py app/fast.abi3.so data/rows.csv
        node_modules/gyp/tool.py .venv/pyvenv.cfg .venv/lib/big.py
        .pytest_cache/v/cache/lastfailed .pytest_cache/v/plugin/token"""
    write(machine.project, dict.fromkeys(names.split(), "text"))
    return machine


def test_a_cloud_gets_no_history_secret_venv_or_ignored_data(repository):
    repository.provision()
    assert repository.files() == {
        *(".gitignore", "app/a.py", "fixture/pyvenv.cfg", "untracked.txt"),
        *("app/_version.py", "app/fast.abi3.so", ".pytest_cache/v/cache/lastfailed"),
    }


def test_a_local_sandbox_gets_history_and_ignored_files(repository):
    repository.provision(cloud=False)
    assert {".git/HEAD", "debug.log", "data/rows.csv"} <= repository.files()
    assert {".env", ".venv/lib/big.py"}.isdisjoint(repository.files())
    assert b"hunter2" not in repository.sent
    git(repository.root, "log")


def test_a_nested_repository_has_its_own_ignore_rules(repository):
    write(repository.project / "sub", {".gitignore": "dump\n", "dump": "", "code.py": ""})
    git(repository.project / "sub", "init")
    repository.provision()
    inside = {name for name in repository.files() if name.startswith("sub/")}
    assert inside == {"sub/.gitignore", "sub/code.py"}


def test_nothing_is_uploaded_when_git_cannot_say_what_is_ignored(repository):
    (repository.project / ".git/HEAD").write_text("damaged")
    with pytest.raises(Unavailable, match="git cannot say which files"):
        repository.provision()
    assert repository.sent == b""


@pytest.mark.parametrize("argument", ["read", "write"])
def test_named_files_are_sent_but_never_kept(repository, argument):
    write(repository.project, {".env": "KEY=hunter2", "data/.env": "other"})
    named = (str(repository.project / ".env"), str(repository.project / "data"))
    repository.provision(**{argument: named})
    assert {".env", "data/rows.csv"} <= repository.files()
    assert "data/.env" not in repository.files()
    stored = [it.read_bytes() for it in repository.store.glob("**/*") if it.is_file()]
    assert not any(b"hunter2" in content for content in stored)
    repository.provision()
    assert ".env" not in repository.files()


def test_naming_the_whole_project_uploads_nothing_more(repository):
    repository.provision()
    usual = repository.files()
    repository.provision(write=(str(repository.project),))
    assert repository.files() == usual


def test_our_cache_is_not_sent_when_it_is_in_the_project(machine, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(machine.project / "cache"))
    write(machine.project, {"cache/pytest-sandbox/private": "", "cache/other": ""})
    machine.provision()
    assert machine.files() == {"cache/other"}


def test_the_copy_is_exact(machine):
    odd = os.fsdecode(b"caf\xe9\n.txt")
    write(machine.project, {odd: "latin", "run.sh": "", "locked/file": ""})
    (machine.project / "big").write_bytes(big := random.randbytes(3 << 20))
    (machine.project / "empty").mkdir()
    (machine.project / "run.sh").chmod(0o755)
    (machine.project / "locked").chmod(0o555)
    os.utime(machine.project / "big", ns=(1, 1_234_567_890_123_456_789))
    os.mkfifo(machine.project / "fifo")
    (machine.project / "relative").symlink_to("nowhere")
    (machine.project / "absolute").symlink_to(machine.project / "big")
    for _ in ("sent", "from the store"):
        machine.provision()
        for name in (odd, "run.sh", "locked", "big", "empty"):
            here, there = (machine.project / name).stat(), (machine.root / name).stat()
            assert (here.st_mode, here.st_mtime_ns) == (there.st_mode, there.st_mtime_ns)
        assert (machine.root / "big").read_bytes() == big
        assert os.readlink(machine.root / "relative") == "nowhere"
        assert (machine.root / "absolute").readlink() == machine.root / "big"
        assert "fifo" not in machine.files()


def test_only_a_changed_file_is_sent_again(machine):
    write(machine.project, {f"d{n % 20}/f{n}.txt": f"content of {n}" for n in range(2000)})
    machine.provision(cloud=False)
    machine.provision(cloud=False)
    assert len(machine.writes) == 1
    idle = len(machine.sent)
    changed = machine.project / "d7/f7.txt"
    before = changed.stat()
    changed.write_text("content of X")
    os.utime(changed, ns=(before.st_atime_ns, before.st_mtime_ns))
    machine.provision(cloud=False)
    assert machine.sent.count(b"content of") == 1
    assert machine.sent[idle:].count(b".txt") < 1500  # nor is the whole listing
    assert (machine.root / "d7/f7.txt").read_text() == "content of X"


def test_an_earlier_runs_changes_do_not_survive(machine):
    write(machine.project, {"kept": "original", "folder/file": "original", "removed": ""})
    machine.provision()
    write(machine.root, {"kept": "changed", "stray/file": ""})
    shutil.rmtree(machine.root / "folder")
    (machine.root / "folder").symlink_to(machine.index)
    (machine.root / "stray").chmod(0)
    for blob in machine.store.glob("files/*/*"):
        blob.write_text("damaged")
    (machine.project / "removed").unlink()
    machine.provision()
    contents = {name: (machine.root / name).read_text() for name in machine.files()}
    assert contents == {"kept": "original", "folder/file": "original"}
    assert machine.index.is_dir()


def test_a_folder_that_is_not_ours_is_never_replaced(machine):
    write(machine.root, {"precious": ""})
    with pytest.raises(Unavailable, match="has its own"):
        machine.provision()
    assert machine.files() == {"precious"}


def test_a_write_path_outside_the_project_is_declined(machine):
    with pytest.raises(Unavailable, match="cannot come back") as refusal:
        machine.provision(write=(str(machine.index),))
    assert "inside the project" in refusal.value.fix


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("echo broken >&2; exit 1", "cannot be prepared: broken"),
        ("echo '[1'", "answered"),
        ("""printf '{}\\n{}\\n{"files": [99]}\\n'""", r"answered \[99\]"),
        ("exec /bin/sleep 600", "took more than 0.5 s"),
    ],
)
def test_a_broken_python_gives_one_message(machine, script, message):
    python = machine.folder / "image/bin/python"
    python.unlink()
    python.write_text(f"#!/bin/sh\n{script}\n")
    python.chmod(0o755)
    with pytest.raises(Unavailable, match=message):
        machine.provision(timeout=0.5 if "sleep" in script else None)
