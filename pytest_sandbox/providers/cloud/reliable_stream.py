"""A reliable byte stream over ASCII lines that may be lost, truncated or duplicated.

Both ends run this module. It is sent as source, so it uses only the standard library.
"""

from __future__ import annotations

import base64
import threading
import time
import zlib

from pytest_sandbox.clock import monotonic

_MARK = "~1"  # the format's version; other output of the machine's shell lacks it
_LINE_BYTES = 32 << 10  # Daytona's 0.x SDK disconnects on a message over 64 KiB
_BATCH_BYTES = 512 << 10
_SAMPLE_BYTES = 512
_MAX_LINE_LENGTH = 2 * _LINE_BYTES
# A short delay that lets a burst of writes share one request.
_GATHER_SECONDS = 0.003


class ReliableStream:
    """One end of the stream. Writes never block: `Mux` bounds the data in flight.

    A line holds: marker, sequence number, offset, bytes received, replay flag, data, checksum.
    """

    def __init__(self, heartbeat: float) -> None:
        self._heartbeat = heartbeat
        self._changed = threading.Condition()
        self._unconfirmed = bytearray()
        self._inbox = bytearray()
        self._confirmed = self._sent = self._received = 0
        self._lines_sent = self._newest_line = 0
        self._needs_replay = self._needs_ack = False
        self._last_gap = (-1, 0.0)
        self.closed = False
        #: The time at which the peer last sent a new line.
        self.last_received = monotonic()

    def write(self, data: bytes) -> None:
        with self._changed:
            if not self.closed:
                self._unconfirmed += data
                self._changed.notify_all()

    def read(self, size: int) -> bytes:
        with self._changed:
            self._changed.wait_for(lambda: self._inbox or self.closed)
            data = bytes(self._inbox[:size])
            del self._inbox[:size]
            return data

    def close(self) -> None:
        with self._changed:
            self.closed = True
            self._changed.notify_all()

    def request_replay(self) -> None:
        with self._changed:
            self._needs_replay = True
            self._changed.notify_all()

    def reset_send_offset(self) -> None:
        """Schedule all unacknowledged data for retransmission."""
        with self._changed:
            self._sent = self._confirmed
            self._changed.notify_all()

    def wait_for_lines(self) -> str:
        """Wait for pending data or a heartbeat, and return the lines to send; "" once closed."""
        with self._changed:
            self._changed.wait_for(self._has_pending_output, self._heartbeat)
        time.sleep(_GATHER_SECONDS)
        with self._changed:
            start = self._sent - self._confirmed
            batch = bytes(self._unconfirmed[start : start + _BATCH_BYTES])
            if self.closed and not batch:
                return ""
            lines = [""]  # terminates a partial line from a failed write
            for offset in range(0, len(batch) or 1, _LINE_BYTES):
                lines.append(self._encode_line(batch[offset : offset + _LINE_BYTES]))
            return "\n".join(lines) + "\n"

    def process_line(self, line: str) -> bool:
        """Process a line from the peer. Return False if it is corrupt or not a protocol line."""
        body, _, checksum = line.strip().rpartition(" ")
        try:
            mark, *numbers, packed = body.split(" ")
            number, offset, confirmed, replay = map(int, numbers)
            if mark != _MARK or int(checksum) != zlib.crc32(body.encode()):
                return False
            data = zlib.decompressobj().decompress(base64.b64decode(packed), _LINE_BYTES)
        except (ValueError, zlib.error):
            return False
        with self._changed:
            if number > self._newest_line:
                self._newest_line, self.last_received = number, monotonic()
                self._process_ack(confirmed, replay=bool(replay))
                self._process_data(offset, data)
                self._changed.notify_all()
        return True

    def _has_pending_output(self) -> bool:
        has_unsent = self._sent < self._confirmed + len(self._unconfirmed)
        return has_unsent or self._needs_replay or self._needs_ack or self.closed

    def _encode_line(self, data: bytes) -> str:
        self._lines_sent += 1
        numbers = f"{self._lines_sent} {self._sent} {self._received} {self._needs_replay:d}"
        # Uploaded files are already compressed; recompressing would take longer than sending.
        is_incompressible = len(zlib.compress(data[-_SAMPLE_BYTES:], 1)) > _SAMPLE_BYTES
        packed = zlib.compress(data, 0 if is_incompressible else 1)
        body = f"{_MARK} {numbers} {base64.b64encode(packed).decode()}"
        self._sent += len(data)
        self._needs_replay = self._needs_ack = False
        return f"{body} {zlib.crc32(body.encode())}"

    def _process_ack(self, confirmed: int, *, replay: bool) -> None:
        newly = min(max(confirmed - self._confirmed, 0), len(self._unconfirmed))
        del self._unconfirmed[:newly]
        self._confirmed += newly
        self._sent = self._confirmed if replay else max(self._sent, self._confirmed)
        self._needs_ack |= replay

    def _process_data(self, offset: int, data: bytes) -> None:
        if offset <= self._received:
            fresh = data[self._received - offset :]
            self._inbox += fresh
            self._received += len(fresh)
            return
        # Every line in flight reveals the same gap. Request a replay once per heartbeat.
        gap_offset, gap_time = self._last_gap
        if gap_offset != self._received or self.last_received - gap_time > self._heartbeat:
            self._last_gap = (self._received, self.last_received)
            self._needs_replay = True


class LineBuffer:
    """Reassembles the lines of one connection from arbitrary chunks of text."""

    def __init__(self) -> None:
        self._partial = ""

    def feed_text(self, text: str) -> list[str]:
        *complete, partial = (self._partial + text).split("\n")
        self._partial = partial[-_MAX_LINE_LENGTH:]
        return [line for line in complete if line]
