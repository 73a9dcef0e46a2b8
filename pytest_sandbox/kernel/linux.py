"""The system calls that Python does not wrap."""

import ctypes
import os
import struct
import sys

_LIBC = ctypes.CDLL(None, use_errno=True)
_IO_VECTOR, _ONE = struct.Struct("PN"), ctypes.c_long(1)

MACHINE = os.uname().machine
# System calls added since Linux 5.1 have the same number on every architecture.
_KEYCTL = {"x86_64": 250, "aarch64": 219, "riscv64": 219, "ppc64le": 271, "s390x": 280}
_PIVOT_ROOT = {"x86_64": 155, "aarch64": 41, "riscv64": 41, "ppc64le": 203, "s390x": 217}
_OPEN_TREE, _PIDFD_OPEN, _MOUNT_SETATTR, _LANDLOCK_CREATE, _LANDLOCK_RESTRICT = (
    428,
    434,
    442,
    444,
    446,
)
_PIDFD_GETFD = 438

NOSUID, NODEV, NOEXEC, BIND, RECURSIVE, UNSHARED = 2, 4, 8, 1 << 12, 1 << 14, 1 << 18
READ_ONLY, DETACH, _REMOUNT = 1, 2, 32
NEW_MOUNT, NEW_CGROUP, NEW_UTS, NEW_IPC, NEW_USER, NEW_PID, NEW_NET = (
    1 << bit for bit in (17, *range(25, 31))
)
SCOPE_ABSTRACT_SOCKETS = 1

SET_DUMPABLE, _DROP_FROM_BOUNDS, SET_NO_NEW_PRIVS = 4, 24, 38
# chown, dac_override, fowner, fsetid, kill, setgid, setuid, setpcap, net_bind_service,
# sys_chroot, audit_write and setfcap: Docker's default without mknod and net_raw.
ROOT_CAPABILITIES = sum(1 << bit for bit in (0, 1, 3, 4, 5, 6, 7, 8, 10, 18, 29, 31))

Argument = int | str | bytes | None


def call_libc(function: str, *arguments: Argument, operation: str = "") -> int:
    converted = (
        ctypes.c_long(argument) if isinstance(argument, int) else argument and os.fsencode(argument)
        for argument in arguments
    )
    result: int = getattr(_LIBC, function)(*converted)
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, f"{operation or function}: {os.strerror(number)}")
    return result


def ioctl(descriptor: int, request: int, data: bytes) -> int:
    """Like `call("ioctl", ...)`, without the cost of converting the arguments."""
    result: int = _LIBC.ioctl(descriptor, request, data)
    if result < 0:
        raise OSError(number := ctypes.get_errno(), os.strerror(number))
    return result


def read_process_memory(pid: int, pointer: int, size: int) -> bytes:
    """Return up to `size` bytes. This is quicker than opening /proc/PID/mem."""
    buffer = bytes(size)
    local, remote = _IO_VECTOR.pack(get_address(buffer), size), _IO_VECTOR.pack(pointer, size)
    if (count := _LIBC.process_vm_readv(pid, local, _ONE, remote, _ONE, None)) < 0:
        raise OSError(number := ctypes.get_errno(), os.strerror(number))
    return buffer[:count]


def pack_words(*values: int, size: int = 8) -> bytes:
    """Pack `values` as a C structure of unsigned integers of `size` bytes each."""
    return b"".join(value.to_bytes(size, sys.byteorder) for value in values)


def get_address(data: bytes) -> int:
    return int.from_bytes(ctypes.c_char_p(data), sys.byteorder)


def find_libc() -> range:
    """Return the addresses of the mapping from which the C library makes its system calls."""
    address = ctypes.cast(_LIBC.syscall, ctypes.c_void_p).value
    with open("/proc/self/maps", "rb") as maps:
        for line in maps:
            start, _, stop = line.partition(b" ")[0].partition(b"-")
            if address in (mapping := range(int(start, 16), int(stop, 16))):
                return mapping
    return range(0)


def is_address_space_randomized() -> bool:
    no_randomize = 0x40000  # debuggers set it
    try:
        with open("/proc/sys/kernel/randomize_va_space", "rb") as setting:
            is_enabled = int(setting.read())
        return bool(is_enabled) and not call_libc("personality", 0xFFFFFFFF) & no_randomize
    except OSError:  # assume the kernel's default
        return True


