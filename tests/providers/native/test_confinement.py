"""Confinement properties of the native provider, beyond the conformance suite."""

import os
import socket
import subprocess
import sys
import threading
import uuid
from contextlib import suppress

import pytest

from pytest_sandbox.conformance import Listener
from pytest_sandbox.conformance.guest import finish_process
from pytest_sandbox.errors import Unavailable
from pytest_sandbox.kernel import linux
from pytest_sandbox.network import threads
from pytest_sandbox.providers.native import machine, sandbox
from pytest_sandbox.simulation.spec import ServiceSpec, SimulationSpec
from tests.prerequisites import require_condition
from tests.providers.native.machines import MECHANISMS, WITH_OWN_ROOT, start_guest, use_mechanism

pytestmark = pytest.mark.sandbox(provider="host")
with_own_root = pytest.mark.parametrize("mechanism", WITH_OWN_ROOT, indirect=True)

ATTEMPT = """
for attempt in sys.argv[1:]:
    try:
        eval(attempt)
        print(attempt)
    except OSError:
        pass
"""


@pytest.fixture(params=[*MECHANISMS, "landlock-1"])
def any_kernel(request, monkeypatch, project):
    mechanism, _, version = request.param.partition("-")
    use_mechanism(mechanism, monkeypatch, project)
    if version:
        monkeypatch.setattr(sandbox, "NEWEST_LANDLOCK", int(version))


def filter_successful(guest, *attempts):
    return guest.run(f"import resource\n{ATTEMPT}", *attempts).splitlines()


def test_a_readable_files_metadata_cannot_be_changed(any_kernel, project, tmp_path):
    (path := tmp_path / "file").write_text("original")
    before = path.stat()
    with start_guest(project, read=(str(path),)) as guest:
        guest.run(f"os.symlink('{path}', 'link')")
        calls = ["os.chmod({}, 0o777)", "os.utime({}, (1, 1))", "os.truncate({}, 0)"]
        calls += ["os.chown({}, os.getuid(), -1)", "os.setxattr({}, 'user.a', b'')"]
        names = [f"'{path}'", "'link'", f"os.open('{path}', os.O_RDONLY)"]
        attempts = [call.format(name) for call in calls for name in names]
        attempts += [f"os.open('{path}', os.O_TRUNC)", f"os.link('{path}', 'hard')"]
        assert filter_successful(guest, *attempts) == []
    assert (path.stat(), path.stat().st_ctime_ns) == (before, before.st_ctime_ns)


def test_its_own_files_metadata_can(any_kernel, project):
    code = """
        import shutil
        os.chmod("data.txt", 0o604); os.utime("data.txt", (5, 7)); os.truncate("data.txt", 4)
        os.chown("data.txt", os.getuid(), -1); os.utime("data.txt", (5, 7))
        dir_fd = os.open("directory", os.O_RDONLY)
        os.chmod("file.txt", 0o640, dir_fd=dir_fd); os.fchmod(dir_fd, 0o701); os.utime(dir_fd)
        os.symlink("/etc/passwd", "link"); os.utime("link", (9, 9), follow_symlinks=False)
        copy = shutil.copy2("data.txt", os.environ["HOME"]); os.rename(copy, copy + "2")
        for path in copy + "2", "directory", "directory/file.txt":
            print(oct(os.stat(path).st_mode & 0o777))
        print(read(copy + "2"), os.stat(copy + "2").st_mtime, os.lstat("link").st_mtime)
    """
    with start_guest(project) as guest:
        assert guest.run(code).split() == ["0o604", "0o701", "0o640", "orig", "7.0", "9.0"]


def test_host_processes_are_out_of_reach(any_kernel, project):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, start_new_session=True) as other:
        attempts = ["os.kill({}, 15)", "os.killpg({}, 15)", "open('/proc/{}/environ').read()"]
        attempts += ["open('/proc/{}/mem')", "os.setpriority(0, {}, 5)"]
        attempts += ["resource.prlimit({}, resource.RLIMIT_CORE, (0, 0))"]
        with start_guest(project) as guest:
            assert (
                filter_successful(guest, *(attempt.format(other.pid) for attempt in attempts)) == []
            )
            code = """
                for kill in os.kill, os.killpg:
                    child = subprocess.Popen(["sleep", "600"], start_new_session=True)
                    os.setpriority(0, child.pid, 19), kill(child.pid, 15)
                    print(child.wait())
            """
            assert guest.run(code).split() == ["-15", "-15"]
        assert other.poll() is None


