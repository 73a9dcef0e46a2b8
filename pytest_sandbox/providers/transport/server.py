"""The server for a `Spawner`. It is sent as source, so it uses only the standard library."""

from __future__ import annotations

import contextlib
import io
import os
import signal
import subprocess
from collections.abc import Callable, Iterator

from pytest_sandbox.confined import mark_as_confined
from pytest_sandbox.providers.transport.mux import Mux
from pytest_sandbox.threads import start_thread

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class Child(subprocess.Popen):  # type: ignore[type-arg]
    """A process started at the host's request."""

    def __init__(self, argv: list[str], env: dict[str, str], cwd: str) -> None:
        pipes: Any = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        super().__init__(
            argv, env={**os.environ, **env}, cwd=cwd, bufsize=0, start_new_session=True, **pipes
        )

    def kill(self) -> None:
        with contextlib.suppress(OSError):
            os.killpg(self.pid, signal.SIGKILL)


class _FailedSpawn:
    """Substitutes for a process that could not start; exits with 126 or 127, as in a shell."""

    def __init__(self, error: Exception) -> None:
        self.stdin = open(os.devnull, "wb", buffering=0)  # noqa: SIM115
        self.stdout = io.BytesIO()
        self.stderr = io.BytesIO(f"{error}\n".encode(errors="replace"))
        self._status = 127 if isinstance(error, FileNotFoundError) else 126

    def kill(self) -> None:
        pass

    def wait(self) -> int:
        return self._status


def serve_requests(
    mux: Mux, spawn: Callable[[list[str], dict[str, str], str], Any]
) -> Iterator[dict[str, Any]]:
    """Handle a `Spawner`'s spawn and kill messages, and yield all other messages."""
    running: dict[int, Any] = {}
    mark_as_confined()

    def report_exit(process_id: int) -> None:
        try:
            mux.send_message(exit=process_id, status=running[process_id].wait())
        except Exception as error:
            mux.send_message(exit=process_id, lost=str(error))
        del running[process_id]

    for message in mux.iter_messages():
        if "spawn" in message:
            try:
                process = spawn(message["argv"], message["env"], message["cwd"])
            except (OSError, ValueError) as error:
                process = _FailedSpawn(error)
            running[process_id := message["spawn"]] = process
            mux.receive_into(3 * process_id, process.stdin)
            mux.send_from(3 * process_id + 1, process.stdout)()
            mux.send_from(3 * process_id + 2, process.stderr)()
            start_thread(report_exit, process_id)
        elif "kill" in message:
            if target := running.get(message["kill"]):
                target.kill()
        else:
            yield message
