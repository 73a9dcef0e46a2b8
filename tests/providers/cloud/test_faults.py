"""Under any service fault, output arrives complete and once, or one error explains why."""

import logging
import random
import traceback

import pytest

from pytest_sandbox.conformance.guest import finish_process, read_output_line
from pytest_sandbox.errors import SandboxError, Unavailable
from tests.providers.cloud.support import get_output, on_each, on_one, on_service, spawn_shell
from tests.standins.base import CONTROL, DATA
from tests.waiting import wait_until

pytestmark = pytest.mark.sandbox(provider="host")


@pytest.fixture
def set_timeout(monkeypatch):
    return lambda seconds: monkeypatch.setenv("SANDBOX_RECONNECT_TIMEOUT", str(seconds))


def get_loss_message(process):
    with pytest.raises(SandboxError) as lost:
        finish_process(process)
    assert "\n" not in str(lost.value)
    return str(lost.value)


def spawn_cat(lease):
    process = spawn_shell(lease, "echo ready; cat")
    assert read_output_line(process) == "ready"
    return process


@on_each
def test_output_survives_streams_that_are_cut_again_and_again(standin, new_run):
    script = "echo ran >> ~/runs; for i in $(seq 60); do seq ${i}000 ${i}999; sleep 0.01; done"
    process = spawn_shell(lease := new_run().acquire_lease(), script + "; cat")
    for count in range(4):
        standin.abort_streams()
        wait_until(lambda count=count: standin.get_actions().count("attach_stream") > count)
    assert finish_process(process).stdout.split() == [
        b"%d" % number for number in range(1000, 61000)
    ]
    assert get_output(lease, "cat ~/runs") == "ran"
    assert standin.get_actions().count("start") == 1
    assert "attach_stream" in standin.get_actions()


@on_each
def test_a_silent_stall_is_noticed(standin, new_run, set_timeout):
    set_timeout(6)
    process = spawn_cat(new_run().acquire_lease())
    standin.pause_streams()
    assert finish_process(process, b"after the stall") == (0, b"after the stall", b"")


@on_each
def test_input_arrives_once_despite_429_504_and_lost_replies(standin, new_run):
    process = spawn_cat(new_run().acquire_lease())
    standin.inject_failure(429, on="send_input", times=1)
    standin.inject_failure(504, on="send_input", times=1)
    standin.inject_failure(504, on="send_input", times=1, after=True)
    data = random.Random(0).randbytes(1 << 20)
    assert finish_process(process, data) == (0, data, b"")
    assert [failure.times for failure in standin.failures] == [0, 0, 0]


@on_one
def test_a_request_that_hangs_is_sent_again(standin, new_run, set_timeout):
    set_timeout(6)
    process = spawn_cat(new_run().acquire_lease())
    standin.inject_failure(None, on="send_input", times=1)
    assert finish_process(process, b"again").stdout == b"again"


@on_one
def test_an_outage_that_ends_in_time_is_ridden_out(standin, new_run):
    process = spawn_cat(new_run().acquire_lease())
    standin.inject_failure(504)
    standin.abort_streams()
    wait_until(lambda: sum(entry.status == 504 for entry in standin.log) > 3)
    standin.failures.clear()
    assert finish_process(process, b"back").stdout == b"back"


@on_each
def test_starting_rides_out_429(standin, new_run):
    for action in ("list_sandboxes", "create_sandbox", "start"):
        standin.inject_failure(429, on=action, times=1)
    assert get_output(new_run().acquire_lease(), "echo ran") == "ran"
    assert len(standin.machines) == 1


@on_service("daytona")
def test_a_lost_reply_to_the_first_command_does_not_lock_us_out(standin, new_run):
    standin.inject_failure(504, on="start", times=1, after=True)
    assert get_output(new_run().acquire_lease(), "echo ran") == "ran"


@on_service("e2b")
def test_a_lost_reply_to_create_makes_no_second_machine(standin, new_run):
    standin.inject_failure(504, on="create_sandbox", times=1, after=True)
    assert [new_run().acquire_lease().machine.id] == list(standin.machines)


@on_one
@pytest.mark.parametrize(
    ("status", "target", "message"),
    [
        (429, "create_sandbox", "is limiting this account"),
        (504, CONTROL, "failed"),
        (504, DATA, "failed"),
    ],
)
def test_a_service_that_stays_down_hands_over(
    standin, new_run, set_timeout, status, target, message
):
    set_timeout(4)
    standin.inject_failure(status, on=target)
    with pytest.raises(Unavailable, match=message):
        new_run().acquire_lease()
    assert standin.machines == {}


