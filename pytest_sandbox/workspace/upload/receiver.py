"""Runs in the sandbox, on the image's Python, and executes the steps sent by `remote.Remote`.

Sent as source before anything is installed, so it may import only the standard library. Imports
that only some steps need are local, to keep start-up fast.
"""

from __future__ import annotations

import json
import os
import sys
import zlib
from collections.abc import Callable, Iterator

from pytest_sandbox.filesystem.removal import remove_tree
from pytest_sandbox.filesystem.signature import get_signature
from pytest_sandbox.filesystem.walk import walk_tree
from pytest_sandbox.protocol.codec import FrameCodec

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import IO, Any

FORMAT = 1
#: A file is sent as blocks. A block's kind gives its encoding, or marks the end of the file.
BLOCK_CODEC = FrameCodec(">BI")
RAW, DEFLATED, END, GONE = range(4)
BLOCK_SIZE = 1 << 20
DIR, FILE, LINK = "dfl"
#: `detail` is a file's digest in the store (None if it must not be stored), or a link's target.
Row = tuple[str, str, int, int, "Any"]  # path, kind, mode, mtime in ns, detail

_PROBE = """
import importlib.metadata as m, json, os, platform, sys, sysconfig
try:
    libc = os.confstr("CS_GNU_LIBC_VERSION")
except (OSError, ValueError):
    libc = None
dists = [dist for dist in m.distributions() if dist.name][::-1]
print(json.dumps({
    "markers": {
        "implementation_name": sys.implementation.name,
        "implementation_version": "%d.%d.%d" % sys.implementation.version[:3],
        "os_name": os.name,
        "platform_machine": platform.machine(),
        "platform_python_implementation": platform.python_implementation(),
        "platform_release": platform.release(),
        "platform_system": platform.system(),
        "platform_version": platform.version(),
        "python_full_version": "%d.%d.%d" % sys.version_info[:3],
        "python_version": "%d.%d" % sys.version_info[:2],
        "sys_platform": sys.platform,
    },
    "soabi": sysconfig.get_config_var("SOABI"),
    "platform": sysconfig.get_platform(),
    "libc": libc,
    "site": sysconfig.get_path("purelib"),
    "installed": {dist.name: dist.version for dist in dists},
    "origins": {dist.name: dist.read_text("direct_url.json") for dist in dists},
}))
"""
_SITE_DIRECTORIES = (
    "import site; print(ascii([*site.getsitepackages(), site.getusersitepackages()]))"
)
_from_host: IO[bytes]
_to_host: IO[bytes]


class StepError(Exception):
    """A step failed. The arguments are the reason and the fix."""


def is_venv_current(venv: str, key: str) -> bool:
    return bool(_load_json(f"{venv}.json") == _compute_stamp(venv, key))


def create_venv(venv: str) -> None:
    """Create an empty venv that falls back to the image's installed packages."""
    remove_tree(f"{venv}.json")
    _release_path(venv)
    _run_command([sys.executable, "-I", "-m", "venv", "--without-pip", venv])
    directories = _run_command([sys.executable, "-I", "-c", _SITE_DIRECTORIES]).strip()
    with open(f"{probe_venv(venv)['site']}/zz_image.pth", "w") as file:
        file.write(f"import site; list(map(site.addsitedir, {directories}))\n")
    # The image's own `pip` would install beside the image's Python, which Debian's refuses.
    for name in ("pip", "pip3"):
        with open(f"{venv}/bin/{name}", "w") as file:
            file.write('#!/bin/sh\nexec "${0%/*}/python" -m pip "$@"\n')
            os.fchmod(file.fileno(), 0o755)


def probe_venv(venv: str) -> Any:
    return json.loads(_run_command([f"{venv}/bin/python", "-I", "-c", _PROBE]).splitlines()[-1])


def describe_image() -> list[Any]:
    """Return the image properties that a cached venv must match, excluding the kernel."""
    facts = json.loads(_run_command([sys.executable, "-I", "-c", _PROBE]).splitlines()[-1])
    del facts["markers"]["platform_release"], facts["markers"]["platform_version"]
    return [sys.executable, sys.version, json.dumps(facts, sort_keys=True)]


def run_setup(venv: str, command: str, cwd: str, env: dict[str, str]) -> None:
    path = f"{venv}/bin:{os.environ.get('PATH', os.defpath)}"
    try:
        _run_command(
            ["sh", "-c", command], cwd, {**os.environ, **env, "PATH": path, "VIRTUAL_ENV": venv}
        )
    except ChildProcessError as error:
        raise StepError(f"the setup command {error}", "correct sandbox_setup") from None


