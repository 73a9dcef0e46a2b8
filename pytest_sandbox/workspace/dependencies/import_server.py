"""Uploads the deferred packages that a sandbox requests. See `deferred`."""

import contextlib
import io
import json
from collections.abc import Callable
from typing import Any

from pytest_sandbox.errors import SandboxError
from pytest_sandbox.protocol.bundle import bundle_module
from pytest_sandbox.protocol.codec import write_all
from pytest_sandbox.threads import start_thread
from pytest_sandbox.workspace.upload.remote import Remote, Spawn, build_bootstrap_command

_MAX_REQUEST_BYTES = 1 << 20


class ImportServer:
    """Serves the requests of one `import_listener` in a thread, until `close` or its exit."""

    def __init__(
        self, spawn: Spawn, python: str, venv: str, progress: Callable[[str], None]
    ) -> None:
        self._spawn, self._python, self._progress = spawn, python, progress
        source = bundle_module("workspace.dependencies.import_listener")
        self._listener = spawn([*build_bootstrap_command(python, source), venv], env={}, cwd="/")
        write_all(self._listener.stdin, source)
        start_thread(self._serve_requests)

    def close(self) -> None:
        self._listener.stdin.close()

    def _serve_requests(self) -> None:
        listener = self._listener
        with (
            contextlib.suppress(OSError, ValueError, TypeError),  # closed, or a malformed request
            io.BufferedReader(listener.stdout) as requests,  # type: ignore[type-var]
            listener.stderr,
        ):
            while line := requests.readline(_MAX_REQUEST_BYTES):
                module, probe = json.loads(line)
                reply = [module, self._upload_module(module, probe)]
                write_all(listener.stdin, json.dumps(reply).encode() + b"\n")

    def _upload_module(self, module: str, probe: Any) -> bool:
        from pytest_sandbox.workspace.dependencies.deferred import list_module_entries

        try:
            entries = list_module_entries(module, probe)
            with Remote(self._spawn, self._python, self._progress, compress=True) as remote:
                remote.copy_entries(entries)
        except (SandboxError, OSError, LookupError) as error:
            self._progress(f"the package {module!r:.80} cannot be uploaded: {error}")
            return False
        return True
