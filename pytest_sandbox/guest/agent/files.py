"""The agent's side of file transfer: seed files from the host, and downloads at the end."""

import contextlib
import glob
import os
import re
import stat
import time
from collections.abc import Callable, Iterable, Iterator

from pytest_sandbox.clock import monotonic
from pytest_sandbox.filesystem.removal import remove_tree
from pytest_sandbox.filesystem.snapshot import CACHE_DIRECTORY_NAMES, TreeSnapshot, is_opaque
from pytest_sandbox.filesystem.walk import walk_tree
from pytest_sandbox.guest import bytecode, unfinished
from pytest_sandbox.guest.monitor import processes
from pytest_sandbox.guest.output_mirror import OutputMirror
from pytest_sandbox.guest.rewrites import read_rewrites
from pytest_sandbox.protocol import framing
from pytest_sandbox.protocol.to_guest import FilePlan
from pytest_sandbox.protocol.to_host import Change, Discarded, FromAgent, Unfinished

#: Directories whose changes are not reported as discarded.
UNREPORTED = frozenset({".git", ".hypothesis", ".pytest_cache", ".sandbox-artifacts"})
MAX_LISTED_DISCARDS = 20
_MAX_TEXT_BYTES = 4 << 20
_POLL_SECONDS = 0.02


