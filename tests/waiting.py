"""Waits that fail the test after a timeout."""

import os
import select
import time

TIMEOUT_SECONDS = 120


def wait_until(condition, timeout_seconds=TIMEOUT_SECONDS):
    """Poll `condition` until it returns a true value."""
    __tracebackhide__ = True
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline, f"the condition is false after {timeout_seconds} s"
        time.sleep(0.05)


def read_until(process, phrase, timeout_seconds=TIMEOUT_SECONDS):
    """Return the standard output of `process` up to the end of the line that contains `phrase`.

    The read is unbuffered, so `process.communicate` returns all of the remaining output.
    """
    __tracebackhide__ = True
    deadline = time.monotonic() + timeout_seconds
    output = bytearray()
    while not (output.endswith(b"\n") and phrase.encode() in output):
        if not select.select([process.stdout], [], [], max(deadline - time.monotonic(), 0))[0]:
            failure = f"{timeout_seconds} s passed"
        elif byte := os.read(process.stdout.fileno(), 1):
            output += byte
            continue
        elif phrase.encode() in output:
            break
        else:
            failure = "the output ended"
        text = output.decode(errors="replace")
        raise AssertionError(f"{failure} before a line with {phrase!r}:\n{text}")
    return output.decode(errors="replace")


def read_line(process):
    """Return the next line of the standard output of `process`, without the newline."""
    __tracebackhide__ = True
    return read_until(process, "\n").removesuffix("\n")
