"""Applies a mount plan directly, using Linux namespaces."""

import os

from pytest_sandbox.kernel import forks, linux, loopback
from pytest_sandbox.kernel.linux import NODEV, NOEXEC, NOSUID, READ_ONLY
from pytest_sandbox.providers.native.launcher import process_cap, spawner
from pytest_sandbox.providers.native.launcher.spec import (
    CHANGES,
    DEV,
    DEVICE,
    PRIVATE,
    PROC,
    PROJECT,
    READ,
    WRITE,
    Spec,
)
from pytest_sandbox.providers.native.namespaces import skeleton, sockets

# The staging tmpfs covers a directory that always exists and that no plan binds from the host.
_STAGE = "/dev/pts"
_SKELETON, _ROOT = f"{_STAGE}/skeleton", f"{_STAGE}/root"
_READ_ONLY_FLAGS = READ_ONLY | NOSUID | NODEV
#: The names are symlinks to the three directories from `skeleton.create_overlay_layers`.
_LOWER_LAYERS = "lowerdir=0:1:2,userxattr"
_INTERFACES = ("/sys/class/net", "/sys/devices/virtual/net")
_PROC_SECRETS = {"kcore", "keys", "kmsg", "kpagecgroup", "kpagecount", "kpageflags", "timer_list"}


def prepare_process() -> None:
    """Create the user namespace. The host then maps the ids: only it may map all of root's."""
    linux.call_libc(
        "unshare", linux.NEW_USER | linux.NEW_PID, operation="creating a user namespace"
    )


def run(spec: Spec, parent_death_fds: list[int]) -> None:
    namespaces = linux.NEW_MOUNT | linux.NEW_CGROUP | linux.NEW_UTS | linux.NEW_IPC | linux.NEW_NET
    arguments = spec, namespaces, parent_death_fds
    if spec.proc_self:
        from pytest_sandbox.providers.native.namespaces import proc_self

        proc_self.run(spec.proc_self, lambda outbox: serve_sandbox(*arguments, outbox))
    else:
        forks.wait_for_exit(spawner.fork_and_run(serve_sandbox, *arguments))


def serve_sandbox(
    spec: Spec, namespaces: int, parent_death_fds: list[int], outbox: int | None = None
) -> None:
    """Unshare `namespaces`, build the root in them, and serve the host's requests."""
    process_cap.sandbox_count = spec.sandbox_count
    linux.call_libc("unshare", namespaces, operation="creating namespaces")
    linux.call_libc("sethostname", spec.hostname, len(spec.hostname))
    loopback.enable_device()
    view = "overlay" if _build_root(spec) else "copy"
    linux.change_root(_ROOT)
    listeners = sockets.open_host_sockets(spec.listeners, spec.reaches_outside)
    if outbox:
        from pytest_sandbox.providers.native.namespaces import proc_self

        proc_self.redirect_opens(outbox)
    spawner.serve_as_init(parent_death_fds, listeners, view, spec.memory, "/")


