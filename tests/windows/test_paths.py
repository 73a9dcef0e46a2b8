"""Windows forms of a simulated path. The last tests need Windows or Wine."""

import ntpath
import os
import shutil
import sys
import types
from pathlib import Path

import pytest

from pytest_sandbox.simulation import catalog, environment, paths, profile

on_windows = pytest.mark.skipif(
    sys.platform != "win32", reason="needs Windows's own file functions"
)


@pytest.fixture
def windows_paths(monkeypatch):
    for module in (paths, environment):
        monkeypatch.setattr(module, "os", types.SimpleNamespace(**vars(os) | {"path": ntpath}))


@pytest.mark.parametrize(
    ("argument", "expected"),
    [
        ("/etc/hostname", ("", "/etc/hostname")),
        (r"/var/run\secrets", ("", "/run/secrets")),
        (r"D:\sys\class\..\hypervisor", ("D:", "/sys/hypervisor")),
        (rb"C:\.dockerenv", ("C:", "/.dockerenv")),
        (r"\\?\C:\etc", (r"\\?\C:", "/etc")),
        (r"\\server\share\etc", (r"\\server\share", "/etc")),
        (r"\\.\pipe\etc", None),
        (3, None),
    ],
)
def test_spellings(windows_paths, argument, expected):
    assert paths.parse_path(argument) == expected


def test_a_profiles_paths_are_placed(windows_paths):
    files = {r"~\a": "", r"b\c": "", r"E:\d": "", r"E:\gone": None}
    overrides = profile.from_overrides(None, files, (), None, None)
    resolved = catalog.load_environment(["docker"], overrides=overrides).resolve_paths(
        r"C:\Users\me", r"D:\work"
    )
    assert {"/Users/me/a", "/work/b/c", "/d", "/.dockerenv"} <= set(resolved.files)
    assert {"/gone", "/Users/me/.aws", "/work/.replit"} <= set(resolved.hidden)


@on_windows
def test_any_drive_and_any_case(fake_provider, tmp_path, monkeypatch):
    (tmp_path / "Hidden").touch()
    fake_provider("e2b", files={tmp_path / "hidden": None})
    for directory in (Path.cwd(), tmp_path):
        monkeypatch.chdir(directory)
        assert Path("/.E2B").resolve(strict=True).read_text().startswith("ENV_ID=")
    assert not os.path.exists("HIDDEN") and os.listdir() == []


@on_windows
def test_functions_that_go_straight_to_the_system(fake_provider, tmp_path):
    fake_provider("aws")
    vendor = "/sys/class/dmi/id/sys_vendor"
    assert os.path.exists(vendor) and os.path.lexists(vendor) and os.path.isfile(vendor)
    assert os.path.isdir("/sys") and not os.path.isdir(vendor) and not os.path.islink(vendor)
    shutil.copytree("/sys/class/dmi", tmp_path / "dmi")
    assert (tmp_path / "dmi/id/sys_vendor").read_bytes() == b"Amazon EC2\n"


@on_windows
def test_variables_in_any_case(fake_provider, monkeypatch):
    monkeypatch.setenv("container", "podman")
    monkeypatch.setenv("MINE", "1")
    fake_provider("none", env={"mine": None})
    assert not {"CONTAINER", "MINE"} & set(os.environ)
