"""The only command run through the service: holds the lease and spawns all others.

It is sent as source and runs on the image's Python, so it uses only the standard library.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import signal
import sys
import time

from pytest_sandbox.protocol.codec import write_all
from pytest_sandbox.providers.cloud.reliable_stream import LineBuffer, ReliableStream
from pytest_sandbox.providers.transport.mux import Mux, open_raw_stdout
from pytest_sandbox.providers.transport.server import Child, serve_requests
from pytest_sandbox.threads import start_thread

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import IO, Any

_DIRECTORY = "pytest-sandbox"
_PAUSING = "parking"
_GRACE_SECONDS = 60


def main() -> None:
    options = json.loads(sys.argv[1])
    link = ReliableStream(options["heartbeat"])
    mux = Mux(link.read, link.write)
    children: list[Child] = []

    def spawn_child(argv: list[str], env: dict[str, str], cwd: str) -> Any:
        child = Child(argv, env, cwd)
        children[:] = [*(other for other in children if other.returncode is None), child]
        return child

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    writer = start_thread(_write_output, link)
    start_thread(_read_input, link)
    start_thread(_watch_lease, link, options["lease"])
    try:
        directory = os.path.join(os.path.expanduser("~"), _DIRECTORY)
        try:
            lease = _claim_lease(directory, options)
        except OSError as error:
            lease = None
            mux.send_message(broken=str(error))
        else:
            path = os.environ.get("PATH", os.defpath)
            mux.send_message(
                free=bool(lease), directory=directory, python=sys.executable, path=path
            )
        if lease and options["holder"]:
            for _ in serve_requests(mux, spawn_child):  # it yields only the shutdown request
                _write_holder(lease, _PAUSING)
                break
    finally:
        for child in children:
            child.kill()
        link.close()
        writer.join(1)
    os._exit(0)  # `_read_input` is blocked in a read


def _claim_lease(directory: str, options: dict[str, Any]) -> IO[str] | None:
    """Return the locked lease file, or None if another run holds the machine.

    In `options`, `holder` is None for a read-only probe, `predecessor` names a run that is known to
    be dead, and `idle` is true if the machine was paused or was created by this run.
    """
    os.makedirs(directory, exist_ok=True)
    lease = open(os.open(f"{directory}/lease", os.O_RDWR | os.O_CREAT, 0o600), "r+")  # noqa: SIM115
    holder, _, pid = lease.read().partition(" ")
    is_inherited = holder == options["predecessor"]
    try:
        fcntl.flock(lease, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        if not is_inherited:
            return None
        if options["holder"]:
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(pid), signal.SIGTERM)
            fcntl.flock(lease, fcntl.LOCK_EX)
    lease.seek(0)
    holder = lease.read().partition(" ")[0]
    # The machine's creator has not connected yet, or its last run is about to pause it.
    is_recent = time.time() - os.fstat(lease.fileno()).st_mtime < _GRACE_SECONDS
    if holder in ("", _PAUSING) and is_recent and not options["idle"]:
        lease.close()
        return None
    if options["holder"]:
        _write_holder(lease, options["holder"])
    return lease


def _write_holder(lease: IO[str], holder: str) -> None:
    # Use a fixed length, so that the write succeeds even on a full disk.
    os.pwrite(lease.fileno(), f"{holder} {os.getpid()}".ljust(64).encode(), 0)


def _write_output(link: ReliableStream) -> None:
    with contextlib.suppress(OSError):
        for text in iter(link.wait_for_lines, ""):
            write_all(open_raw_stdout(), text.encode())


def _read_input(link: ReliableStream) -> None:
    lines = LineBuffer()
    while True:
        if not (chunk := os.read(0, 1 << 18)):
            # a named pipe between writers; `_watch_lease` handles the timeout
            time.sleep(0.05)
        for line in lines.feed_text(chunk.decode("latin-1")):
            link.process_line(line)


def _watch_lease(link: ReliableStream, seconds: float) -> None:
    """Close `link` once the host has sent nothing for `seconds`."""
    while (remaining := link.last_received + seconds - time.monotonic()) > 0:
        time.sleep(remaining)
    link.close()
