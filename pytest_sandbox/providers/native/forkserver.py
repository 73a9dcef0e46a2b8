"""The client of the fork server, a Python process that preloads slow imports.

The server is a new interpreter with only allow-listed variables and no settings. It is not a fork
of the host, whose memory holds withheld data. A launcher forked from it confines itself as usual,
then runs the server's command in a fork that already has the modules loaded.
"""

from __future__ import annotations

import _signal as signal  # type: ignore[import-not-found]  # `signal` imports enum
import _socket
import atexit
import os
import site
import sys

from pytest_sandbox.providers.native.launcher import spec
from pytest_sandbox.workspace.environment import ALLOWED

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence

_OFF_SWITCH = "PYTEST_SANDBOX_EARLY_START"
#: (client socket, server's uid). The server exits when this process does.
_servers: list[tuple[_socket.socket, int]] = []


def start(arguments: list[str], env: Mapping[str, str], cwd: str, modules: Sequence[str]) -> None:
    """Start a server for `python ARGUMENTS` (ending in -c CODE) with `env`, if none runs."""
    is_off = os.environ.get(_OFF_SWITCH, "").strip().lower() in ("0", "off", "false", "no")
    if _servers or is_off or sys.platform != "linux":
        return
    host = {
        name: value for name, value in os.environ.items() if name in (*ALLOWED, "LD_LIBRARY_PATH")
    }
    variables = spec.filter_startup_variables({**host, **env}) | {
        "PYTHONUSERBASE": site.getuserbase()
    }
    command = spec.build_command("forkserver", (arguments, cwd, tuple(modules)))
    try:
        channel = spawn(command, variables)[1]
    except OSError:  # each sandbox then starts its own interpreter
        return
    _servers.append((channel, os.geteuid()))
    atexit.register(channel.close)


def fork_launcher(mechanism: str) -> _socket.socket | None:
    """Return the channel to a newly forked launcher, or None if there is no server."""
    for server, user in _servers:
        local, remote = _socket.socketpair()
        try:
            if user == os.geteuid():
                spec.send_descriptors(server, [remote.fileno()])
                local.sendall(spec.encode_message(mechanism))
                return local
        except OSError:  # the server was killed
            pass
        finally:
            remote.close()
        local.close()
    return None


def spawn(argv: list[str], env: Mapping[str, str]) -> tuple[int, _socket.socket]:
    """Start `argv` with its standard streams on one socket; return (pid, peer socket)."""
    local, remote = _socket.socketpair()
    try:
        streams = [(os.POSIX_SPAWN_DUP2, remote.fileno(), number) for number in range(3)]
        defaults = (signal.SIGCHLD, signal.SIGINT, signal.SIGQUIT, signal.SIGHUP)
        # Bypass os.posix_spawn, which debuggers and gevent patch to hook into the child.
        pid = sys.modules["posix"].posix_spawn(
            argv[0], argv, env, file_actions=streams, setsigmask=(), setsigdef=defaults
        )
    except OSError:
        local.close()
        raise
    finally:
        remote.close()
    return pid, local
