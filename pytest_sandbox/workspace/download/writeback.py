"""The transaction that applies a sandbox's changes under one `write` path to the host.

New contents are staged until all have arrived, then renamed into place. Deletions run last, and
only if everything else succeeded, so after an interruption the host has each file's old or new
content. Content that cannot be applied stays in the staging directory.
"""

import contextlib
import errno
import filecmp
import functools
import glob
import os
import shutil
import stat
import time
from collections.abc import Callable, MutableMapping
from typing import IO

from pytest_sandbox.filesystem.removal import remove_tree
from pytest_sandbox.filesystem.signature import Signature, read_signature
from pytest_sandbox.filesystem.snapshot import CACHE_DIRECTORY_NAMES, TreeSnapshot
from pytest_sandbox.filesystem.walk import walk_tree
from pytest_sandbox.paths import is_within
from pytest_sandbox.protocol.to_host import Change
from pytest_sandbox.workspace.download.renames import RenameDetector, is_git_name
from pytest_sandbox.workspace.download.withheld import WithheldPaths
from pytest_sandbox.workspace.interpreter import is_python_name, is_venv

#: Staging directory prefixes: while disposable, and once it may hold a file's only copy.
INCOMING, KEPT = ".sandbox-incoming-", ".sandbox-kept-"
UNFINISHED = "a background process was still writing it when the sandbox stopped"
_CONFLICT = "the host or another sandbox changed it meanwhile"


