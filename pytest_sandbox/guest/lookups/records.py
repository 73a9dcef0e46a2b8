"""Reads the seccomp observer's records, and recognizes those that every program causes."""

import contextlib
import io
import marshal
import os
import posix  # `os` is wrapped by our watchers, and patched by tests
import re
import sys
from collections.abc import Iterator
from typing import Any

from pytest_sandbox.filesystem.source_paths import is_installed_path

#: Every program probes these for locales, libraries and settings. A sandbox has its own system
#: files, so a missing one is reported only if the project names it.
_SYSTEM_PREFIXES = ("/bin/", "/etc/", "/lib", "/opt/", "/run/", "/sbin/", "/usr/", "/var/")
#: The C library tries these sockets for each user or host name, and then reads files instead.
_NAME_SERVICES = re.compile(
    r"(/var)?/run/(avahi-daemon|nscd|nslcd|systemd|samba)/|/var/lib/(sss|samba)/"
)
_KERNEL_PREFIXES = ("/proc/", "/sys/", "/dev/")
_MAX_READ_BYTES = 1 << 20
# Bound now, because tests and pyfakefs replace these.
_BytesIO, _load = io.BytesIO, marshal.load


def read_records(reader: int) -> Iterator[tuple[str, Any, Any]]:
    """Yield each record in the non-blocking pipe `reader`. See `kernel.observer`."""
    try:
        data = posix.read(reader, 1 << 8)
        with contextlib.suppress(BlockingIOError):
            data += posix.read(reader, _MAX_READ_BYTES)
    except OSError:  # it is empty, or a test has closed it
        return
    stream = _BytesIO(data)
    with contextlib.suppress(EOFError):
        while True:
            yield _load(stream)


def is_system_probe(kind: str, subject: str, root: str) -> bool:
    """Return True if any program may cause this record. `subject` has `~` for the home."""
    if kind == "socket":
        return bool(_NAME_SERVICES.match(subject))
    is_system = subject.startswith(_SYSTEM_PREFIXES) and not subject.startswith(f"{root}/")
    # A service account's home is in /var or /opt.
    return is_system and kind != "write" and "/." not in subject


def abbreviate_home(path: str, home: str, root: str) -> str:
    """Return `path` with `~` for the sandbox's `home`, unless it is in the project `root`."""
    is_personal = f"{path}/".startswith(f"{home}/") and not path.startswith(root)
    return "~" + path.removeprefix(home) if is_personal else path


def list_private_prefixes(root: str) -> tuple[str, ...]:
    """Return the directories of the sandbox that have no counterpart on the host."""
    temp = os.environ.get("TMPDIR", "/tmp")
    is_private = temp not in ("/tmp", "/var/tmp") and not root.startswith(f"{temp}/")
    return (*_KERNEL_PREFIXES, f"{temp}/") if is_private else _KERNEL_PREFIXES


def list_ignored_prefixes(root: str) -> list[str]:
    """Return the private directories, pytest's own, and those that each Python probes."""
    installed = [p for p in sys.path if is_installed_path(p, root) or p.endswith("lib-dynload")]
    prefixes = [f"{path}/" for path in (os.path.dirname(os.__file__), *installed)]
    prefixes.append(f"{os.environ.get('TMPDIR', '/tmp')}/pytest-of-")
    return [*list_private_prefixes(root), *(p for p in prefixes if not root.startswith(p))]
