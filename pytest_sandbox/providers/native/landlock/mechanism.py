"""Confines with Landlock and seccomp, for machines where namespaces are unavailable.

The outer process stays unconfined and supervises the calls that seccomp intercepts.
"""

import _socket
import _thread
import os
import select
import sys
from collections.abc import Iterator
from contextlib import suppress

from pytest_sandbox.kernel import linux, observer, requests, seccomp
from pytest_sandbox.kernel.notifications import CallDispatcher, send_listener
from pytest_sandbox.kernel.process_tree import become_subreaper
from pytest_sandbox.providers.native.landlock import filter_rules
from pytest_sandbox.providers.native.landlock.supervisor import Supervisor
from pytest_sandbox.providers.native.launcher import (
    private_copy,
    process_tree,
    redirect_imports,
    spawner,
)
from pytest_sandbox.providers.native.launcher.memory import Watchdog
from pytest_sandbox.providers.native.launcher.spec import (
    CHANNEL,
    ScratchPaths,
    Spec,
    send_descriptors,
)

_ADD_RULE, _BENEATH = 445, 1
_EXECUTE, _WRITE_FILE, _READ_FILE, _LIST, _MAKE_CHAR, _MAKE_BLOCK = 1, 2, 4, 8, 1 << 6, 1 << 11
_REFER, _TRUNCATE, _IOCTL, _CONNECT = 1 << 13, 1 << 14, 1 << 15, 1 << 16
_ON_FILES = _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE | _IOCTL | _CONNECT
#: The version of Landlock that brought each right after the first thirteen.
_LATER_RIGHTS = {_REFER: 2, _TRUNCATE: 3, _IOCTL: 5, _CONNECT: 9}
_TCP, _UDP = 0b11, 0b1100
_INTERFACES = ("/sys/class/net", "/sys/devices/virtual/net")
_SCOPE_SIGNALS = 2
_FILE_CAPABILITIES = 0b11011  # chown, dac_override, fowner, fsetid


def prepare_process() -> None:
    if not linux.get_landlock_version():
        raise OSError("the kernel does not offer it")
    if linux.MACHINE not in seccomp.ARCHITECTURES:
        raise OSError(f"there is no system call filter for {linux.MACHINE}")


def run(spec: Spec, parent_death_fds: list[int]) -> None:
    access = private_copy.AccessRules(spec)
    with private_copy.use_cached_copy(spec):
        _run_supervised(spec, access, parent_death_fds)


def _run_supervised(
    spec: Spec, access: private_copy.AccessRules, parent_death_fds: list[int]
) -> None:
    become_subreaper()
    local, remote = _socket.socketpair()
    host = _link_to_host()
    is_backed = (version := _get_version(spec)) >= filter_rules.LANDLOCK_WITH_SOCKETS
    supervisor = Supervisor(
        version,
        access,
        spec.scratch,
        host,
        spec.host_ports,
        allow_external=spec.network,
        landlock_filters_sockets=is_backed,
    )
    try:
        shared_memory = supervisor.shared_memory
        access.writable += (shared_memory.private_directory, *shared_memory.spare_paths)
        child = spawner.fork_and_run(_run_confined, spec, access, remote, host)
        remote.close()
        _run_event_loop(local, supervisor, spec.memory, child, parent_death_fds)
    finally:
        process_tree.kill_descendants()
        supervisor.release_resources()


def _run_event_loop(
    inbox: _socket.socket,
    supervisor: Supervisor,
    memory: int | None,
    child: int,
    parent_death_fds: list[int],
) -> None:
    def list_processes() -> list[int]:
        return [pid for pid in process_tree.list_descendant_pids() if pid != child]

    watchdog = Watchdog(memory, list_processes) if memory else None

    def run_timers() -> float | None:
        timeout = supervisor.release_closed_sockets()
        if not watchdog:
            return timeout
        watchdog.enforce_limit()
        return watchdog.INTERVAL_MS / 1000

    stop_events = dict.fromkeys((linux.open_pidfd(child), *parent_death_fds), select.POLLIN)
    stop_events[CHANNEL] = select.POLLRDHUP  # only hang-up
    dispatcher = CallDispatcher(inbox, supervisor.handle_call, supervisor.receive_call)
    dispatcher.run(stop_events, run_timers)


def _get_version(spec: Spec) -> int:
    return min(linux.get_landlock_version(), spec.newest_landlock)


