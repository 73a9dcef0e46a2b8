"""Applies a mount plan through bubblewrap, for systems where only it may create namespaces."""

import os

from pytest_sandbox.kernel import forks, linux, loopback
from pytest_sandbox.providers.native.launcher import spawner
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
    build_command,
)
from pytest_sandbox.providers.native.namespaces import direct, skeleton, sockets

_SHARED_MEMORY = "/dev/shm"
_BWRAP_FAILURE = 1  # the inner launcher never exits with this status
_PROBE_ARGUMENTS = ("--ro-bind", "/", "/", "--proc", "/proc", "--", "/bin/sh", "-c", ":")


def prepare_process() -> None:
    pass


def run(spec: Spec, parent_death_fds: list[int]) -> None:
    skeleton_root = f"{spec.scratch}/skeleton"
    mounts = skeleton.build_tree(spec, skeleton_root)
    for descriptor in parent_death_fds:
        os.set_inheritable(descriptor, True)

    def run_bubblewrap(view: str, project: list[str]) -> int:
        arguments = (parent_death_fds, view, spec.memory, spec.reaches_outside, spec.listeners)
        argv = [
            spec.program,
            *_build_options(spec),
            *_build_mount_options(mounts, skeleton_root, project),
        ]
        if view == "overlay":
            targets = {spec.plan[path][1]: path for kind, path in mounts if kind == CHANGES}
            argv += ["--ro-bind", f"{spec.scratch}/upper", targets[b""]]
            argv += [*sources, "--ro-overlay", targets[b"lower"]]
        argv += ["--remount-ro", "/dev", "--"]

        def start(outbox: int | None = None) -> None:
            os.execv(argv[0], [*argv, *build_command("bubblewrap", (*arguments, outbox))])

        if spec.proc_self:
            from pytest_sandbox.providers.native.namespaces import proc_self

            return proc_self.run(spec.proc_self, start)
        return forks.wait_for_exit(spawner.fork_and_run(start))

    if layers := _try_create_layers(spec, skeleton_root):
        sources = [word for layer in reversed(layers) for word in ("--overlay-src", layer)]
        overlay = [*sources, "--overlay", f"{spec.scratch}/upper", f"{spec.scratch}/work"]
        # bubblewrap has --overlay since 0.11
        if run_bubblewrap("overlay", overlay) != _BWRAP_FAILURE:
            return
    # Where AppArmor or seccomp stops bwrap itself, fail before the project is copied.
    probe = [spec.program, *_build_options(spec), *_PROBE_ARGUMENTS]
    if forks.wait_for_exit(spawner.fork_and_run(os.execv, probe[0], probe)):
        return
    from pytest_sandbox.providers.native.launcher.project_copy import copy_under_skeleton

    run_bubblewrap("copy", ["--bind", copy_under_skeleton(spec, skeleton_root)])


def resume_launch(
    parent_death_fds: list[int],
    view: str,
    memory: int | None,
    reaches_outside: bool | None,
    addresses: list[tuple[str, int]],
    outbox: int | None,
) -> None:
    for descriptor in parent_death_fds:
        os.set_inheritable(descriptor, False)
    try:  # bubblewrap's network belongs to an outer user namespace
        linux.call_libc("unshare", linux.NEW_NET, operation="creating a network namespace")
    except OSError:  # AppArmor may deny every capability here
        if _needs_privileges(addresses):
            raise
    else:
        loopback.enable_device()
    listeners = sockets.open_host_sockets(addresses, reaches_outside)
    if os.geteuid() == 0:
        if os.statvfs("/proc/sys").f_flag & os.ST_RDONLY:
            linux.call_libc("umount2", "/proc/sys", linux.DETACH)
        direct.restrict_proc("/proc")
        for entry in list(os.scandir("/dev")):
            if not (entry.is_symlink() or entry.is_dir()):
                linux.bind_read_only(entry.path, entry.path)
    if outbox:
        from pytest_sandbox.providers.native.namespaces import proc_self

        proc_self.redirect_opens(outbox)
    spawner.serve_as_init(parent_death_fds, listeners, view, memory, _SHARED_MEMORY)


def _build_options(spec: Spec) -> list[str]:
    options = ["--unshare-all", "--as-pid-1", "--die-with-parent", "--hostname", spec.hostname]
    # if so, only root is granted capabilities
    is_setuid = os.stat(spec.program).st_mode & 0o4000
    if os.geteuid() == 0 or not is_setuid or _needs_privileges(spec.listeners):
        options += ["--unshare-user", "--cap-add", "ALL"]  # `resume_launch` drops them
    return options


def _needs_privileges(addresses: list[tuple[str, int]]) -> bool:
    return any(port < 1024 or host not in loopback.LOOPBACK_ADDRESSES for host, port in addresses)


def _build_mount_options(
    mounts: list[tuple[str, str]], skeleton_root: str, project: list[str]
) -> list[str]:
    options = ["--ro-bind", skeleton_root, "/"]
    for kind, path in mounts:
        option = {
            READ: ["--ro-bind", path],
            WRITE: ["--bind", path],
            DEVICE: ["--dev-bind", path],
            PRIVATE: ["--tmpfs"] if path == _SHARED_MEMORY else ["--bind", skeleton_root + path],
            PROJECT: project,
            PROC: ["--proc"],
            DEV: ["--dev"],
        }.get(kind, ["--ro-bind", skeleton_root + path])
        if kind != CHANGES and path != "/dev/pts":
            options += [*option, path]
    return options


def _try_create_layers(spec: Spec, skeleton_root: str) -> list[str]:
    if not spec.can_overlay:
        return []
    try:
        return skeleton.create_overlay_layers(spec, skeleton_root, spec.scratch)
    except OSError:  # the scratch directory's file system has no whiteouts
        return []