def finish_venv(venv: str, key: str, fifos: list[str]) -> None:
    """Precompile bytecode, including pytest's for plugins, which a read-only venv cannot cache.

    Then create `fifos`, on which the stubs of deferred packages wait. Until then, a stub fails.
    """
    import contextlib

    python = [f"{venv}/bin/python", "-I"]
    empty_session = ["pytest", "-c", os.devnull, "--rootdir=.", "-p", "no:cacheprovider", "."]
    for module in (["compileall", "-qq", f"{venv}/lib"], empty_session):
        with contextlib.suppress(ChildProcessError):  # the run itself reports what is broken
            _run_command([*python, "-m", *module], cwd=f"{venv}/bin")
    for path in fifos:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        os.mkfifo(path, 0o644)
    mark_as_current(venv, key)


def mark_as_current(venv: str, key: str) -> None:
    _save_json(f"{venv}.json", _compute_stamp(venv, key))


def reset_paths(store: str, paths: list[str], take_over: bool = False) -> None:
    """Remove the previous run's uploads and claim `paths`, which must be unused unless
    `take_over`.
    """
    manifest = f"{store}/placed.json"
    for path in (_load_json(manifest) or {}).get("paths", ()):
        _release_path(path)
    for path in paths:
        if take_over:
            _release_path(path)
        elif os.path.lexists(path) and not (os.path.isdir(path) and not os.listdir(path)):
            raise StepError(
                f"the sandbox has its own {path}, so the host's cannot go there",
                "move it into the project, or use another provider",
            )
    os.makedirs(store, exist_ok=True)
    _save_json(manifest, {"format": FORMAT, "paths": paths})


def copy_files(
    blobs: str | None,
    pages: list[str],
    rows: list[Row],
    find_present: Callable[[list[Row]], set[str]] = lambda rows: set(),
) -> None:
    """Create the files listed in `pages` and `rows`, requesting only content that `blobs` lacks.

    `find_present` returns the paths of the rows that already exist.
    """
    store = _BlobStore(blobs)
    listings = [store.read(digest) for digest in pages]
    missing = [index for index, listing in enumerate(listings) if listing is None]
    for index in _request_items("pages", missing):
        listings[index] = b"".join(_receive_blocks())
        store.write(iter([listings[index] or b""]))
    rows = [row for listing in listings for row in json.loads(listing or b"")] + rows
    _create_entries(rows, find_present(rows), store)
    store.keep_only({*pages, *(row[4] for row in rows)})


def _create_entries(rows: list[Row], present: set[str], store: _BlobStore) -> None:
    directories: set[str] = set()
    missing = []
    for index, (path, kind, _, _, detail) in enumerate(rows):
        if path in present:
            continue
        directory = path if kind == DIR else os.path.dirname(path)
        if directory not in directories:
            os.makedirs(directory, exist_ok=True)
            directories.add(directory)
        if kind == LINK:
            remove_tree(path)
            os.symlink(detail, path)
        elif kind == FILE and not (detail and _write_file(rows[index], store.iter_blocks(detail))):
            missing.append(index)
    for index in _request_items("files", missing):
        row = rows[index]
        _write_file(row, store.store_blocks(_receive_blocks()) if row[4] else _receive_blocks())
    for path, kind, mode, mtime, _ in reversed(rows):
        if kind == DIR and path not in present:
            os.chmod(path, mode)
            os.utime(path, ns=(mtime, mtime))


class _ContentUnavailable(Exception):
    """A file's content is missing or corrupt."""


class _BlobStore:
    """Content-addressed files. Reads verify the digest, since an earlier run could alter them."""

    def __init__(self, directory: str | None) -> None:
        self.directory = directory and f"{directory}/v{FORMAT}"
        if self.directory:
            os.makedirs(self.directory, exist_ok=True)

    def iter_blocks(self, digest: str) -> Iterator[bytes]:
        actual = _create_sha256()
        try:
            source = os.open(
                f"{self.directory}/{digest}", os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW
            )
            try:
                while block := os.read(source, BLOCK_SIZE):
                    actual.update(block)
                    yield block
            finally:
                os.close(source)
        except OSError:
            raise _ContentUnavailable from None
        if actual.hexdigest() != digest:
            raise _ContentUnavailable

    def read(self, digest: str) -> bytes | None:
        try:
            return b"".join(self.iter_blocks(digest))
        except _ContentUnavailable:
            return None

    def store_blocks(self, blocks: Iterator[bytes]) -> Iterator[bytes]:
        digest = _create_sha256()
        temp_path = f"{self.directory}/draft-{os.urandom(8).hex()}"
        with open(temp_path, "xb") as file:
            for block in blocks:
                digest.update(block)
                file.write(block)
                yield block
        try:
            os.replace(temp_path, f"{self.directory}/{digest.hexdigest()}")
        except OSError:  # another run just pruned the store; the next run resends this
            remove_tree(temp_path)

    def write(self, blocks: Iterator[bytes]) -> None:
        for _ in self.store_blocks(blocks):
            pass

    def keep_only(self, digests: set[str]) -> None:
        if self.directory:
            for name in set(os.listdir(self.directory)) - digests:
                remove_tree(f"{self.directory}/{name}")


