"""Git works with external git directories, and only the repository's own are exposed."""

import shutil

import pytest

from tests.providers.native.machines import commit_all, run_git, start_guest, write_files

pytestmark = pytest.mark.sandbox(provider="host")
KINDS = ["worktree", "submodule", "separate", "symlink", "borrowed", "borrowed twice"]


@pytest.mark.parametrize("kind", KINDS)
def test_git_works(mechanism, project, tmp_path, kind):
    run_git(commit_all(project), "tag", "-am", "one", "v1")
    linked = tmp_path / "linked"
    if kind == "worktree":
        run_git(project, "worktree", "add", linked)
    elif kind == "submodule":
        outer = commit_all(write_files(tmp_path / "outer", {"file": ""}))
        run_git(outer, "submodule", "add", project, "inner")
        linked = outer / "inner"
    elif kind == "separate":
        run_git(tmp_path, "clone", "--separate-git-dir=history", project, linked)
    elif kind == "symlink":
        run_git(tmp_path, "clone", project, linked)
        (linked / ".git").rename(tmp_path / "history")
        (linked / ".git").symlink_to("../history")
    else:
        run_git(tmp_path, "clone", "--shared", project, "between")
        run_git(tmp_path, "clone", "--shared", project if kind == "borrowed" else "between", linked)
    run_git(linked, "remote", "add", "private", "https://me:hunter2@example.invalid/x")
    commands = "git describe; echo >> data.txt; git status -s; git remote get-url private"
    with start_guest(linked) as guest:
        output = guest.run(f"os.system('{commands}; git tag v2 2>&-')")
        assert output.split() == ["v1", "M", "data.txt", "https://example.invalid/x"]
        assert guest.get_value(f"read('{project}/data.txt')") is None
    assert not list(tmp_path.rglob("refs/tags/v2"))


@pytest.mark.parametrize("kind", ["file", "symlink", "borrowed"])
def test_an_archive_cannot_name_someone_elses_history(mechanism, project, tmp_path, kind):
    other = commit_all(write_files(tmp_path / "other", {"directory/file.txt": "private"}))
    write_files(other, {".git/objects/info/marker": "private"})
    if kind == "borrowed":
        write_files(commit_all(project), {".git/objects/info/alternates": f"{other}/.git/objects"})
    else:
        shutil.rmtree(project / "directory")
        (project / "directory").symlink_to(other / "directory")
        if kind == "file":
            (project / ".git").write_text(f"gitdir: {other}/.git\n")
        else:
            (project / ".git").symlink_to(other / ".git")
    with start_guest(project) as guest:
        assert guest.get_value(f"read('{other}/.git/objects/info/marker')") is None
