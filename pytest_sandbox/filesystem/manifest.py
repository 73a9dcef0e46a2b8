"""Per-directory listings of a tree, which show cheaply which directories have changed."""

from __future__ import annotations

import marshal
import os
import stat

from pytest_sandbox.filesystem.signature import get_signature

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

#: Entry name -> a marshallable value that differs for each version of the entry.
Listing = dict[str, "Any"]
#: Directory -> marshalled `Listing`. The root is "", and other keys are such as "/a/b". Only the
#: process that checks a directory has to unmarshal its listing.
Manifest = dict[str, bytes]
#: The value of every subdirectory. Its attributes are in its own listing, under the name `SELF`.
DIRECTORY = None
SELF = "."
_MANIFEST_BYTES_PER_PROCESS = 150_000


def read_listing(directory: str) -> Listing:
    """Return the size and signature hash of each entry. Unreadable entries are omitted."""
    try:
        descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    except (PermissionError, FileNotFoundError, NotADirectoryError):
        return {}
    try:
        status = os.fstat(descriptor)
        listing: Listing = {SELF: (0, hash((status.st_ino, status.st_ctime_ns)))}
        for name in os.listdir(descriptor):
            try:
                status = os.lstat(name, dir_fd=descriptor)
            except (PermissionError, FileNotFoundError):
                continue
            if stat.S_ISDIR(status.st_mode):
                listing[name] = DIRECTORY
            else:
                listing[name] = status.st_size, hash(get_signature(status))
    finally:
        os.close(descriptor)
    return listing


def get_listing(manifest: Manifest, directory: str) -> Listing:
    return marshal.loads(manifest[directory]) if directory in manifest else {}


def get_subdirectories(directory: str, listing: Listing) -> list[str]:
    return [f"{directory}/{name}" for name, value in listing.items() if value is DIRECTORY]


def find_unchanged_directories(
    manifest: Manifest, list_directory: Callable[[str], Listing], max_processes: int
) -> dict[str, list[str]]:
    """Return the subdirectories of each directory for which `list_directory` matches `manifest`.

    The time goes into one system call per file, so a large manifest is split among forks.
    """
    useful_count = sum(map(len, manifest.values())) // _MANIFEST_BYTES_PER_PROCESS
    process_count = max(1, min(useful_count, os.cpu_count() or 1, max_processes))

    def check_partition(index: int) -> dict[str, list[str]]:
        return {
            directory: get_subdirectories(directory, listing)
            for directory in list(manifest)[index::process_count]
            if (listing := list_directory(directory))
            and listing == get_listing(manifest, directory)
        }

    children = []
    for index in range(1, process_count):
        read_end, write_end = os.pipe()
        if not (pid := os.fork()):
            try:
                with open(write_end, "wb") as pipe:
                    pipe.write(marshal.dumps(check_partition(index)))
                os._exit(0)
            finally:
                os._exit(1)
        os.close(write_end)
        children.append((pid, read_end))
    unchanged = check_partition(0)
    for pid, read_end in children:
        with open(read_end, "rb") as reply:
            data = reply.read()
        if os.waitpid(pid, 0)[1] == 0:
            unchanged.update(marshal.loads(data))
    return unchanged
