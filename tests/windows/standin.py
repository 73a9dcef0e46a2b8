"""A mock server for Windows: this system's Python, without what only POSIX has.

Paths and sockets stay this system's. Run as `standin.py MODULE ARGUMENTS`, like `python -m`.
"""

import asyncio
import importlib
import io
import os
import runpy
import signal
import socket
import sys
import types

# These choose their implementation as they are imported, and must choose the real system's.
LOADED_FIRST = "ctypes getpass httpx pytest pyfakefs.fake_os shutil subprocess urllib.request uuid"
MODULES = "fcntl grp pty pwd resource termios tty"
NAMES = {
    os: "fork geteuid getgid getuid killpg setsid uname O_CLOEXEC O_NOFOLLOW O_NONBLOCK",
    signal: "SIGALRM SIGCHLD SIGHUP SIGKILL SIGPIPE SIGQUIT SIGWINCH",
    socket: "SCM_RIGHTS",
}


class IocpProactor:
    """Has the signatures of asyncio's class, but only returns the destination address."""

    def connect(self, conn, address):
        return address

    def sendto(self, conn, buf, flags=0, addr=None):
        return addr


def simulate_windows():
    for name in LOADED_FIRST.split():
        importlib.import_module(name)
    sys.modules.update(dict.fromkeys(MODULES.split()))
    for module, names in NAMES.items():
        for name in names.split():
            delattr(module, name)
    asyncio.windows_events = types.SimpleNamespace(IocpProactor=IocpProactor)
    sys.modules["asyncio.windows_events"] = asyncio.windows_events
    io._WindowsConsoleIO = type("NoConsole", (), {})  # pytest's capture looks for it
    os.environ.setdefault("USERNAME", "someone")
    sys.platform = "win32"


if __name__ == "__main__":
    simulate_windows()
    del sys.argv[0], sys.path[0]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
