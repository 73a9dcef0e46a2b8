"""Machine selection and reuse, verified through the mock server's request log."""

import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from pytest_sandbox.conformance.guest import read_output_line
from pytest_sandbox.errors import SandboxError
from pytest_sandbox.paths import ensure_cache_directory
from pytest_sandbox.providers.cloud import pool
from tests.providers.cloud.support import (
    CloudRun,
    get_output,
    on_each,
    on_one,
    on_service,
    spawn_shell,
)
from tests.standins.base import DATA
from tests.standins.machine import REPOSITORY
from tests.waiting import wait_until

pytestmark = pytest.mark.sandbox(provider="host")

HOLD = """
import sys
from tests.providers.cloud.support import CloudRun, spawn_shell
run = CloudRun(*sys.argv[1:])
lease = run.acquire_lease()
spawn_shell(lease, "echo $$ > ~/pid; echo; exec sleep 600").stdout.read(1)
print(lease.machine.id, flush=True)
if sys.stdin.read() != "interrupted":
    run.release_leases()
"""


@pytest.fixture
def other_process(standin, project):
    command = [sys.executable, "-W", "error", "-c", HOLD, standin.name, project]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}

    def start():
        process = subprocess.Popen(command, cwd=REPOSITORY, bufsize=0, **pipes)
        return process, standin.machines[read_output_line(process)]

    return start


def get_bindings_path():
    return Path(ensure_cache_directory("cloud"), "bindings.json")


@on_one
def test_a_machine_cannot_see_the_host(new_run, project):
    paths = (project, REPOSITORY / "pyproject.toml", pytest.__file__)
    script = "".join(f"[ -e '{path}' ] && echo seen || echo hidden;" for path in paths)
    expected = ["hidden"] * (3 if sys.prefix != sys.base_prefix else 2)
    assert get_output(new_run().acquire_lease(), script).split()[: len(expected)] == expected


@on_one
def test_this_process_gets_its_machine_back_without_asking_the_service(standin, new_run):
    run = new_run()
    first = run.acquire_lease()
    run.release_leases()
    standin.log.clear()
    assert run.acquire_lease() is first
    assert set(standin.get_actions()) <= {"send_input", "attach_stream"}


@on_one
def test_an_idle_machine_is_paused_without_being_told(standin, new_run, monkeypatch):
    monkeypatch.setattr(pool, "_LINGER_SECONDS", 0)
    run = new_run()
    machine = standin.machines[run.acquire_lease().machine.id]
    run.release_leases()
    wait_until(lambda: machine.state != "running")
    assert run.acquire_lease().machine.id == machine.id


@on_each
def test_the_next_run_follows_the_binding(standin, new_run):
    name = new_run().use_machine_once()
    assert standin.machines[name].state in ("paused", "stopped")
    standin.log.clear()
    lease = new_run().acquire_lease()
    assert (lease.machine.id, get_output(lease, "echo ran")) == (name, "ran")
    assert {"create_sandbox", "list_sandboxes"}.isdisjoint(standin.get_actions())


@on_each
def test_without_a_binding_labels_find_it_among_many(standin, new_run, another_computer):
    standin.page_size = 1
    owner_labels = pool.PLUGIN_LABEL | {"user_id": new_run().provider.get_pool()._owner["user_id"]}
    foreign_ids = [
        standin.add_foreign_machine(labels).id
        for labels in ({}, owner_labels | {"project_id": "other"})
    ]
    name = new_run().use_machine_once()
    created = standin.get_actions().count(
        "create_sandbox"
    )  # Daytona refuses one until it has the image
    another_computer()
    run = new_run()
    assert run.use_machine_once() == name
    assert [leftover.id for leftover in run.provider.leftovers()] == [foreign_ids[1], name]
    assert standin.get_actions().count("create_sandbox") == created


@on_one
def test_projects_users_and_policies_get_machines_of_their_own(standin, new_run, monkeypatch):
    offline, online = new_run().use_machine_once(), new_run().use_machine_once(network=True)
    elsewhere = new_run().use_machine_once(project="/another/project")
    assert new_run().use_machine_once() == offline
    monkeypatch.setenv("SANDBOX_USER_ID", "Zoë & co")
    colleague = new_run().use_machine_once()
    assert list(standin.machines) == [offline, online, elsewhere, colleague]
    assert [machine.terms.network for machine in standin.machines.values()] == [
        False,
        True,
        False,
        False,
    ]
    assert [leftover.id for leftover in new_run().provider.leftovers()] == [colleague]


@on_service("e2b")
def test_switching_platform_and_back_finds_the_old_binding(
    standin, new_run, servers, project, monkeypatch
):
    cube = servers("cubesandbox")
    for name, value in cube.env.items():
        monkeypatch.setenv(name, value)
    first = new_run().use_machine_once()
    other = CloudRun("cubesandbox", project).use_machine_once()
    cube.reset_state()
    standin.log.clear()
    assert new_run().acquire_lease().machine.id == first
    assert "list_sandboxes" not in standin.get_actions()
    stored = json.loads(get_bindings_path().read_text())
    slots = {name: [*slot.values()] for name, slot in stored["sandboxes"].items()}
    assert (stored["version"], slots) == (1, {"e2b": [[first]], "cubesandbox": [[other]]})


@on_one
def test_a_corrupt_binding_file_is_survived(standin, new_run):
    name = new_run().use_machine_once()
    foreign_id = standin.add_foreign_machine({"owner": "somebody"}).id
    good = get_bindings_path().read_text()
    for text in (
        good[:40],
        "\0\xff",
        "[]",
        "[" * 100_000,
        good.replace('"version": 1', '"version": 2'),
        good.replace(f'"{name}"', "7"),
        good.replace(name, "../../v2/sandboxes"),
        good.replace(name, foreign_id),
    ):
        get_bindings_path().write_text(text)
        assert new_run().use_machine_once() == name
        assert json.loads(get_bindings_path().read_text()) == json.loads(good)
    assert "start" not in [entry.action for entry in standin.log if entry.machine == foreign_id]


