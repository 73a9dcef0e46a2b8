"""Watches the functions that open, test for and list files, and the import system."""

import builtins
import contextlib
import errno
import glob
import io
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from stat import S_ISDIR, S_ISREG
from types import CodeType, FrameType
from typing import Any

from pytest_sandbox.guest.lookups.callers import Origin, format_location, iter_frames
from pytest_sandbox.guest.lookups.log import MAX_LOOKUPS, LookupLog
from pytest_sandbox.guest.lookups.records import abbreviate_home, list_private_prefixes
from pytest_sandbox.guest.lookups.scripts import read_script
from pytest_sandbox.guest.lookups.wrapping import observe_calls
from pytest_sandbox.guest.output_mirror import OutputMirror
from pytest_sandbox.guest.working_directory import read_working_directory
from pytest_sandbox.protocol.to_host import Lookup, LookupKind

# Bound now, because tests and pyfakefs replace these.
_normpath, _decode, _listdir = os.path.normpath, os.fsdecode, os.listdir
_scandir, _stat, _open, _close = os.scandir, os.stat, os.open, os.close
_BLOCKED_ERRNOS = (errno.ENOENT, errno.EACCES, errno.EPERM, errno.EROFS)
#: These functions access every parent of the requested path.
_WALK_UP = ("makedirs", "mkdir", "realpath", "resolve")
#: Most machines have these directories, and a sandbox may lack them.
_STANDARD_DIRECTORIES = re.compile(
    r"/(boot|home|media|mnt|opt|root|run|snap|srv|usr/local|var(/(cache|lib|log|opt|run))?)"
)
_LISTING_FUNCTIONS = frozenset(("glob", "iglob", "iterdir", "listdir", "rglob", "scandir", "walk"))
#: Functions that modify their first path argument, and those that create their second.
_CHANGERS = ("chmod", "chown", "mkfifo", "mknod", "remove", "rmdir", "truncate", "unlink", "utime")
_LINKERS = ("link", "rename", "replace", "symlink")


