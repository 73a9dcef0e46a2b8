"""Separates the sandbox's part of /dev/shm and of System V shared memory from the host's."""

import errno
import os
from contextlib import suppress

from pytest_sandbox.filesystem.removal import remove_tree
from pytest_sandbox.filesystem.scratch import (
    ScratchDirectory,
    generate_scratch_path,
    remove_abandoned_directories,
)
from pytest_sandbox.kernel import linux
from pytest_sandbox.kernel.notifications import Notification

_DEV_SHM = "/dev/shm"
_MAX_DIRECTORIES = 16
_IPC_PRIVATE, _IPC_CREATE, _IPC_EXCLUSIVE, _IPC_REMOVE = 0, 0o1000, 0o2000, 0
#: IPC_RMID, IPC_SET, IPC_STAT, SHM_LOCK and SHM_UNLOCK. The others describe the host's segments.
_SEGMENT_COMMANDS = (0, 1, 2, 11, 12)


class SharedMemoryDirectory:
    """Redirects files in /dev/shm to `private_directory`, and creates directories in /dev/shm.

    Landlock's rules are fixed at the start, and follow a directory when it is renamed. So spare
    directories get rules then, and `mkdir` renames one of them.
    """

    def __init__(self, private_directory: str) -> None:
        self.private_directory = private_directory
        self.spare_paths: list[str] = []
        #: Each directory that the sandbox has created -> its path as a spare.
        self._created: dict[str, str] = {}
        self._store = ScratchDirectory(generate_scratch_path(_DEV_SHM))
        os.mkdir(private_directory)
        with suppress(OSError):  # the user cannot create a directory there either
            remove_abandoned_directories([_DEV_SHM])
            self._store.create()
            for index in range(_MAX_DIRECTORIES):
                os.mkdir(path := f"{self._store.path}/{index}", 0o700)
                self.spare_paths.append(path)

    def contains(self, real_path: str) -> bool:
        prefixes = (f"{path}/" for path in (self.private_directory, *self._created))
        return f"{real_path}/".startswith(tuple(prefixes))

    def find_private_file(self, path: bytes) -> str | None:
        """Return the file that replaces `path`, if that is an entry of /dev/shm."""
        if (entry := _parse_entry(path)) and entry not in self._created:
            return self.private_directory + entry.removeprefix(_DEV_SHM)
        return None

    def create_directory(self, path: bytes, call: Notification, mode: int) -> int | None:
        if not (entry := _parse_entry(path)) or not (self.spare_paths or self._created):
            return None
        if not self.spare_paths and not os.path.lexists(entry):
            raise OSError(errno.ENOSPC, f"over {_MAX_DIRECTORIES} directories in {_DEV_SHM}")
        umask = int(call.read_status()["Umask"], 8)
        os.mkdir(entry, 0)  # fails if the name is taken, where `rename` might replace the entry
        self._created[entry] = spare_path = self.spare_paths.pop()
        os.chmod(spare_path, mode & 0o777 & ~umask | 0o200)  # a rename needs write access
        os.rename(spare_path, entry)
        with suppress(OSError):  # tells a reset that `private_directory` does not hold everything
            os.symlink(entry, self.private_directory + entry.removeprefix(_DEV_SHM))
        return 0

    def remove_directory(self, path: bytes) -> int | None:
        if (entry := _parse_entry(path)) not in self._created:
            return None
        if os.listdir(entry):
            raise OSError(errno.ENOTEMPTY, entry)
        os.rename(entry, self._created[entry])
        self.spare_paths.append(self._created.pop(entry))
        with suppress(OSError):
            os.unlink(self.private_directory + entry.removeprefix(_DEV_SHM))
        return 0

    def remove_all(self) -> None:
        for entry in self._created:
            remove_tree(entry, ignore_errors=True)
        with suppress(OSError):
            self._store.remove()


class SharedMemorySegments:
    """Creates each System V segment without a key, so that the sandbox has its own keys."""

    def __init__(self) -> None:
        self._ids: set[int] = set()
        self._ids_by_key: dict[int, int] = {}

    def handle_call(self, call: Notification) -> int | None:
        if call.name == "shmget":
            return self._get_segment(call.ints[0], call.arguments[1], call.ints[2])
        command = call.ints[1] & 0xFF if call.name == "shmctl" else None
        if call.ints[0] not in self._read_sizes() or command not in (None, *_SEGMENT_COMMANDS):
            raise OSError(errno.EINVAL, "not a segment of the sandbox")
        if command == _IPC_REMOVE:
            items = self._ids_by_key.items()
            self._ids_by_key = {key: other for key, other in items if other != call.ints[0]}
        return None

    def remove_all(self) -> None:
        for segment_id in self._read_sizes() if self._ids else ():
            with suppress(OSError):
                linux.call_libc("shmctl", segment_id, _IPC_REMOVE, None)

    def _get_segment(self, key: int, size: int, flags: int) -> int:
        if (segment_id := self._ids_by_key.get(key)) is not None:
            if flags & _IPC_CREATE and flags & _IPC_EXCLUSIVE:
                raise OSError(errno.EEXIST, f"key {key}")
            if size > self._read_sizes().get(segment_id, 0):
                raise OSError(errno.EINVAL, f"the segment is smaller than {size} bytes")
            return segment_id
        if key != _IPC_PRIVATE and not flags & _IPC_CREATE:
            raise OSError(errno.ENOENT, f"key {key}")
        self._ids.add(segment_id := linux.call_libc("shmget", _IPC_PRIVATE, size, flags & 0o777))
        if key != _IPC_PRIVATE:
            self._ids_by_key[key] = segment_id
        return segment_id

    def _read_sizes(self) -> dict[int, int]:
        """Return the size of each of our segments. The host may reuse the id of a removed one."""
        with open("/proc/sysvipc/shm", "rb") as table:
            rows = [[*map(int, line.split()[1:5])] for line in table.readlines()[1:]]
        return {row[0]: row[2] for row in rows if row[0] in self._ids and row[3] == os.getpid()}


def _parse_entry(path: bytes) -> str:
    """Return `path` in normal form if it is an entry of /dev/shm, or else ""."""
    normalized = os.path.normpath(os.fsdecode(path))
    return normalized if os.path.dirname(normalized) == _DEV_SHM else ""
