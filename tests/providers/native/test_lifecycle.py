import os
import select
import signal
import stat
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest

from pytest_sandbox.conformance.guest import finish_process, read_output_line
from pytest_sandbox.errors import SandboxError
from pytest_sandbox.kernel.linux import open_pidfd
from pytest_sandbox.providers.native import PROVIDER
from pytest_sandbox.providers.native.launcher import spec
from tests.providers.native.machines import start_guest, start_host
from tests.waiting import read_line

pytestmark = pytest.mark.sandbox(provider="host")

LINGER = """
import os, time
os.chdir(os.environ["TMPDIR"]); os.makedirs("locked/below"); os.chmod("locked", 0)
if os.fork() == 0:
    os.setsid()
    os.fork() and os._exit(0)
    print("ready", flush=True)
time.sleep(600)
"""
FORK_OF_THE_HOST = """
import os, signal, time
def fork(*_):
    if child := os.fork():
        return os.write(1, b"%d\\n" % child)  # the signal may have come in the middle of a print
    time.sleep(600)
signal.signal(signal.SIGUSR1, fork)
"""


@pytest.fixture
def temp(tmp_path, monkeypatch):
    (tmp_path / "temp").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "temp"))
    return tmp_path / "temp"


def watch_descendants(pid):
    """Return a pidfd for each descendant of `pid`, which is readable once it exits."""
    parents = {}
    for file in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            parents[int(file.parent.name)] = int(file.read_bytes().rpartition(b")")[2].split()[1])
    family = [pid]
    for member in family:
        family += [child for child, parent in parents.items() if parent == member]
    watched = []
    for member in family[1:]:
        with suppress(ProcessLookupError):
            watched.append(open_pidfd(member))
    return watched


def wait_for_all(watched, timeout_seconds):
    try:
        return all(select.select([pidfd], [], [], timeout_seconds)[0] for pidfd in watched)
    finally:
        for descriptor in watched:
            os.close(descriptor)


def test_stop_leaves_nothing(mechanism, project, temp):
    with start_guest(project) as guest:
        process = guest.spawn(LINGER)
        assert read_output_line(process) == "ready"
        watched = watch_descendants(guest.sandbox._launcher.pid)
    assert len(watched) >= 3
    assert (wait_for_all(watched, 0), list(temp.iterdir())) == (True, [])
    with pytest.raises(SandboxError, match="has stopped"):
        finish_process(process)
    with pytest.raises(SandboxError, match="has stopped"):
        guest.spawn("")


def test_killing_the_host_leaves_nothing_even_if_a_fork_of_it_lives(mechanism, project, temp):
    with start_host(project, LINGER, machine=FORK_OF_THE_HOST) as host:
        assert [read_line(host) for _ in range(2)][1] == "ready"
        watched = watch_descendants(host.pid)
        host.send_signal(signal.SIGUSR1)
        fork = int(read_line(host))
        host.kill()
    try:
        assert len(watched) >= 4
        assert (wait_for_all(watched, 30), list(temp.iterdir())) == (True, [])
    finally:
        os.kill(fork, signal.SIGKILL)


def test_killing_the_host_while_it_starts_leaves_nothing(mechanism, project, temp):
    machine = """
import os
from pytest_sandbox.providers.native.connection import Launcher
def configure(self, spec, configure=Launcher.send_spec):
    configure(self, spec)
    print(self.pid, flush=True)
    os.kill(os.getpid(), 9)
Launcher.send_spec = configure
"""
    with start_host(project, "", machine=machine) as host, suppress(ProcessLookupError):
        assert wait_for_all([open_pidfd(int(read_line(host)))], 30)
    assert list(temp.iterdir()) == []


def test_scratch_directory_of_a_killed_run_is_removed_and_no_other(mechanism, project, temp):
    def kill_run_with_its_launcher():
        with start_host(project, LINGER) as host:
            assert [read_line(host) for _ in range(2)][1] == "ready"
            descriptors = watch_descendants(host.pid)
            for signal_number in (signal.SIGSTOP, signal.SIGKILL):
                for descriptor in descriptors:
                    with suppress(ProcessLookupError):
                        signal.pidfd_send_signal(descriptor, signal_number)
            host.kill()
        assert wait_for_all(descriptors, 30)
        [abandoned] = set(temp.iterdir()) - retained
        return abandoned

    (temp / "sbx-abcdef").mkdir()  # a user's directory with a similar name
    with start_guest(project):
        retained = set(temp.iterdir())
        abandoned = kill_run_with_its_launcher()
        [leftover] = [item for item in PROVIDER.leftovers() if item.id.startswith(str(temp))]
        assert (leftover.id, leftover.project) == (str(abandoned), str(project))
        PROVIDER.remove(leftover)
        assert set(temp.iterdir()) == retained
        kill_run_with_its_launcher()
        with start_host(project, "") as next_run:
            next_run.communicate(timeout=60)
        assert (set(temp.iterdir()), len(retained)) == (retained, 2)


def test_a_very_deep_tree_is_removed(mechanism, project, temp):
    with start_guest(project) as guest:
        guest.run("for _ in range(1100): os.mkdir('deep'); os.chdir('deep')")
    assert list(temp.iterdir()) == []


def test_many_start_at_once_in_one_project(mechanism, project):
    def use_sandbox(number):
        with start_guest(project) as guest:
            guest.run(f"write('data.txt', '{number}')")
            return guest.get_value("read('data.txt')")

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(use_sandbox, range(4))) == ["0", "1", "2", "3"]


def test_a_signal_gives_a_negative_status(mechanism, project):
    with start_guest(project) as guest:
        assert finish_process(guest.spawn("os.kill(os.getpid(), 15)")).status == -15


def test_spawning_sends_no_socket_which_macos_would_empty(mechanism, project, monkeypatch):
    kinds, send = set(), spec.send_descriptors

    def record_and_send(channel, descriptors):
        kinds.update(stat.S_IFMT(os.fstat(descriptor).st_mode) for descriptor in descriptors)
        send(channel, descriptors)

    with start_guest(project) as guest:
        monkeypatch.setattr(spec, "send_descriptors", record_and_send)
        large_env = {f"V{index}": "x" * 50_000 for index in range(4)}
        process = guest.sandbox.spawn(["sh", "-c", "exit 3"], env=large_env, cwd="/")
        assert finish_process(process)[0] == 3
    assert kinds == {stat.S_IFIFO}
