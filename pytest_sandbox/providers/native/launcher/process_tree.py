"""Finds and kills a sandbox's processes when there is no pid namespace."""

import os
from contextlib import suppress

from pytest_sandbox.kernel.process_tree import list_descendants, read_parent_pid
from pytest_sandbox.providers.native.launcher.spec import KILL


def list_descendant_pids() -> list[int]:
    return list_descendants(os.getpid())


def kill_descendants() -> None:
    """Kill descendants until no child is left. On Linux, orphans are reparented to us."""
    with suppress(ChildProcessError):
        while True:
            for pid in list_descendant_pids():
                with suppress(OSError):
                    os.kill(pid, KILL)
            os.waitpid(-1, os.WNOHANG)


def is_descendant(pid: int) -> bool:
    while pid > 1:
        if (pid := read_parent_pid(pid)) == os.getpid():
            return True
    return False


def resolve_for_process(pid: int, path: bytes) -> bytes:
    """Rewrite a /proc/self or /dev/fd `path` so that it refers to process `pid`."""
    for prefix, subdirectory in ((b"/proc/self/", b""), (b"/dev/fd/", b"fd/")):
        if path.startswith(prefix):
            return b"/proc/%d/%b%b" % (pid, subdirectory, path.removeprefix(prefix))
    return path
