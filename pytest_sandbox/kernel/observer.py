"""Records the paths, sockets and system calls that the processes of a sandbox fail to use.

Each record is written to a pipe before its call continues. So the subscriber, which is pytest's
process, can read every record that a test has caused by the time the test ends.

Python's own calls in the subscriber are exempt: wrappers observe those at a lower cost.
"""

import _socket
import fcntl
import marshal
import os
import termios
from collections.abc import Callable, Mapping

from pytest_sandbox.kernel import linux, requests, seccomp, socket_table
from pytest_sandbox.kernel.fast_path import FLAG_INDICES, FastPath
from pytest_sandbox.kernel.notifications import AT_FDCWD, Notification, send_listener

#: Kinds of record. A record is the marshalled tuple (kind, subject, command line). The command
#: line is empty for the subscriber's own process.
READ, WRITE, MKDIR, SOCKET, PORT, CALL, LIMIT = "read write mkdir socket port call limit".split()  # noqa: SIM905
_PIPE_BYTES = 1 << 20
#: Call name -> the index of its path argument.
PATH_INDICES = dict.fromkeys(("open", "stat", "lstat", "access", "execve", "chdir", "mkdir"), 0)
PATH_INDICES |= dict.fromkeys(("openat", "openat2", "newfstatat", "statx", "mkdirat"), 1)
PATH_INDICES |= dict.fromkeys(("faccessat", "faccessat2"), 1)
#: The flags of these calls may hold AT_SYMLINK_NOFOLLOW.
_NO_FOLLOW_CALLS = ("newfstatat", "statx", "faccessat2")
_NO_FOLLOW = 0x100
_NEW_LISTENER, _OWN_FILTER_TAG = 8, 0x53425846
_MAX_COMMAND_BYTES = 1024
_ADDRESS_SLICES = {_socket.AF_INET: slice(4, 8), _socket.AF_INET6: slice(8, 24)}
#: These handle SIGCHLD without SA_RESTART, but do not rely on it to interrupt a call.
_SHELLS_WITHOUT_RESTART = (b"dash", b"busybox")
_SIGCHLD, _SA_RESTART, _SA_FLAGS_OFFSET = 17, 0x10000000, 8

#: A random value that only the subscriber and its forks have in their memory.
_marker = b""


def find_exempt_addresses() -> range:
    """Return the addresses of this process's C library, if an executed program maps it elsewhere.

    Without address space layout randomization (ASLR) it may not, so the range is empty.
    """
    return linux.find_libc() if linux.is_address_space_randomized() else range(0)


def build_rules(libc: range) -> list[seccomp.Rule]:
    """Return the seccomp rules that pass the observed calls to the listener.

    `libc` is the address range from which Python's own calls are exempt.

    Python opens every file with O_CLOEXEC, and uses no `statx`. Such calls come from other code.
    """
    is_other_program = seccomp.outside_addresses(libc)
    from_cwd = (0, seccomp.WORD, AT_FDCWD & seccomp.WORD)  # also excludes `fstat` and tree walks
    rules: list[seccomp.Rule] = [requests.RULE, ("connect", [], seccomp.NOTIFY)]
    rules += [
        ("rt_sigaction", [(1, seccomp.WORD, 0)], seccomp.ALLOW),  # a query
        ("rt_sigaction", [(0, seccomp.WORD, _SIGCHLD), is_other_program], seccomp.NOTIFY),
    ]
    for name, index in PATH_INDICES.items():
        conditions = [from_cwd] * index
        rules.append((name, conditions + [is_other_program] * (name != "statx"), seccomp.NOTIFY))
        if name in ("open", "openat"):
            rules.append((name, [*conditions, (index + 1, os.O_CLOEXEC, 0)], seccomp.NOTIFY))
    return rules


def install_filter(outbox: int) -> None:
    """Filter this process, and send the listener to the dispatcher at the peer of `outbox`."""
    rules = build_rules(find_exempt_addresses())
    # Another listener is refused by the kernel, which is a denial. A forked worker's is not.
    rules.append(("seccomp", [(3, seccomp.WORD, _OWN_FILTER_TAG)], seccomp.ALLOW))
    rules.append(("seccomp", [(1, _NEW_LISTENER, _NEW_LISTENER)], seccomp.NOTIFY))
    send_listener(outbox, seccomp.install_filter(rules, tag=_OWN_FILTER_TAG))