class WriteBack:
    """The changes to one `write` path. All path arguments are normalized and under `root`."""

    #: Never includes the setuid and setgid bits.
    _file_mode_mask = 0o777

    def __init__(self, root: str, before: dict[str, Signature], withheld: WithheldPaths) -> None:
        self.root = root
        #: The paths that `commit_changes` has written or removed.
        self.applied: list[str] = []
        #: Each path that could not be written back, with the reason.
        self.problems: list[str] = []
        self._before = before
        self._withheld = withheld
        self._journal: MutableMapping[str, float] = {}
        #: The message of each new or changed file, directory and symlink.
        self._changes: dict[str, Change] = {}
        self._files: dict[str, str] = {}
        self._links: dict[str, str] = {}
        self._directories: set[str] = set()
        self._removed: set[str] = set()
        self._has_lost_content = self._is_committing = False
        self._staging = ""
        self._cleanup = contextlib.ExitStack()

    @property
    def is_partial(self) -> bool:
        """True if the sandbox did not receive some of the host's files."""
        return self._withheld.has_left_out

    def accepts(self, path: str, change: Change) -> bool:
        """Return False if `change` is to be ignored."""
        return True

    def open_staged_file(self, path: str, change: Change) -> IO[bytes]:
        """Open the staging file for the new content of `path`. Raises OSError."""
        self._changes[path] = change
        self._files[path] = staged = self._get_staging_path("new", path)
        return open(staged, "wb", opener=lambda name, flags: os.open(name, flags, 0o600))

    def record_lost_content(self, path: str, reason: str) -> None:
        """Record that new content for `path` did not arrive. It may be a moved file's only copy."""
        if staged := self._files.pop(path, None):
            with contextlib.suppress(OSError):
                os.unlink(staged)
        self._has_lost_content = True
        self.problems.append(f"{path} ({reason})")

    def add_link(self, path: str, change: Change) -> None:
        self._changes[path] = change
        self._links[path] = change.target

    def add_directory(self, path: str, change: Change) -> None:
        self._changes[path] = change
        self._directories.add(path)

    def add_removal(self, path: str) -> None:
        self._removed.add(path)

    def discard_changes(self) -> None:
        """Delete the staged changes, leaving the host unchanged."""
        if os.path.basename(self._staging).startswith(INCOMING):
            remove_tree(self._staging, ignore_errors=True)
        self._cleanup.close()

    def commit_changes(self, journal: MutableMapping[str, float]) -> None:
        """Apply the changes, after all of them have arrived. `journal` is the run's, locked."""
        self._journal = journal
        self._is_committing = True
        if self._staging and not self._try_step(self._staging, self._keep_staging):
            self.discard_changes()
            return
        if not self._has_lost_content:
            self._move_renamed_entries()
        self._removed = {
            path for path in self._removed if self._try_step(path, self._check_unchanged)
        }
        for path in sorted(self._directories):
            self._try_step(path, self._make_directory)
        # Create new files first: one may hold the old content of a file to be overwritten.
        for path in sorted(self._files, key=os.path.lexists):
            self._try_step(path, self._install_file)
        links = [path for path in self._links if self._try_step(path, self._install_link)]
        for path in links:  # symlink chains can be resolved only now
            self._try_step(path, self._check_link)
        if not self.problems and self._staging:
            remove_tree(self._staging, ignore_errors=True)
        if self.problems and (
            undeleted := [path for path in self._removed if os.path.lexists(path)]
        ):
            self.problems.append(f"{min(undeleted)} (not deleted, because of the above)")
        for path in () if self.problems else sorted(self._removed, reverse=True):
            self._try_step(path, self._delete_path)
        if self.problems and self._staging:
            self._report_staging()
        for path in sorted(self._directories, reverse=True):  # last, since one may become read-only
            self._try_step(path, self._set_directory_metadata)
        self.discard_changes()

    def _move_renamed_entries(self) -> None:
        detector = RenameDetector(self._before, self._removed, self._changes, self._files)
        try:
            moves = list(detector.find_moves())
        except OSError as error:
            self.problems.append(f"{self.root} ({error.strerror})")
            return
        for source, destination in moves:
            self._try_step(source, functools.partial(self._move_entry, destination))

    def _move_entry(self, destination: str, source: str) -> None:
        was_hidden = self._withheld.is_hidden(source)
        self._make_directory(os.path.dirname(destination))
        os.rename(source, destination)
        if was_hidden:
            self._withheld.invalidate_scan()
            if not self._withheld.is_hidden(destination):
                os.rename(destination, source)
                self._withheld.invalidate_scan()
                raise OSError("it is a secret, which the new name of its directory would reveal")
        self._removed = {path for path in self._removed if not is_within(path, source)}
        # The sandbox sent its own copy of what it could see. Only a difference remains to apply.
        for path, status in walk_tree(destination):
            staged = self._files.get(path)
            if stat.S_ISDIR(status.st_mode):
                self._directories.discard(path)
            elif stat.S_ISLNK(status.st_mode) and self._links.get(path) == os.readlink(path):
                del self._links[path]
            elif staged and stat.S_ISREG(status.st_mode) and filecmp.cmp(staged, path, False):
                os.unlink(self._files.pop(path))

    def _try_step(self, path: str, step: Callable[[str], None]) -> bool:
        try:
            step(path)
        except OSError as error:
            self.problems.append(f"{path} ({error.strerror or error})")
            return False
        return True

    def _get_staging_path(self, kind: str, path: str) -> str:
        """Return the staging location of `path`, creating the staging directory on first use."""
        self._staging = self._staging or self._create_staging()
        parts = os.path.relpath(path, os.path.dirname(self.root)).split(os.sep)
        # Rename `.git`, or git would load the configuration of a staged repository.
        safe = (f"{part}~" if is_git_name(part) else part for part in parts)
        staged = os.path.join(self._staging, kind, *safe)
        os.makedirs(os.path.dirname(staged), exist_ok=True)
        return staged

    def _create_staging(self) -> str:
        """Create the staging directory on the destination's file system, so renames are atomic."""
        directory = os.path.dirname(self.root) if self.root in self._removed else self.root
        while not os.path.isdir(directory):
            directory = os.path.dirname(directory)
        for other in glob.glob(os.path.join(glob.escape(directory), f"{INCOMING}*", "new")):
            with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
                _lock_directory(
                    os.path.dirname(other), stack
                )  # succeeds only if its run was killed
                remove_tree(os.path.dirname(other))
        prefix = KEPT if self._is_committing else INCOMING
        os.mkdir(staging := os.path.join(directory, prefix + os.urandom(4).hex()))
        self._staging = staging
        _lock_directory(staging, self._cleanup)
        with open(os.path.join(staging, ".gitignore"), "wb") as file:
            file.write(b"*\n")
        return staging

    def _keep_staging(self, staging: str) -> None:
        retained = os.path.join(os.path.dirname(staging), KEPT + staging.rpartition("-")[2])
        os.rename(staging, retained)
        self._staging = retained
        self._files = {
            path: retained + staged.removeprefix(staging) for path, staged in self._files.items()
        }

    def _report_staging(self) -> None:
        contents = (os.walk(os.path.join(self._staging, name)) for name in ("new", "old"))
        if any(files for walk in contents for _, _, files in walk):
            self.problems.append(f"{self._staging} holds the versions that are not in place")
        else:
            remove_tree(self._staging, ignore_errors=True)

    def _check_allowed(self, path: str) -> None:
        if any(map(is_git_name, path.removeprefix(self.root).split(os.sep))):
            raise OSError("it belongs to git")
        if self._withheld.is_hidden(path) or f"{os.sep}{INCOMING}" in path.removeprefix(self.root):
            raise OSError("it is hidden from the sandbox")

    def _check_parent(self, path: str) -> None:
        if os.path.realpath(directory := os.path.dirname(path)) != directory:
            raise OSError("a parent directory is a symlink")

    def _check_unchanged(self, path: str) -> None:
        """Raise OSError if `path` changed on the host. Deleting a missing path is no conflict."""
        self._check_allowed(path)
        self._check_parent(path)
        current = read_signature(path)
        if current != self._before.get(path) and (current or path not in self._removed):
            raise OSError(_CONFLICT)

    def _make_directory(self, path: str) -> None:
        self._check_allowed(path)
        if is_within(parent := os.path.dirname(path), self.root) and parent != path:
            self._make_directory(parent)
        if os.path.islink(path) or not os.path.isdir(path):
            self._move_aside(path)
            self._check_parent(path)
            os.makedirs(path, stat.S_IRWXU if path in self._directories else 0o777)
        elif path in self._directories and not os.access(path, os.W_OK):
            os.chmod(path, os.stat(path).st_mode | stat.S_IRWXU)
        self._removed.discard(path)

    def _set_directory_metadata(self, path: str) -> None:
        change = self._changes[path]
        if os.path.realpath(path) != path or not os.path.isdir(path):
            return  # `_make_directory` has reported why
        self._check_allowed(path)
        if change.mode is not None:
            inherited_bits = os.stat(path).st_mode & stat.S_ISGID
            set_metadata(path, change.mode & (stat.S_ISVTX | 0o777) | inherited_bits, change)

    def _move_aside(self, path: str) -> None:
        """Move `path` into staging so that its file type can change, which one rename cannot do."""
        if not os.path.lexists(path):
            return
        inside = TreeSnapshot(path, CACHE_DIRECTORY_NAMES, cross_mounts=True).signatures
        if not inside.keys() <= self._removed or self._has_lost_content:
            raise OSError("the host has a conflicting entry at this path")
        os.rename(path, self._get_staging_path("old", path))
        self._removed.difference_update(inside)
        for old in inside:
            del self._before[old]

    def _install_file(self, path: str) -> None:
        staged, change = self._files[path], self._changes[path]
        if change.is_unfinished:
            raise OSError(UNFINISHED)
        mode = stat.S_IRUSR | stat.S_IWUSR
        is_identical = False
        if os.path.isfile(path) and not os.path.islink(path):
            self._check_parent(path)
            self._check_allowed(path)
            is_identical = os.access(path, os.R_OK) and filecmp.cmp(staged, path, shallow=False)
            if self._is_redundant(path, is_identical):
                os.unlink(staged)
                return
            self._check_unchanged(path)
            self._check_overwrite(path)
            mode = (status := os.stat(path)).st_mode
            with contextlib.suppress(OSError, AttributeError):  # Windows has no chown
                os.chown(staged, status.st_uid, status.st_gid)
            _copy_extended_attributes(path, staged)
        elif (current := read_signature(path)) and not stat.S_ISDIR(current[0]):
            self._check_overwrite(path)
        set_metadata(
            staged, (mode if change.mode is None else change.mode) & self._file_mode_mask, change
        )
        self._move_to_destination(staged, path)
        self._journal[_get_touch_key(path) if is_identical else get_journal_key(path)] = 1

    def _is_redundant(self, path: str, is_identical: bool) -> bool:
        """Return True if another writer changed `path`, and dropping our version loses nothing.

        Identical content is not enough, however it was written: two workers may each have added
        the same row, or counted the same number of tests.
        """
        before = self._before.get(path)
        if not is_identical or read_signature(path) == before:
            return False
        size = os.path.getsize(path)
        if not size:
            return True
        if before is None or before[1] != size or get_journal_key(path) in self._journal:
            return False
        # The host has the old content, unless the other writer was no sandbox of this run.
        return _get_touch_key(path) in self._journal or self._changes[path].is_rewritten

    def _check_overwrite(self, path: str) -> None:
        """Raises OSError if replacing the existing file `path` would lose content."""
        if self._withheld.is_left_out(path) and not self._changes[path].is_rewritten:
            raise OSError("the sandbox did not receive the host's file; name it in `read`")
        if is_open_for_writing(path):
            raise OSError("pytest on the host has it open for writing")

    def _install_link(self, path: str) -> None:
        target = self._links[path]
        # A `..` after a name could lead anywhere, because that name may be a symlink.
        has_inner_dotdot = ".." in target.lstrip("./").split("/")
        destination = os.path.normpath(os.path.join(os.path.dirname(path), target))
        is_outside = (
            os.path.isabs(target) or has_inner_dotdot or not is_within(destination, self.root)
        )
        if is_outside and not _is_venv_python_link(path, os.path.realpath(destination)):
            raise OSError(f"it is a link to {target}, outside the written directory")
        self._check_allowed(destination)
        os.symlink(target, staged := self._get_staging_path("links", path))
        self._move_to_destination(staged, path)

    def _check_link(self, path: str) -> None:
        try:
            destination = os.path.realpath(path)
            if not (is_within(destination, self.root) or _is_venv_python_link(path, destination)):
                raise OSError("it is a link that leads outside the written directory")
            self._check_allowed(destination)
        except OSError:
            os.unlink(path)
            self.applied.remove(path)
            raise

    def _move_to_destination(self, staged: str, path: str) -> None:
        self._check_allowed(path)
        if path != self.root:
            self._make_directory(os.path.dirname(path))
        else:
            self._check_parent(path)
            os.makedirs(os.path.dirname(path), exist_ok=True)
        if os.path.isdir(path) and not os.path.islink(path):
            self._move_aside(path)
        self._check_unchanged(path)
        if self._has_lost_content and os.path.lexists(path):
            raise OSError("not overwritten, because of the above")
        try:
            os.replace(staged, path)
        except OSError as error:
            if error.errno != errno.EXDEV:  # a mount inside the written directory
                raise
            temp_path = os.path.join(os.path.dirname(path), os.path.basename(self._staging))
            try:
                os.replace(shutil.copy2(staged, temp_path, follow_symlinks=False), path)
            finally:
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(temp_path)
            os.unlink(staged)
        self._removed.discard(path)
        self.applied.append(path)

    def _delete_path(self, path: str) -> None:
        if os.path.isdir(path) and not os.path.islink(path):
            if (
                set(os.listdir(path)) - CACHE_DIRECTORY_NAMES
            ):  # keep entries hidden from the sandbox
                return
            remove_tree(path)
        elif os.path.lexists(path):
            os.unlink(path)
        self.applied.append(path)


