"""The temp directory that parallel local sandboxes share, as xdist's workers do."""

import os
import threading
from contextlib import suppress

from pytest_sandbox.filesystem.scratch import ScratchDirectory
from pytest_sandbox.routing.policy import Policy


class SharedTemp:
    """Holds one subdirectory for each policy, so that data cannot pass between policies."""

    def __init__(self, project_root: str) -> None:
        self._project_root = project_root
        self._scratch: ScratchDirectory | None = None
        self._lock = threading.Lock()
        #: True if other processes of the run start sandboxes too.
        self.spans_processes = False

    def join_processes(self, link_path: str) -> None:
        """Use the same directory as every process that passes the same `link_path`."""
        self.spans_processes = True
        own = self._ensure_scratch()
        with suppress(OSError):  # then this process keeps its own
            try:
                os.symlink(own.path, link_path)
            except FileExistsError:
                (first := ScratchDirectory(os.readlink(link_path))).join()
                self._scratch = first
                own.remove()

    def ensure_directory(self, policy: Policy) -> str:
        """Return the directory for sandboxes with `policy`. Thread-safe."""
        import hashlib

        # Short, to leave room for the path of a Unix socket.
        name = hashlib.sha256(ascii(policy).encode()).hexdigest()[:12]
        os.makedirs(path := os.path.join(self._ensure_scratch().path, name), 0o700, exist_ok=True)
        return path

    def close(self) -> None:
        if self._scratch:
            self._scratch.leave()

    def _ensure_scratch(self) -> ScratchDirectory:
        from pytest_sandbox.providers.native.machine import choose_scratch_path

        with self._lock:
            if not self._scratch:
                scratch = ScratchDirectory(choose_scratch_path(self._project_root))
                scratch.create(self._project_root)
                self._scratch = scratch
            return self._scratch
