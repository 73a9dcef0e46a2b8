"""Limits a sandbox's processes and threads, so that a fork bomb leaves the machine working."""

import os
import resource
import sys

#: As in a container of the Docker provider.
MAX_PROCESSES = 4096
#: After pids wrap around, the kernel no longer allocates those below this value.
_RESERVED_IDS = 300
_MAX_ID = 1 << 22
#: How many sandboxes share the cap. A sandbox's processes count towards its parent's cap too.
sandbox_count = 1


def is_possible(*, has_pid_namespace: bool) -> bool:
    """Return True if a cap can apply. Root ignores RLIMIT_NPROC and needs its own pid range."""
    return os.geteuid() != 0 or (has_pid_namespace and _is_linux_at_least(6, 14))


def limit_user(*, has_pid_namespace: bool) -> None:
    """Set RLIMIT_NPROC, adding existing threads unless the namespace is counted separately."""
    if sys.platform != "linux":  # macOS has a limit for each user
        return
    maximum = MAX_PROCESSES * sandbox_count
    if not (has_pid_namespace and _is_linux_at_least(5, 14)):
        with open("/proc/loadavg", "rb") as file:
            maximum += int(file.read().split()[3].partition(b"/")[2])
    soft, hard = (
        maximum if limit < 0 else min(limit, maximum)
        for limit in resource.getrlimit(resource.RLIMIT_NPROC)
    )
    resource.setrlimit(resource.RLIMIT_NPROC, (soft, hard))


def limit_ids(proc: str) -> None:
    """Set pid_max if this is PID 1 of a namespace. Before Linux 6.14 the setting is global."""
    if os.getpid() == 1 and _is_linux_at_least(6, 14):
        with open(f"{proc}/sys/kernel/pid_max", "wb") as limit:
            limit.write(b"%d" % min(MAX_PROCESSES * sandbox_count + _RESERVED_IDS, _MAX_ID))


def _is_linux_at_least(*version: int) -> bool:
    numbers = os.uname().release.replace("-", ".").split(".")[:2]
    return (
        sys.platform == "linux"
        and tuple(int(number) for number in numbers if number.isdigit()) >= version
    )