def open_pidfd(pid: int) -> int:
    """Replace os.pidfd_open, which Python builds for old systems (such as conda's) lack."""
    return call_libc("syscall", _PIDFD_OPEN, pid, 0, operation="pidfd_open")


def copy_process_fd(pidfd: int, descriptor: int) -> int:
    return call_libc("syscall", _PIDFD_GETFD, pidfd, descriptor, 0, operation="pidfd_getfd")


def mount_filesystem(
    source: str, target: str, fstype: str | None, flags: int, options: str = ""
) -> None:
    call_libc("mount", source, target, fstype, flags, options, operation=f"mounting {source}")


def bind_tree(source: str, target: str, restrictions: int) -> None:
    """Bind-mount `source` recursively, with `restrictions` (READ_ONLY, NOSUID, NODEV)."""
    mount_filesystem(source, target, None, BIND | RECURSIVE)
    at_cwd, recursive, attributes = -100, 0x8000, pack_words(restrictions, 0, 0, 0)
    arguments = (at_cwd, target, recursive, attributes, len(attributes))
    call_libc("syscall", _MOUNT_SETATTR, *arguments, operation="mount_setattr (Linux 5.12)")


def clone_read_only(directory: str) -> int:
    """Return a descriptor of a detached, read-only clone of the mounts at `directory`."""
    at_cwd, clone, recursive, empty_path, attributes = (
        -100,
        1,
        0x8000,
        0x1000,
        pack_words(READ_ONLY, 0, 0, 0),
    )
    copy = call_libc("syscall", _OPEN_TREE, at_cwd, directory, clone | recursive)
    call_libc(
        "syscall", _MOUNT_SETATTR, copy, b"", recursive | empty_path, attributes, len(attributes)
    )
    return copy


def bind_read_only(source: str, target: str) -> None:
    """Bind-mount one path read-only, on any kernel version. Devices remain writable."""
    mount_filesystem(source, target, None, BIND | RECURSIVE)
    locked_flags = os.statvfs(target).f_flag & (NOSUID | NODEV | NOEXEC)
    mount_filesystem(source, target, None, _REMOUNT | BIND | READ_ONLY | locked_flags)


def get_landlock_version() -> int:
    try:
        return call_libc("syscall", _LANDLOCK_CREATE, None, 0, 1)
    except OSError:
        return 0


def create_landlock_ruleset(file_rights: int, network_rights: int, scopes: int) -> int:
    attributes = pack_words(file_rights, network_rights, scopes)
    return call_libc(
        "syscall", _LANDLOCK_CREATE, attributes, len(attributes), 0, operation="Landlock"
    )


def enter_landlock(ruleset: int) -> None:
    call_libc("syscall", _LANDLOCK_RESTRICT, ruleset, 0, operation="Landlock")
    os.close(ruleset)


def change_root(directory: str) -> None:
    """Pivot the root to `directory` and detach the old root."""
    os.chdir(directory)
    if MACHINE in _PIVOT_ROOT:  # not every C library has the wrapper
        call_libc("syscall", _PIVOT_ROOT[MACHINE], ".", ".", operation="pivot_root")
    else:
        call_libc("pivot_root", ".", ".")
    call_libc("umount2", ".", DETACH)
    os.chdir("/")


def drop_privileges(capabilities: int) -> None:
    """Limit this process and its children to `capabilities`, and make it non-dumpable."""
    call_libc("prctl", SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    try:  # noqa: SIM105
        call_libc("syscall", _KEYCTL[MACHINE], 1, None)  # join a new, empty session keyring
    except (OSError, KeyError):  # keyctl is filtered out, so there is no keyring to leave
        pass
    try:
        for bit in range(64):
            if not capabilities >> bit & 1:
                call_libc("prctl", _DROP_FROM_BOUNDS, bit, 0, 0, 0)
    except OSError:  # past the last capability, or not permitted: no_new_privs still applies
        pass
    limit_capabilities(capabilities)
    call_libc("prctl", SET_DUMPABLE, 0, 0, 0, 0)


def limit_capabilities(capabilities: int) -> None:
    """Make `capabilities` the effective and permitted set of this thread and new threads."""
    header, held = pack_words(0x20080522, 0, size=4), bytes(24)  # a new object, for capget to fill
    call_libc("capget", header, held)
    capabilities &= memoryview(held).cast("I")[1]
    call_libc("capset", header, pack_words(capabilities, capabilities, 0, 0, 0, 0, size=4))
