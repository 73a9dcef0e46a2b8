"""The host reads a sandbox's bytes as untrusted data."""

import contextlib
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_sandbox.protocol import framing, to_host

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=200)
JSON = st.recursive(
    st.none() | st.integers() | st.text(st.characters()),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)


def decode_messages(data, step):
    frames, messages, decoded = framing.FrameReader(), framing.MessageReader(to_host.FromWorker), []
    for start in range(0, len(data), step):
        for _, payload in frames.feed_bytes(data[start : start + step]):
            decoded += messages.feed_bytes(payload)
    return decoded


@seeded
@given(
    st.lists(st.builds(to_host.ReportData, st.dictionaries(st.text(), JSON))),
    st.integers(1, 40),
    st.integers(1, 40),
)
def test_messages_survive_any_fragmentation(messages, frame_size, step):
    text = b"".join(framing.encode_message(message) for message in messages)
    parts = (text[start : start + frame_size] for start in range(0, len(text), frame_size))
    assert (
        decode_messages(
            b"".join(framing.encode_frames(framing.WORKER, part) for part in parts), step
        )
        == messages
    )


@seeded
@given(
    st.binary()
    | st.text('[]{}",:\\\n1a').map(lambda text: framing.encode_frames(framing.AGENT, text.encode()))
)
def test_anything_else_is_a_wire_error(data):
    with contextlib.suppress(framing.WireError):
        assert all(isinstance(message, to_host.FromWorker) for message in decode_messages(data, 7))


@pytest.mark.parametrize(
    ("data", "error_pattern"),
    [
        (b"Welcome to Ubuntu\n", "Welcome to Ubuntu.*where a frame should begin"),
        (b"\x01\xff\xff\xff\xff", "where a frame should begin"),
        (framing.encode_frames(framing.AGENT, b"[" * 200_000 + b"\n"), "nested too deeply"),
        (framing.encode_frames(framing.AGENT, b'["a",' + b"9" * 10_000 + b"]\n"), "not JSON"),
        (framing.encode_frames(framing.AGENT, b'{"a": 1}\n'), "malformed"),
    ],
    ids=["banner", "length", "depth", "number", "shape"],
)
def test_garbage_is_named(data, error_pattern):
    with pytest.raises(framing.WireError, match=error_pattern):
        decode_messages(data, 1 << 16)


def test_too_many_values_are_rejected_before_parsing():
    data = framing.encode_frames(framing.AGENT, b'["a",' + b"[]," * framing.MAX_VALUES + b"0]\n")
    tracemalloc.start()
    try:
        with pytest.raises(framing.WireError, match="values"):
            decode_messages(data, framing.MAX_FRAME)
        assert tracemalloc.get_traced_memory()[1] < 6 * len(data)
    finally:
        tracemalloc.stop()


def test_commas_in_text_are_not_values():
    message = to_host.InternalFailure('",[' * framing.MAX_VALUES)
    assert decode_messages(
        framing.encode_frames(framing.AGENT, framing.encode_message(message)), framing.MAX_FRAME
    ) == [message]


def test_an_endless_message_is_refused(monkeypatch):
    monkeypatch.setattr(framing, "MAX_MESSAGE", 2 << 20)
    with pytest.raises(framing.WireError, match="over 2 MiB"):
        decode_messages(framing.encode_frames(framing.AGENT, b"x" * (3 << 20)), framing.MAX_FRAME)


def test_lines_before_a_bad_one_still_count():
    messages = framing.MessageReader(to_host.FromWorker).feed_bytes(b'["LogFinish"]\nbad\n')
    assert next(messages) == to_host.LogFinish()
    with pytest.raises(framing.WireError):
        next(messages)


@pytest.mark.parametrize(
    "text",
    [
        '["Finished"]',  # only the agent may send this
        '["Done", 0]',
        '["Done", true, ""]',
        '["LogStart", ["a.py", "1", "b"]]',
        '["Passed", "lunch", 0, 0, 0, null]',
        '["Collected", ["Done", 0, ""], 0, {}, null]',
        '["Discarded", "ab", 2]',
    ],
)
def test_each_field_is_checked_against_its_type(text):
    with pytest.raises(framing.WireError, match="malformed"):
        decode_messages(framing.encode_frames(framing.WORKER, f"{text}\n".encode()), 99)
