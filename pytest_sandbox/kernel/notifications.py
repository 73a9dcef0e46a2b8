"""Receives the system calls that a seccomp filter suspends, and sends their responses.

The caller can change its memory after it has been read. A handler that confines may therefore let
a call continue only if the call's registers decide the outcome.
"""

import _socket
import errno
import posix  # `os` is patched in a test's process, by a simulation or by pyfakefs
import select
import struct
from collections.abc import Callable, Generator, Mapping
from types import GeneratorType

from pytest_sandbox.kernel import linux, seccomp

AT_FDCWD = -100
_NAMES = {number: name for name, number in seccomp.NUMBERS.items()}
RECEIVE, SEND, _IS_VALID, _ADD_DESCRIPTOR = 0xC0502100, 0xC0182101, 0x40082102, 0x40182103
_SET_FLAGS, _SYNC_WAKE_UP = 0x40082104, 1
_NOTIFICATION = struct.Struct("QIIiIQ6Q")
NOTIFICATION_BYTES = _NOTIFICATION.size
_INT_ARGUMENTS = struct.Struct("32x" + "i4x" * 6)
_ADDRESS_MASK = (1 << 56) - 1  # arm64 keeps a tag in the top byte
_RETRY_SECONDS = 0.002

#: A handler's coroutine. It yields while the call would block, and returns as a handler does.
CallCoroutine = Generator[None, None, int | None]
#: Returns the call's result, None to let the call continue, or a coroutine that will return one of
#: those. An OSError becomes the call's error.
Handler = Callable[["Notification"], int | CallCoroutine | None]


class Notification:
    """One system call, whose caller waits for the response."""

    def __init__(self, listener: int, data: bytes) -> None:
        self._listener, self._data = listener, data
        #: `address` is that of the calling instruction.
        self._id, self.pid, _, number, _, self.address, *self.arguments = _NOTIFICATION.unpack(data)
        self.name = _NAMES.get(number) or str(number)
        #: The arguments as C ints.
        self.ints: tuple[int, ...] = _INT_ARGUMENTS.unpack(data)

    def match_rules(self, rules: seccomp.RuleTable) -> int:
        """Return the action that `rules` give this call."""
        return rules.find_action(self.name, self.arguments, self.address)

    def is_tcp(self) -> bool:
        """Return True if the first argument is a TCP socket."""
        path = f"/proc/{self.pid}/fd/{self.ints[0]}"
        return b"TCP" in posix.getxattr(path, "system.sockprotoname")

    def forward_to(self, outbox: _socket.socket) -> None:
        """Let the dispatcher at the other end of `outbox` handle this call, and respond to it."""
        _send_descriptor(outbox, self._data, self._listener)

    def close_listener(self) -> None:
        """Make this call and all later ones fail with ENOSYS. The dispatcher must then stop."""
        posix.close(self._listener)

    def read_memory(self, pointer: int, size: int) -> bytes:
        """Return up to `size` bytes of the caller's memory: fewer at the end of a mapping."""
        try:
            return linux.read_process_memory(self.pid, pointer & _ADDRESS_MASK, size)
        except OSError:  # an older Docker refuses that call
            return self.read_proc_file("mem", size, pointer & _ADDRESS_MASK)

    def read_spans(self, *spans: tuple[int, int]) -> bytes:
        """Return all of the caller's memory at each (pointer, size), or raise EFAULT."""
        try:
            data = b"".join(self.read_memory(*span) for span in spans)
            if len(data) == sum(size for _, size in spans):
                return data
        except OSError:
            pass
        raise OSError(errno.EFAULT, "bad address")

    def read_path(self, index: int) -> bytes:
        """Return the string that argument `index` points to."""
        path, terminator, _ = self.read_memory(self.arguments[index], 256).partition(b"\0")
        if terminator:
            return path
        return self.read_memory(self.arguments[index], 4096).partition(b"\0")[0]

    def read_absolute_path(self, index: int) -> bytes:
        """Return path argument `index` as an absolute path.

        Unless `index` is 0, the preceding argument is the descriptor of the base directory.
        """
        if (path := self.read_path(index)).startswith(b"/") or not path:
            return path
        directory = self.ints[index - 1] if index else AT_FDCWD
        link = b"cwd" if directory == AT_FDCWD else b"fd/%d" % directory
        return b"%b/%b" % (posix.readlink(b"/proc/%d/%b" % (self.pid, link)), path)

    def read_proc_file(self, name: str, size: int = 1 << 16, offset: int = 0) -> bytes:
        file = posix.open(f"/proc/{self.pid}/{name}", posix.O_RDONLY)
        try:
            return posix.pread(file, size, offset)
        finally:
            posix.close(file)

    def read_status(self) -> dict[str, str]:
        """Return the fields of the calling thread's status file."""
        lines = self.read_proc_file("status").decode(errors="replace").split("\n")
        return {name: value.strip() for name, _, value in (line.partition(":") for line in lines)}

    def write_memory(self, pointer: int, data: bytes) -> None:
        file = posix.open(f"/proc/{self.pid}/mem", posix.O_RDWR)
        try:
            self.check_pending()  # otherwise the pid could be another process's by now
            posix.pwrite(file, data, pointer & _ADDRESS_MASK)
        finally:
            posix.close(file)

    def check_pending(self) -> None:
        """Raise FileNotFoundError if the caller no longer waits for the response."""
        linux.ioctl(self._listener, _IS_VALID, struct.pack("Q", self._id))

    def is_interrupted(self) -> bool:
        """Return True if a signal is pending. Only a fatal one ends the caller's wait by itself."""
        status = self.read_status()
        pending = int(status["SigPnd"], 16)
        if status["Tgid"] == status["Pid"]:  # the kernel prefers the main thread
            pending |= int(status["ShdPnd"], 16)
        return bool(pending & ~int(status["SigBlk"], 16))

    def add_descriptor(self, descriptor: int, flags: int, replacing: int | None = None) -> int:
        """Copy `descriptor` into the caller, close-on-exec if `flags` has O_CLOEXEC."""
        target = (0, descriptor, 0) if replacing is None else (1, descriptor, replacing)
        request = struct.pack("QIIII", self._id, *target, flags & posix.O_CLOEXEC)
        return linux.ioctl(self._listener, _ADD_DESCRIPTOR, request)

    def send_response(self, result: int | None, error: int = 0) -> None:
        response = struct.pack("QqiI", self._id, result or 0, -error, result is None)
        try:
            linux.ioctl(self._listener, SEND, response)
        except InterruptedError:  # while it waited for the listener's lock
            self.send_response(result, error)
        except (FileNotFoundError, BlockingIOError):  # the caller no longer waits for one
            pass