class Files:
    """Executes a `FilePlan`."""

    def __init__(self, plan: FilePlan, scratch: str) -> None:
        self._plan = plan
        self._root = plan.root
        self._downloads = {
            label: os.path.join(scratch, path) for label, path in plan.downloads.items()
        }
        self._bytecode_directory = os.path.join(scratch, bytecode.CACHE_DIRECTORY)
        self._bundle = bytearray()
        self._seed_path: str | None = None
        self._seed_metadata: dict[str, tuple[int, int]] = {}
        self._scratch = scratch
        _populate_home(plan.home_files, plan.home_links)
        self._create_seeds()
        self._mirror = OutputMirror(scratch, plan.downloads.values())
        _create_links(os.path.realpath(self._mirror.root), plan.mirror_links or {})

    def _create_seeds(self) -> None:
        """Create the directories and symlinks of the plan's `seeds`. Regular files follow."""
        for label, name, mode, mtime_ns, target in self._plan.seeds or ():
            path = self._get_seed_path(label, name)
            os.makedirs(os.path.dirname(path), exist_ok=True)
            if not (stat.S_ISDIR(mode) and os.path.isdir(path)):
                remove_tree(path)
            if stat.S_ISLNK(mode):
                os.symlink(target, path)
                continue
            if stat.S_ISDIR(mode):
                os.makedirs(path, exist_ok=True)
            self._seed_metadata[path] = mode & 0o777, mtime_ns

    def _get_seed_path(self, label: str, name: str) -> str:
        return os.path.normpath(os.path.join(self._downloads[label], name))

    def begin_seed(self, label: str, name: str) -> None:
        self._seed_path = None if label == "bytecode" else self._get_seed_path(label, name)
        if self._seed_path:
            open(self._seed_path, "wb").close()

    def append_seed(self, data: bytes) -> None:
        if self._seed_path is None:
            self._bundle += data
        else:
            with open(self._seed_path, "ab") as file:
                file.write(data)

    def begin_watching(self) -> None:
        for path, (mode, mtime_ns) in reversed(self._seed_metadata.items()):
            with contextlib.suppress(OSError):
                os.utime(path, ns=(mtime_ns, mtime_ns))
                os.chmod(path, mode)
        self._compiled, self._is_bundle_current = bytecode.restore_bundle(
            bytes(self._bundle), self._root, self._bytecode_directory
        )
        self._bundle.clear()
        self._redirected = TreeSnapshot(self._bytecode_directory)
        # Caches under a `write` path are downloaded under their own labels.
        skipped = {*CACHE_DIRECTORY_NAMES, *self._downloads.values()}
        self._snapshots = {
            label: TreeSnapshot(path, skipped) for label, path in self._downloads.items()
        }

    def wait_for_writers(self, relay_output: Callable[[], object]) -> None:
        """Give background processes time to finish, and record the files that they did not.

        Call after the child has exited. Nothing waits unless a write could reach the host.
        """
        write_paths = [path for path in self._plan.write_paths or () if not _is_special_file(path)]
        prefixes = tuple(f"{path}/" for path in (*write_paths, *self._downloads.values()))

        def list_open_files(pids: list[int]) -> list[str]:
            paths = unfinished.iter_written_files(pids)
            return [path for path in paths if f"{path}/".startswith(prefixes)]

        pids = _list_background_pids()
        if not pids or not (write_paths or list_open_files(pids)):
            return
        snapshots = [TreeSnapshot(path, CACHE_DIRECTORY_NAMES) for path in self._downloads.values()]
        deadline = monotonic() + unfinished.TIMEOUT_SECONDS
        while pids := _list_background_pids():
            if monotonic() > deadline:
                # A process may reopen its file for each write.
                changed = [path for snapshot in snapshots for path in snapshot.compute_diff()[0]]
                unfinished.record_unfinished(self._scratch, changed + list_open_files(pids))
                return
            relay_output()
            time.sleep(_POLL_SECONDS)

    def iter_frames(self, changed_paths: Iterable[str]) -> Iterator[bytes]:
        """Yield the frames of all downloads. `changed_paths` are the project's changed files."""
        rewritten = read_rewrites(self._scratch)
        unfinished_paths = unfinished.read_unfinished(self._scratch)
        outside = [
            path
            for path in self._plan.write_paths or ()
            if not f"{path}/".startswith(f"{self._root}/")
        ]
        prefixes = tuple(f"{path}/" for path in outside)
        if direct := sorted(path for path in unfinished_paths if f"{path}/".startswith(prefixes)):
            yield _encode_frame(Unfinished(direct[:MAX_LISTED_DISCARDS]))
        for label, snapshot in self._snapshots.items():
            changed, deleted = snapshot.compute_diff()
            changed = {
                path: signature
                for path, signature in changed.items()
                if self._should_download(label, path)
            }
            deleted = [path for path in deleted if self._should_download(label, path)]
            deleted += (
                path
                for path, (mode, *_) in changed.items()
                if stat.S_ISDIR(mode) != stat.S_ISDIR(snapshot.signatures.get(path, (mode,))[0])
            )
            for path in filter(self._is_sandbox_change, deleted):
                yield _encode_frame(Change("removed", label, os.path.relpath(path, snapshot.root)))
            for path in filter(self._is_sandbox_change, changed):
                if path.endswith("/.git/index"):  # `git status` rewrites the index
                    continue
                yield from _encode_entry(
                    label,
                    path,
                    snapshot.root,
                    moved_by=self._plan.root_prefix,
                    old_mode=snapshot.signatures.get(path, (None,))[0],
                    is_rewritten=path in rewritten,
                    is_unfinished=path in unfinished_paths,
                )
        rootdir = self._plan.rootdir
        matches = (
            os.path.normpath(os.path.join(rootdir, match))
            for pattern in self._plan.artifacts
            for match in glob.iglob(pattern, root_dir=rootdir, recursive=True, include_hidden=True)
        )
        artifacts = {
            path for match_path in matches for path, _ in walk_tree(match_path, UNREPORTED)
        }
        for path in sorted(artifacts):
            if os.path.isfile(path) and UNREPORTED.isdisjoint(path[len(rootdir) :].split("/")):
                yield from _encode_entry("artifacts", os.path.realpath(path), rootdir, named=path)
        if self._plan.lists_discarded:
            yield from self._iter_discard_frames(changed_paths, artifacts)

    def _should_download(self, label: str, path: str) -> bool:
        root, pattern = self._downloads[label], (self._plan.patterns or {}).get(label)
        is_under = (path + "/").startswith(root + "/")
        return is_under and (not pattern or bool(re.fullmatch(pattern, path[len(root) + 1 :])))

    def _is_sandbox_change(self, path: str) -> bool:
        """Return False if `path` is only in an overlay's lower layer, where the host changed it."""
        changes = self._plan.changes
        if not changes or not (path + "/").startswith(self._root + "/"):
            return True
        upper = changes
        for name in path.removeprefix(self._root).split("/")[1:]:
            if not os.path.lexists(upper := f"{upper}/{name}"):
                return False
            if _is_masking_lower(upper):
                break
        return True

    def _iter_discard_frames(
        self, changed_paths: Iterable[str], artifacts: set[str]
    ) -> Iterator[bytes]:
        paths = {
            path
            for path in changed_paths
            if UNREPORTED.isdisjoint(path.removeprefix(self._root).split("/"))
        }
        compiled = {path for path in paths if "/__pycache__/" in path}
        redirected = {path for path in self._redirected.compute_diff()[0] if path.endswith(".pyc")}
        if (compiled or redirected or not self._is_bundle_current) and self._plan.caches_bytecode:
            bundled = compiled | redirected | self._compiled
            yield _encode_frame(Change("file", "bytecode", "."))
            yield framing.encode_frames(
                framing.FILE, bytecode.pack_bundle(bundled, self._root, self._bytecode_directory)
            )
        discarded = sorted(
            path
            for path in paths - compiled - artifacts
            if not any(self._should_download(label, path) for label in self._downloads)
        )
        written = [*filter(os.path.lexists, discarded), *sorted(self._mirror.iter_discarded())]
        deleted = [path for path in discarded if not os.path.lexists(path)]
        for group, are_deletions in ((written, False), (deleted, True)):
            yield _encode_frame(Discarded(group[:MAX_LISTED_DISCARDS], len(group), are_deletions))


