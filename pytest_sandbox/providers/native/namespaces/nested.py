"""Builds a sandbox around the namespaces that a process in another sandbox has created.

That process is untrusted, and has every capability in its new user namespace. So the mounts are
made and served from the user namespace of the parent sandbox, where it has none.
"""

import contextlib
import os
import select
import signal

from pytest_sandbox.kernel import forks, linux
from pytest_sandbox.providers.native.launcher import spawner
from pytest_sandbox.providers.native.launcher.spec import Spec
from pytest_sandbox.providers.native.namespaces import direct


def prepare_process() -> None:
    """There is nothing to create before the spec names the parent sandbox."""


def run(spec: Spec, parent_death_fds: list[int]) -> None:
    assert spec.parent
    launcher_pid, init_pid = spec.parent
    names = {"user": linux.NEW_USER, "pid_for_children": linux.NEW_PID}
    descriptors = [os.open(f"/proc/{launcher_pid}/ns/{name}", os.O_RDONLY) for name in names]
    for descriptor, flag in zip(descriptors, names.values(), strict=True):
        linux.call_libc("setns", descriptor, flag, operation="joining the parent sandbox")
        os.close(descriptor)
    forks.wait_for_exit(spawner.fork_and_run(_join_init, spec, init_pid, parent_death_fds))


def _join_init(spec: Spec, init_pid: int, parent_death_fds: list[int]) -> None:
    """Runs in the parent sandbox's pid namespace, where `init_pid` is valid."""
    init = linux.open_pidfd(init_pid)
    flags = linux.NEW_PID | linux.NEW_NET | linux.NEW_IPC | linux.NEW_UTS | linux.NEW_CGROUP
    linux.call_libc("setns", init, flags, operation="joining the fork's namespaces")
    server = spawner.fork_and_run(direct.serve_sandbox, spec, linux.NEW_MOUNT, parent_death_fds)
    forks.wait_for_exit(server)
    with contextlib.suppress(ProcessLookupError):
        os.kill(init_pid, signal.SIGKILL)  # and with it every process of the namespace
    select.select([init], [], [])
