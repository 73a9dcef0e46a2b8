"""Projects and interpreters in common directory layouts."""

import json
import os
import shutil
import sys
import sysconfig
import tempfile
import venv
from pathlib import Path

import pytest

from pytest_sandbox.errors import InvalidValueError
from tests.prerequisites import require_condition
from tests.providers.native.machines import (
    PACKAGE,
    WITH_OWN_ROOT,
    commit_all,
    run_git,
    run_host,
    start_guest,
    write_files,
)

pytestmark = pytest.mark.sandbox(provider="host")
with_own_root = pytest.mark.parametrize("mechanism", WITH_OWN_ROOT, indirect=True)


def make_venv(directory):
    venv.create(directory, symlinks=True)
    return Path(sysconfig.get_path("purelib", "venv", {"base": directory}))


def test_odd_characters_in_the_path(mechanism, project):
    odd = project.rename(project.with_name("a b,c:d é\\'\"=x"))
    with start_guest(odd) as guest:
        assert guest.get_value("write('data.txt'), sorted(os.listdir())") == (
            True,
            ["data.txt", "directory"],
        )
        assert mechanism != "namespaces" or guest.sandbox.changes
    assert (odd / "data.txt").read_text() == "original"


@with_own_root
def test_both_spellings_of_a_linked_project_are_one_directory(mechanism, project, tmp_path):
    (tmp_path / "deep").mkdir()
    (tmp_path / "deep/second").symlink_to("../project")
    (tmp_path / "first").symlink_to(tmp_path / "deep")
    alias = tmp_path / "first/second"
    with start_guest(alias) as guest:
        assert guest.get_value(f"write('{alias}/new'), read('{project}/new')") == (True, "written")


def test_hidden_symlinks_and_their_targets(mechanism, project, tmp_path):
    write_files(tmp_path, {"outside": "secret", "project/settings/local": "secret"})
    (project / ".env.out").symlink_to(tmp_path / "outside")
    (project / ".env.in").symlink_to("settings/local")
    (project / "innocent").symlink_to(project / ".env")
    names = [".env.out", ".env.in", "settings/local", "innocent"]
    with start_guest(project) as guest:
        assert guest.get_value(f"[read(it) for it in {names}]") == [None] * 4
    with start_guest(project, read=(str(project / ".env.out"),)) as guest:
        assert guest.get_value("read('.env.out'), read('.env.in')") == ("secret", None)


def test_hiding_keeps_the_modes_and_times_of_directories(mechanism, project):
    write_files(project, {"directory/.env": "secret"})
    (project / "directory").chmod(0o750)
    os.utime(project / "directory", (1000, 1000))
    with start_guest(project) as guest:
        attributes = guest.get_value(
            "os.stat('directory').st_mode & 0o777, os.stat('directory').st_mtime"
        )
    assert attributes == (0o750, 1000)


def test_directories_can_be_deleted_and_made_again(mechanism, project):
    code = "import shutil; shutil.rmtree('directory'); os.mkdir('directory'); "
    code += "print(os.listdir('directory'))"
    with start_guest(project) as guest:
        assert guest.run(code) == "[]\n"


def test_a_rootdir_that_is_the_home_directory(mechanism, project):
    secrets = {".ssh/config": "secret", ".config/gh/hosts.yml": "secret", ".bash_history": "secret"}
    write_files(project, {**secrets, ".local/share/token": "secret", ".config/named": "named"})
    write_files(make_venv(project / ".local/venv"), {"installed.py": ""})
    code = f"""import installed, os
print([it for it in {[*secrets, ".local/share/token"]} if os.path.exists(it)])
print(open(".config/named").read(), open("data.txt").read())"""
    options = {"env": {"HOME": str(project)}, "policy": {"read": [f"{project}/.config/named"]}}
    lines = run_host(project, code, python=project / ".local/venv/bin/python", **options)
    assert lines[1:] == ["[]", "named original"]


def test_a_rootdir_below_the_git_root(mechanism, project):
    (project / ".env").unlink()
    run_git(commit_all(project), "tag", "-am", "one", "v1")
    write_files(project, {".env": "secret"})
    with start_guest(project / "directory") as guest:
        code = "subprocess.getoutput('git describe --dirty'), read('../data.txt'), read('../.env')"
        assert guest.get_value(code, cwd=f"{guest.sandbox.root}/directory") == (
            "v1",
            "original",
            None,
        )