def _link_to_host() -> _socket.socket:
    """Send the host one end of a socket pair for supervisor queries; return the other."""
    local, remote = _socket.socketpair(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
    channel = _socket.socket(fileno=CHANNEL)
    send_descriptors(channel, [remote.fileno()], b"\n")
    channel.detach()
    remote.close()
    return local


def _install_filter(rules: list[seccomp.Rule], supervisor: _socket.socket) -> None:
    """Install the filter and send its listener to `supervisor`.

    An unfiltered thread sends it, since an intercepted sendmsg would deadlock.
    """
    read, write = os.pipe()
    sent = _thread.allocate_lock()

    def send() -> None:
        try:
            send_listener(supervisor.fileno(), int(os.read(read, 16)))
        finally:
            sent.release()

    sent.acquire()
    _thread.start_new_thread(send, ())
    listener = seccomp.install_filter(rules, is_confining=True)
    os.write(write, b"%d" % listener)
    sent.acquire()
    for descriptor in (read, write, supervisor.detach()):
        os.close(descriptor)


def _run_confined(
    spec: Spec, access: private_copy.AccessRules, supervisor: _socket.socket, host: _socket.socket
) -> None:
    host.close()
    os.setsid()  # a signal to our group must not reach the supervisor
    parent_death_fds = spawner.watch_parent()
    version = _get_version(spec)
    become_subreaper()
    ruleset = _build_ruleset(access, version)
    linux.drop_privileges(_FILE_CAPABILITIES if os.geteuid() == 0 else 0)
    linux.enter_landlock(ruleset)
    private_copy.verify_confinement(spec.scratch)
    _verify_rules([os.path.dirname(sys.executable), *access.writable])
    exempt_addresses = observer.find_exempt_addresses()
    rules = observer.build_rules(exempt_addresses) if spec.observes else [requests.RULE]
    _install_filter(
        rules + filter_rules.notify_of_refusals(filter_rules.build_rules(version)), supervisor
    )
    paths = ScratchPaths(spec.scratch, spec.project)
    # For a preloaded fork, which does not run sitecustomize.
    redirect_imports.redirect_to_copy(spec.project, paths.root)
    redirect_imports.redirect_home(paths.home)
    spawner.serve_requests(parent_death_fds, [], "copy", startup=paths.startup)
    process_tree.kill_descendants()


def _verify_rules(paths: list[str]) -> None:
    """Raise OSError if the rule for one of `paths` has no effect.

    This happens on some file systems, such as Docker Desktop's bind mounts.
    """
    for path in paths:
        try:
            os.close(os.open(path, os.O_RDONLY | os.O_NONBLOCK))
        except PermissionError:
            if os.access(path, os.R_OK):  # `os.access` ignores Landlock rules
                reason = f"its rules have no effect on the file system of {path}"
                raise OSError(f"{reason}. In Docker Desktop, move that to a volume") from None
        except OSError:  # such as a socket
            pass


def _build_ruleset(access: private_copy.AccessRules, version: int) -> int:
    handled = (1 << 13) - 1 | sum(bit for bit, since in _LATER_RIGHTS.items() if version >= since)
    scopes = linux.SCOPE_ABSTRACT_SOCKETS | _SCOPE_SIGNALS if version >= 6 else 0
    # No rule allows these: the supervisor binds and connects.
    sockets = _TCP * (version >= 4) | _UDP * (version >= filter_rules.LANDLOCK_WITH_SOCKETS)
    ruleset = linux.create_landlock_ruleset(handled, sockets, scopes)
    readable = (*access.readable, "/proc", "/sys/fs/cgroup", *_INTERFACES)
    rules = [rule for path in readable for rule in _iter_read_rules(path, access.denied)]
    rules += [(path, handled & ~(_MAKE_CHAR | _MAKE_BLOCK)) for path in access.writable]
    rules += [(path, _ON_FILES | _LIST) for path in (*access.devices, "/dev/ptmx")]
    for path, rights in rules:
        with suppress(FileNotFoundError, PermissionError):
            descriptor = os.open(path, os.O_PATH)
            allowed = rights & handled & (-1 if os.path.isdir(path) else _ON_FILES)
            rule = linux.pack_words(allowed) + linux.pack_words(descriptor, size=4)
            linux.call_libc(
                "syscall", _ADD_RULE, ruleset, _BENEATH, rule, 0, operation=f"allowing {path}"
            )
            os.close(descriptor)
    return ruleset


def _iter_read_rules(path: str, denied: list[str]) -> Iterator[tuple[str, int]]:
    """Yield rules for `path`. Rules are recursive, so parents of `denied` are expanded."""
    excluded = [denied_path for denied_path in denied if denied_path.startswith(f"{path}/")]
    yield path, _LIST if excluded else _LIST | _READ_FILE | _EXECUTE
    with suppress(PermissionError):
        for entry in list(os.scandir(path)) if excluded else ():
            if entry.path not in excluded and not entry.is_symlink():
                yield from _iter_read_rules(entry.path, excluded)
