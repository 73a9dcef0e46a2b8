"""The host-side interface to a process in a sandbox."""

from typing import IO, Protocol


class Process(Protocol):
    """The part of `subprocess.Popen(..., bufsize=0)` that we use.

    The streams are unbuffered and binary-safe, and their `fileno()` works with `selectors`.
    """

    @property
    def stdin(self) -> IO[bytes]: ...

    @property
    def stdout(self) -> IO[bytes]: ...

    @property
    def stderr(self) -> IO[bytes]: ...

    def kill(self) -> None: ...

    def wait(self) -> int:
        """Return the exit status. Raises SandboxError with the cause if the sandbox was lost."""