class FileWatcher:
    """Installs the file system watchers on construction."""

    def __init__(self, log: LookupLog, mirror: OutputMirror) -> None:
        #: Returns pytest's basetemp, which is ignored: the host may have one from an earlier run.
        self.base_temp: Callable[[], object] = lambda: None
        self._log = log
        self._mirror = mirror
        self._home = os.environ.get("HOME", "~")
        self.own_prefixes = list_private_prefixes(log.root)
        self._broken_links: dict[str, list[str]] = {}
        self._installed = (sys.base_prefix, sys.prefix)
        for name in ("stat", "lstat", "chdir"):
            observe_calls(os, name, self._on_lookup)
        for name in ("listdir", "scandir"):
            observe_calls(os, name, self._on_listing, on_success=True)
        for name in _CHANGERS:
            observe_calls(os, name, self._on_change)
        for name in _LINKERS:
            observe_calls(os, name, self._on_link)
        observe_calls(os, "access", self._on_access, on_success=True)
        observe_calls(os, "mkdir", self._on_mkdir, on_success=True)
        observe_calls(os, "open", self._on_open, on_success=log.audits)
        prepare = _choose_encoding if sys.flags.warn_default_encoding else None
        observe_calls(io, "open", self._on_open, on_success=log.audits, prepare=prepare)
        builtins.open = io.open
        if sys.version_info[:2] == (3, 13):  # its pathlib has bound this already
            glob._StringGlobber.scandir = staticmethod(os.scandir)
        sys.meta_path.append(self)

    def record_listing(
        self, directory: str, patterns: str, location: str, by_project: bool
    ) -> None:
        """Record a listing of `directory`, and its broken symlinks, which the host cannot
        detect.
        """
        log, subject = self._log, self.to_subject(directory)
        listing = Lookup("listing", subject, location, by_project, log.scope, patterns)
        if not f"{directory}/".startswith(f"{log.root}/"):
            listing.entries = "\n".join(_listdir(directory)[:MAX_LOOKUPS])
        log.store_lookup(listing)
        for path in self.list_broken_links(directory):
            log.store_lookup(
                Lookup("entry", self.to_subject(path), location, by_project, log.scope, patterns)
            )

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> None:
        """Record a missing module. This finder is last, so every other finder has failed."""
        log = self._log
        if frame := log.callers.find_project_frame(Origin.IMPORT, Origin.PYTEST):
            for directory in sys.path if path is None else path:
                if isinstance(directory, str) and not directory.startswith(self._installed):
                    stem = self.to_subject(
                        self.to_absolute(f"{directory or '.'}/{name.rpartition('.')[2]}")
                    )
                    log.store_lookup(
                        Lookup("module", stem, format_location(frame), True, log.scope)
                    )

    def record_path(self, path: Any, kind: LookupKind = "path", *, is_found: bool = False) -> None:
        raw_path = "" if isinstance(path, int) else _decode(path)
        absolute = self.to_absolute(raw_path)
        if not absolute or (kind == "path" and self._log.callers.is_called_from(*_WALK_UP)):
            return
        subject = self.to_subject(absolute)
        if kind == "path" and not is_found and (frame := self._find_existence_test(subject)):
            self._log.store_lookup(Lookup(kind, subject, format_location(frame), False, None))
        else:
            self._log.record_lookup(kind, subject, raw_path, is_found=is_found)

    def _find_existence_test(self, subject: str) -> FrameType | None:
        """Return the frame of a test that only checks for a standard directory, such as /opt.

        That counts as a probe, which matters only if the test then fails or skips.
        """
        if self._log.scope is not None or not _STANDARD_DIRECTORIES.fullmatch(subject):
            return None
        frame = self._log.callers.find_project_frame()
        return frame if frame and _LISTING_FUNCTIONS.isdisjoint(frame.f_code.co_names) else None

    def _on_lookup(
        self, outcome: object, path: Any, *_: object, kind: LookupKind = "path", **kwargs: object
    ) -> None:
        if kwargs.get("dir_fd") is None:
            if not isinstance(outcome, OSError):
                self.record_path(path, kind, is_found=True)
            elif outcome.errno in _BLOCKED_ERRNOS:
                self.record_path(path, kind)

    def _on_mkdir(self, outcome: object, path: Any, *_: object, **kwargs: object) -> None:
        # The caller created it, so it does not need the host's.
        if outcome is None and self._log.has_pending_lookups("path"):
            self._log.discard_lookup("path", self.to_subject(self.to_absolute(path)))
        if not isinstance(outcome, FileNotFoundError) and (outcome or self._log.audits):
            self._on_lookup(outcome, path, kind="write", **kwargs)

    def _on_change(self, error: OSError, path: Any, *_: object, **kwargs: object) -> None:
        """Record a failed write, except for a missing file in a directory that exists."""
        if error.errno != errno.ENOENT or not can_open(os.path.dirname(self.to_absolute(path))):
            self._on_lookup(error, path, kind="write", **kwargs)

    def _on_link(self, error: OSError, src: Any, dst: Any, *_: object, **kwargs: object) -> None:
        self._on_change(error, dst, dir_fd=kwargs.get("dst_dir_fd", kwargs.get("dir_fd")))

    def _on_open(
        self, outcome: object, file: Any, mode: Any = "r", *_: object, **kwargs: Any
    ) -> None:
        """Record an open of `file`. `mode` is the mode of `open`, or the flags of `os.open`."""
        writes = mode & os.O_ACCMODE if isinstance(mode, int) else {*mode} & {*"wax+"}
        self._on_lookup(outcome, file, kind="write" if writes else "path", **kwargs)

    def _on_access(self, outcome: object, path: Any, mode: int, **kwargs: object) -> None:
        if outcome is False and kwargs.get("dir_fd") is None:
            self.record_path(path, "write" if mode & os.W_OK else "path")

    def _on_listing(self, outcome: object, path: Any = ".") -> None:
        if isinstance(outcome, OSError) or self._log.audits:
            self._on_lookup(outcome, path or ".")
        if isinstance(outcome, OSError) or not (directory := self.to_absolute(path or ".")):
            return
        if frame := self._log.callers.find_project_frame():
            patterns = _infer_listing_pattern(frame)
            by_project = patterns != "*" or self._is_named_directory(directory)
            self.record_listing(directory, patterns, format_location(frame), by_project)

    def _is_named_directory(self, directory: str) -> bool:
        """Return False for a directory that the callers list only as part of a whole tree."""
        root = f"{self._log.root}/"
        if root.startswith(f"{directory.rstrip('/')}/") or directory == self._home:
            return False
        if not directory.startswith(root):
            return True
        name = re.escape(directory.rpartition("/")[2])
        frames = (f for f in iter_frames() if self._log.callers.get_origin(f) is Origin.PROJECT)
        sources = map(read_script, {frame.f_code.co_filename for frame in frames})
        return any(re.search(rf"""["'/]{name}["'/]""", source) for source in sources)

    def to_absolute(self, path: Any) -> str:
        """Return `path` as an absolute path, or "" if it cannot be a path on the host."""
        if isinstance(path, int) or not (decoded := _decode(path)):
            return ""
        try:
            directory = "" if decoded[0] == "/" else f"{read_working_directory().rstrip('/')}/"
        except OSError:  # it is longer than PATH_MAX
            return ""
        absolute = self._mirror.resolve_symlinks(_normpath(directory + decoded))
        if self._mirror.contains_path(absolute):
            return "" if self._mirror.is_output(absolute) else absolute
        return (
            ""
            if f"{absolute}/".startswith((*self.own_prefixes, f"{self.base_temp()}/"))
            else absolute
        )

    def to_subject(self, path: str) -> str:
        if self._mirror.contains_path(path):
            return self._mirror.to_host(path)
        return abbreviate_home(path, self._home, self._log.root)

    def list_broken_links(self, directory: str) -> list[str]:
        if len(self._broken_links) > MAX_LOOKUPS:
            self._broken_links.clear()
        if directory not in self._broken_links:
            links = []
            with contextlib.suppress(OSError), _scandir(directory) as entries:
                links = [entry.path for entry in entries if entry.is_symlink()]
            self._broken_links[directory] = [link for link in links if not can_open(link)]
        return self._broken_links[directory]


