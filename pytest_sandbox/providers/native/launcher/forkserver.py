"""The fork server: a launcher that preloads modules and forks launchers on request."""

import _signal as signal  # type: ignore[import-not-found]  # `signal` imports enum
import _socket
import ctypes
import gc
import marshal
import os
import select
import sys
from collections.abc import Callable
from contextlib import suppress

from pytest_sandbox.kernel import forks, linux
from pytest_sandbox.providers.native.launcher import spawner, spec

_ENTRY = "from pytest_sandbox.providers.native.launcher.main import serve_forks; serve_forks()"


def exec_server(arguments: list[str], cwd: str, modules: tuple[str, ...]) -> None:
    """Replace this process with a Python that has the command's flags and site packages."""
    os.chdir(cwd)
    forks.close_other_descriptors()
    python = os.path.abspath(sys.executable)
    code = f"import sys; sys.path[:] = filter(None, sys.path); {_ENTRY}"
    payload = marshal.dumps(([python, *arguments], modules, dict(os.environ))).hex()
    argv = [python, *arguments[:-1], code, payload]
    with suppress(OSError):
        os.execv(f"/proc/self/fd/{_open_read_only_root()}{os.path.realpath(python)}", argv)
    os.execv(python, argv)


def _open_read_only_root() -> int:
    """Return a descriptor of a read-only clone of `/`, from which to execute the server.

    A fork inherits /proc/self/exe, through which a test could otherwise change the interpreter's
    mode or owner.
    """
    local, remote = _socket.socketpair()
    if not (pid := os.fork()):
        with suppress(OSError):
            linux.call_libc("unshare", linux.NEW_USER | linux.NEW_MOUNT)
            spec.send_descriptors(remote, [linux.clone_read_only("/")])
        os._exit(0)
    remote.close()
    forks.wait_for_exit(pid)
    for root in spec.receive_descriptors(local)[1]:
        os.set_inheritable(root, True)  # the mount stays attached while this is open
        return root
    raise OSError("namespaces are refused")


def is_interpreter_read_only() -> bool:
    return bool(os.statvfs("/proc/self/exe").f_flag & os.ST_RDONLY)


def serve_requests(launch: Callable[[str, spawner.Preloaded | None], None]) -> None:
    """Import the modules, then fork a launcher for each channel that the host sends."""
    argv, modules, variables = marshal.loads(bytes.fromhex(sys.argv.pop()))
    parent_death_fds = spawner.watch_parent()
    # Custom start-up code may have read host data, and expects to run in each sandbox.
    has_custom_start = os.environ != variables or any(
        map(_is_custom, ("sitecustomize", "usercustomize"))
    )
    gc.disable()  # importing creates little garbage
    for name in modules:
        __import__(name)
    gc.freeze()  # otherwise garbage collection in each fork would copy every page
    gc.enable()
    sys.stdout.flush()
    can_reuse = not has_custom_start and len(os.listdir("/proc/self/task")) == 1
    is_read_only = is_interpreter_read_only()
    preloaded = spawner.Preloaded(argv, variables, _run_code) if can_reuse else None

    def run_launcher(channel: int) -> None:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        forks.set_standard_streams([channel] * 3)
        mechanism = spec.receive_message(spec.CHANNEL)
        # Landlock protects the interpreter file. The other mechanisms start a second launcher
        # anyway.
        is_safe = mechanism == "landlock" or (
            mechanism in ("namespaces", "nested") and is_read_only
        )
        launch(mechanism, preloaded if is_safe else None)

    host = _socket.socket(fileno=os.dup(spec.CHANNEL))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while select.select([host.fileno(), *parent_death_fds], [], [])[0] == [host.fileno()]:
        if not (channels := spec.receive_descriptors(host)[1]):
            break
        spawner.fork_and_run(run_launcher, channels[0])
        os.close(channels[0])


def _is_custom(module: str) -> bool:
    """Return True if `module` was imported and is not shipped with Python, as Debian's is."""
    file = getattr(sys.modules.get(module), "__file__", None)
    return bool(file) and os.path.dirname(file or "") != os.path.dirname(os.__file__)


def _run_code(code: str, env: dict[str, str]) -> None:
    """In a confined fork, do what executing `python -c CODE` would."""
    forks.close_other_descriptors()
    linux.call_libc("prctl", linux.SET_DUMPABLE, 1, 0, 0, 0)
    forks.set_write_error_signals(is_ignored=True)
    os.environ.clear()
    os.environ.update(env)
    sys.path_importer_cache.clear()
    gc.freeze()  # the launcher's objects, which the command has no reason to collect or finalize
    status = 0
    try:
        exec(code, vars(sys.modules["__main__"]))
    except SystemExit as exit:
        status = int(exit.code or 0)
    except BaseException as error:
        sys.excepthook(type(error), error, error.__traceback__)
        status = 1
    ctypes.pythonapi.Py_Exit(status)  # shuts Python down without returning into the launcher
