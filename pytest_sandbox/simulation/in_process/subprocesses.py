"""Keeps a test's subprocesses from reaching the real machine's metadata service.

`connect_filter` is used where supported. Elsewhere a proxy variable is a best-effort fallback. The
proxy also serves simulated host names, which a child's resolver does not know.
"""

import os
import re
import socket
import subprocess
import sys
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import urlsplit

from pytest_sandbox.errors import SandboxError
from pytest_sandbox.network.addresses import try_parse_address
from pytest_sandbox.simulation.in_process.patches import Patches
from pytest_sandbox.simulation.in_process.sockets import Sockets
from pytest_sandbox.simulation.metadata.server import Responder, Server

if sys.platform == "linux":
    from pytest_sandbox.simulation.in_process.connect_filter import ConnectFilter

ADVICE = "To simulate the provider for other programs too, use @pytest.mark.sandbox(simulate=...)."
_GOOGLE = "metadata.google.internal"
#: Matches the host of a URL, with or without a scheme.
_HOST = re.compile(r"://\[([\w:.]+)\]|://([\w.-]+)|(?<![^\s'\"])([\w-]+\.[\w.-]+)(?::\d+)?/")
#: How many of Popen's arguments come between `args` and `env`.
_BEFORE_ENV = 9


class Subprocesses:
    """The patches on the functions that start a process."""

    def __init__(
        self, sockets: Sockets, server: Server, responder: Callable[[str, int], Responder]
    ) -> None:
        self._sockets = sockets
        self._server = server
        self._responder = responder
        self._proxy: str | None = None
        self._is_filtered: Callable[[], bool] = lambda: False
        #: Called when the first process starts.
        self.on_first_spawn: Callable[[], None] | None = None

    def install_patches(self, patches: Patches) -> None:
        if sys.platform == "linux":
            connect_filter = ConnectFilter(self._sockets, patches)
            self._is_filtered = connect_filter.is_supported
            patches.wrap_function(subprocess, "_fork_exec", connect_filter.spawn)
            patches.wrap_function(
                sys.modules["_posixsubprocess"], "fork_exec", connect_filter.spawn
            )
            for name in ("posix_spawn", "posix_spawnp", "system"):
                patches.wrap_function(os, name, connect_filter.spawn)
        patches.wrap_function(subprocess.Popen, "__init__", self._init_popen)
        patches.wrap_function(os, "system", self._run_system)

    def build_environment(self, command: Any, env: Any) -> Any:
        """Return `env` plus the variables that `command` needs under simulation."""
        __tracebackhide__ = True
        added = self._prepare_command(command)
        return {**added, **(os.environ if env is None else env)} if added else env

    def _init_popen(self, real: Any, process: Any, args: Any, *more: Any, **options: Any) -> None:
        __tracebackhide__ = True
        if len(more) <= _BEFORE_ENV:
            options["env"] = self.build_environment(args, options.get("env"))
        real(process, args, *more, **options)

    def _run_system(self, real: Any, command: Any) -> Any:
        __tracebackhide__ = True
        added = self._prepare_command(command)
        if added and os.name == "posix":
            exports = " ".join(f"{name}={value}" for name, value in added.items())
            command = f"export {exports}\n{os.fsdecode(command)}"
        return real(command)

    def _prepare_command(self, command: Any) -> dict[str, str]:
        """Return the variables to add for `command`.

        Raise SandboxError if it cannot be contained.
        """
        __tracebackhide__ = True
        if notify := self.on_first_spawn:
            self.on_first_spawn = None
            notify()
        words = command if isinstance(command, list | tuple) else [command]
        text = " ".join(os.fsdecode(word) for word in words if isinstance(word, str | bytes))
        hosts = ("".join(groups).lower().rstrip(".") for groups in _HOST.findall(text))
        targets = [host for host in hosts if host == _GOOGLE or self._sockets.is_metadata(host)]
        if not self._is_filtered():
            if targets:
                raise SandboxError(
                    f"this command names {targets[0]}, and here fake_provider cannot be sure to "
                    f"keep another process from the real metadata service. {ADVICE}"
                )
            return self._get_proxy_variables()
        added = {} if all(map(try_parse_address, targets)) else self._get_proxy_variables()
        if google := self._sockets.get_service(_GOOGLE, 80):
            added["GCE_METADATA_HOST"] = google.hosts[0]
        return added

    def _get_proxy_variables(self) -> dict[str, str]:
        if self._proxy is None:
            try:
                listener = socket.create_server(("127.0.0.1", 0))
            except OSError:  # in a sandbox with no network, which a child then lacks too
                return {}
            self._proxy = f"http://127.0.0.1:{listener.getsockname()[1]}"
            listener.settimeout(0.05)  # outside Linux, shutdown does not interrupt `accept`
            self._server.serve_listener(listener, self._handle_proxy_request)
        return {"http_proxy": self._proxy, "no_proxy": "localhost,127.0.0.1,::1"}

    def _handle_proxy_request(
        self, method: str, target: str, headers: Mapping[str, str], body: bytes
    ) -> Any:
        try:
            url = urlsplit(target)
            host, port = url.hostname or "", url.port or 80
        except ValueError as error:
            raise ConnectionAbortedError from error
        path = url._replace(scheme="", netloc="").geturl() or "/"
        return self._responder(host, port)(method, path, headers, body)
