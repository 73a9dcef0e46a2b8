import io
import os
import random
import struct
import threading

import pytest

from pytest_sandbox.providers.cloud.reliable_stream import LineBuffer, ReliableStream
from pytest_sandbox.providers.transport.mux import Mux
from pytest_sandbox.threads import start_thread


def inject_damage(text, history, rng):
    """Drop, truncate, corrupt or repeat lines, or mix in shell output."""
    history.append(text)
    cut = rng.randrange(len(text))
    return rng.choice(
        [
            *[text] * 4,
            "",
            text[:cut],
            text[cut:],
            f"{text[:cut]}\N{REPLACEMENT CHARACTER}{text[cut + 1 :]}",
            text * 2,
            rng.choice(history) + text,
            f"Welcome!\n~1 1 1 1 1 1 1\n{text}",
        ]
    )


@pytest.mark.parametrize("seed", range(5))
def test_every_byte_arrives_once_and_in_order(seed):
    rng = random.Random(seed)
    ends = (ReliableStream(heartbeat=0.001), ReliableStream(heartbeat=0.001))
    sent = [rng.randbytes(700_000) for _ in ends]

    def forward_lines(source, sink, rng):
        lines, history = LineBuffer(), []
        for text in iter(source.wait_for_lines, ""):
            assert text.isascii()
            for line in lines.feed_text(inject_damage(text, history, rng)):
                sink.process_line(line)

    for pair in (ends, ends[::-1]):
        start_thread(forward_lines, *pair, random.Random(rng.random()))
    for offset in range(0, 700_000, 70_000):
        for end, data in zip(ends, sent, strict=True):
            end.write(data[offset : offset + 70_000])
        for end, data in zip(ends[::-1], sent, strict=True):
            received = b""
            while len(received) < 70_000:
                received += end.read(1 << 20)
            assert received == data[offset : offset + 70_000]
    for end in ends:
        end.close()


def test_an_old_line_is_no_sign_of_life():
    sender, receiver = ReliableStream(0), ReliableStream(0)
    line = sender.wait_for_lines()
    assert receiver.process_line(line)
    receiver.last_received = 0
    assert receiver.process_line(line)
    assert receiver.last_received == 0


def test_a_pipe_that_nobody_reads_holds_up_only_itself():
    outbound, inbound = ReliableStream(0), ReliableStream(0)
    for link in (outbound, inbound):
        start_thread(run_loopback, link)
    near, far = Mux(inbound.read, outbound.write), Mux(outbound.read, inbound.write)
    for mux in (near, far):
        start_thread(list, mux.iter_messages())
    (flood, unread), (other, read) = connect_pipe(near, far, 1), connect_pipe(near, far, 2)
    flooded = threading.Event()
    start_thread(lambda: (flood.write(bytes(12 << 20)), flood.close(), flooded.set()))
    with other, read, unread:
        other.write(b"through")
        other.close()
        assert read.read() == b"through"
        assert not flooded.wait(0.3)
        assert len(unread.read()) == 12 << 20
    outbound.close()
    inbound.close()


def run_loopback(link):
    for text in iter(link.wait_for_lines, ""):
        for line in text.splitlines():
            link.process_line(line)


def connect_pipe(near, far, number):
    (source, into), (out, sink) = os.pipe(), os.pipe()
    far.receive_into(number, open(sink, "wb", 0))  # noqa: SIM115
    near.send_from(number, open(source, "rb", 0))()  # noqa: SIM115
    return open(into, "wb"), open(out, "rb")


@pytest.mark.parametrize(
    "garbage", [b"\0\0\0\0\0\xff\xff\xff\xff", b"\0\0\0\0\0\0\0\0\x011", b"\0"]
)
def test_garbage_ends_the_stream(garbage):
    pending = bytearray(garbage)

    def read(size):
        data, pending[:size] = bytes(pending[:size]), b""
        return data

    assert list(Mux(read, print).iter_messages()) == []


def test_a_sender_that_ignores_the_window_ends_the_stream():
    frame = struct.pack("!BII", 1, 7, 1 << 16) + bytes(1 << 16)
    stream = io.BytesIO(frame * 200)
    mux, (unread, sink) = Mux(stream.read, len), os.pipe()
    mux.receive_into(7, open(sink, "wb", 0))  # noqa: SIM115
    assert list(mux.iter_messages()) == []
    assert stream.tell() < 5 << 20
    os.close(unread)