@on_one
def test_504s_without_end_give_one_message(standin, new_run, set_timeout):
    set_timeout(4)
    run = new_run()
    process = spawn_cat(lease := run.acquire_lease())
    standin.inject_failure(504, on=DATA)
    standin.abort_streams()
    assert "was lost: out of reach for 4 s" in get_loss_message(process)
    with pytest.raises(SandboxError, match="was lost"):
        spawn_shell(lease, "true")


@on_each
def test_a_machine_that_vanishes_gives_one_message(standin, new_run):
    process = spawn_cat(lease := new_run().acquire_lease())
    standin.destroy_machine(lease.machine.id)
    assert f"sandbox {lease.machine.id} was lost: it no longer exists" in get_loss_message(process)


@on_each
def test_a_machine_that_loses_its_processes_gives_one_message(standin, new_run):
    process = spawn_cat(lease := new_run().acquire_lease())
    standin.inject_failure(504, on=DATA)
    standin.set_state(lease.machine.id, "stopped")
    standin.set_state(lease.machine.id, "running")
    standin.failures.clear()
    assert "was lost: its processes ended" in get_loss_message(process)


@pytest.mark.parametrize("standin", ["e2b", "cubesandbox"], indirect=True)
def test_a_machine_that_is_paused_under_us_carries_on(standin, new_run, monkeypatch):
    monkeypatch.setenv("E2B_AUTO_RESUME", "no")
    monkeypatch.setenv("CUBE_AUTO_RESUME", "no")
    process = spawn_cat(lease := new_run().acquire_lease())
    standin.set_state(lease.machine.id, "paused")
    assert finish_process(process, b"resumed").stdout == b"resumed"


@on_service("e2b")
def test_a_command_that_a_pause_has_muted_gives_one_message(standin, new_run, set_timeout):
    set_timeout(4)
    standin.mutes_paused_commands = True
    process = spawn_cat(lease := new_run().acquire_lease())
    standin.set_state(lease.machine.id, "paused")
    assert "was lost: out of reach for 4 s" in get_loss_message(process)


@on_each
def test_an_expired_key_is_named_and_never_shown(standin, new_run, caplog):
    caplog.set_level(logging.DEBUG)
    run = new_run()
    run.use_machine_once()
    standin.key_is_valid = False
    with pytest.raises(Unavailable, match=r"rejected \w+_API_KEY.*set \w+_API_KEY") as refusal:
        run.acquire_lease()
    rendered = traceback.TracebackException.from_exception(refusal.value, capture_locals=True)
    frames = [frame for frame in rendered.stack if frame.filename != __file__]
    assert (
        standin.key
        not in f"{list(rendered.format_exception_only())}{[frame.locals for frame in frames]}"
    )
    assert (refusal.value.__cause__, refusal.value.__context__) == (None, None)
    assert standin.key not in caplog.text


@on_one
def test_a_key_that_expires_mid_run_is_named(standin, new_run, set_timeout, monkeypatch):
    set_timeout(4)
    for name in ("E2B_AUTO_RESUME", "CUBE_AUTO_RESUME"):
        monkeypatch.setenv(name, "false")
    process = spawn_cat(lease := new_run().acquire_lease())
    standin.key_is_valid = False
    standin.set_state(lease.machine.id, "paused")
    message = get_loss_message(process)
    assert "_API_KEY to a valid key" in message
    assert standin.key not in message


@on_one
def test_a_quiet_command_outlives_every_default_timeout(standin, new_run, set_timeout):
    """Scaled down, so that the 5 minutes of a renewal last 6 s and envd's minute 1.2 s."""
    set_timeout(6)
    standin.speed = 50
    lease = new_run().acquire_lease()
    machine = standin.machines[lease.machine.id]
    started = machine.started
    assert get_output(lease, "sleep 8; echo survived") == "survived"
    assert machine.started == started
    lease.close_channel()
    standin.speed = 1000
    standin.extend_deadline(machine)
    wait_until(lambda: machine.state != "running")


@on_service("e2b")
def test_a_run_outlives_the_plans_hour(standin, new_run):
    lease = new_run().acquire_lease()
    standin.plan_limit = 0.5
    standin.extend_deadline(standin.machines[lease.machine.id])
    assert get_output(lease, "sleep 1; echo survived") == "survived"
    assert "resume_sandbox" in standin.get_actions()