@pytest.mark.parametrize("location", ["project/.venv", "project", "elsewhere/venv", "link/venv"])
def test_virtual_environments(mechanism, project, tmp_path, location):
    write_files(tmp_path, {"elsewhere/neighbour": "secret"})
    (tmp_path / "link").symlink_to("elsewhere")
    write_files(make_venv(tmp_path / location), {"installed.py": ""})
    code = f"""import installed, os, shutil, sys
print(shutil.which("python") == sys.executable, os.access(installed.__file__, os.R_OK))
os.chdir("{tmp_path}")
print(os.system("(echo >> " + installed.__file__ + " || cat elsewhere/neighbour) 2>&-"))"""
    lines = run_host(project, code, python=tmp_path / location / "bin/python")
    assert lines[1:] == ["True True", "256"]


def test_a_virtual_environments_credentials_are_hidden(mechanism, project):
    make_venv(project / ".venv")
    write_files(
        project, {".venv/pip.conf": "https://me:secret@example.invalid", ".venv/.env": "secret"}
    )
    code = "import os; print(repr(os.popen('cat .venv/pip.conf .venv/.env 2>&-').read()))"
    assert run_host(project, code, python=project / ".venv/bin/python")[1:] == ["''"]


def test_a_path_that_goes_up_through_another_directory(namespaces, project, tmp_path):
    write_files(tmp_path, {"passed/notes": "secret", "wanted": "wanted"})
    alias = f"{tmp_path}/passed/../wanted"
    with start_guest(project, read=(alias,)) as guest:
        assert guest.get_value(f"read('{alias}'), os.listdir('../passed')") == ("wanted", [])


def test_editable_installs(mechanism, project, tmp_path):
    packages = make_venv(tmp_path / "venv")
    files = {"a/by_path.py": "", "a/.env": "secret", "a/.git/config": "secret", "b/found.py": ""}
    files |= {
        "b/id_rsa": "secret",
        "c/data": "data",
        "project/src/own.py": "",
        "project/x/y.py": "",
    }
    write_files(tmp_path, files)
    finder = f"""import sys, importlib.util as util
MAPPING = {{"found": "{tmp_path}/b/found", "mapped": "{project}/x/y"}}
class Finder:
    def find_spec(name, *_):
        if name in MAPPING:
            return util.spec_from_file_location(name, MAPPING[name] + ".py")
sys.meta_path.append(Finder)"""
    origin = {"url": (tmp_path / "c").as_uri(), "dir_info": {"editable": True}}
    installed = {
        "paths.pth": f"{tmp_path}/a\n{project}/src\nimport __editable___finder\n",
        "__editable___finder.py": finder,
        "c-1.dist-info/direct_url.json": json.dumps(origin),
        "sitecustomize.py": "THEIRS = True",
    }
    write_files(packages, installed)
    code = f"""import by_path, found, mapped, os, own
print(os.path.relpath(own.__file__), os.path.relpath(mapped.__file__))
print(os.popen("cd {tmp_path}; cat c/data a/.env a/.git/config b/id_rsa 2>&-").read())"""
    lines = run_host(project, code, python=tmp_path / "venv/bin/python")
    assert lines[1:] == ["src/own.py x/y.py", "data"]


def test_editable_finder_that_builds_on_import(mechanism, project, tmp_path):
    """A mock of meson-python's loader, whose build output has absolute paths of the original."""
    loader = f"""import importlib.util, pathlib, sys
class Finder:
    def __init__(self): self.build_directory = "{project}/directory"
    def find_spec(self, name, *_):
        if name == "built":
            pathlib.Path(self.build_directory, "built.py").write_text("print('rebuilt')")
            return importlib.util.spec_from_file_location(name, "{project}/directory/built.py")
sys.meta_path.insert(0, Finder())"""
    installed = {"built.pth": "import _built_editable_loader", "_built_editable_loader.py": loader}
    write_files(make_venv(tmp_path / "venv"), installed)
    write_files(project, {"directory/built.py": "print('stale')"})
    assert run_host(project, "import built", python=tmp_path / "venv/bin/python")[1:] == ["rebuilt"]
    assert (project / "directory/built.py").read_text() == "print('stale')"


def test_packages_that_link_to_a_cache(mechanism, project, tmp_path):
    """As uv installs with --link-mode=symlink. PDM links no metadata."""
    site_directory, cache = make_venv(project / ".venv"), tmp_path / "cache"
    linked = ["a/first-1.dist-info/METADATA", "a/namespace/first.py", "b/second/__init__.py"]
    write_files(cache, dict.fromkeys([*linked, "credentials"], ""))
    for name in linked:
        (link := site_directory / name[2:]).parent.mkdir()
        link.symlink_to(cache / name)
    code = f"import namespace.first, second, os; print(os.system('cat {cache}/credentials 2>&-'))"
    assert run_host(project, code, python=project / ".venv/bin/python")[1:] == ["256"]


