"""Length-prefixed frames. Remote machines receive this module as source, so it imports little."""

from __future__ import annotations

import struct

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import IO


class FrameCodec:
    """Frames whose header has the `struct` format `header_format`: a kind first, the length last.

    Decoding raises ValueError for a kind outside `kinds` or a length above `max_length`.
    """

    def __init__(
        self, header_format: str, kinds: range = range(256), max_length: int = 1 << 32
    ) -> None:
        self._header = struct.Struct(header_format)
        self._kinds, self._max_length = kinds, max_length

    def encode_frame(self, *fields: int, payload: bytes = b"") -> bytes:
        return self._header.pack(*fields, len(payload)) + payload

    def read_frame(self, read: Callable[[int], bytes]) -> tuple[list[int], bytes]:
        """Return the next frame's header fields and payload. Raises EOFError if `read` ends."""
        *fields, length = self._decode_header(_read_exactly(read, self._header.size))
        return fields, _read_exactly(read, length)

    def pop_frames(self, buffer: bytearray) -> Iterator[tuple[int, bytes]]:
        """Remove each complete frame from the start of `buffer`, and yield its kind and payload."""
        while len(buffer) >= self._header.size:
            fields = self._decode_header(buffer)
            if len(buffer) < (end := self._header.size + fields[-1]):
                return
            payload = bytes(buffer[self._header.size : end])
            del buffer[:end]
            yield fields[0], payload

    def _decode_header(self, data: bytes | bytearray) -> tuple[int, ...]:
        fields = self._header.unpack_from(data)
        if fields[0] not in self._kinds or fields[-1] > self._max_length:
            raise ValueError(f"{bytes(data[:60])!r} where a frame should begin")
        return fields


def _read_exactly(read: Callable[[int], bytes], size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (chunk := read(size - len(data))):
            raise EOFError
        data += chunk
    return data


def write_all(sink: IO[bytes], data: bytes) -> None:
    """Write all of `data` to the unbuffered `sink`."""
    view = memoryview(data)
    while view:
        view = view[sink.write(view) :]
