"""Runs without a sandbox, for tests in a whole run that opt out with provider="host"."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import cast

from pytest_sandbox.errors import Unavailable
from pytest_sandbox.paths import clean_temp_directories
from pytest_sandbox.providers.protocol import Process, Provider, Request, Sandbox
from pytest_sandbox.routing.traits import UNCONFINED

MECHANISM = "unconfined"


class UnconfinedSandbox(Sandbox):
    """A `Sandbox` that is the host itself."""

    def __init__(self, request: Request) -> None:
        self.mechanism = MECHANISM
        self.root = request.project.root
        self.python = sys.executable
        self._env = {**os.environ, **request.env}
        del self._env["PYTEST_SANDBOX"]
        self._processes: list[subprocess.Popen[bytes]] = []

    def spawn(self, argv: Sequence[str], *, env: Mapping[str, str], cwd: str) -> Process:
        pipe = subprocess.PIPE
        process = subprocess.Popen(
            argv,
            env={**self._env, **env},
            cwd=cwd,
            bufsize=0,
            stdin=pipe,
            stdout=pipe,
            stderr=pipe,
            start_new_session=True,
        )
        self._processes.append(process)
        return cast(Process, process)

    def stop(self) -> None:
        while self._processes:
            with self._processes.pop() as process:
                # EOF on stdin makes the agent terminate its worker and exit.
                cast(Process, process).stdin.close()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(2)
                process.kill()


class HostProvider(Provider):
    """The provider named `host`."""

    traits = UNCONFINED

    def check(self, request: Request) -> str:
        if sys.platform == "win32":
            raise Unavailable("a worker needs Linux or macOS", "use --no-sandbox, or WSL 2")
        return MECHANISM

    def start(self, request: Request) -> Sandbox:
        self.check(request)
        clean_temp_directories()
        return UnconfinedSandbox(request)


PROVIDER = HostProvider()