@pytest.mark.parametrize("mechanism", ["landlock"], indirect=True)
def test_uv_run_checks_the_original_project(mechanism, project, tmp_path):
    """uv is a mock that prints its arguments."""
    origin = {"url": project.as_uri(), "dir_info": {"editable": True}}
    write_files(make_venv(tmp_path / "venv"), {"a-1.dist-info/direct_url.json": json.dumps(origin)})
    write_files(tmp_path, {"venv/bin/uv": '#!/bin/sh\necho "$@"'})
    (tmp_path / "venv/bin/uv").chmod(0o755)
    write_files(project, {"pyproject.toml": "", "example/pyproject.toml": ""})
    commands = """(cd directory; uv -q run tool); uv sync; uv run --project=x; (cd example; uv run)
        echo >> pyproject.toml; uv run changed"""
    lines = run_host(
        project, f"import os; os.system({commands!r})", python=tmp_path / "venv/bin/python"
    )
    unchanged = ["sync", "run --project=x", "run", "run changed"]
    assert lines[1:] == [f"--project {project} -q run tool", *unchanged]


def test_wide_entries_of_sys_path_expose_nothing(namespaces, project, tmp_path, monkeypatch):
    write_files(tmp_path, {"home/notes": "secret", "temp/notes": "secret"})
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("TMPDIR", str(tmp_path / "temp"))
    wide = ["/", str(tmp_path), str(tmp_path / "home"), str(tmp_path / "temp")]
    monkeypatch.setattr(sys, "path", [*sys.path, *wide])
    with start_guest(project) as guest:
        assert guest.get_value(f"os.listdir('{tmp_path}')") == ["project"]


def test_named_paths_are_read_only(namespaces, project, tmp_path):
    named = write_files(tmp_path, {"pytest.ini": "[pytest]"}) / "pytest.ini"
    with start_guest(project, named=[str(named)]) as guest:
        assert guest.get_value(f"read('{named}'), write('{named}')") == ("[pytest]", False)


@with_own_root
def test_write_around_the_project_leaves_it_protected(mechanism, project, tmp_path):
    with start_guest(project, write=(str(tmp_path),)) as guest:
        assert guest.get_value("write('../new'), write('data.txt'), read('.env')") == (
            True,
            True,
            None,
        )
    assert ((tmp_path / "new").read_text(), (project / "data.txt").read_text()) == (
        "written",
        "original",
    )


@pytest.mark.parametrize("argument", ["read", "write"])
def test_a_missing_path_is_an_error(namespaces, project, tmp_path, argument):
    expected = f"`{argument}` names {tmp_path}/missing, which does not exist"
    with (
        pytest.raises(InvalidValueError, match=expected),
        start_guest(project, **{argument: (f"{tmp_path}/missing",)}),
    ):
        pass


def test_a_missing_cwd_is_created(mechanism, project):
    with start_guest(project) as guest:
        cwd = f"{guest.sandbox.root}/new/directory"
        assert guest.get_value("os.getcwd()", cwd=cwd) == cwd
    assert not (project / "new").exists()


def test_root_can_change_files_of_any_owner(mechanism, project):
    require_condition(os.geteuid() == 0, "root")
    for path in (project, *project.rglob("*")):
        os.chown(path, 1234, 1234)
    with start_guest(project) as guest:
        assert guest.get_value("write('directory/file.txt'), write('directory/new')") == (
            True,
            True,
        )


def test_as_an_ordinary_user(mechanism):
    options = {}
    with tempfile.TemporaryDirectory() as name:
        directory = write_files(Path(name), {"p/d/data": "original", "p/d/.env": "", "private": ""})
        if os.geteuid() == 0:
            require_condition(
                os.path.exists("/usr/bin/python3"), "a Python that every user can run"
            )
            shutil.copytree(
                PACKAGE, directory / "lib" / PACKAGE.name, ignore=shutil.ignore_patterns("*.pyc.*")
            )
            for path in (directory, *directory.rglob("*")):
                os.chown(path, 65534, 65534)
            options = {"user": 65534, "group": 65534, "extra_groups": [], "cwd": "/"}
            options |= {"python": "/usr/bin/python3", "env": {"PYTHONPATH": f"{directory}/lib"}}
        code = f"""import os
open("d/data", "w").close(); os.chmod("d/data", 0o600)
print(os.listdir("d"), os.system("cat {directory}/private 2>&-"), os.getuid() != 0)
print(*[line.split()[1] for line in open("/proc/self/status") if line.startswith("CapEff")])"""
        assert run_host(directory / "p", code, **options)[1:] == ["['data'] 256 True", "0" * 16]
        assert (directory / "p/d/data").read_text() == "original"
