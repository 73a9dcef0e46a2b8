"""What a provisioned machine receives, and what it retains between runs."""

import os

import pytest

from pytest_sandbox.conformance.guest import Guest, finish_process, read_output_line
from pytest_sandbox.errors import SandboxError, Unavailable
from tests.providers.cloud.support import (
    get_output,
    get_uploaded_bytes,
    make_request,
    on_one,
    on_service,
)
from tests.standins.machine import PYTHON

pytestmark = pytest.mark.sandbox(provider="host")

LEAVE_FILES = """
import pytest
directories = [".", "/tmp", "/var/tmp", "/dev/shm", os.environ["HOME"], sys.prefix, "/", "/etc"]
print(sum(write(f"{it}/litter") for it in directories), write(pytest.__file__, ""), flush=True)
write("data.txt", "changed")
os.fork() and sys.exit()
os.setsid()
os.execvp("sleep", ["sleep", "12345"])
"""


@on_one
def test_a_second_run_creates_nothing_installs_nothing_and_sends_what_changed(
    standin, new_run, project, monkeypatch
):
    unchanged, secret, unlisted = (os.urandom(16).hex() for _ in range(3))
    (project / "kept.txt").write_text(unchanged)
    (project / ".env").write_text(secret)
    monkeypatch.setenv("DATABASE_PASSWORD", unlisted)
    with (run := new_run()).start_sandbox():
        first = get_uploaded_bytes(standin)
    run.close()
    assert unchanged.encode() in first
    assert b'["create_venv"' in first
    assert [value for value in (secret, unlisted, standin.key) if value.encode() in first] == []

    standin.log.clear()
    standin.inputs.clear()
    (project / "data.txt").write_text(changed := os.urandom(16).hex())
    with new_run().start_sandbox() as sandbox:
        second = get_uploaded_bytes(standin)
        assert Guest(sandbox).get_value("read('kept.txt'), read('data.txt')") == (
            unchanged,
            changed,
        )
    assert "create_sandbox" not in standin.get_actions()
    assert b'["create_venv"' not in second
    assert (unchanged.encode() in second, changed.encode() in second) == (False, True)


@on_one
def test_a_reused_machine_keeps_nothing_of_the_earlier_run(standin, new_run, project):
    (project / ".env").write_text(secret := os.urandom(16).hex())
    run = new_run()
    request = make_request(project, read=(str(project / ".env"),))._replace(env={"EARLIER": "1"})
    sandbox = run.provider.start(request)
    assert Guest(sandbox).get_value("read('.env'), os.environ['EARLIER']") == (secret, "1")
    process = Guest(sandbox).spawn(LEAVE_FILES)
    assert read_output_line(process) == "5 False"
    assert process.wait() == 0
    sandbox.stop()
    assert finish_process(process).stdout == b""
    run.close()

    run = new_run()
    lease = run.acquire_lease()
    search = f"find ~ /tmp /var/tmp /dev/shm -name litter; grep -rl {secret} ~ /tmp /var/tmp"
    assert get_output(lease, f"{search}; grep -a '1234[5]' /proc/*/cmdline") == ""
    run.release_leases()
    with run.start_sandbox() as sandbox:
        expression = "read('data.txt'), read('.env'), os.environ.get('EARLIER')"
        assert Guest(sandbox).get_value(expression) == ("original", None, None)
    assert len(standin.machines) == 1


@on_one
def test_a_machine_that_cannot_confine_is_used_once(standin, new_run):
    standin.confines = False
    run = new_run()
    with run.start_sandbox() as sandbox:
        assert "single use" in sandbox.mechanism
        assert [machine.terms.network for machine in standin.machines.values()] == [False]
        assert Guest(sandbox).get_value("read('data.txt'), os.listdir(os.environ['HOME'])") == (
            "original",
            [],
        )
    assert standin.machines == {}
    with (
        pytest.raises(Unavailable, match="cannot close the network"),
        run.start_sandbox(setup="true"),
    ):
        pass
    assert standin.machines == {}


@on_one
def test_setup_has_the_network_and_the_tests_do_not(standin, new_run):
    connect = f"import socket; socket.create_connection(('127.0.0.1', {standin.port}), 3)"
    with new_run().start_sandbox(setup=f'python -c "{connect}"') as sandbox:
        assert [machine.terms.network for machine in standin.machines.values()] == [True]
        assert finish_process(Guest(sandbox).spawn(connect)).status == 1


@on_one
def test_tests_get_the_images_tools_and_variables_but_not_its_tokens(standin, new_run, monkeypatch):
    home = "/root" if standin.user == "root" else f"/home/{standin.user}"
    image = {"PATH": f"{home}/.tool/bin:{PYTHON}/bin:/usr/bin:/bin", "A_HOME": "a", "A_TOKEN": "b"}
    monkeypatch.setattr(standin, "get_machine_env", lambda name: image)
    run = new_run()
    files = "~/.tool/bin/tool ~/.tool/data /srv/data ~/private"
    get_output(run.acquire_lease(), f"mkdir -p ~/.tool/bin /srv; touch {files}")
    run.release_leases()
    with run.start_sandbox() as sandbox:
        paths = files.replace("~", home).split()
        assert Guest(sandbox).get_value(f"[read(it) for it in {paths}]") == ["", "", "", None]
        assert Guest(sandbox).get_value("[it for it in os.environ if it[:2] == 'A_']") == ["A_HOME"]


@on_one
def test_a_full_disk_gives_one_message(standin, new_run):
    standin.disk_bytes = 1 << 20
    with pytest.raises(Unavailable, match="No space left"), new_run().start_sandbox():
        pass
    assert standin.machines == {}


@on_one
def test_a_reused_machine_with_a_full_disk_is_replaced(standin, new_run):
    standin.disk_bytes = 1 << 20
    run = new_run()
    get_output(full := run.acquire_lease(), "cat /dev/zero > ~/ballast")
    run.close()
    standin.disk_bytes = None
    with new_run().start_sandbox() as sandbox:
        assert Guest(sandbox).get_value("read('data.txt')") == "original"
    assert full.machine.id not in standin.machines


@on_one
def test_a_loss_reaches_the_processes_of_a_sandbox(standin, new_run):
    with new_run().start_sandbox() as sandbox:
        process = Guest(sandbox).spawn("print('ready', flush=True); import time; time.sleep(600)")
        assert read_output_line(process) == "ready"
        standin.destroy_machine(*standin.machines)
        with pytest.raises(SandboxError, match="was lost: it no longer exists"):
            finish_process(process)


@on_one
def test_an_image_without_python_says_so(standin, new_run, monkeypatch):
    monkeypatch.setattr(standin, "get_machine_env", lambda name: {"PATH": "/nowhere"})
    with pytest.raises(Unavailable, match=r"python3.*not found.*Python 3.11 or later"):
        new_run().acquire_lease()
    assert standin.machines == {}


@on_service("e2b")
def test_cost_follows_the_clock_and_ends_with_the_sandbox(new_run, monkeypatch):
    monkeypatch.setenv("E2B_HOURLY_RATE", "3600")
    with new_run().start_sandbox() as sandbox:
        at_first = sandbox.cost()
        Guest(sandbox).run("import time; time.sleep(0.2)")
    assert at_first > 0
    assert sandbox.cost() == sandbox.cost() >= at_first + 0.2
