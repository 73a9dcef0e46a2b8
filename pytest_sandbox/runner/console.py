"""Connects the host's standard streams to a sandbox."""

import contextlib
import os
import signal
import sys
from collections.abc import Callable, Iterator

from pytest_sandbox.protocol.to_guest import Resize, Start
from pytest_sandbox.protocol.to_host import Output

# Reading the umask changes it for a moment, so do that before any thread of ours creates files.
_UMASK = os.umask(0o077) if os.name == "posix" else 0o022
if os.name == "posix":
    os.umask(_UMASK)


def build_start_message(command: list[str] | None, *fds: int) -> Start:
    """Return a `Start` that requests a terminal for each of `fds` that is one on the host."""
    terminals = [fd for fd in fds if os.isatty(fd)] if os.name == "posix" else []
    return Start(
        command, terminals, _get_terminal_size(terminals[0]) if terminals else (24, 80), _UMASK
    )


def show_output(output: Output) -> None:
    stream = sys.stderr if output.is_stderr else sys.stdout
    sys.stdout.flush()
    if hasattr(stream, "buffer"):
        stream.buffer.write(output.data)
    else:
        stream.write(output.data.decode(errors="replace"))
    stream.flush()


def read_input() -> bytes:
    """Return the available bytes on stdin, or b"" at end of file."""
    with contextlib.suppress(OSError):
        return os.read(0, 1 << 16)
    return b""


def is_in_background() -> bool:
    """Return True in a background job, where reading the terminal would raise SIGTTIN."""
    with contextlib.suppress(OSError, AttributeError):
        return os.tcgetpgrp(0) != os.getpgrp()
    return False


def is_interactive() -> bool:
    return os.name == "posix" and os.isatty(0) and os.isatty(1) and not is_in_background()


@contextlib.contextmanager
def use_raw_terminal(send: Callable[[Resize], None]) -> Iterator[None]:
    """Enter raw mode, so all keys, including Ctrl-C, go to the sandbox's terminal."""
    import termios
    import tty

    settings = termios.tcgetattr(0)
    previous_handler = signal.signal(
        signal.SIGWINCH, lambda *_: send(Resize(_get_terminal_size(0)))
    )
    tty.setraw(0, termios.TCSADRAIN)
    try:
        yield
    finally:
        termios.tcsetattr(0, termios.TCSADRAIN, settings)
        signal.signal(signal.SIGWINCH, previous_handler)


def _get_terminal_size(terminal: int) -> tuple[int, int]:
    columns, rows = os.get_terminal_size(terminal)
    return rows, columns
