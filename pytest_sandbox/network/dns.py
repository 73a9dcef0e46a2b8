"""The subset of the DNS message format needed to answer a single question."""

import struct
from collections.abc import Sequence
from typing import NamedTuple

PORT = 53
A, AAAA = 1, 28
SERVER_FAILURE, NO_SUCH_NAME = 2, 3
_HEADER = 12
#: The number of addresses that fit in the 512 bytes that every client accepts.
_MAX_ANSWERS = 8
_TTL_SECONDS = 30


class Question(NamedTuple):
    """The question section of a DNS query."""

    #: In lower case, without the final dot.
    name: str
    record_type: int
    #: The query up to the end of the question.
    head: bytes

    def build_query(self) -> bytes:
        """Return a query with only this question, and an EDNS record allowing large replies."""
        large_replies = struct.pack("!BHHIH", 0, 41, 4096, 0, 0)
        return self.head[:6] + struct.pack("!3H", 0, 0, 1) + self.head[_HEADER:] + large_replies

    def build_reply(self, addresses: Sequence[bytes] = (), error: int = 0) -> bytes:
        addresses = addresses[:_MAX_ANSWERS]
        response, recursion_available, same_name = 0x8000, 0x80, 0xC000 | _HEADER
        flags = response | (self.head[2] & 1) << 8 | recursion_available | error
        header = self.head[:2] + struct.pack("!5H", flags, 1, len(addresses), 0, 0)
        answers = (
            struct.pack("!3HIH", same_name, self.record_type, 1, _TTL_SECONDS, len(address))
            + address
            for address in addresses
        )
        return header + self.head[_HEADER:] + b"".join(answers)


def parse_question(query: bytes) -> Question | None:
    """Return None unless `query` is a standard query with one question about a plain name."""
    if len(query) <= _HEADER or query[2] & 0xF8 or query[4:6] != b"\0\1":
        return None
    labels, offset = [], _HEADER
    while offset < len(query) and 0 < query[offset] < 64:
        labels.append(query[offset + 1 : (offset := offset + 1 + query[offset])])
    if query[offset : offset + 1] != b"\0" or len(query) < offset + 5 or offset > _HEADER + 254:
        return None
    # A dot or NUL inside a label would make the checked name differ from the queried name.
    if not all(33 <= byte < 127 and byte != ord(".") for label in labels for byte in label):
        return None
    record_type = int.from_bytes(query[offset + 1 : offset + 3])
    return Question(b".".join(labels).decode().lower(), record_type, query[: offset + 5])
