"""Sets the command line and environment that /proc reports for a worker."""

import os
import sys
from contextlib import suppress

_PR_SET_MM, _PR_SET_MM_MAP = 35, 14
#: Keeps the buffers alive, since the kernel reads them on each /proc access.
_buffers: list[bytes] = []


def show_in_proc(argv: list[str]) -> None:
    """Publish `argv` and the environment. A fork would otherwise show its ancestor's."""
    if sys.platform != "linux":
        return
    # An image's Python may lack ctypes, and a kernel may lack CONFIG_CHECKPOINT_RESTORE.
    with suppress(ImportError, OSError, AttributeError):
        import ctypes

        from pytest_sandbox.kernel import linux

        command = b"".join(os.fsencode(arg) + b"\0" for arg in argv)
        variables = b"".join(b"%b=%b\0" % item for item in os.environb.items())
        _buffers.append(data := command + variables)
        start = linux.get_address(data)
        middle, end = start + len(command), start + len(data)
        with open("/proc/self/stat", "rb") as file:
            field = dict(enumerate(file.read().rpartition(b")")[2].split(), 3))
        # PR_SET_MM_MAP also requires the current values of the other fields.
        code_and_data = [int(field[number]) for number in (26, 27, 45, 46, 47)]
        sbrk = ctypes.CDLL(None).sbrk
        sbrk.restype = ctypes.c_size_t
        # auxv and the executable
        unchanged = linux.pack_words(0) + linux.pack_words(0, 2**32 - 1, size=4)
        addresses = (*code_and_data, sbrk(0), int(field[28]), start, middle, middle, end)
        layout = linux.pack_words(*addresses) + unchanged
        linux.call_libc("prctl", _PR_SET_MM, _PR_SET_MM_MAP, layout, len(layout), 0)
