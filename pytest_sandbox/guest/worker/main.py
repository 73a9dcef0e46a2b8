"""Starts real pytest in the agent's child."""

import faulthandler
import gc
import os
import sys
import threading
import traceback

from pytest_sandbox.guest import shutdown
from pytest_sandbox.guest.channel import Channel, WorkerEnds
from pytest_sandbox.guest.monitor import client
from pytest_sandbox.guest.output_mirror import OutputMirror
from pytest_sandbox.guest.process_title import show_in_proc
from pytest_sandbox.guest.rewrites import record_rewrites
from pytest_sandbox.guest.status import EXIT
from pytest_sandbox.protocol.to_guest import Invocation
from pytest_sandbox.protocol.to_host import Abandoned, Done


def run_worker(ends: WorkerEnds, scratch: str) -> int:
    gc.disable()  # until the first conftest: loading pytest and its plugins makes little garbage
    import pytest

    from pytest_sandbox.compat import launch, outputs
    from pytest_sandbox.guest.isolation import random_state
    from pytest_sandbox.guest.lookups.plugin import LookupReporter
    from pytest_sandbox.guest.lookups.restarts import restart_interrupted_calls
    from pytest_sandbox.guest.worker.startup import Startup

    # After a fork, Python still holds the parent thread's native id.
    threading.main_thread()._set_native_id()  # type: ignore[attr-defined]
    random_state.record_unseeded_state()  # before a plugin can set a seed
    channel = Channel(ends)
    invocation = channel.receive_message(Invocation)
    for name in invocation.hidden_env:
        del os.environ[name]
    if invocation.write_back_roots:
        record_rewrites(scratch, invocation.write_back_roots)
    launch.apply_patches(invocation.patches)
    redirected = {
        option: (os.path.join(scratch, relative), host)
        for option, (relative, host) in invocation.redirected.items()
    }
    for path, _ in redirected.values():
        os.makedirs(os.path.dirname(path), exist_ok=True)
    args = outputs.with_values(invocation.args, redirected)
    program = invocation.program or os.path.join(pytest.__path__[0], "__main__.py")
    sys.argv[:] = [program, *args]
    show_in_proc([sys.executable, *sys.argv])
    sys.path[:0] = invocation.sys_path
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(line_buffering=True)  # type: ignore[union-attr]

    mirror = OutputMirror(scratch, {*invocation.write_back_roots} - {*invocation.partial_roots})
    lookups = LookupReporter(
        channel, invocation.root, mirror, audits=invocation.audits, filter_error=ends.filter_error
    )
    if lookups.processes.is_subscribed:  # to the agent, or else to the launcher's supervisor
        restart_interrupted_calls(is_connect_only=not ends.filter_error)
    startup = Startup(channel, ends, scratch, lookups, redirected)
    if invocation.fork_plan:
        from pytest_sandbox.guest.forking.template import Template

        startup.template = Template(
            invocation.fork_plan, channel, ends, lookups, invocation.root, scratch
        )
    traceback_text = ""
    try:
        status = int(pytest.main(args, plugins=[startup, *invocation.plugins]))
    except Exception:
        status, traceback_text = 1, traceback.format_exc()
    except SystemExit as request:  # from a hook
        if not client.connection.is_own_process():  # a plugin's fork, whose parent waits for it
            raise
        status = _get_exit_status(request)
    except KeyboardInterrupt:
        status = pytest.ExitCode.INTERRUPTED
    ends.status.enter_phase(EXIT)
    if startup.files:
        faulthandler.enable(startup.files[0])  # pytest has disabled it
    is_standalone = startup.job.role == "standalone"
    abandoned = shutdown.run_exit_handlers(shutdown.TIMEOUT_SECONDS, scratch)
    if not is_standalone:
        lookups.flush()
        if abandoned:
            channel.queue_message(Abandoned(abandoned, shutdown.TIMEOUT_SECONDS))
    channel.send(Done(status, traceback_text))
    lookups.release_session()
    startup.release_config_attributes()
    if not (startup.template and startup.template.call_destructors()):
        shutdown.prepare_finalization()
    return 0  # the host reports any other exit status as a crash


def _get_exit_status(request: SystemExit) -> int:
    """Return the status with which Python would exit, and print the message that it would."""
    if request.code is None or isinstance(request.code, int):
        return (request.code or 0) % 256
    print(request.code, file=sys.stderr)
    return 1
