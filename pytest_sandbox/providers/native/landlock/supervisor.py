"""Handles the system calls intercepted by the seccomp filter.

A caller can modify its memory after the supervisor has read it. A call therefore proceeds only if
the decision depends on registers alone, or if Landlock checks it anyway. The supervisor performs
every other call itself.
"""

import _socket
import errno
import os
from contextlib import suppress

from pytest_sandbox.kernel import observer, requests, seccomp
from pytest_sandbox.kernel.notifications import CallCoroutine, Notification
from pytest_sandbox.providers.native.landlock import filter_rules
from pytest_sandbox.providers.native.landlock.file_calls import FileCalls
from pytest_sandbox.providers.native.landlock.refused_binds import RefusedBinds
from pytest_sandbox.providers.native.landlock.shared_memory import (
    SharedMemoryDirectory,
    SharedMemorySegments,
)
from pytest_sandbox.providers.native.launcher import process_tree
from pytest_sandbox.providers.native.launcher.private_copy import AccessRules

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pytest_sandbox.providers.native.landlock.socket_broker import Broker

_REMOVE_DIRECTORY = 0x200
_STREAMS = {b"/dev/stdin": b"/dev/fd/0", b"/dev/stdout": b"/dev/fd/1", b"/dev/stderr": b"/dev/fd/2"}
#: The first argument with which each call targets a process instead of a group or user.
_ONE_PROCESS = {"setpriority": os.PRIO_PROCESS, "ioprio_set": 1}
_ABSENT, _ERRNO_MASK = seccomp.FAIL | errno.ENOSYS, 0xFFFF
_METADATA_CALLS = (*filter_rules.CHANGE_METADATA.split(), "truncate")
#: Call name -> the index of its path argument.
_ACCESS_CALLS = {"access": 0, "faccessat": 1, "faccessat2": 1}
#: Landlock has rules for these that `AccessRules` does not list.
_KERNEL_DIRECTORIES = (b"/proc/", b"/sys/", b"/dev/")
_SOCKET_CALLS = filter_rules.SOCKET_CALLS.split()
_ADDRESS_QUERIES = filter_rules.ADDRESS_QUERIES.split()


