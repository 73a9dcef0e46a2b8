"""Receives files from a sandbox on the host.

Names and contents are untrusted. Nothing is written outside its destination, no symlink is
followed, and only a `write` path accepts executable content.
"""

import contextlib
import filecmp
import os
import re
from collections.abc import Callable, Container
from typing import IO, NamedTuple

from pytest_sandbox.protocol.framing import WireError
from pytest_sandbox.protocol.to_host import Change, FileData
from pytest_sandbox.workspace.download.journal import Journal
from pytest_sandbox.workspace.download.renames import is_git_name
from pytest_sandbox.workspace.download.writeback import INCOMING, WriteBack, set_metadata

MAX_BYTES = 4 << 30
MAX_FILES = 200_000
MAX_DEPTH = 100
_EXECUTABLE_NAME = re.compile(
    r".*\.(py[cdiowz]?|pth|so(\.\d+)*|dylib|dll|exe|sh|bat|cmd|ps1|pkl|pickle)", re.I | re.DOTALL
)


def is_data(name: str) -> bool:
    return not _EXECUTABLE_NAME.fullmatch(name) and not os.path.basename(name).startswith(".")


class Destination(NamedTuple):
    """A directory, such as a cache, that is updated file by file. See also `WriteBack`."""

    #: The resolved path of the directory, or of a single file.
    root: str
    #: Whether a relative name may be written or removed.
    accepts: Callable[[str], bool] = is_data
    #: Creates the directory before the first file is written.
    create: Callable[[str], None] = lambda root: None
    #: If this run already wrote different content to the path, add a number to the new name.
    numbered: bool = False
    #: Whether a file that the sandbox deleted is deleted on the host too.
    deletes: bool = True


def create_self_ignoring(directory: str) -> None:
    if not os.path.lexists(directory):
        os.makedirs(directory, exist_ok=True)
        with open(os.path.join(directory, ".gitignore"), "w", encoding="ascii") as file:
            file.write("*\n")


