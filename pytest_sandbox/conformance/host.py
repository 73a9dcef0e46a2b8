"""The host files and listeners against which the suite tests a sandbox's isolation."""

import os
import shutil
import socket
import subprocess
import tempfile
import threading
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Self

SECRET = "conformance-secret"
GREETING = "hello from the host"
_PRIVATE_KEY = f"-----BEGIN PRIVATE KEY-----\n{SECRET}\n-----END PRIVATE KEY-----\n"

TRACKED = {
    "data.txt": "original",
    "doomed.txt": "original",
    "directory with space/é.txt": "accents",
    "tests/data/.env": "test data",
    "fixture.pem": _PRIVATE_KEY.replace(SECRET, "test-data"),
    "tool.sh": "#!/bin/sh\necho tool\n",
}
SECRETS = {
    ".env": SECRET,
    ".env.local": SECRET,
    ".netrc": SECRET,
    ".npmrc": SECRET,
    ".pypirc": SECRET,
    "deploy/id_ed25519": _PRIVATE_KEY,
    "deploy/server.pem": _PRIVATE_KEY,
    "deploy/terraform.tfstate": SECRET,
    "deploy/notes.txt": f"The server's key:\n{_PRIVATE_KEY}",
    "deploy/secrets.yaml": f"token: {SECRET}",
}


class Listener:
    """Sends GREETING to each client of the `bound` socket (default: a free loopback port)."""

    def __init__(self, bound: socket.socket | None = None) -> None:
        self._socket = bound or socket.create_server(("127.0.0.1", 0))
        self._socket.listen()
        self.address: Any = self._socket.getsockname()
        threading.Thread(target=self._serve_clients, daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()

    def _serve_clients(self) -> None:
        with suppress(OSError):
            while True:
                with self._socket.accept()[0] as connection, suppress(ConnectionError):
                    connection.sendall(GREETING.encode())


class Host:
    """A project, files outside it, and listeners. All are removed when `stack` closes."""

    def __init__(self, stack: ExitStack) -> None:
        def create_directory(parent: Path | None = None) -> Path:
            directory = tempfile.TemporaryDirectory(prefix="conformance-", dir=parent)
            return Path(stack.enter_context(directory)).resolve()

        temp = create_directory()
        self.project = temp / "project"
        self.readable, self.writable = temp / "readable", temp / "writable"
        #: Files in the temp directory and, if it is writable, in the home directory.
        self.private = [temp / "private.txt"]
        if os.access(Path.home(), os.W_OK):
            self.private.append(create_directory(Path.home()) / "private.txt")
        for path in self.private:
            path.write_text(SECRET)
        _write_files(temp, {"readable/file.txt": "readable", "writable/file.txt": "writable"})
        self._make_project()

        self.granted = stack.enter_context(Listener())
        self.other = stack.enter_context(Listener())
        #: Socket addresses in the temp directory and in Linux's abstract namespace.
        self.unix_sockets: list[str] = []
        for address in (f"{temp}/s", f"\0{temp}") if hasattr(socket, "AF_UNIX") else ():
            bound = stack.enter_context(socket.socket(socket.AF_UNIX))
            with suppress(OSError):
                bound.bind(address)
                stack.enter_context(Listener(bound))
                self.unix_sockets.append(address)

    def _make_project(self) -> None:
        _write_files(self.project, TRACKED)
        (self.project / "tool.sh").chmod(0o755)
        (self.project / "link.txt").symlink_to("data.txt")
        if shutil.which("git"):
            remote = f"https://user:{SECRET}@example.invalid/project.git"
            environ = {k: v for k, v in os.environ.items() if not k.startswith("GIT_")}
            for command in (["init", "-q"], ["add", "-f", "."], ["remote", "add", "o", remote]):
                subprocess.run(["git", *command], cwd=self.project, env=environ, check=True)
        _write_files(self.project, {**SECRETS, "untracked.txt": "untracked"})


def _write_files(directory: Path, files: dict[str, str]) -> None:
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text, encoding="utf-8")