def _write_file(row: Row, blocks: Iterator[bytes]) -> bool:
    path, _, mode, mtime, _ = row
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
    try:
        target = os.open(path, flags, 0o600)
    except FileExistsError:
        os.unlink(path)
        target = os.open(path, flags, 0o600)
    try:
        for block in blocks:
            while block:
                block = block[os.write(target, block) :]
        os.fchmod(target, mode)
        os.utime(target, ns=(mtime, mtime))
    except _ContentUnavailable:
        os.unlink(path)
        return False
    finally:
        os.close(target)
    return True


def _receive_blocks() -> Iterator[bytes]:
    while True:
        (encoding,), block = BLOCK_CODEC.read_frame(_from_host.read)
        if encoding == END:
            return
        if encoding == GONE:
            raise _ContentUnavailable
        yield zlib.decompress(block) if encoding == DEFLATED else block


def _request_items(kind: str, indexes: list[int]) -> list[int]:
    if indexes:
        _send_message({kind: indexes})
    return indexes


def _send_message(message: dict[str, Any]) -> None:
    _to_host.write(json.dumps(message).encode() + b"\n")
    _to_host.flush()


def _create_sha256() -> Any:
    import hashlib

    return hashlib.sha256()


def _compute_stamp(venv: str, key: str) -> dict[str, Any]:
    """Return a value that changes when a test installs, removes or edits anything in `venv`."""
    paths = walk_tree(venv, {"__pycache__"}, cross_mounts=True)
    digest = _create_sha256()
    digest.update(ascii(sorted((path, get_signature(status)) for path, status in paths)).encode())
    return {"format": FORMAT, "key": key, "python": sys.version, "files": digest.hexdigest()}


def _run_command(argv: list[str], cwd: str = "/", env: dict[str, str] | None = None) -> str:
    import subprocess
    import tempfile

    with tempfile.TemporaryFile() as log:  # a pipe would wait for any daemon that it starts
        status = subprocess.call(
            argv, cwd=cwd, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log
        )
        log.seek(0)
        output = log.read().decode(errors="replace")
    if status:
        raise ChildProcessError(f"ended with status {status}:\n{output[-2000:].rstrip()}\n")
    return output


def _release_path(path: str) -> None:
    """Remove `path`. A mount point, or a directory in a read-only parent, is only emptied."""
    try:
        remove_tree(path)
    except OSError:
        if not os.path.isdir(path) or os.listdir(path):
            raise


def _load_json(path: str) -> Any:
    try:
        with open(path) as file:
            data = json.load(file)
    except (OSError, ValueError, RecursionError):
        return None
    return data if isinstance(data, dict) and data.get("format") == FORMAT else None


def _save_json(path: str, data: dict[str, Any]) -> None:
    with open(f"{path}.new", "w") as file:
        json.dump(data, file)
    os.replace(f"{path}.new", path)


def serve_steps(
    from_host: IO[bytes], to_host: IO[bytes], **overrides: Callable[..., object]
) -> None:
    """Execute steps from the host until EOF. Only one call per process may be active."""
    global _from_host, _to_host
    _from_host, _to_host = from_host, to_host
    steps: list[Any] = [
        is_venv_current,
        create_venv,
        probe_venv,
        run_setup,
        finish_venv,
        reset_paths,
        copy_files,
    ]
    steps += [describe_image, mark_as_current]
    by_name = {step.__name__: step for step in steps} | overrides
    try:
        while line := _from_host.readline():
            name, *arguments = json.loads(line)
            _send_message({"result": by_name[name](*arguments)})
    except StepError as refusal:
        _send_message({"refusal": refusal.args})
    except OSError as error:
        fix = "check that the sandbox has disk space and a complete Python, and can write there"
        _send_message({"refusal": [f"preparing the sandbox failed: {error}", fix]})


def main() -> None:
    serve_steps(sys.stdin.buffer, sys.stdout.buffer)