def _build_root(spec: Spec) -> bool:
    linux.mount_filesystem("none", "/", None, linux.RECURSIVE | linux.UNSHARED)
    size = f",size={spec.memory}" if spec.memory else ""
    linux.mount_filesystem("tmpfs", _STAGE, "tmpfs", NOSUID | NODEV, f"mode=755{size}")
    os.mkdir(_ROOT)
    mounts = skeleton.build_tree(spec, _SKELETON, lambda path: _put_on_disk(path, spec.scratch))
    linux.bind_tree(_SKELETON, _ROOT, _READ_ONLY_FLAGS)
    upper = None
    for kind, path in mounts:
        target = _ROOT + path
        if kind == PROJECT:
            upper = _mount_project(spec, target)
        elif kind == PROC:
            linux.mount_filesystem("proc", target, "proc", NOSUID | NODEV | NOEXEC)
            if os.geteuid() == 0:
                restrict_proc(target)
        elif kind == DEV:
            options = "newinstance,ptmxmode=666,mode=620"
            linux.bind_tree(_SKELETON + path, target, _READ_ONLY_FLAGS)
            linux.mount_filesystem("devpts", f"{target}/pts", "devpts", NOSUID | NOEXEC, options)
        elif kind == DEVICE:  # so that root cannot chmod the host's device
            linux.bind_read_only(path, target)
        elif kind != CHANGES and path != "/dev/pts":
            source = path if kind in (READ, WRITE) else _SKELETON + path
            linux.bind_tree(
                source, target, NOSUID | NODEV if kind in (WRITE, PRIVATE) else _READ_ONLY_FLAGS
            )
    if os.path.isdir(f"{_ROOT}{_INTERFACES[0]}"):
        _mount_interfaces()
    for kind, path in mounts:
        if kind == CHANGES and upper and spec.plan[path][1] == b"lower":
            os.chdir(os.path.dirname(upper))
            linux.mount_filesystem(
                "overlay", _ROOT + path, "overlay", _READ_ONLY_FLAGS, _LOWER_LAYERS
            )
        elif kind == CHANGES and upper:
            linux.bind_tree(upper, _ROOT + path, _READ_ONLY_FLAGS)
    return upper is not None


def _mount_interfaces() -> None:
    """Expose this namespace's network interfaces, which requires a new sysfs mount."""
    os.mkdir(sysfs := f"{_STAGE}/sys")
    try:
        linux.mount_filesystem("sysfs", sysfs, "sysfs", _READ_ONLY_FLAGS | NOEXEC)
    except OSError:  # not permitted if a container masks part of the existing sysfs
        return
    for path in _INTERFACES:
        linux.bind_tree(_STAGE + path, _ROOT + path, _READ_ONLY_FLAGS)


def _put_on_disk(private: str, scratch: str) -> None:
    if private != "/dev/shm":
        os.mkdir(directory := f"{scratch}/{len(os.listdir(scratch))}")
        linux.mount_filesystem(directory, _SKELETON + private, None, linux.BIND)


def _mount_project(spec: Spec, target: str) -> str | None:
    """Return the overlay's upper layer, or None if the project had to be copied."""
    if spec.can_overlay:
        # use memory only if the disk cannot hold an upper layer
        for directory in (spec.scratch, _STAGE):
            try:
                return _mount_overlay(spec, target, f"{directory}/overlay")
            except OSError:  # an old kernel, a mount inside the project, an unsuitable file system
                pass
    from pytest_sandbox.providers.native.launcher.project_copy import copy_under_skeleton

    linux.bind_tree(copy_under_skeleton(spec, _SKELETON), target, NOSUID | NODEV)
    return None


def _mount_overlay(spec: Spec, target: str, directory: str) -> str:
    os.mkdir(directory)
    # overlayfs needs xattrs to record a replaced directory
    os.setxattr(directory, "user.probe", b"")
    os.chdir(directory)
    layers = skeleton.create_overlay_layers(spec, _SKELETON, directory)
    for number, layer in enumerate(layers):  # commas and colons would end a path in the options
        os.symlink(layer, str(number))
    options = f"{_LOWER_LAYERS},upperdir=upper,workdir=work,volatile"
    linux.mount_filesystem("overlay", target, "overlay", NOSUID | NODEV, options)
    return f"{directory}/upper"


def restrict_proc(proc: str) -> None:
    """Make /proc read-only where uid 0 alone, without capabilities, can affect the machine."""
    process_cap.limit_ids(proc)
    try:  # in a new cgroup namespace, root could mount and modify the host's cgroups
        with open(f"{proc}/sys/user/max_cgroup_namespaces", "wb") as limit:
            limit.write(b"0")
    except FileNotFoundError:
        pass
    for entry in list(os.scandir(proc)):
        if entry.name in _PROC_SECRETS:
            linux.bind_read_only("/dev/null", entry.path)
        elif entry.is_symlink() or entry.name.isdigit():
            continue
        elif entry.is_dir() or entry.stat().st_mode & 0o222:
            linux.bind_read_only(entry.path, entry.path)