@on_each
def test_a_machine_that_has_gone_is_replaced(standin, new_run):
    standin.destroy_machine(name := new_run().use_machine_once())
    assert new_run().use_machine_once() != name
    assert name not in get_bindings_path().read_text()


@on_each
def test_running_with_504s_is_not_healthy(standin, new_run):
    standin.inject_failure(504, on=DATA, machine=(name := new_run().use_machine_once()))
    lease = new_run().acquire_lease()
    assert get_output(lease, "echo ran") == "ran"
    assert list(standin.machines) == [lease.machine.id] != [name]


@on_one
def test_a_machine_that_died_in_this_process_is_replaced(standin, new_run):
    run = new_run()
    name = run.acquire_lease().machine.id
    run.release_leases()
    standin.destroy_machine(name)
    assert get_output(run.acquire_lease(), "echo ran") == "ran"


@on_one
def test_runs_at_once_never_share(standin, new_run):
    new_run().use_machine_once()
    with ThreadPoolExecutor() as threads:
        leases = list(threads.map(CloudRun.acquire_lease, [new_run() for _ in range(4)]))
    assert len({lease.machine.id for lease in leases}) == len(standin.machines) == 4


@on_each
def test_a_run_on_another_computer_is_left_alone(standin, new_run, another_computer):
    busy = new_run().acquire_lease()
    waiting = spawn_shell(busy, "read line; echo $line")
    another_computer()
    run = new_run()
    other = run.use_machine_once()
    assert other != busy.machine.id
    leftovers = {leftover.id: leftover for leftover in run.provider.leftovers()}
    assert (leftovers[busy.machine.id].in_use, leftovers[other].in_use) == (True, False)
    with pytest.raises(SandboxError, match="a run is using it"):
        run.provider.remove(leftovers[busy.machine.id])
    run.provider.remove(leftovers[other])
    assert list(standin.machines) == [busy.machine.id]
    waiting.stdin.write(b"alive\n")
    assert read_output_line(waiting) == "alive"


@on_one
def test_a_machine_whose_creator_has_yet_to_arrive_is_left_alone(standin, new_run):
    labels = standin.machines[name := new_run().use_machine_once()].terms.labels
    standin.destroy_machine(name)
    new_machine = standin.add_foreign_machine(labels)
    assert new_run().use_machine_once() != new_machine.id
    assert new_machine.state == "running"


@on_one
def test_duplicates_go_after_the_run_and_what_it_needed_stays(standin, new_run):
    run = new_run()
    three = {run.acquire_lease().machine.id for _ in range(3)}
    run.close()
    run = new_run()
    two = {run.acquire_lease().machine.id for _ in range(2)}
    assert set(standin.machines) == three
    run.close()
    assert set(standin.machines) == two < three


@pytest.mark.parametrize("standin", ["daytona", "cubesandbox"], indirect=True)
def test_a_machine_paused_for_a_day_is_deleted(standin, new_run):
    old, recent = (
        standin.machines[new_run().use_machine_once(project=path)] for path in ("/old", "/recent")
    )
    if "autoDeleteInterval" in old.terms.raw:
        pytest.skip("this server deletes them itself")
    old.changed = time.time() - 25 * 3600
    new_run().use_machine_once()
    assert (old.state, recent.id in standin.machines) == ("gone", True)


@on_service("cubesandbox")
def test_the_binding_works_where_pausing_loses_the_labels(standin, new_run):
    standin.forgets_labels = True
    name = new_run().use_machine_once()
    assert new_run().use_machine_once() == name
    assert [leftover.id for leftover in new_run().provider.leftovers()] == [name]


@on_each
def test_a_process_that_exits_pauses_its_machine(other_process):
    process, machine = other_process()
    process.communicate(timeout=120)
    assert process.returncode == 0
    assert machine.state in ("paused", "stopped")


@on_one
def test_a_process_that_exits_during_set_up_deletes_its_machine(other_process):
    process, machine = other_process()
    process.communicate(b"interrupted")
    assert machine.state == "gone"


@on_one
def test_after_kill_9_the_machine_stops_within_five_minutes(standin, other_process):
    process, machine = other_process()
    with process:
        process.kill()
    assert machine.deadline <= time.time() + 300
    assert machine.terms.on_timeout in ("paused", "stopped")


@on_one
def test_after_kill_9_the_next_run_here_takes_over_at_once(new_run, other_process):
    process, machine = other_process()
    run = new_run()
    assert [leftover.in_use for leftover in run.provider.leftovers()] == [True]
    with process:
        process.kill()
    assert [leftover.in_use for leftover in run.provider.leftovers()] == [False]
    lease = run.acquire_lease()
    assert lease.machine.id == machine.id
    wait_until(lambda: get_output(lease, "kill -0 $(cat ~/pid) || echo dead") == "dead")


@on_one
def test_after_kill_9_the_lease_lapses_for_everyone(
    new_run, other_process, another_computer, monkeypatch
):
    monkeypatch.setenv("SANDBOX_RECONNECT_TIMEOUT", "4")
    process, machine = other_process()
    with process:
        process.kill()
    monkeypatch.delenv("SANDBOX_RECONNECT_TIMEOUT")
    wait_until(lambda: all(command.status is not None for command in machine.commands.values()))
    another_computer()
    assert new_run().acquire_lease().machine.id == machine.id
