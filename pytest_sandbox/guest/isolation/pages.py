"""Finds the pages that one fork wrote, so that later forks can prefault them while idle.

Copy-on-write faults are most of a fork's cost. Prefaulting changes no memory contents, and on
kernels without it forks are only slower.
"""

import ctypes
import mmap
import re

#: (address, length) pairs.
Spans = list[tuple[int, int]]

_POPULATE_WRITE = 23
#: Above this size, one test's written pages do not predict the next test's.
_MAX_BYTES = 16 << 20
_MAX_MAPPING_BYTES = 1 << 30
#: In pagemap, the high byte of an entry that is present and exclusively mapped.
_EXCLUSIVE_PAGES = re.compile(rb"\x81+")
_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def find_written_pages(pid: int) -> Spans:
    page, spans = mmap.PAGESIZE, []
    try:
        with open(f"/proc/{pid}/maps", "rb") as maps, open(f"/proc/{pid}/pagemap", "rb") as entries:
            for addresses, access, *_ in map(bytes.split, maps):
                start, end = (int(address, 16) for address in addresses.split(b"-"))
                if access == b"rw-p" and end - start <= _MAX_MAPPING_BYTES:
                    entries.seek(start // page * 8)
                    for run in _EXCLUSIVE_PAGES.finditer(
                        entries.read((end - start) // page * 8)[7::8]
                    ):
                        spans.append((start + run.start() * page, len(run[0]) * page))
    except OSError:
        return []
    return spans if sum(length for _, length in spans) <= _MAX_BYTES else []


def populate_pages(spans: Spans) -> None:
    for address, length in spans:
        _madvise(address, length, _POPULATE_WRITE)
