"""Landlock with its ABI capped at each version, and on kernels that lack a feature (mocked)."""

import errno
import os
import socket
import sys
import uuid

import pytest

from pytest_sandbox.providers.native import sandbox
from tests.providers.native.machines import run_host, start_guest, use_mechanism

pytestmark = pytest.mark.sandbox(provider="host")

ORDINARY_USE = """
    import ctypes, shutil, threading
    libc, directory = ctypes.CDLL(None, use_errno=True), sys.argv[1]
    libc.shmat.restype = ctypes.c_void_p

    os.rename("data.txt", "directory/moved"), os.link("directory/moved", "linked")
    os.setxattr("linked", "user.key", b"value")
    assert os.getxattr("directory/moved", "user.key") == b"value"
    os.removexattr(os.open("linked", os.O_RDONLY), "user.key")
    os.truncate("linked", 4)
    assert (read("directory/moved"), os.listxattr("linked")) == ("orig", [])

    first, second = socket.socketpair(type=socket.SOCK_DGRAM)
    first.send(b"a"), second.sendmsg([b"b"])
    assert (second.recv(9), first.recv(9)) == (b"a", b"b")
    with socket.create_server(("127.0.0.1", 0)) as server:
        socket.create_connection(server.getsockname()).close()

    segment = libc.shmget(7, 4096, 0o3600)
    assert segment >= 0 and libc.shmget(7, 4096, 0o3600) < 0 and libc.shmget(7, 0, 0) == segment
    ctypes.memmove(libc.shmat(segment, None, 0), b"shared", 6)
    assert ctypes.string_at(libc.shmat(segment, None, 0)) == b"shared"

    for _ in range(20):
        shutil.rmtree(directory, ignore_errors=True)
        os.makedirs(f"{directory}/inner")
        shutil.copy("linked", f"{directory}/inner")
    assert read(f"{directory}/inner/linked") == "orig"
    child = subprocess.Popen(["sleep", "600"])
    child.terminate()
    print(child.wait(), segment)
"""
REFUSED = """
    import ctypes
    path, segment = sys.argv[1], int(sys.argv[2])
    for attempt in (
        "os.rename(path, 'taken')", "os.link(path, 'taken')", "os.rename('linked', path)",
        "os.setxattr(path, 'user.key', b'')", "os.setxattr('linked', 'trusted.key', b'')",
        "os.truncate(path, 0)", "os.rmdir('/dev/shm')",
        "socket.socketpair(type=socket.SOCK_DGRAM)[0].sendto(b'x', path + '.socket')",
    ):
        try:
            eval(attempt)
            print(attempt)
        except OSError:
            pass
    assert ctypes.CDLL(None).shmctl(segment, 0, None) < 0
"""


@pytest.fixture
def landlock(monkeypatch, project):
    use_mechanism("landlock", monkeypatch, project)


@pytest.mark.parametrize("version", range(1, sandbox.NEWEST_LANDLOCK + 1))
def test_ordinary_calls_work_on_own_files_only(landlock, version, project, tmp_path, monkeypatch):
    from pytest_sandbox.kernel import linux

    monkeypatch.setattr(sandbox, "NEWEST_LANDLOCK", version)
    (path := tmp_path / "file").write_text("original")
    directory, host_segment = f"/dev/shm/{uuid.uuid4().hex}", linux.call_libc("shmget", 0, 1, 0o600)
    try:
        with (
            socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as receiver,
            start_guest(project, read=(str(path),)) as guest,
        ):
            receiver.bind(f"{path}.socket")
            status, segment = guest.run(ORDINARY_USE, directory).split()
            assert status == "-15"
            assert guest.run(REFUSED, str(path), str(host_segment)) == ""
    finally:
        linux.call_libc("shmctl", host_segment, 0, None)
    assert path.read_text() == "original"
    assert not os.path.exists(directory)
    with pytest.raises(OSError, match="Invalid argument"):
        linux.call_libc("shmctl", int(segment), 2, bytes(256))


def build_machine(rule):
    """Return code that makes the host's kernel apply one seccomp rule."""
    return (
        f"from pytest_sandbox.kernel import seccomp\nlistener = seccomp.install_filter([{rule}])\n"
    )


@pytest.mark.parametrize(
    "rule",
    [
        f'("seccomp", [(1, 32, 32)], seccomp.FAIL | {errno.EINVAL})',
        f'("socket", [(0, 255, 16), (2, 255, 4)], seccomp.FAIL | {errno.EPROTONOSUPPORT})',
    ],
    ids=["no WAIT_KILLABLE_RECV", "no sock_diag"],
)
def test_a_kernel_without_an_optional_feature(landlock, project, rule):
    code = """if True:
        import socket
        with socket.create_server(("127.0.0.1", 0)) as server:
            socket.create_connection(server.getsockname())
        print("connected")
    """
    machine = build_machine(rule) + "import os; os.close(listener)\n"
    assert run_host(project, code, machine=machine)[1:] == ["connected"]


@pytest.mark.skipif(sys.platform != "linux", reason="seccomp is Linux's")
def test_an_existing_listener_is_named_with_its_fix(landlock, project):
    output = "\n".join(run_host(project, "", machine=build_machine("")))
    assert "another seccomp listener" in output
    assert "networkingMode=NAT" in output
