"""Detects private keys by content, regardless of file name."""

import binascii
import os
import re
from collections.abc import Iterator

_BLOCK_SIZE = 128 << 10
#: Bytes searched at each end of a long text file. For a binary file, one block is searched.
_TEXT_SEARCH_BYTES = 64 << 20
#: Overlap between blocks, longer than the first lines of any key.
_OVERLAP = 2048
# ELF and Mach-O magic numbers. Binaries are skipped: libraries embed keys for self-tests.
_EXECUTABLE_MAGIC = (b"\x7fELF", b"\xcf\xfa\xed\xfe", b"\xca\xfe\xba\xbe")
_BASE64 = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/=\r\n"
_BEGIN_IN_BASE64 = b"LS0tLS1CRUdJTi"

# A pattern is compiled only after a substring search finds its marker. Each requires key material
# after the marker, because parsers and manuals contain the markers too.
_ARMOURED = (
    rb"BEGIN [A-Z\d ]{0,40}PRIVATE KEY(?: BLOCK)? ?-{4,5}+(?:"
    # A line of base64 before the closing dashes, however it is quoted, indented or escaped.
    rb"(?:(?!----).){0,400}?(?=[a-z\d+/\\%]{0,20}+[A-Z])[A-Za-z\d+/\\%]{48}"
    # Or short lines that fill the room between the markers, unless they are a placeholder.
    rb"|(?:\s|\\+[nr])++(?!(?i:xxx|your))(?:[\w+/=][\w+/=-]*+(?:\s|\\+[nr])++){1,200}+-+ ?END)"
)
_ANYWHERE = {
    b"PRIVATE KEY": _ARMOURED,  # PEM, OpenSSH, SSH2 and PGP
    b"PuTTY-User-Key-File-": rb"PuTTY-User-Key-File-\d: (?:ssh|ecdsa|sk)-[\w@.-]+[\s\\]",
    b"AGE-SECRET-KEY-1": rb"AGE-SECRET-KEY-1[A-Z\d]{58}",
}
_NEAR_THE_START = {
    b"PRIVATE KEY": rb"\A\s*+-+ ?BEGIN [A-Z\d ]{0,40}PRIVATE KEY[A-Z ]{0,6}-+\s++[\w+/]",  # a part
    b'"kty': rb'"(?:d|k)\\?"\s{0,8}:\s{0,8}\\?"[\w-]{40}',  # JSON Web Key
    b"<InverseQ>": rb"<InverseQ>[A-Za-z\d+/]{40}",  # .NET's XML
}
_BINARY_STARTS = (b"\x30", b"\x94", b"\x95", b"\xc5")
_DER_SEQUENCE = rb"\x30(?:[\x00-\x7f]|\x81.|\x82..)"
_BINARY = b"|".join(
    [
        _DER_SEQUENCE + rb"\x02\x01[\x00\x01](?:\x30.\x06|\x02[\x81\x82]|\x04[\x20\x30\x42])",
        _DER_SEQUENCE + rb"\x02\x01\x03\x30",  # PKCS #12
        _DER_SEQUENCE * 2 + rb"\x06\x09\x2a\x86\x48\x86\xf7\x0d\x01\x05",  # encrypted PKCS #8
        # PGP's packet for a secret key, with the size or the curve that follows its algorithm.
        rb"(?:\x94.|\x95..|\xc5..?)\x04.{4}"
        rb"(?:[\x01\x11][\x04\x08\x0c\x10]\x00|[\x13\x16][\x05-\x0a][\x2a\x2b])",
    ]
)


def has_private_key(descriptor: int, size: int) -> bool:
    """Return True if the open file of `size` bytes contains a private key."""
    head = os.pread(descriptor, _BLOCK_SIZE, 0)
    if head.startswith(_EXECUTABLE_MAGIC):
        return False
    if any(map(_is_key_file_start, _iter_decodings(head))):
        return True
    end = _BLOCK_SIZE if b"\0" in head else _TEXT_SEARCH_BYTES
    middle = max(_BLOCK_SIZE, min(end, size))
    offsets = (
        *range(_BLOCK_SIZE, middle, _BLOCK_SIZE),
        *range(max(middle, size - end), size, _BLOCK_SIZE),
    )
    return any(
        _has_key(os.pread(descriptor, _BLOCK_SIZE + _OVERLAP, start - _OVERLAP))
        for start in offsets
    )


def _iter_decodings(head: bytes) -> Iterator[bytes]:
    """Yield `head` unchanged, then decoded if the whole file is UTF-16 or base64."""
    yield head
    if head.startswith((b"\xff\xfe", b"\xfe\xff")):  # as PowerShell writes
        yield head.decode("utf-16", "replace").encode()
    elif len(head) >= 64 and not head[:256].translate(None, _BASE64):
        yield _decode_base64(head[: 8 * _OVERLAP])


def _is_key_file_start(head: bytes) -> bool:
    is_binary_key = head.startswith(_BINARY_STARTS) and re.match(_BINARY, head, re.DOTALL)
    return bool(is_binary_key) or _matches_any(_NEAR_THE_START, head) or _has_key(head)


def _has_key(block: bytes) -> bool:
    if _matches_any(_ANYWHERE, block):
        return True
    # Kubernetes keeps both keys and certificates as base64 of their PEM text.
    encoded = block.split(_BEGIN_IN_BASE64)[1:]
    return any(
        _matches_any(_ANYWHERE, _decode_base64(_BEGIN_IN_BASE64 + chunk[:512])) for chunk in encoded
    )


def _matches_any(patterns: dict[bytes, bytes], block: bytes) -> bool:
    for marker, pattern in patterns.items():
        if block.rfind(marker) >= 0 and re.search(pattern, block, re.DOTALL):  # rfind is quicker
            return True
    return False


def _decode_base64(base64: bytes) -> bytes:
    """Decode the longest valid prefix of possibly truncated base64."""
    letters = base64.partition(b"=")[0]
    letters = letters.translate(None, letters.translate(None, _BASE64) + b"\r\n")
    return binascii.a2b_base64(letters[: len(letters) // 4 * 4])
