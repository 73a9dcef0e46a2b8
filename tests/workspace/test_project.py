import pytest

from pytest_sandbox.errors import InvalidValueError
from pytest_sandbox.workspace.project import Project, find_project
from tests.providers.native.machines import commit_all, write_files


@pytest.fixture
def repository(tmp_path):
    return commit_all(write_files(tmp_path / "repository", {"package/test_a.py": ""}))


def test_the_repository_around_the_rootdir_is_the_project(repository):
    rootdir = f"{repository}/package"
    assert find_project(rootdir) == Project(str(repository), rootdir, in_git=True)


def test_an_untracked_directory_in_a_repository_stands_alone(repository):
    unpacked = str(write_files(repository / "unpacked", {"test_a.py": ""}))
    assert find_project(unpacked) == Project(unpacked, unpacked, in_git=False)


def test_a_repository_of_dotfiles_is_not_the_project(repository, monkeypatch):
    monkeypatch.setenv("HOME", str(repository))
    assert find_project(f"{repository}/package").root == f"{repository}/package"


def test_the_rootdir_keeps_its_spelling(repository, tmp_path):
    (tmp_path / "link").symlink_to(repository)
    assert find_project(f"{tmp_path}/link")[:2] == (str(repository), f"{tmp_path}/link")


def test_only_named_paths_outside_are_kept(repository, tmp_path):
    named = [f"{repository}/tox.ini", f"{tmp_path}/repository.ini"]
    assert find_project(str(repository), named).named == (named[1],)


def test_the_whole_machine_is_no_project():
    with pytest.raises(InvalidValueError, match="pass --rootdir"):
        find_project("/")
