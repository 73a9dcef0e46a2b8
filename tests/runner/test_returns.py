"""Write-back from several sandboxes, and conflicts with changes on the host."""

import contextlib
import os
import shutil
import stat

import pytest

from tests.runner.event_server import WAIT_FOR_BOTH_WORKERS, serve_events
from tests.waiting import read_until

pytestmark = pytest.mark.sandbox(provider="host")

APPENDING = """
    import pytest
    @pytest.mark.parametrize("n", range(4))
    def test_it(n):
        for name in ("out/log", "run.log"):
            with open(name, "a") as file:
                file.write(str(n))
"""


def test_each_sandbox_has_what_the_last_one_wrote_back(project):
    project.write({"out/log": ""}, test_it=APPENDING)
    project.run("--sandbox-write=out", "--sandbox-scope=function").expect_exit(0, passed=4)
    assert (project.path / "out/log").read_text() == "0123"


def test_a_test_with_another_policy_reads_what_was_written_back(project):
    project.write(
        {"out/keep": ""},
        test_it="""
        import pathlib, pytest
        def test_writes(): pathlib.Path("out/new").write_text("new")
        @pytest.mark.sandbox(env={"OTHER": "policy"})
        def test_reads(): assert pathlib.Path("out/new").read_text() == "new"
        """,
    )
    project.run("--sandbox-write=out").expect_exit(0, passed=2)


def test_xdists_workers_do_not_overwrite_each_other_in_silence(mixed, only_native):
    marker = "pytestmark = pytest.mark.sandbox(write='out', artifacts='*.log')"
    mixed.write({"out/log": ""}, conftest=WAIT_FOR_BOTH_WORKERS, test_it=f"{APPENDING}    {marker}")
    with serve_events(mixed) as port_flag:
        result = mixed.run_bare("-p", "xdist", "-n2", port_flag)
    result.expect_exit(1, "another sandbox changed it", passed=4)
    artifacts = [path.read_text() for path in mixed.path.glob(".sandbox-artifacts/*.log")]
    assert sorted("".join(artifacts)) == list("0123")
    assert "discarded" not in result.out
    assert sorted("".join(path.read_text() for path in mixed.path.glob("out/**/log"))) == list(
        "0123"
    )


@contextlib.contextmanager
def run_blocked_test(project):
    """The block runs while the project's one test waits for input. That test must then pass."""
    with project.start("-s", "--sandbox-write=out", stdin=-1) as process:
        read_until(process, "READY")
        yield
        assert "1 passed" in process.communicate("\n", timeout=60)[0]


def test_a_file_that_only_the_host_has_changed_stays_as_the_host_left_it(whole):
    whole.write(
        {"out/notes": "old", "out/next": "new"},
        test_it="def test_it(): print('REA' + 'DY', flush=True); input()",
    )
    with run_blocked_test(whole):
        (whole.path / "out/next").replace(whole.path / "out/notes")  # as an editor saves
    assert (whole.path / "out/notes").read_text() == "new"


def test_a_directory_that_only_the_host_has_replaced_keeps_its_files(whole):
    whole.write(
        {"out/made/file": "old", "next/file": "new"},
        test_it="def test_it(): open('out/own', 'w'); print('REA' + 'DY', flush=True); input()",
    )
    with run_blocked_test(whole):
        shutil.rmtree(whole.path / "out/made")
        (whole.path / "next").rename(whole.path / "out/made")
    assert (whole.path / "out/made/file").read_text() == "new"


def test_what_a_test_deletes_or_replaces_with_another_kind(whole):
    old = ("gone/deep/file", "emptied/deep/file", "was_file", "was_directory/file", "kept/file")
    whole.write(
        {f"out/{name}": "old" for name in (*old, "kept/other")},
        test_it="""
        import os, pathlib, shutil
        def test_it():
            os.chdir("out")
            for name in ("gone", "emptied", "was_directory"):
                shutil.rmtree(name)
            for name in ("was_file", "kept/other"):
                os.unlink(name)
            os.makedirs("emptied/deep")
            os.mkdir("was_file")
            for name in ("was_file/file", "was_directory"):
                pathlib.Path(name).write_text("new")
        """,
    )
    whole.run("--sandbox-write=out").expect_exit(0, passed=1)
    out = whole.path / "out"
    files = {
        str(path.relative_to(out)): path.read_text() for path in out.rglob("*") if path.is_file()
    }
    assert files == {"kept/file": "old", "was_file/file": "new", "was_directory": "new"}


def test_a_conflict_with_the_host_keeps_both_and_fails_the_run(whole):
    whole.write(
        {"out/notes": "old"},
        test_it="""
        def test_it():
            open("out/notes", "w").write("sandbox"); print("REA" + "DY", flush=True); input()
        """,
    )
    with whole.start("-s", "--sandbox-write=out", stdin=-1) as process:
        read_until(process, "READY")
        (whole.path / "out/notes").write_text("host")
        assert "out/notes (the host or" in process.communicate("\n", timeout=60)[0]
    assert process.returncode == 1
    assert (whole.path / "out/notes").read_text() == "host"
    assert [path.read_text() for path in whole.path.glob("out/.sandbox-kept-*/**/notes")] == [
        "sandbox"
    ]


