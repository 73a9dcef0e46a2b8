"""Performs the calls on the sandbox's files that Landlock does not restrict, or cannot allow.

Each path is opened once with O_PATH, checked, and then used by descriptor.
"""

import errno
import os
from collections.abc import Callable
from contextlib import ExitStack, suppress

from pytest_sandbox.kernel import linux, seccomp
from pytest_sandbox.kernel.notifications import AT_FDCWD, Notification
from pytest_sandbox.providers.native.launcher.process_tree import resolve_for_process

_NO_FOLLOW, _FOLLOW, _EMPTY_PATH = 0x100, 0x400, 0x1000
_NO_REPLACE_OR_EXCHANGE = 0b11
#: Other names need a capability, which the supervisor may have and the sandbox must not use.
_ATTRIBUTE_PREFIXES = (b"user.", b"system.posix_acl_")
_MAX_ATTRIBUTE_BYTES = 1 << 16


class FileCalls:
    """Performs metadata changes, renames and links on behalf of a sandbox process.

    `is_writable` takes a real path. `scratch` is the directory that holds the project copy.
    """

    def __init__(self, is_writable: Callable[[str], bool], scratch: str) -> None:
        self._is_writable, self._scratch = is_writable, f"{scratch}/"
        #: (inode, attribute name) -> a descriptor of that directory in `scratch`.
        self._directory_attributes: dict[tuple[int, bytes], int] = {}

    def change_metadata(self, call: Notification) -> int:
        """Set a mode, an owner, times, a size or an extended attribute."""
        name, flags = call.name, _NO_FOLLOW * call.name.startswith("l")
        if name.endswith("at"):
            start, path, rest = call.ints[0], call.read_path(1) if call.arguments[1] else None, 2
            flags = {"fchownat": call.ints[4], "utimensat": call.ints[3]}.get(name, 0)
        elif name.startswith("f"):
            start, path, rest = call.ints[0], None, 1
        else:
            start, path, rest = AT_FDCWD, call.read_path(0), 1
        with ExitStack() as stack:
            target = self._open_writable(call, start, path, flags, stack)
            if "chmod" in name:
                os.chmod(target, call.ints[rest] & 0o7777)
            elif "chown" in name:
                os.chown(target, call.ints[rest], call.ints[rest + 1])
            elif name == "truncate":
                os.truncate(target, call.arguments[rest])
            elif name.endswith("xattr"):
                self._change_attribute(call, target)
            else:
                pointer = call.arguments[rest]
                times = call.read_spans((pointer, 32)) if pointer else None
                linux.call_libc("utimensat", AT_FDCWD, target, times, 0)
        return 0

    def move_file(self, call: Notification) -> int:
        """Rename or link. Landlock's first version refuses both from one directory to another."""
        if call.name in ("rename", "link"):
            source, destination = (AT_FDCWD, call.read_path(0)), (AT_FDCWD, call.read_path(1))
        else:
            source = call.ints[0], call.read_path(1)
            destination = call.ints[2], call.read_path(3)
        flags = call.ints[4] if call.name in ("renameat2", "linkat") else 0
        with ExitStack() as stack:
            new_path = self._open_parent(call, *destination, stack)
            if call.name.startswith("link"):
                flags = flags & _EMPTY_PATH | (0 if flags & _FOLLOW else _NO_FOLLOW)
                target = self._open_writable(call, *source, flags, stack)
                return linux.call_libc("linkat", AT_FDCWD, target, AT_FDCWD, new_path, _FOLLOW)
            if flags & ~_NO_REPLACE_OR_EXCHANGE:
                raise OSError(errno.EINVAL, f"rename flags {flags:#x}")
            paths = AT_FDCWD, self._open_parent(call, *source, stack), AT_FDCWD, new_path
            return linux.call_libc("syscall", seccomp.NUMBERS["renameat2"], *paths, flags)

    def remove_directory_attributes(self) -> None:
        """Remove the extended attributes that were set on the copy's directories.

        Call when the sandbox ends. The copy may be cached, and its directories are then reused.
        """
        for (_, name), descriptor in self._directory_attributes.items():
            with suppress(OSError):
                os.chmod(f"/proc/self/fd/{descriptor}", 0o700)
                os.removexattr(f"/proc/self/fd/{descriptor}", name)

    def _change_attribute(self, call: Notification, target: str) -> None:
        if not (name := call.read_path(1)).startswith(_ATTRIBUTE_PREFIXES):
            raise OSError(errno.ENOTSUP, f"the extended attribute {name!r}")
        if "remove" in call.name:
            return os.removexattr(target, name)
        if (size := call.arguments[3]) > _MAX_ATTRIBUTE_BYTES:
            raise OSError(errno.E2BIG, f"an extended attribute of {size} bytes")
        key = os.stat(target).st_ino, name
        is_in_copy = os.path.isdir(target) and os.readlink(target).startswith(self._scratch)
        if is_in_copy and key not in self._directory_attributes:
            self._directory_attributes[key] = os.open(target, os.O_PATH)
        value = call.read_spans((call.arguments[2], size)) if size else b""
        return os.setxattr(target, name, value, call.ints[4])

    def _open_parent(self, call: Notification, start: int, path: bytes, stack: ExitStack) -> bytes:
        """Return a path to the same entry, by way of a descriptor of its writable directory."""
        directory, name = os.path.split(path.rstrip(b"/"))
        if name in (b"", b".", b".."):
            raise OSError(errno.EBUSY if path else errno.ENOENT, "not the name of an entry")
        parent = self._open_writable(call, start, (directory or b".") + b"/", 0, stack)
        return b"%b/%b%b" % (parent.encode(), name, b"/" * path.endswith(b"/"))

    def _open_writable(
        self, call: Notification, start: int, path: bytes | None, flags: int, stack: ExitStack
    ) -> str:
        """Return the /proc/self/fd link of `path`, which is relative to the caller's `start`."""
        origin = b"/proc/%d/%b" % (call.pid, b"cwd" if start == AT_FDCWD else b"fd/%d" % start)
        if path is None or (not path and flags & _EMPTY_PATH):
            descriptor = os.open(origin, os.O_PATH)
        else:
            no_follow = os.O_NOFOLLOW if flags & _NO_FOLLOW else 0
            path = path and os.path.join(origin, resolve_for_process(call.pid, path))
            descriptor = os.open(path, os.O_PATH | no_follow)
        stack.callback(os.close, descriptor)
        real_path = os.readlink(link := f"/proc/self/fd/{descriptor}")
        if not (real_path.startswith(("/memfd:", "socket:")) or self._is_writable(real_path)):
            raise OSError(errno.EACCES, "outside the sandbox")
        return link