def test_shared_memory_and_terminals_are_private(any_kernel, project):
    from multiprocessing.shared_memory import SharedMemory

    name = uuid.uuid4().hex
    memory, terminal = SharedMemory(create=True, size=1), os.openpty()
    try:
        with start_guest(project) as guest:
            paths = (f"/dev/shm/{memory.name}", os.ttyname(terminal[1]))
            flags = ("os.O_RDWR", "os.O_RDWR | os.O_NOFOLLOW | os.O_NOCTTY")
            assert (
                filter_successful(guest, *(f"os.open('{p}', {f})" for p in paths for f in flags))
                == []
            )
            code = f"""
                import _posixshmem as shm
                os.write(shm.shm_open("/{name}", os.O_CREAT | os.O_RDWR), b"shared")
                print(os.read(shm.shm_open("/{name}", os.O_RDONLY), 9))
                controller, terminal = os.openpty()
                os.write(os.open(os.ttyname(terminal), os.O_RDWR | os.O_NOCTTY), b"typed")
                print(os.read(controller, 9))
            """
            assert guest.run(code).split() == ["b'shared'", "b'typed'"]
            assert not os.path.exists(f"/dev/shm/{name}")
    finally:
        memory.close()
        memory.unlink()
        for descriptor in terminal:
            os.close(descriptor)


def test_no_datagram_reaches_the_host(any_kernel, project, tmp_path):
    with (
        socket.socket(type=socket.SOCK_DGRAM) as udp,
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as unix,
        start_guest(project) as guest,
    ):
        udp.bind(("127.0.0.1", 0))
        unix.bind(f"\0{uuid.uuid4().hex}")
        filter_successful(
            guest,
            f"socket.socket(type=socket.SOCK_DGRAM).sendto(b'x', {udp.getsockname()})",
            f"socket.socketpair(type=socket.SOCK_DGRAM)[0].sendto(b'x', {unix.getsockname()})",
        )
        for receiver in (udp, unix):
            with pytest.raises(BlockingIOError):
                receiver.recv(1, socket.MSG_DONTWAIT)


def test_network_does_not_bring_the_hosts_abstract_sockets(any_kernel, project):
    bound = socket.socket(socket.AF_UNIX)
    bound.bind(address := f"\0{uuid.uuid4().hex}")
    with Listener(bound), start_guest(project, network=True) as guest:
        assert guest.get_value(f"greeting({address!r})") is None


def test_a_process_inherits_nothing(mechanism, project):
    with open(project / ".env") as inheritable:
        os.set_inheritable(inheritable.fileno(), True)
        with start_guest(project) as guest:
            output = finish_process(
                guest.sandbox.spawn(["ls", "/proc/self/fd"], env={}, cwd="/")
            ).stdout
            status = dict(
                line.split(":")
                for line in guest.get_value("read('/proc/self/status')").splitlines()
            )
            assert (
                filter_successful(
                    guest, "open('/dev/tty')", "os.readlink(f'/proc/{os.getppid()}/fd/0')"
                )
                == []
            )
    assert output.split() == [b"0", b"1", b"2", b"3"]
    assert status["NoNewPrivs"].strip() == "1"
    assert int(status["CapPrm"], 16) & ~linux.ROOT_CAPABILITIES == 0


def test_system_secrets_are_hidden_from_root(mechanism, project):
    require_condition(
        os.geteuid() == 0 and os.path.getsize("/etc/shadow"), "root, and an /etc/shadow"
    )
    with start_guest(project) as guest:
        assert guest.get_value("bool(read('/etc/shadow')), bool(read('/etc/passwd'))") == (
            False,
            True,
        )


@with_own_root
def test_the_machines_own_settings_are_read_only(mechanism, project):
    paths = ["/", "/dev", "/dev/null", "/etc", "/sys/devices/system", "/proc/sys/kernel"]
    with start_guest(project) as guest:
        flags = guest.get_value(f"{{it: os.statvfs(it).f_flag & os.ST_RDONLY for it in {paths}}}")
    # For anyone else, these two belong to another user.
    excused = set() if os.geteuid() == 0 else {"/proc/sys/kernel", "/dev/null"}
    assert {path for path, read_only in flags.items() if not read_only} <= excused


@with_own_root
def test_the_sandbox_knows_its_user_and_name(mechanism, project):
    code = """
        import pwd
        print(pwd.getpwuid(os.getuid()).pw_dir == os.environ["HOME"], write("/var/tmp/x"))
        print(socket.gethostbyname(socket.gethostname()), os.path.exists("/.dockerenv"))
    """
    with start_guest(project) as guest:
        assert guest.run(code).split() == ["True", "True", "127.0.0.1", "False"]


