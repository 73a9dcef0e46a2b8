"""The wire format between the host and a sandbox's agent.

A frame is a kind, a length and a payload. Messages are JSON, one per line. The host treats all
input as untrusted and enforces the limits defined here.
"""

import contextlib
import json
import re
from collections.abc import Callable, Iterator
from typing import Any, Generic

from pytest_sandbox.errors import SandboxError
from pytest_sandbox.protocol.codec import FrameCodec
from pytest_sandbox.protocol.structs import S, Struct, as_list, from_list

#: Frame kinds. AGENT and WORKER frames carry message streams, split at any byte. FILE frames carry
#: the content of the last named file.
AGENT, WORKER, STDIN, STDOUT, STDERR, FILE = range(1, 7)
MAX_FRAME = 1 << 20
MAX_MESSAGE = 256 << 20
MAX_VALUES = 4_000_000
#: Terminates a truncated line so that the reader skips it. JSON never contains this character.
RETRACTION = "\x18\n"
_RETRACTED = RETRACTION.rstrip("\n").encode()
_CODEC = FrameCodec("!BI", range(AGENT, FILE + 1), MAX_FRAME)
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)


class WireError(SandboxError):
    """A sandbox violated the protocol."""

    def __str__(self) -> str:
        return f"the sandbox sent {self.args[0]}, so it is no longer trusted"


@contextlib.contextmanager
def wrap_decode_errors() -> Iterator[None]:
    """Convert exceptions raised while decoding a malformed message to WireError."""
    try:
        yield
    except (TypeError, ValueError, LookupError, AttributeError, AssertionError) as error:
        raise WireError(f"a malformed message ({error!r:.200})") from error
    except (RecursionError, OverflowError):
        raise WireError("a message that is nested too deeply or holds too large a number") from None


def encode_frames(kind: int, payload: bytes) -> bytes:
    parts = (payload[start : start + MAX_FRAME] for start in range(0, len(payload), MAX_FRAME))
    return b"".join(_CODEC.encode_frame(kind, payload=part) for part in parts)


def encode_message(message: Struct) -> bytes:
    return json.dumps(message, default=as_list).encode() + b"\n"


class FrameReader:
    """Incrementally splits a byte stream into frames."""

    def __init__(self) -> None:
        self._pending = bytearray()

    def feed_bytes(self, data: bytes) -> Iterator[tuple[int, bytes]]:
        self._pending += data
        try:
            yield from _CODEC.pop_frames(self._pending)
        except ValueError as error:
            raise WireError(str(error)) from None


class MessageReader(Generic[S]):
    """Incrementally decodes messages of class `base`. `translate` edits the JSON first."""

    def __init__(self, base: type[S], translate: Callable[[str], str] = str) -> None:
        self._base = base
        self._translate = translate
        self._pending = bytearray()

    def clear_buffer(self) -> None:
        self._pending.clear()

    def feed_bytes(self, data: bytes) -> Iterator[S]:
        """Yield each message that `data` completes. Raises WireError."""
        with wrap_decode_errors():
            for value in self._parse_lines(data):
                yield from_list(self._base, value)

    def _parse_lines(self, data: bytes) -> Iterator[Any]:
        if len(self._pending) + len(data) > MAX_MESSAGE:
            raise WireError(f"a message of over {MAX_MESSAGE >> 20} MiB")
        complete, newline, rest = data.rpartition(b"\n")
        if not newline:
            self._pending += data
            return
        lines, self._pending = b"".join((self._pending, complete)), bytearray(rest)
        try:
            # One call for all the lines is much faster than one for each.
            messages = _parse_json(lines.replace(b"\n", b","), self._translate)
        except WireError:
            # Deliver the messages before the invalid line, or the wrong test would be blamed.
            intact = (line for line in lines.split(b"\n") if not line.endswith(_RETRACTED))
            yield from (
                message for line in intact for message in _parse_json(line, self._translate)
            )
        else:
            yield from messages


def _parse_json(text: bytes, translate: Callable[[str], str]) -> Any:
    if _has_too_many_values(text):
        raise WireError(f"a message of over {MAX_VALUES:,} values")
    try:
        return json.loads(f"[{translate(text.decode('ascii'))}]")
    except RecursionError:
        raise WireError("a message that is nested too deeply") from None
    except ValueError as error:
        raise WireError(f"a message that is not JSON ({error})") from None


def _has_too_many_values(text: bytes) -> bool:
    """Return True above MAX_VALUES. Length is no bound: `[[],[],...` expands 20x in memory."""

    def count_values(data: bytes) -> int:
        return data.count(b",") + data.count(b"[") + data.count(b"{")

    if len(text) <= MAX_VALUES or count_values(text) <= MAX_VALUES:
        return False
    values = position = 0
    for string in _STRING.finditer(text):
        values += max(1, count_values(text[position : string.start()]))
        position = string.end()
        if values > MAX_VALUES:
            return True
    return values + count_values(text[position:]) > MAX_VALUES