def _is_venv_python_link(link: str, real: str) -> bool:
    """Return True for a venv's link to its interpreter, the only link allowed to lead outside."""
    venv, directory = os.path.split(os.path.dirname(link))
    has_python_name = directory == "bin" and is_python_name(link) and is_python_name(real)
    return has_python_name and is_venv(venv) and os.path.isfile(real) and os.access(real, os.X_OK)


def get_journal_key(path: str) -> str:
    """Return the key that the journal has once any sandbox has changed the content of `path`."""
    return f"written {path}"


def _get_touch_key(path: str) -> str:
    """Return the key that the journal has once a sandbox has replaced `path` by equal content."""
    return f"touched {path}"


def set_metadata(path: str, mode: int, change: Change) -> None:
    """Set `mode` and the mtime of `change`, as far as the file system supports them."""
    with contextlib.suppress(OSError, OverflowError):
        if change.mtime_ns is not None:
            os.utime(path, ns=(time.time_ns(), change.mtime_ns))
    with contextlib.suppress(PermissionError):
        os.chmod(path, mode)


def _copy_extended_attributes(source: str, destination: str) -> None:
    """Keep the ACL and user attributes of a replaced file. Capabilities are dropped like setuid."""
    with contextlib.suppress(OSError, AttributeError):  # only Linux has these functions
        for name in os.listxattr(source):
            if name.startswith("user.") or name == "system.posix_acl_access":
                os.setxattr(destination, name, os.getxattr(source, name))


def is_open_for_writing(path: str) -> bool:
    """Return True if this process has `path` open for writing. A rename would lose later writes."""
    if not os.path.isdir("/dev/fd"):
        return False
    import fcntl

    status = os.lstat(path)
    for descriptor in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):
            is_writable = fcntl.fcntl(descriptor, fcntl.F_GETFL) & (os.O_WRONLY | os.O_RDWR)
            if is_writable and os.path.samestat(os.fstat(descriptor), status):
                return True
    return False


def _lock_directory(directory: str, stack: contextlib.ExitStack) -> None:
    """Lock `directory` until `stack` closes. Raises OSError if another run holds the lock."""
    if os.name == "posix":
        import fcntl

        stack.callback(os.close, descriptor := os.open(directory, os.O_RDONLY))
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
