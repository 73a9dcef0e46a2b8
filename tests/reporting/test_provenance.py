"""Reading a project's commit."""

import os

import pytest

from pytest_sandbox.reporting.provenance import get_commit
from tests.runner.project import Project

pytestmark = pytest.mark.sandbox(provider="host")


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path / "project", "native", "whole")
    project.write({"sub/a.txt": "", ".gitignore": "unpacked", "unpacked/b.txt": ""})
    project.commit_files()
    project.head = project.run_git("rev-parse", "HEAD").strip()
    return project


def test_from_a_subdirectory_and_a_linked_work_tree(project, tmp_path):
    project.run_git("worktree", "add", "-q", "--detach", "../linked")
    project.run_git("pack-refs", "--all")
    assert get_commit(str(project.path / "sub")) == project.head
    assert get_commit(str(tmp_path / "linked")) == project.head


def test_directories_without_a_commit(project, tmp_path, monkeypatch):
    project.run_git("init", "-q", "../new")
    monkeypatch.setenv("GIT_DIR", str(project.path / ".git"))
    for directory in (tmp_path, tmp_path / "new", project.path / "unpacked", "/"):
        assert get_commit(str(directory)) == ""
    monkeypatch.setenv("PATH", str(tmp_path))
    assert get_commit(str(project.path)) == ""


def test_no_repository_configured_program_runs(project, tmp_path, monkeypatch):
    project.write({"git": f"#!/bin/sh\ntouch {tmp_path}/ran", ".gitattributes": "* filter=x"})
    (program := project.path / "git").chmod(0o755)
    for key in ("core.fsmonitor", "core.pager", "pager.rev-parse", "filter.x.clean"):
        project.run_git("config", key, str(program))
    monkeypatch.setenv("PATH", f".{os.pathsep}{os.environ['PATH']}")
    assert get_commit(str(project.path)) == get_commit(str(project.path / "sub")) == project.head
    assert not (tmp_path / "ran").exists()
