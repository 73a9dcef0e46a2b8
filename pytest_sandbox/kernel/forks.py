"""The steps that the launcher, the agent and the worker share when they fork."""

import _signal as signal  # type: ignore[import-not-found]  # `signal` imports enum
import os


def wait_for_exit(pid: int) -> int:
    """Return the exit status of the child `pid`, which is negative for a signal."""
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def reap_children() -> dict[int, int]:
    """Return the exit status of each child that has exited, by pid, without blocking."""
    statuses = {}
    try:
        while (result := os.waitpid(-1, os.WNOHANG))[0]:
            statuses[result[0]] = os.waitstatus_to_exitcode(result[1])
    except ChildProcessError:
        pass
    return statuses


def create_sigchld_pipe() -> int:
    """Return a descriptor that becomes readable when a child exits."""
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    return reader


def set_standard_streams(descriptors: list[int]) -> None:
    for target, descriptor in enumerate(descriptors):
        os.dup2(descriptor, target)


def close_other_descriptors() -> None:
    """Close every descriptor except the standard streams."""
    os.closerange(3, 1 + max(map(int, os.listdir("/dev/fd"))))


def set_write_error_signals(*, is_ignored: bool) -> None:
    """Ignore SIGPIPE and SIGXFSZ as Python does, or set the default that other programs expect."""
    for signal_number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(signal_number, signal.SIG_IGN if is_ignored else signal.SIG_DFL)