@with_own_root
def test_a_simulation_changes_files_and_serves_addresses(mechanism, project, monkeypatch):
    def start(listeners):
        return Listener(*listeners).__exit__

    files = {"/.marker": b"top", "/etc/new/file": b"new", "/etc/group": None, "/etc/shells": b"sh"}
    files |= {"/proc/1/cgroup": b"0::/fake", "/sys/class/dmi/id/sys_vendor": b"Vendor"}
    simulation = SimulationSpec(
        files=files,
        directories=("/run/fake",),
        env={"FAKE": "1"},
        user="guest",
        hostname="fake",
        services=(ServiceSpec((("127.9.9.9", 80),), start),),
    )
    monkeypatch.setattr(sandbox, "get_simulation_spec", lambda policy: simulation)
    with start_guest(project) as guest:
        contents = guest.get_value(f"{{it: read(it) and read(it).encode() for it in {[*files]}}}")
        assert contents == files
        assert guest.get_value("os.listdir('/run/fake'), os.environ['FAKE']") == ([], "1")
        assert guest.get_value("subprocess.getoutput('id -un; uname -n')") == "guest\nfake"
        assert guest.get_value("greeting(('127.9.9.9', 80))") == "hello from the host"


def test_host_ports_carry_data_both_ways_and_half_closes(mechanism, project):
    def serve_echo():
        with server.accept()[0] as link, link.makefile("rb") as received:
            link.sendall(received.read())

    code = """
        link = socket.create_connection(("localhost", int(sys.argv[1])))
        link.sendall(data := os.urandom(3 << 20))
        link.shutdown(socket.SHUT_WR)
        print(link.makefile("rb").read() == data)
    """
    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=serve_echo, daemon=True).start()
        port = server.getsockname()[1]
        with start_guest(project, host_ports=(port,)) as guest:
            assert guest.run(code, str(port)) == "True\n"
    for thread in threading.enumerate():
        if thread.name == threads.THREAD_NAME:
            thread.join(30)
            assert not thread.is_alive()


def test_gpu_exposes_the_devices_or_is_unavailable(mechanism, project, monkeypatch):
    monkeypatch.setattr(machine, "_GPU_DEVICES", ("no-such-device",))
    with pytest.raises(Unavailable, match="no GPU device"), start_guest(project, gpu=True):
        pass
    # Use a harmless device that the sandbox otherwise lacks in place of a GPU.
    for name in ("fuse", "kvm", "autofs", "loop-control", None):
        with suppress(OSError):
            require_condition(name, "a spare device")
            os.close(os.open(f"/dev/{name}", os.O_RDONLY))
            break
    monkeypatch.setattr(machine, "_GPU_DEVICES", (name,))
    attempt = f"os.open('/dev/{name}', os.O_RDONLY)"
    for gpu in (False, True):
        with start_guest(project, gpu=gpu) as guest:
            assert filter_successful(guest, attempt) == [attempt] * gpu


@pytest.mark.parametrize(
    ("code", "status"),
    [
        pytest.param("import mmap; held = mmap.mmap(-1, 8 << 30, prot=0)", 0, id="address-space"),
        pytest.param("held = b'x' * (60 << 20); os.fork(); os.fork()", 0, id="shared-by-forks"),
        pytest.param(
            "held = b'x' * (60 << 20); [subprocess.run('true') for _ in range(200)]", 0, id="vfork"
        ),
        pytest.param("b'x' * (120 << 20)", -9, id="peak"),
        pytest.param(
            "child = os.fork(); held = b'x' * ((70 if child else 40) << 20)", -9, id="together"
        ),
        pytest.param("write('big', 'x' * (30 << 20)); held = b'x' * (70 << 20)", 0, id="on-disk"),
        pytest.param(
            "write('/dev/shm/big', 'x' * (30 << 20)); held = b'x' * (70 << 20)", -9, id="in-memory"
        ),
    ],
)
def test_memory_counts_what_is_really_used(namespaces, project, code, status):
    with start_guest(project, memory=100 << 20) as guest:
        process = guest.spawn(f"import time; {code}; time.sleep({20 if status else 0.1})")
        assert process.wait() == status
        guest.sandbox.stop()
        finish_process(process)


@pytest.mark.skipif(sys.platform != "linux", reason="Linux's start methods")
def test_forkserver(any_kernel, project):
    code = (
        "import multiprocessing as m; print(m.get_context('forkserver').Pool(1).apply(abs, [-1]))"
    )
    with start_guest(project) as guest:
        assert guest.run(code) == "1\n"
