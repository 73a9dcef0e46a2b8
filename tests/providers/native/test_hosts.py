"""Particular hosts. Ubuntu's AppArmor profiles, WSL, gVisor and macOS are mocks."""

import os
import shutil
import sys

import pytest

from pytest_sandbox.providers.native import machine, provider, seatbelt
from pytest_sandbox.providers.native.plan import MountPlan
from tests.providers.native import machines
from tests.providers.native.machines import run_host, use_mechanism, write_files

pytestmark = pytest.mark.sandbox(provider="host")

#: Code that makes the host process uid 1000, without capabilities, in a new user namespace.
UNPRIVILEGED_USER = """
import os
from pathlib import Path
from pytest_sandbox.kernel import linux
uid_map, gid_map = f"1000 {os.geteuid()} 1", f"1000 {os.getegid()} 1"
linux.call_libc("unshare", linux.NEW_USER)
for name, text in ("setgroups", "deny"), ("uid_map", uid_map), ("gid_map", gid_map):
    Path("/proc/self", name).write_text(text)
"""


def install_mock_bwrap(directory, script):
    (write_files(directory, {"bwrap": f"#!/bin/bash\n{script}\n"}) / "bwrap").chmod(0o755)
    return {"PATH": f"{directory}:{os.environ['PATH']}"}


def test_bwrap_without_capabilities_is_the_last_choice(project, tmp_path, monkeypatch):
    """From Ubuntu 25.04, AppArmor denies every capability to the children of bwrap."""
    for mechanism in ("landlock", "bubblewrap"):
        use_mechanism(mechanism, monkeypatch, project)
    monkeypatch.delenv("PYTEST_SANDBOX_NATIVE")
    script = f'exec {shutil.which("bwrap")} "${{@/#--cap-add/--cap-drop}}"'
    options = {
        "env": install_mock_bwrap(tmp_path / "bin", script),
        "machine": UNPRIVILEGED_USER + machines.ONLY_BUBBLEWRAP,
    }
    assert run_host(project, "", **options)[0].startswith("landlock")
    declined_by_landlock = {"write": [str(tmp_path)]}
    (mechanism,) = run_host(project, "", policy=declined_by_landlock, **options)
    assert mechanism.startswith("bubblewrap")
    assert mechanism.endswith("subprocesses' blocked connections not reported")


def test_gvisor_is_named_as_the_cause(fake_provider):
    fake_provider("gvisor")
    error = provider._describe_failure(["landlock: the kernel does not offer it"])
    assert error.reason.startswith("the kernel is gVisor")
    assert "user namespaces" not in str(error)


def test_every_xcode_and_its_license_record_are_exposed(fs, monkeypatch):
    for name in ("Xcode_16.4.app", "Mail.app"):
        fs.create_dir(f"/Applications/{name}")
    monkeypatch.setattr(sys, "platform", "darwin")
    paths = set(machine.iter_system_paths(network=False))
    assert "/Library/Preferences/com.apple.dt.Xcode.plist" in paths
    assert {path for path in paths if "Applications" in path} == {"/Applications/Xcode_16.4.app"}


def test_windows_directories_on_wsl_are_not_scanned(project, tmp_path, monkeypatch):
    names = ("WINDOWS/win.ini", "WINDOWS/WinSxS/a.dll", "Code/bin/code", "venv/pyvenv.cfg")
    drive = write_files(tmp_path / "mnt/c", dict.fromkeys((*names, "venv/bin/tool"), ""))
    (drive / "Code/bin/code").chmod(0o755)
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/code").symlink_to(drive / "Code/bin/code")
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{drive}/WINDOWS:{drive}/venv/bin")
    monkeypatch.setenv("WSL_DISTRO_NAME", "Ubuntu")
    mounts = [("/", 1, "ext4"), (str(drive), 2, "9p")]
    monkeypatch.setattr("pytest_sandbox.providers.native.programs.list_mounts", lambda: mounts)
    listed_paths, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: listed_paths.append(path) or scandir(path))
    search_path = MountPlan(machines.make_request(project)).filter_search_path("PATH")
    assert search_path == f"{tmp_path}/bin:{drive}/venv/bin"
    assert not [path for path in listed_paths if "WINDOWS" in str(path) or "Code" in str(path)]


def test_socket_list_without_the_probe_sockets_is_rejected(monkeypatch):
    """On macOS 27, netstat may print nothing and exit with status 0."""
    mock_nettop = """
import psutil
print("tcp6 *.7<->*.*,Listen,\\ntcp4 127.0.0.1:9<->127.0.0.1:7890,Established,")
for entry in psutil.Process().parent().net_connections():
    if entry.laddr and not entry.raddr:
        print(f"12:00:00.1,{('tcp', 'udp')[entry.type - 1]}4 127.0.0.1:{entry.laddr.port}<->*:*,,")
"""
    commands = [("true",), ("/absent/netstat",)]
    monkeypatch.setattr(seatbelt, "_SOCKET_LIST_COMMANDS", commands)
    with pytest.raises(OSError, match="loopback ports cannot be blocked"):
        seatbelt._list_host_ports()
    commands.append((sys.executable, "-c", mock_nettop))
    assert seatbelt._list_host_ports() & {("tcp", 7), ("tcp", 9)} == {("tcp", 7)}


def test_bwrap_that_cannot_start_fails_before_the_copy(project, tmp_path, monkeypatch):
    """On Ubuntu 24.04, AppArmor makes bwrap exit with status 1."""
    use_mechanism("bubblewrap", monkeypatch, project)
    message = "bwrap: setting up uid map: Permission denied"
    (temp_directory := tmp_path / "temp").mkdir()
    script = f"find {temp_directory} -name data.txt >> {tmp_path}/copies; echo {message}; exit 1"
    env = install_mock_bwrap(tmp_path / "bin", script) | {"TMPDIR": str(temp_directory)}
    assert message in run_host(project, "", env=env)[0]
    assert (tmp_path / "copies").read_text() == ""


@pytest.mark.parametrize(
    ("path", "owner", "expected"),
    [
        ("directory", (0, 4321), "namespaces, project copy"),
        ("directory/file.txt", (0, 4321), "namespaces, project copy"),
        ("directory", (4321, 4321), "namespaces, project copy"),
        ("data.txt", (4321, 4321), "namespaces"),
        (".", (0, 4321), "namespaces"),
    ],
)
def test_project_with_unmapped_ids_stays_writable(namespaces, project, path, owner, expected):
    if os.geteuid():
        pytest.skip("only root can change a file's owner")
    os.chown(project / path, *owner)
    code = "open('directory/file.txt', 'a').close(); open('new', 'w').close(); print('written')"
    assert run_host(project, code, machine=UNPRIVILEGED_USER) == [expected, "written"]