def subscribe(ignored_prefixes: list[str]) -> int | None:
    """Return the read end of the pipe of records, or None if no observer grants it."""
    global _marker
    libc, _marker = linux.find_libc(), os.urandom(16).hex().encode()
    numbers = (b"%d" % number for number in (libc.start, libc.stop, linux.get_address(_marker)))
    words = (*numbers, _marker, *map(os.fsencode, ignored_prefixes))
    return requests.send_request(requests.SUBSCRIBE, *words)


class CallObserver:
    """Records the failing system calls of a sandbox, for one subscriber at a time.

    By default it has the sandbox's view of files and ports. From another mount namespace, pass
    `is_outside`. Where files are denied instead of absent, `is_permitted(path, is_write)` decides.
    `has_server(port)` returns True if the sandbox listens on that TCP port of its loopback.
    `fast_calls` are the calls that `fast_path` may let continue: see `FastPath`.
    """

    def __init__(
        self,
        *,
        is_outside: bool = False,
        is_permitted: Callable[[bytes, bool], bool] = lambda path, is_write: True,
        has_server: Callable[[int], bool] = lambda port: bool(socket_table.list_receivers(port)),
        fast_calls: Mapping[str, int] = PATH_INDICES,
    ) -> None:
        self.fast_path = FastPath(fast_calls)
        self._is_outside, self._is_permitted = is_outside, is_permitted
        self._has_server = has_server
        self._subscriber = 0
        self._pipe: tuple[int, ...] = ()
        self._libc = range(0)
        self._subscriber_rules = seccomp.RuleTable([])
        self._marker_address, self._marker = 0, b""
        #: The records that are in the pipe, without their command lines.
        self._unread: set[tuple[str, bytes]] = set()

    def add_subscriber(self, call: Notification) -> int:
        name, start, stop, address, marker, *prefixes = requests.read_request(call)
        if name != requests.SUBSCRIBE or os.path.exists(f"/proc/{self._subscriber}"):
            raise PermissionError
        reader = self.open_pipe(call.pid, prefixes)
        self._libc = range(int(start), int(stop))
        self._marker_address, self._marker = int(address), marker
        self._subscriber_rules = seccomp.RuleTable(build_rules(self._libc))
        return requests.grant_request(call, reader)

    def open_pipe(self, subscriber: int, ignored_prefixes: list[bytes]) -> int:
        """Return the read end of a new pipe of records for the process `subscriber`."""
        for descriptor in self._pipe:
            os.close(descriptor)
        self._pipe, self._subscriber = _create_pipe(), subscriber
        self.fast_path.pipe = self._pipe[1]
        self.fast_path.ignored_prefixes = tuple(ignored_prefixes)
        return self._pipe[0]

    def observe_call(self, call: Notification) -> None:
        """Record `call` if it is about to fail. Never raises OSError."""
        if call.name == "rt_sigaction":
            _add_restart_flag(call)
            return
        if not self._pipe:
            return
        # A filter does not exempt the subscriber if it is older than its `execve`, or without ASLR.
        if (
            call.address in self._libc
            and call.match_rules(self._subscriber_rules) != seccomp.NOTIFY
            and self.is_from_subscriber(call)
        ):
            return
        try:
            if call.name in PATH_INDICES:
                self._observe_path(call, PATH_INDICES[call.name])
            elif call.name == "connect":
                self._observe_connect(call)
        except PermissionError:
            self.add_record(call, LIMIT, b"its memory cannot be read")
        except (OSError, ValueError):  # a bad argument, which the kernel will report
            pass

    def is_from_subscriber(self, call: Notification) -> bool:
        """Return True for a call of the subscriber, or of one of its threads or forks."""
        if call.pid == self._subscriber:
            return True
        if call.address not in self._libc:
            return False
        try:
            return call.read_memory(self._marker_address, len(self._marker)) == self._marker
        except OSError:  # that address is not mapped
            return False

    def add_record(self, call: Notification, kind: str, subject: bytes) -> None:
        if not self._pipe:
            return
        if self._count_unread_bytes() > fcntl.fcntl(self._pipe[1], fcntl.F_GETPIPE_SZ) // 3:
            kind, subject = LIMIT, b"it made too many failing calls in one test"
        if (kind, subject) in self._unread:
            return
        self._unread.add((kind, subject))
        try:
            is_own = self.is_from_subscriber(call)
            command = b"" if is_own else call.read_proc_file("cmdline", _MAX_COMMAND_BYTES)
            os.write(self._pipe[1], marshal.dumps((kind, subject[:2048], command)))  # atomic
        except OSError:  # the caller has exited
            pass

    def _count_unread_bytes(self) -> int:
        """Return the size of the pipe's content. If it is empty, calls are recorded anew."""
        size = memoryview(fcntl.ioctl(self._pipe[1], termios.FIONREAD, bytes(4))).cast("i")[0]
        if not size:
            self._unread.clear()
            self.fast_path.handled_calls.clear()
        return size

    def _observe_path(self, call: Notification, index: int) -> None:
        path, name = call.read_absolute_path(index), call.name
        if not path or path.startswith(self.fast_path.ignored_prefixes):
            return
        visible = self._get_visible_path(call, path)
        is_lstat = name in _NO_FOLLOW_CALLS and call.ints[FLAG_INDICES[name]] & _NO_FOLLOW
        exists = os.access(visible, os.F_OK)
        if not exists and (is_lstat or name == "lstat"):
            exists = os.path.islink(visible)
        is_open = name in ("open", "openat")
        if name.startswith("mkdir"):
            if not exists and os.access(os.path.dirname(visible.rstrip(b"/")), os.F_OK):
                is_writable = self._can_write(os.path.dirname(visible.rstrip(b"/")))
                self.add_record(call, MKDIR if is_writable else WRITE, path)
        elif is_open and call.ints[index + 1] & (os.O_ACCMODE | os.O_CREAT):
            if not self._can_write(visible if exists else os.path.dirname(visible)):
                self.add_record(call, WRITE, path)
        elif not exists or (
            name.startswith(("open", "exec")) and not self._is_permitted(path, False)
        ):
            self.add_record(call, READ, path)
        elif "access" in name and not self._is_permitted(path, False):
            return  # Landlock's supervisor may refuse it, each time
        self.fast_path.add_handled_call(call, path)

    def _observe_connect(self, call: Notification) -> None:
        address = call.read_memory(call.arguments[1], min(call.ints[2], 128)).ljust(24, b"\0")
        family = memoryview(address[:2]).cast("H")[0]
        if family == _socket.AF_UNIX and address[2]:
            directory = os.readlink(b"/proc/%d/cwd" % call.pid)
            path = os.path.join(directory, address[2:].partition(b"\0")[0])
            exists = os.access(self._get_visible_path(call, path), os.F_OK)
            if not (exists and self._is_permitted(path, True)):
                self.add_record(call, SOCKET, path)
        elif family in _ADDRESS_SLICES and not self._is_outside:
            host, port = address[_ADDRESS_SLICES[family]], int.from_bytes(address[2:4])
            if _is_loopback(host) and call.is_tcp() and not self._has_server(port):
                self.add_record(call, PORT, b"%d" % port)

    def _get_visible_path(self, call: Notification, path: bytes) -> bytes:
        return b"/proc/%d/root%b" % (call.pid, path) if self._is_outside else path

    def _can_write(self, path: bytes) -> bool:
        return os.access(path, os.W_OK) and self._is_permitted(path, True)