class Supervisor:
    """Dispatches intercepted calls. A handler returns the result, or None to let the call run."""

    def __init__(
        self,
        version: int,
        access: AccessRules,
        scratch: str,
        host: _socket.socket,
        host_ports: tuple[int, ...],
        **socket_options: bool,
    ) -> None:
        """`version` is Landlock's. The arguments from `host` on are for the `Broker`, which most
        runs never import."""
        self._version = version
        self._writable = tuple(f"{directory}/" for directory in access.writable)
        self.shared_memory = SharedMemoryDirectory(f"{scratch}/shm")
        self._segments = SharedMemorySegments()
        self._files = FileCalls(self._is_writable, scratch)
        self._host, self._host_ports, self._socket_options = host, host_ports, socket_options
        self._broker: Broker | None = None
        self._rules = seccomp.RuleTable(filter_rules.build_rules(version))
        #: Path -> (may be read, may be written). The deepest entry decides.
        self._rights = dict.fromkeys(map(os.fsencode, access.denied), (False, False))
        self._rights |= dict.fromkeys(map(os.fsencode, access.readable), (True, False))
        self._rights |= dict.fromkeys(map(os.fsencode, access.writable), (True, True))
        self._observer = observer.CallObserver(
            is_permitted=self._is_permitted,
            has_server=self._has_server,
            fast_calls=_list_fast_calls(version),
        )
        self.receive_call = self._observer.fast_path.receive_call
        self._refused_binds = RefusedBinds(self._observer, self._is_permitted)

    def release_resources(self) -> None:
        """Release the sandbox's resources. Call when none of its processes is left."""
        self._files.remove_directory_attributes()
        self._segments.remove_all()
        self.shared_memory.remove_all()

    def release_closed_sockets(self) -> float | None:
        """Release the copies of closed sockets. Return the seconds until the next call is due."""
        return self._broker.copies.release_stale() if self._broker else None

    def handle_call(self, call: Notification) -> int | CallCoroutine | None:
        if requests.is_request(call):
            return self._observer.add_subscriber(call)
        action = call.match_rules(self._rules) if call.name in seccomp.NUMBERS else _ABSENT
        if action & ~_ERRNO_MASK == seccomp.FAIL:
            if filter_rules.would_host_allow(call.name, call.ints):
                self._observer.add_record(call, observer.CALL, call.name.encode())
            raise OSError(action & _ERRNO_MASK, "refused by the filter")
        self._observer.observe_call(call)
        if call.name == "bind":
            self._refused_binds.observe_bind(call)
        elif call.name in _ACCESS_CALLS and (path := self._find_unreadable_file(call)):
            self._observer.add_record(call, observer.READ, path)
            raise OSError(errno.EACCES, "Landlock would refuse to open it")
        if action == seccomp.ALLOW:  # the filter passed it on only to be observed
            return None
        if call.name not in _SOCKET_CALLS:
            return self._handle_call(call)
        if not self._broker:
            if call.name in _ADDRESS_QUERIES:
                return None
            from pytest_sandbox.providers.native.landlock.socket_broker import Broker

            self._broker = Broker(
                self._host, self._host_ports, self._writable, **self._socket_options
            )
        return self._broker.handle_call(call)

    def _is_permitted(self, path: bytes, is_write: bool) -> bool:
        """Predict Landlock's decision on an existing `path`. This never grants access."""
        descriptor = os.open(path, os.O_PATH)
        try:
            real_path = os.readlink(b"/proc/self/fd/%d" % descriptor)
        finally:
            os.close(descriptor)
        while real_path and real_path not in self._rights:
            real_path = real_path.rpartition(b"/")[0]
        return self._rights.get(real_path, (False, False))[is_write]

    def _find_unreadable_file(self, call: Notification) -> bytes | None:
        """Return the path if `call` tests for read access to a file that cannot be opened.

        Landlock does not govern `access`. git dies if a file passes it and then fails to open.
        """
        index = _ACCESS_CALLS[call.name]
        with suppress(OSError, ValueError):
            path = call.read_absolute_path(index) if call.ints[index + 1] & os.R_OK else b""
            if os.path.isfile(path) and not self._is_permitted(path, False):
                spellings = (path, os.path.realpath(path))
                is_virtual = any(name.startswith(_KERNEL_DIRECTORIES) for name in spellings)
                return None if is_virtual else path
        return None

    def _has_server(self, port: int) -> bool:
        return bool(self._broker and self._broker.destinations.has_server(port))

    def _is_writable(self, real_path: str) -> bool:
        return f"{real_path}/".startswith(self._writable) or self.shared_memory.contains(real_path)

    def _handle_call(self, call: Notification) -> int | None:
        name = call.name
        if name.startswith("shm"):
            return self._segments.handle_call(call)
        if name == "ioctl":
            return self._open_terminal(
                call, _get_terminal_number(call.pid, call.ints[0]), call.ints[2]
            )
        if name.removesuffix("at") in ("open", "link", "unlink", "mkdir", "rmdir"):
            result = self._redirect_path(call)
            if result is not None or not (name.startswith("link") and self._version < 2):
                return result
        elif name not in _METADATA_CALLS and not name.startswith("rename"):
            _check_target(call)
            return None
        try:
            is_metadata = name in _METADATA_CALLS
            return self._files.change_metadata(call) if is_metadata else self._files.move_file(call)
        except OSError as error:
            if error.errno == errno.ENOTSUP and not error.filename:  # our refusal of an attribute
                self._observer.add_record(call, observer.CALL, name.encode())
            raise

    def _redirect_path(self, call: Notification) -> int | None:
        """Emulate calls on /dev/shm and /dev/pts, which are shared with the host and so denied."""
        has_dirfd, shared_memory = call.name.endswith("at"), self.shared_memory
        try:
            path = (
                call.read_absolute_path(has_dirfd)
                if call.name.startswith("mkdir")
                else call.read_path(has_dirfd)
            )
        except OSError:
            return None
        if not path.startswith((b"/dev/", b"/proc/")):
            return None
        if call.name.startswith("mkdir"):
            return shared_memory.create_directory(path, call, call.ints[has_dirfd + 1])
        if call.name == "rmdir" or (call.name == "unlinkat" and call.ints[2] & _REMOVE_DIRECTORY):
            return shared_memory.remove_directory(path)
        if call.name.startswith("open") and (number := _find_sandbox_terminal(call.pid, path)):
            return self._open_terminal(call, number, call.ints[has_dirfd + 1] & ~os.O_CREAT)
        if (private := shared_memory.find_private_file(path)) is None:
            return None
        if call.name.startswith("open"):
            return self._open_for_caller(
                call, private, call.ints[has_dirfd + 1], call.ints[has_dirfd + 2] & 0o777
            )
        if call.name.startswith("unlink"):
            os.unlink(private)
        elif second := shared_memory.find_private_file(call.read_path(3 if has_dirfd else 1)):
            os.link(private, second, follow_symlinks=False)
        else:
            return None
        return 0

    def _open_terminal(self, call: Notification, number: bytes | None, flags: int) -> int | None:
        return None if number is None else self._open_for_caller(call, b"/dev/pts/" + number, flags)

    def _open_for_caller(
        self, call: Notification, path: bytes | str, flags: int, mode: int = 0
    ) -> int:
        opened = os.open(path, flags | os.O_NOFOLLOW | os.O_NOCTTY, mode)
        try:
            return call.add_descriptor(opened, flags)
        finally:
            os.close(opened)