def can_open(path: str) -> bool:
    """Return True if `path` can be opened. Under Landlock it may exist and yet be denied."""
    try:
        if S_ISDIR(mode := _stat(path).st_mode) or S_ISREG(mode):
            _close(_open(path, os.O_RDONLY))
    except OSError:
        return False
    return True


def _infer_listing_pattern(caller: FrameType) -> str:
    """Return the globs that a listing is matched against.

    These are the last component of the active glob, or else the suffixes in `caller`'s constants,
    or else `*`.
    """
    for frame in iter_frames():
        if frame is caller:
            break
        if type(pattern := frame.f_locals.get("pattern")) is str:
            directories, _, name = pattern.rpartition("/")
            is_flat = not directories and name.strip("*") and frame.f_code.co_name != "rglob"
            return f"{name}\n!*" if is_flat else name
    return "\n".join(f"*{suffix}" for suffix in _iter_suffixes(caller.f_code.co_consts)) or "*"


def _iter_suffixes(constants: tuple[object, ...]) -> Iterator[str]:
    for constant in constants:
        if isinstance(constant, str) and re.fullmatch(r"\.\w+", constant):
            yield constant
        elif isinstance(constant, tuple | CodeType):
            yield from _iter_suffixes(
                constant if isinstance(constant, tuple) else constant.co_consts
            )


def _choose_encoding(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
    """Set the default encoding, so that EncodingWarning names the caller, not the wrapper."""
    mode = arguments[1] if arguments[1:] else keywords.get("mode", "r")
    if not arguments[3:] and "b" not in mode:
        keywords["encoding"] = io.text_encoding(keywords.get("encoding"), 3)