def _receive_call(listener: int) -> bytes:
    linux.ioctl(listener, RECEIVE, data := bytes(NOTIFICATION_BYTES))
    return data


class CallDispatcher:
    """Passes each notification to `handler`, from every listener that is sent to `inbox`.

    `receive` returns a listener's next notification, or b"" if it has responded to that itself.
    """

    def __init__(
        self,
        inbox: _socket.socket,
        handler: Handler,
        receive: Callable[[int], bytes] = _receive_call,
    ) -> None:
        self._inbox, self._handler, self._receive = inbox, handler, receive
        self._blocked: dict[Notification, CallCoroutine] = {}

    def run(
        self,
        stop_events: Mapping[int, int] | None = None,
        run_timers: Callable[[], float | None] = lambda: None,
    ) -> None:
        """Return when the inbox has no sender and no filter has a user.

        `stop_events` maps descriptors to the poll events that end it earlier. `run_timers` is
        called before each wait, and returns the timeout in seconds.
        """
        inbox, stop_events = self._inbox.fileno(), stop_events or {}
        sources, poll = {inbox}, select.poll()
        for descriptor, events in {inbox: select.POLLIN, **stop_events}.items():
            poll.register(descriptor, events)
        while sources:
            for call, work in [*self._blocked.items()] if self._blocked else ():
                self._advance_call(call, work)
            timeout = run_timers()
            timeout = _RETRY_SECONDS if self._blocked else timeout
            for descriptor, events in poll.poll(timeout and 1000 * timeout):
                if descriptor in stop_events:
                    return
                if descriptor != inbox and events & select.POLLIN:
                    try:
                        if data := self._receive(descriptor):
                            self._advance_call(Notification(descriptor, data))
                    except (FileNotFoundError, InterruptedError):  # the caller no longer waits
                        pass
                elif descriptor == inbox and (listeners := self._read_inbox()) is not None:
                    for listener in listeners:
                        sources.add(listener)
                        poll.register(listener, select.POLLIN)
                else:
                    sources.remove(descriptor)
                    poll.unregister(descriptor)
                    if descriptor != inbox:
                        posix.close(descriptor)

    def _advance_call(self, call: Notification, work: CallCoroutine | None = None) -> None:
        """Start handling `call`, or resume its blocked `work`. Respond unless it blocks."""
        result, error = None, 0
        try:
            if work:
                del self._blocked[call]
                call.check_pending()
                if call.is_interrupted():
                    work.throw(OSError(errno.EINTR, "a signal is pending"))
            outcome = work or self._handler(call)
            if isinstance(outcome, GeneratorType):
                next(outcome)
                self._blocked[call] = outcome
                return
            result = outcome if isinstance(outcome, int) else None
        except StopIteration as end:
            result = end.value
        except OSError as failure:
            result, error = 0, failure.errno or errno.EPERM
        except (OverflowError, ValueError, struct.error):
            result, error = 0, errno.EINVAL
        call.send_response(result, error)

    def _read_inbox(self) -> list[int] | None:
        """Return the listeners to poll from now on, or None at the end of the inbox."""
        sizes = NOTIFICATION_BYTES, _socket.CMSG_SPACE(4)
        data, controls, _, _ = self._inbox.recvmsg(*sizes, _socket.MSG_CMSG_CLOEXEC)
        if not controls:
            return None
        listener = memoryview(controls[0][2]).cast("i")[0]
        if len(data) == NOTIFICATION_BYTES:  # forwarded, to a handler that does not block
            self._advance_call(Notification(listener, data))
            posix.close(listener)
            return []
        try:  # noqa: SIM105
            linux.call_libc("ioctl", listener, _SET_FLAGS, _SYNC_WAKE_UP)
        except OSError:  # before Linux 6.6; it only lowers the latency
            pass
        return [listener]


def send_listener(outbox: int, listener: int) -> None:
    """Send `listener` to the dispatcher whose inbox is the peer of socket `outbox`. Close it."""
    channel = _socket.socket(fileno=outbox)
    try:
        _send_descriptor(channel, b"\0", listener)
    finally:
        channel.detach()
        posix.close(listener)


def _send_descriptor(channel: _socket.socket, data: bytes, descriptor: int) -> None:
    rights = (_socket.SOL_SOCKET, _socket.SCM_RIGHTS, linux.pack_words(descriptor, size=4))
    _socket.socket.sendmsg(channel, [data], [rights])
