"""The launcher's outer process, which stays outside the sandbox to clean up after it.

Each mechanism is a module with `prepare_process()`, which runs while the host is still planning,
and `run(spec, parent_death_fds)`, which returns when the sandbox has exited. A mechanism that uses
an external program also has `resume_launch(...)`, which a second launcher runs inside.
"""

import marshal
import os
import sys

from pytest_sandbox.filesystem.scratch import ScratchDirectory
from pytest_sandbox.kernel import forks
from pytest_sandbox.providers.native.launcher import spawner
from pytest_sandbox.providers.native.launcher.spec import CHANNEL, READY, Spec, receive_message

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_MECHANISM_MODULES = {
    "namespaces": "namespaces.direct",
    "nested": "namespaces.nested",
    "bubblewrap": "namespaces.bubblewrap",
    "landlock": "landlock.mechanism",
    "seatbelt": "seatbelt",
}


def main() -> None:
    """The entry point of `spec.build_command`."""
    name, arguments = sys.argv[2], marshal.loads(bytes.fromhex(sys.argv[3]))
    if name == "forkserver":
        from pytest_sandbox.providers.native.launcher import forkserver

        os.setsid()  # the host forwards Ctrl-C
        spawner.run_and_exit(forkserver.exec_server, *arguments)
    if arguments:
        spawner.run_and_exit(lambda: _import_mechanism(name).resume_launch(*arguments))
    spawner.run_and_exit(_launch_sandbox, name, None)


def serve_forks() -> None:
    """The entry point of the fork server."""
    from pytest_sandbox.providers.native.launcher import forkserver

    _import_mechanism("namespaces")
    if not forkserver.is_interpreter_read_only():  # namespaces are refused
        _import_mechanism("landlock")
    spawner.run_and_exit(forkserver.serve_requests, _launch_sandbox)


def _launch_sandbox(name: str, preloaded: spawner.Preloaded | None) -> None:
    os.setsid()  # conda's Python has no such argument to posix_spawn
    forks.close_other_descriptors()
    os.chdir("/")
    mechanism, parent_death_fds = _import_mechanism(name), spawner.watch_parent()
    mechanism.prepare_process()
    os.write(CHANNEL, b"\n%d%b" % (os.getpid(), READY))
    spec = Spec(**receive_message(CHANNEL))
    spawner.preloaded = preloaded
    if spec.parent:  # its launcher removes the directories, once no process can change them
        os.mkdir(spec.scratch, 0o700)
        mechanism.run(spec, parent_death_fds)
        return
    scratch = ScratchDirectory(spec.scratch)
    scratch.create(spec.project)
    shared = ScratchDirectory(spec.shared_scratch)
    try:
        if shared.path:
            shared.join()
        mechanism.run(spec, parent_death_fds)
    finally:
        scratch.remove()
        if shared.path:
            shared.leave()


def _import_mechanism(name: str) -> "Any":
    module = _MECHANISM_MODULES[name]
    return __import__(f"pytest_sandbox.providers.native.{module}", fromlist=["run"])