def _list_background_pids() -> list[int]:
    statuses = {pid: processes.read_process_status(pid) for pid in processes.list_pids()}
    statuses.pop(os.getpid(), None)
    return [pid for pid, status in statuses.items() if status and status.state != "Z"]


def _is_special_file(path: str) -> bool:
    """Return True for a socket or a device, which `write` only grants access to."""
    return os.path.exists(path) and not (os.path.isdir(path) or os.path.isfile(path))


def _is_masking_lower(upper: str) -> bool:
    """Return True unless the upper-layer entry `upper` is a directory that was only copied up."""
    return not stat.S_ISDIR(os.lstat(upper).st_mode) or is_opaque(upper)


def _encode_frame(message: FromAgent) -> bytes:
    return framing.encode_frames(framing.AGENT, framing.encode_message(message))


def _create_links(root: str, links: dict[str, str]) -> None:
    """Create each of `links` below the real path `root`, if its target exists."""
    for name, target in sorted(links.items()):
        with contextlib.suppress(OSError):
            if os.path.realpath(path := f"{root}/{name}") == path and os.path.exists(target):
                os.makedirs(os.path.dirname(path), exist_ok=True)
                os.symlink(target, path)


def _populate_home(files: dict[str, str], links: dict[str, str]) -> None:
    """Create `files` and `links` in the home directory, leaving existing entries unchanged."""
    home = os.path.realpath(os.path.expanduser("~"))
    _create_links(home, links)
    for name, text in files.items():
        with contextlib.suppress(OSError), open(f"{home}/{name}", "xb") as file:
            file.write(os.fsencode(text))


def _encode_entry(
    label: str,
    path: str,
    root: str,
    *,
    named: str | None = None,
    moved_by: str = "",
    old_mode: int | None = None,
    is_rewritten: bool = False,
    is_unfinished: bool = False,
) -> Iterator[bytes]:
    """Yield the frames for `path`. A mode equal to `old_mode` is omitted, so the host's stays."""
    name = os.path.relpath(named or path, root)
    with contextlib.suppress(FileNotFoundError):
        mode = (status := os.lstat(path)).st_mode
        metadata = None if mode == old_mode else stat.S_IMODE(mode), status.st_mtime_ns
        if stat.S_ISLNK(mode):
            if (target := os.readlink(path)).startswith(root + "/"):
                target = os.path.relpath(target, os.path.dirname(path))
            elif moved_by and target.startswith(moved_by + "/"):
                target = target.removeprefix(moved_by)
            yield _encode_frame(Change("link", label, name, target))
        elif not os.access(path, os.R_OK | (os.X_OK if stat.S_ISDIR(mode) else 0)):
            yield _encode_frame(Change("unreadable", label, name))
        elif stat.S_ISDIR(mode):
            yield _encode_frame(Change("directory", label, name, "", *metadata))
        elif stat.S_ISREG(mode):  # a socket or a pipe has no content
            with open(path, "rb") as file:
                yield _encode_frame(
                    Change("file", label, name, "", *metadata, is_rewritten, is_unfinished)
                )
                if moved_by and os.path.getsize(path) <= _MAX_TEXT_BYTES:
                    # Strip the prefix, or a shebang line or .pth file would refer to the deleted
                    # copy.
                    if b"\0" not in (data := file.read()):
                        data = data.replace(os.fsencode(moved_by + "/"), b"/")
                    yield framing.encode_frames(framing.FILE, data)
                while data := file.read(framing.MAX_FRAME):
                    yield framing.encode_frames(framing.FILE, data)
