"""The sandbox specification that the host sends to a launcher, and its wire format."""

import _socket
import marshal
import os
import sys

from pytest_sandbox.protocol.codec import FrameCodec

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Mapping
    from typing import Any

_CODEC = FrameCodec("!BI")
# The kinds of mount plan entry.
READ = "read"  # a host path, read-only
WRITE = "write"  # a host path, writable
DEVICE = "device"  # a host device
PROJECT = "project"  # a disposable view of the host directory
CHANGES = "changes"  # the changes made to that view
PRIVATE = "private"  # a new writable directory
DIRECTORY = "directory"  # a new read-only directory
FILE = "file"  # a new file; the data is its content
LINK = "link"  # the data is its target
PROC = "proc"
DEV = "dev"

#: Real path -> (kind, data). A deeper path is mounted over its ancestors.
Plan = dict[str, tuple[str, bytes]]

#: The launcher's standard streams are one socket to the host. Any byte other than READY is part of
#: an error message.
CHANNEL = 0
READY = b"\0"
KILL = 9  # importing `signal` would import enum
_MAX_DESCRIPTORS = 253
#: The name of `Spec.cached_copies` in the cache directory.
CACHED_COPIES = "copies"


class ScratchPaths:
    """The layout of the scratch directory, for mechanisms without a private root."""

    def __init__(self, scratch: str, project: str) -> None:
        #: Mirrors the host's `/`, so that relative paths can leave the project.
        self.mirror = f"{scratch}/root"
        self.root = self.mirror + project
        self.home, self.temp = f"{scratch}/home", f"{scratch}/tmp"
        #: Prepended to PYTHONPATH.
        self.startup = f"{scratch}/startup"


class Spec:
    """The specification of the sandbox that a launcher builds."""

    #: bwrap or sandbox-exec, for the mechanisms that need one.
    program: str
    plan: Plan
    project: str
    #: False if an overlay could not copy up some path of the project, because of its owner.
    can_overlay: bool
    #: Paths in the project that the sandbox must not have.
    hidden: list[str]
    #: A directory on disk, for the launcher to create if it needs one, and to remove.
    scratch: str
    #: A scratch directory of the host's, which its last owner removes, or "".
    shared_scratch: str
    #: The git directories if the project's `.git` is only a pointer: worktree first, then common.
    history: list[str]
    #: The cache directory for project copies, or "" if caching is disabled.
    cached_copies: str
    #: Project secrets that this sandbox may read, and that a cached copy must not contain.
    revealed: list[str]
    #: True if every external host is allowed.
    network: bool
    #: True if any external host is allowed. None under simulation, where no packets are captured.
    reaches_outside: bool | None
    memory: int | None
    hostname: str
    #: File name in /proc/self -> its content, or None to hide the file.
    proc_self: dict[str, bytes | None]
    #: Addresses on the private loopback whose listening sockets go to the host.
    listeners: list[tuple[str, int]]
    host_ports: tuple[int, ...]
    newest_landlock: int
    #: Whether Landlock's filter also passes on the calls that look for a file.
    observes: bool
    #: How many sandboxes share this one's process cap.
    sandbox_count: int
    #: For a nested sandbox, the pid of its parent's launcher, and that of its init process there.
    parent: tuple[int, int] | None

    def __init__(self, **fields: object) -> None:
        vars(self).update(fields)


def filter_startup_variables(env: "Mapping[str, str]") -> dict[str, str]:
    """Return the variables that Python, libc or coverage.py's .pth file read at start-up."""
    prefixes = ("PYTHON", "LANG", "LC_", "TZ", "LD_", "MALLOC_", "GLIBC_", "COV")
    ignored = "PYTHONUSERBASE"  # the sandbox has it only if the host uses it
    return {
        name: value for name, value in env.items() if name.startswith(prefixes) and name != ignored
    }


def find_parent_entry(plan: Plan, path: str) -> str:
    """Return the nearest ancestor of `path` that is in `plan`, or "/"."""
    while (path := path[: path.rfind("/")]) and path not in plan:
        pass
    return path or "/"


def build_command(mechanism: str, resumed: "tuple[Any, ...]" = ()) -> list[str]:
    """Return a launcher's argv. With `resumed`, that of the second launcher inside."""
    directory = os.path.realpath(__file__).rpartition("/pytest_sandbox/")[0]
    code = f"import sys; sys.path.append(sys.argv[1]); from {__package__}.main import main; main()"
    python = [os.path.abspath(sys.executable), "-IS", f"-Xutf8={sys.flags.utf8_mode}", "-c", code]
    return [*python, directory, mechanism, marshal.dumps(resumed).hex()]


def encode_message(value: "Any") -> bytes:
    return _CODEC.encode_frame(0, payload=marshal.dumps(value))


def receive_message(descriptor: int) -> "Any":
    """Read one marshalled value from the host. The host never unmarshals launcher data."""
    return marshal.loads(_CODEC.read_frame(lambda size: os.read(descriptor, size))[1])


def send_descriptors(
    channel: _socket.socket, descriptors: "Iterable[int]", byte: bytes = READY
) -> None:
    """Send `byte` with `descriptors` over `channel`.

    On macOS, a socket among them must stay open here until the peer has received it.
    """
    if packed := b"".join(number.to_bytes(4, sys.byteorder) for number in descriptors):
        channel.sendmsg([byte], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, packed)])
    else:
        channel.send(byte)


def receive_descriptors(channel: _socket.socket) -> tuple[bytes, list[int]]:
    """Return one byte (b"" at EOF) and the descriptors that were sent with it."""
    byte, ancillary, _, _ = channel.recvmsg(1, _socket.CMSG_SPACE(4 * _MAX_DESCRIPTORS))
    descriptors = [number for _, _, packed in ancillary for number in memoryview(packed).cast("i")]
    for number in descriptors:
        os.set_inheritable(number, False)
    return byte, descriptors