def _add_restart_flag(call: Notification) -> None:
    """Add SA_RESTART to the SIGCHLD action that a shell is about to install.

    A signal can interrupt any call that waits for the supervisor. Without the flag, `test -f` would
    fail with EINTR whenever a background job exits. The modified struct is the C library's copy.
    """
    try:
        if os.path.basename(os.readlink(b"/proc/%d/exe" % call.pid)) in _SHELLS_WITHOUT_RESTART:
            pointer = call.arguments[1] + _SA_FLAGS_OFFSET
            flags = int.from_bytes(call.read_spans((pointer, 4)), "little")
            call.write_memory(pointer, (flags | _SA_RESTART).to_bytes(4, "little"))
    except (OSError, OverflowError):  # the caller has exited, or its memory is inaccessible
        pass


def _create_pipe() -> tuple[int, int]:
    """Return a non-blocking pipe of up to `_PIPE_BYTES`."""
    ends = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    try:  # noqa: SIM105
        fcntl.fcntl(ends[1], fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
    except OSError:  # over the system's limit
        pass
    return ends


def _is_loopback(packed: bytes) -> bool:
    packed = packed.removeprefix(bytes(10) + b"\xff\xff")
    return packed[0] == 127 if len(packed) == 4 and any(packed) else int.from_bytes(packed) <= 1
