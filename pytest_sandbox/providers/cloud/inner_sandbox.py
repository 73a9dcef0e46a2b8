"""Runs in the machine, and confines the tests there with the native provider.

The inner sandbox makes the image and dependencies read-only, and removes every file and process
when it stops. This is what allows the next run to reuse the machine.
"""

import functools
import os
from collections.abc import Iterator
from typing import Any

from pytest_sandbox.errors import SandboxError, Unavailable
from pytest_sandbox.paths import is_within
from pytest_sandbox.protocol.codec import write_all
from pytest_sandbox.providers.native import PROVIDER
from pytest_sandbox.providers.protocol import Request, Sandbox
from pytest_sandbox.providers.transport.mux import Mux, open_raw_stdout
from pytest_sandbox.providers.transport.server import serve_requests
from pytest_sandbox.routing.policy import Policy
from pytest_sandbox.workspace.environment import MACHINE_VARIABLES
from pytest_sandbox.workspace.project import Project

# The native provider handles these. Every other top-level directory is readable by tests.
_NOT_GRANTED = "bin dev etc home lib lib32 lib64 libx32 proc root run sbin sys tmp usr var"
_MARKERS = ("/run/e2b",)
_SHELL_VARIABLES = {"LOGNAME", "OLDPWD", "SHLVL", "USER", "_"}
_SECRET_WORDS = {"KEY", "PASSWORD", "SECRET", "TOKEN"}


def main() -> None:
    mux = Mux(functools.partial(os.read, 0), functools.partial(write_all, open_raw_stdout()))
    sandbox: Sandbox

    def spawn(argv: list[str], env: dict[str, str], cwd: str) -> Any:
        return sandbox.spawn(argv, env=env, cwd=cwd)

    def report_refusal(host: str, port: int) -> None:
        mux.send_message(refused=host, port=port)

    messages = serve_requests(mux, spawn)
    try:
        sandbox = PROVIDER.start(_build_request(next(messages))._replace(refused=report_refusal))
    except SandboxError as error:
        return mux.send_message(
            refusal=error.reason if isinstance(error, Unavailable) else str(error)
        )
    try:
        fields = ("mechanism", "root", "changes", "original", "private", "mirror")
        mux.send_message(**{name: getattr(sandbox, name) for name in fields})
        next(messages, None)
    finally:
        sandbox.stop()


def _build_request(message: dict[str, Any]) -> Request:
    root = message["root"]
    read = [*_iter_image_paths(), *message["read"]]
    policy = Policy(
        network=message["network"],
        hosts=tuple(message["hosts"]),
        gpu=message["gpu"],
        memory=message["memory"],
        read=tuple(path for path in read if os.path.exists(path) and not is_within(root, path)),
    )
    project = Project(root, root, is_screened=True)
    return Request(project, policy, _get_image_variables() | message["env"])


def _iter_image_paths() -> Iterator[str]:
    yield from (f"/{name}" for name in set(os.listdir("/")) - set(_NOT_GRANTED.split()))
    yield from _MARKERS
    home = os.path.expanduser("~")
    for directory in os.get_exec_path():  # of the home directory, only tools such as ~/.cargo
        if directory != home and is_within(directory, home):
            yield os.path.join(home, os.path.relpath(directory, home).split("/")[0])


def _get_image_variables() -> dict[str, str]:
    return {
        name: value
        for name, value in os.environ.items()
        if name not in MACHINE_VARIABLES | _SHELL_VARIABLES
        and _SECRET_WORDS.isdisjoint(name.split("_"))
    }