def _list_fast_calls(version: int) -> dict[str, int]:
    """Return the calls that are intercepted only for their path, each with its index."""
    rules = filter_rules.build_rules(version)
    refusals = (names for names, _, action in rules if action & ~_ERRNO_MASK == seccomp.FAIL)
    refused = " ".join(refusals).split()
    calls = observer.PATH_INDICES | {"unlink": 0, "unlinkat": 1, "rmdir": 0}
    return {name: index for name, index in calls.items() if name not in refused}


def _find_sandbox_terminal(pid: int, path: bytes) -> bytes | None:
    """Return the number of the terminal at `path`, if a sandbox process created it."""
    directory, _, name = _STREAMS.get(path, path).rpartition(b"/")
    if directory in (b"/dev/fd", b"/proc/self/fd"):
        with suppress(OSError):
            directory, _, name = os.readlink(b"/proc/%d/fd/%b" % (pid, name)).rpartition(b"/")
    for holder in (pid, *process_tree.list_descendant_pids()) if directory == b"/dev/pts" else ():
        with suppress(OSError):
            if name in (
                _get_terminal_number(holder, int(number))
                for number in os.listdir(f"/proc/{holder}/fd")
            ):
                return name
    return None


def _get_terminal_number(pid: int, descriptor: int) -> bytes | None:
    """Return the number of the pseudo-terminal whose master is `descriptor`."""
    with suppress(OSError), open(f"/proc/{pid}/fdinfo/{descriptor}", "rb") as file:
        for line in file:
            if line.startswith(b"tty-index:"):
                return line.split()[1]
    return None


def _check_target(call: Notification) -> None:
    """Refuse a call that acts on a process outside the sandbox."""
    target = call.ints[0]
    if call.name in _ONE_PROCESS:
        target = call.ints[1] if target == _ONE_PROCESS[call.name] else -1
    if call.name == "kill" and target < -1:  # no group has members both inside and outside
        os.killpg(-target, 0)
        is_inside = any(
            _get_process_group(pid) == -target for pid in process_tree.list_descendant_pids()
        )
    else:
        is_inside = target == 0 or process_tree.is_descendant(target)
    if not is_inside:
        is_gone = target > 0 and not os.path.exists(f"/proc/{target}")
        raise OSError(errno.ESRCH if is_gone else errno.EPERM, "outside the sandbox")


def _get_process_group(pid: int) -> int | None:
    with suppress(OSError):
        return os.getpgid(pid)
    return None
