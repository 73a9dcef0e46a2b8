"""PID 1 of a mock server's machine: builds a private root, then runs commands.

The machine has the host's system directories and base interpreter, read-only, and no other host
files. It shares the host's network, which simulates the internet.
"""

import contextlib
import ctypes
import json
import os
import platform
import signal
import socket
import struct
import subprocess
import sys
import threading

libc = ctypes.CDLL(None, use_errno=True)
NEW_NAMESPACES = 0x10000000 | 0x00020000 | 0x20000000 | 0x08000000  # user, mount, pid, IPC
BIND, RECURSIVE, PRIVATE, DETACH = 0x1000, 0x4000, 0x40000, 2
PIVOT_ROOT = {"x86_64": 155, "aarch64": 41}
MOUNT_SETATTR, LANDLOCK_CREATE_RULESET = 442, 444
SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib64", "/sys")
ETC = ("alternatives", "ld.so.cache", "ssl", "hosts", "resolv.conf", "localtime", "os-release")


def check_result(result, operation):
    if result < 0:
        raise OSError(ctypes.get_errno(), f"{operation}: {os.strerror(ctypes.get_errno())}")


def mount_filesystem(source, target, kind="", flags=0, options=""):
    texts = [os.fsencode(value) for value in (source, target, kind, options)]
    check_result(libc.mount(*texts[:3], ctypes.c_ulong(flags), texts[3]), f"mount {target}")


def write(path, text):
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(path, "w") as file:
        file.write(text)


def bind_path(path, root, *, read_only=True):
    target = root + path
    if not os.path.exists(path) or os.path.lexists(target):
        return
    if os.path.islink(path) and path in SYSTEM:
        os.symlink(os.readlink(path), target)
        return
    os.makedirs(target) if os.path.isdir(path) else write(target, "")
    mount_filesystem(path, target, flags=BIND | RECURSIVE)
    if read_only:
        attributes = struct.pack("4Q", 1, 0, 0, 0)
        result = libc.syscall(MOUNT_SETATTR, -100, target.encode(), 0x8000, attributes, 32)
        check_result(result, "mount_setattr")


def build_root(spec):
    root, home = spec["root"], spec["env"]["HOME"]
    mount_filesystem("", "/", flags=RECURSIVE | PRIVATE)
    if spec["disk_bytes"]:
        mount_filesystem("tmpfs", root, "tmpfs", options=f"size={spec['disk_bytes']}")
    else:
        mount_filesystem(root, root, flags=BIND)
    for directory in ("/tmp", "/var/tmp", "/run", "/proc", "/dev/shm", "/dev/pts", home):
        os.makedirs(root + directory)
    for path in (*SYSTEM, *(f"/etc/{name}" for name in ETC), spec["python"]):
        bind_path(path, root)
    for name in ("null", "zero", "full", "random", "urandom", "tty"):
        bind_path(f"/dev/{name}", root, read_only=False)
    os.symlink("/proc/self/fd", f"{root}/dev/fd")
    for path in spec["hidden"]:  # a project or a venv under /usr, say
        if os.path.isdir(root + path):
            mount_filesystem("tmpfs", root + path, "tmpfs")
    uid = spec["uid"]
    write(f"{root}/etc/passwd", f"{spec['env']['USER']}:x:{uid}:{uid}::{home}:/bin/sh\n")
    mount_filesystem("proc", f"{root}/proc", "proc")
    os.chdir(root)
    check_result(libc.syscall(PIVOT_ROOT[platform.machine()], b".", b"."), "pivot_root")
    check_result(libc.umount2(b".", DETACH), "umount")
    os.chdir(home)


def disable_confinement():
    """Simulate a kernel with neither user namespaces nor Landlock."""
    write("/proc/sys/user/max_user_namespaces", "0")
    rules = [(0x20, 0, 0, 0), (0x15, 0, 1, LANDLOCK_CREATE_RULESET)]
    rules += [(6, 0, 0, 0x50000 | 38), (6, 0, 0, 0x7FFF0000)]  # ENOSYS, or else allow
    program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
    check_result(
        libc.prctl(22, 2, struct.pack("HP", len(rules), ctypes.addressof(program))), "seccomp"
    )


def serve_commands(control, env):
    statuses, lock, spawned = {}, threading.Lock(), threading.Event()

    def reap_children():
        while spawned.wait():
            spawned.clear()
            with contextlib.suppress(ChildProcessError):
                while True:
                    pid, status = os.wait()
                    with lock:
                        if pid in statuses:
                            with contextlib.suppress(OSError), statuses.pop(pid)[1] as report:
                                report.write(b"%d" % os.waitstatus_to_exitcode(status))

    threading.Thread(target=reap_children, daemon=True).start()
    while True:
        message, descriptors, *_ = socket.recv_fds(control, 1 << 18, 4)
        if not message:
            return
        request = json.loads(message)
        if "signal" in request:
            with contextlib.suppress(ProcessLookupError):
                os.kill(-1, signal.Signals[request["signal"]])
            continue
        streams = dict(zip(("stdin", "stdout", "stderr"), descriptors, strict=False))
        with lock:
            child = subprocess.Popen(request["argv"], env=env, start_new_session=True, **streams)
            statuses[child.pid] = (child, open(descriptors[3], "wb", buffering=0))  # noqa: SIM115
        spawned.set()
        for descriptor in streams.values():
            os.close(descriptor)


def main():
    spec = json.loads(sys.argv[1])
    host_ids = {"uid_map": os.geteuid(), "gid_map": os.getegid()}
    check_result(libc.unshare(NEW_NAMESPACES), "unshare")
    write("/proc/self/setgroups", "deny")
    for name, number in host_ids.items():
        write(f"/proc/self/{name}", f"{spec['uid']} {number} 1")
    if init_pid := os.fork():
        sys.exit(os.waitstatus_to_exitcode(os.waitpid(init_pid, 0)[1]))
    build_root(spec)
    if not spec["confines"]:
        disable_confinement()
    control = socket.socket(fileno=0)
    control.send(b"ready")
    serve_commands(control, spec["env"])
    os._exit(0)  # the kernel kills all other processes when PID 1 exits


if __name__ == "__main__":
    main()