class FileReceiver:
    """Validates each name from a sandbox, and routes the file to the destination for its label."""

    def __init__(
        self, destinations: dict[str, Destination | WriteBack], journal: Journal | None = None
    ) -> None:
        self.destinations = destinations
        #: (label, path) of each file that was written to a `Destination`.
        self.received: list[tuple[str, str]] = []
        #: The files that could not be written to a numbered destination, each with the reason.
        self.refused: list[str] = []
        self._journal = journal or Journal()
        self._bytes = self._files = 0
        self._incoming: tuple[IO[bytes], Change, str] | None = None

    @property
    def write_backs(self) -> list[WriteBack]:
        return [entry for entry in self.destinations.values() if isinstance(entry, WriteBack)]

    def receive_message(self, message: Change | FileData) -> None:
        if isinstance(message, FileData):
            self._write_data(message.data)
            return
        destination, path = self._resolve_destination(message.label, message.name)
        if isinstance(destination, WriteBack) and not destination.accepts(path, message):
            return
        if message.kind == "file":
            self._begin_file(message, path)
        elif message.kind == "unreadable":
            self._record_failure(message.label, path, "the sandbox could not read it")
        elif isinstance(destination, Destination):
            is_removed = message.kind == "removed" and destination.deletes
            if is_removed and _is_acceptable(destination, message.name, path):
                with contextlib.suppress(OSError):
                    (os.rmdir if os.path.isdir(path) else os.unlink)(path)
        elif message.kind == "removed":
            destination.add_removal(path)
        elif message.kind == "directory":
            destination.add_directory(path, message)
        elif all(
            part in ("", ".", "..") or _is_valid_component(part)
            for part in message.target.split("/")
        ):
            destination.add_link(path, message)
        else:
            raise WireError(f"a link with an impossible target ({message.target!r:.200})")

    def _begin_file(self, change: Change, path: str) -> None:
        label, destination = change.label, self.destinations[change.label]
        try:
            if isinstance(destination, WriteBack):
                self._incoming = destination.open_staged_file(path, change), change, path
            elif _is_acceptable(destination, change.name, path):
                destination.create(destination.root)
                os.makedirs(directory := os.path.dirname(path), exist_ok=True)
                # Use a temporary file, so that a lost connection leaves the old file intact.
                temp_path = os.path.join(directory, INCOMING + os.urandom(4).hex())
                self._incoming = open(temp_path, "xb"), change, path  # noqa: SIM115
            else:
                raise OSError("its name is not allowed there")
        except OSError as error:
            self._record_failure(label, path, error.strerror or str(error))

    def _write_data(self, data: bytes) -> None:
        self._bytes += len(data)
        if self._bytes > MAX_BYTES:
            raise WireError(f"over {MAX_BYTES >> 30} GiB of files")
        if self._incoming:
            file, change, path = self._incoming
            try:
                file.write(data)
            except OSError as error:
                self._record_failure(change.label, path, str(error.strerror))

    def commit_changes(self) -> None:
        """Finish the last file and apply the write-backs. Call it after the last message."""
        self._end_file()
        # xdist's other workers may have the same paths
        with self._journal.lock_entries() as entries:
            for write_back in self.write_backs:
                write_back.commit_changes(entries)

    def discard_changes(self) -> None:
        """Discard all uncommitted changes."""
        self._drop_file()
        for write_back in self.write_backs:
            write_back.discard_changes()

    def _end_file(self) -> None:
        if not self._incoming:
            return
        file, change, path = self._incoming
        label = change.label
        try:
            file.close()
            if isinstance(destination := self.destinations[label], Destination):
                if change.mode is not None:
                    set_metadata(file.name, change.mode & 0o666 | 0o600, change)
                with self._journal.lock_entries() as used_paths:
                    if destination.numbered:
                        used_paths[path := _find_unused_path(path, file.name, used_paths)] = 1
                    os.replace(file.name, path)
                self.received.append((label, path))
            self._incoming = None
        except OSError as error:
            self._record_failure(label, path, str(error.strerror))

    def _drop_file(self) -> None:
        if self._incoming:
            file, self._incoming = self._incoming[0], None
            with contextlib.suppress(OSError):
                file.close()
            with contextlib.suppress(OSError):
                os.unlink(file.name)

    def _record_failure(self, label: str, path: str, reason: str) -> None:
        self._drop_file()
        if isinstance(destination := self.destinations[label], WriteBack):
            destination.record_lost_content(path, reason)
        elif destination.numbered:
            self.refused.append(f"{path} ({reason})")

    def _resolve_destination(self, label: str, name: str) -> tuple[Destination | WriteBack, str]:
        self._end_file()
        self._files += 1
        if self._files > MAX_FILES:
            raise WireError(f"over {MAX_FILES:,} files")
        if label not in self.destinations:
            raise WireError(f"a file with an unknown destination label ({label!r:.80})")
        parts = name.split("/") if name != "." else []
        if len(parts) > MAX_DEPTH or not all(map(_is_valid_component, parts)):
            raise WireError(f"a file name that leaves its directory or is too long ({name!r:.200})")
        destination = self.destinations[label]
        return destination, os.path.join(destination.root, *parts)


def _is_acceptable(destination: Destination, name: str, path: str) -> bool:
    is_git = any(map(is_git_name, name.split("/")))
    return os.path.realpath(path) == path and not is_git and destination.accepts(name)


def _is_valid_component(part: str) -> bool:
    try:
        too_long = len(os.fsencode(part)) > 255
    except UnicodeError:
        return False
    forbidden = "\0\\:" if os.name == "nt" else "\0"
    return part not in ("", ".", "..") and not too_long and not set(part) & set(forbidden)


def _find_unused_path(path: str, content: str, used_paths: Container[str]) -> str:
    stem, suffix = os.path.splitext(path)
    number = 1
    while path in used_paths and not filecmp.cmp(path, content, shallow=False):
        number += 1
        path = f"{stem}~{number}{suffix}"
    return path