def test_a_directory_takes_the_place_of_a_link_and_links_come_back(project):
    project.write(
        {"out/v1/old": "old", "out/inbox/a": "precious"},
        test_it="""
        import os
        def test_it():
            os.unlink("out/latest")
            os.rename("out/inbox", "out/latest")
            os.symlink("v1/old", "out/relative")
            os.symlink(os.path.abspath("out/v1/old"), "out/latest/absolute")
        """,
    )
    (project.path / "out/latest").symlink_to("v1")
    project.run("--sandbox-write=out").expect_exit(0, passed=1)
    out = project.path / "out"
    assert sorted(path.name for path in out.iterdir()) == ["latest", "relative", "v1"]
    assert (out / "latest/a").read_text() == "precious"
    assert (out / "relative").resolve() == (out / "latest/absolute").resolve() == out / "v1/old"


def test_write_preserves_modes_and_mtimes_without_setuid(whole):
    whole.write(
        {"out/edited": "old"},
        test_modes="""
        import os, pathlib
        def test_modes():
            os.chdir("out")
            os.mkdir("directory")
            for name in ("edited", "directory/token", "program", "default"):
                pathlib.Path(name).write_text("new")
            modes = {"directory/token": 0o600, "program": 0o6750, "directory": 0o2500}
            for name, mode in modes.items():
                os.chmod(name, mode)
                os.utime(name, (1e9, 1e9))
        """,
    )
    (whole.path / "out/edited").chmod(0o640)
    command = ["sh", "-c", 'umask 027; exec "$@"', "-", *whole.build_command("--sandbox-write=out")]
    whole.run_command(command).expect_exit(0, passed=1)
    assert stat.S_IMODE((whole.path / "out/default").stat().st_mode) == 0o640
    names = ("edited", "directory/token", "program", "directory")
    statuses = [(whole.path / "out" / name).stat() for name in names]
    (whole.path / "out/directory").chmod(0o700)
    assert [stat.S_IMODE(status.st_mode) for status in statuses] == [0o640, 0o600, 0o750, 0o500]
    assert [status.st_mtime for status in statuses[1:]] == [1e9] * 3


def test_a_renamed_directory_keeps_what_the_sandbox_cannot_send(whole):
    names = ["data.csv", "deep/.env", "deep/.hypothesis/example", "clone/file"]
    whole.write(
        {f"out/old/{name}": name for name in names} | {"shared": "shared"},
        test_rename="import os\ndef test_rename(): os.rename('out/old', 'out/new')",
    )
    old, new = whole.path / "out/old", whole.path / "out/new"
    whole.run_git("init", "-q", old / "clone")
    (old / "empty").mkdir()
    (old / "link").symlink_to("../../shared")
    os.mkfifo(old / "pipe")
    expected = sorted(path.relative_to(old) for path in old.rglob("*"))
    whole.run("--sandbox-write=out", "--sandbox-hide=*").expect_exit(0, passed=1)
    assert os.listdir(whole.path / "out") == ["new"]
    assert sorted(path.relative_to(new) for path in new.rglob("*")) == expected
    assert [(new / name).read_text() for name in (*names, "link")] == [*names, "shared"]


def test_a_rename_does_not_reveal_a_secret(whole, only_native):
    whole.write(
        {"out/secrets/README.md": "text", "out/secrets/db.yml": "password: hunter2hunter2"},
        test_rename="import os\ndef test_rename(): os.rename('out/secrets', 'out/public')",
    )
    whole.run("--sandbox-write=out", "--sandbox-hide=*").expect_exit(1, "it is a secret")
    assert list(whole.path.glob("out/*/db.yml")) == [whole.path / "out/secrets/db.yml"]


def test_an_append_does_not_replace_an_ignored_file(whole):
    """Another machine does not receive the file, so its append would start from nothing."""
    whole.write(
        {".gitignore": "*.log", "out/.keep": "", "out/a.log": "old ", "out/b.log": "old "},
        test_logs="""
        def test_logs():
            for name, mode in (("out/a.log", "a"), ("out/b.log", "w")):
                with open(name, mode) as file: file.write("new")
        """,
    )
    whole.commit_files()
    result = whole.run("--sandbox-write=out", "--sandbox-hide=*")
    assert (whole.path / "out/a.log").read_text() == ("old " if result.code else "old new")
    assert (whole.path / "out/b.log").read_text() == "new"


def test_a_lost_sandbox_changes_nothing_and_fails_the_run(whole):
    whole.plugins.append("low_limit")
    whole.write(
        {f"out/old/{number}": "old" for number in range(30)},
        low_limit="import pytest_sandbox.workspace.download.receiver as it; it.MAX_FILES = 45",
        test_it="import os\ndef test_it(): os.rename('out/old', 'out/new')",
    )
    whole.run("--sandbox-write=out").expect_exit(1, "were not written back")
    assert [path.name for path in (whole.path / "out").iterdir()] == ["old"]
    assert len(list(whole.path.glob("out/old/*"))) == 30


def test_writing_the_whole_project_passes_over_what_tools_rewrite(whole, only_native):
    whole.write(
        test_it="""
        import os, pytest
        @pytest.mark.parametrize("n", range(4))
        def test_it(n): os.utime("pytest.ini") if n == 0 else os.system("git status")
        """
    )
    whole.commit_files()
    whole.run("--sandbox-write=.", "--sandbox-workers=2").expect_exit(0, passed=4)


def test_a_replaced_file_keeps_its_extended_attributes(whole, only_native):
    whole.write(
        {"out/log": "old "},
        test_append="def test_append():\n    with open('out/log', 'a') as file: file.write('new')",
    )
    path = whole.path / "out/log"
    try:
        os.setxattr(path, "user.origin", b"host")
    except (AttributeError, OSError):
        pytest.skip("the file system has no user attributes")
    whole.run("--sandbox-write=out").expect_exit(0, passed=1)
    assert (path.read_text(), os.getxattr(path, "user.origin")) == ("old new", b"host")
