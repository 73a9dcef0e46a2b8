"""The host-side client of `receiver`: invokes its steps and sends it files."""

import contextlib
import hashlib
import io
import json
import threading
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

from pytest_sandbox.errors import Unavailable
from pytest_sandbox.protocol.bundle import bundle_module
from pytest_sandbox.protocol.codec import write_all
from pytest_sandbox.protocol.process import Process
from pytest_sandbox.workspace.upload import receiver
from pytest_sandbox.workspace.upload.receiver import BLOCK_SIZE, DEFLATED, END, GONE, RAW, Row
from pytest_sandbox.workspace.upload.tree import UploadEntry

_MAX_REPLY_BYTES = 64 << 20
_ROWS_PER_PAGE = 128
_PROGRESS_MIN_BYTES = 20 << 20
_FILE_OVERHEAD = 10_000  # a file takes about as long to create as this many bytes to send
# Valid syntax on every Python version, so that an old one prints this message.
REQUIRE_PYTHON = (
    "import sys;sys.version_info<(3,11) and sys.exit("
    "'its Python is {}.{}, and 3.11 or later is needed'.format(*sys.version_info));"
)
_BOOTSTRAP = REQUIRE_PYTHON + "exec(sys.stdin.buffer.read(%d))"
PYTHON_FIX = "choose an image with Python 3.11 or later on its PATH (--sandbox-image)"


class Spawn(Protocol):
    """A function that starts a command in the sandbox."""

    def __call__(self, argv: Sequence[str], *, env: dict[str, str], cwd: str) -> Process: ...


def build_bootstrap_command(python: str, source: bytes) -> list[str]:
    """Return a command that reads `source` from the start of its stdin and executes it."""
    return [python, "-I", "-S", "-X", "utf8", "-c", _BOOTSTRAP % len(source)]


class Remote:
    """A client of one receiver process. Replies are untrusted and are parsed only as data."""

    def __init__(
        self,
        spawn: Spawn,
        python: str | None,
        progress: Callable[[str], None],
        *,
        compress: bool = False,
        timeout: float | None = None,
    ) -> None:
        """If `python` is None, the sandbox must run its own receiver when spawned with no argv."""
        source = bundle_module("workspace.upload.receiver") if python else b""
        self.progress = progress
        self._compress = compress
        self._process = spawn(
            build_bootstrap_command(python, source) if python else [], env={}, cwd="/"
        )
        self._replies = io.BufferedReader(self._process.stdout)  # type: ignore[type-var]
        self._unsent = bytearray(source)
        self._timed_out_after: float | None = None
        self._timer = (
            None if timeout is None else threading.Timer(timeout, self._on_timeout, [timeout])
        )
        if self._timer:
            self._timer.daemon = True
            self._timer.start()

    def __enter__(self) -> "Remote":
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        if self._timer:
            self._timer.cancel()
        if failure:
            self._process.kill()
        for stream in (self._process.stdin, self._replies, self._process.stderr):
            with contextlib.suppress(OSError):
                stream.close()

    def call_step(self, step: str, *arguments: object) -> Any:
        self.queue_step(step, *arguments)
        return self.read_result()

    def queue_step(self, step: str, *arguments: object) -> None:
        """Queue a step without waiting for it. `read_result` returns results in the same order."""
        self._unsent += json.dumps([step, *arguments]).encode() + b"\n"

    def read_result(self) -> Any:
        return self._read_reply().get("result")

    def copy_entries(self, entries: Sequence[UploadEntry], blobs: str | None = None) -> None:
        """Create `entries` in the sandbox.

        Those with a digest are sent only if `blobs` lacks them.
        """
        self.queue_copy(entries, blobs)()

    def queue_copy(self, entries: Sequence[UploadEntry], blobs: str | None) -> Callable[[], None]:
        """Queue a copy as the last step. Call the returned function instead of `read_result`."""
        # The listing is stored too, in pages, so that it need not be sent whole either.
        stored = [entry for entry in entries if blobs and not entry.private]
        others = [entry for entry in entries if not blobs or entry.private]
        pages = list(_split_pages(stored))
        digests = [hashlib.sha256(page).hexdigest() for page in pages]
        self.queue_step("copy_files", blobs, digests, [_to_row(entry) for entry in others])

        def serve_requests() -> None:
            while "result" not in (reply := self._read_reply()):
                for page in self._select_items(pages, reply.get("pages", [])):
                    self._send_file(page)
                self._send_files(self._select_items(stored + others, reply.get("files", [])))

        return serve_requests

    def _select_items(self, items: Sequence[Any], indexes: Any) -> list[Any]:
        try:
            return [items[index] for index in indexes]
        except (IndexError, TypeError):
            raise self._make_protocol_error(indexes) from None

    def _send_files(self, entries: list[UploadEntry]) -> None:
        size = sum(entry.size for entry in entries)
        if size + len(entries) * _FILE_OVERHEAD > _PROGRESS_MIN_BYTES:
            self.progress(f"sending {len(entries)} files ({size / 1e6:.0f} MB)")
        for entry in entries:
            self._send_file(entry.source)

    def _send_file(self, source: str | bytes) -> None:
        try:
            with io.BytesIO(source) if isinstance(source, bytes) else open(source, "rb") as file:
                while block := file.read(BLOCK_SIZE):
                    block = zlib.compress(block, 1) if self._compress else block
                    self._send_block(DEFLATED if self._compress else RAW, block)
        # a test on the host could not read it either
        except (FileNotFoundError, PermissionError):
            self._send_block(GONE, b"")
        else:
            self._send_block(END, b"")

    def _send_block(self, encoding: int, block: bytes) -> None:
        self._unsent += receiver.BLOCK_CODEC.encode_frame(encoding, payload=block)
        if len(self._unsent) >= BLOCK_SIZE and not self._flush_buffer():
            raise self._make_protocol_error(self._read_reply())

    def _flush_buffer(self) -> bool:
        data, self._unsent = bytes(self._unsent), bytearray()
        try:
            write_all(self._process.stdin, data)
        except OSError:  # the receiver has ended, and its reply says why
            return False
        return True

    def _read_reply(self) -> dict[str, Any]:
        self._flush_buffer()
        line = self._replies.readline(_MAX_REPLY_BYTES)
        if not line:
            raise self._make_exit_error()
        try:
            reply = json.loads(line)
            if "refusal" in reply.keys():  # noqa: SIM118 - only a mapping will do
                raise Unavailable(*map(str, reply["refusal"]))
        except (ValueError, AttributeError, TypeError, RecursionError):
            raise self._make_protocol_error(line) from None
        return dict(reply)

    def _on_timeout(self, seconds: float) -> None:
        self._timed_out_after = seconds
        self._process.kill()

    def _make_exit_error(self) -> Unavailable:
        if self._timed_out_after is not None:
            return Unavailable(
                f"preparing the sandbox took more than {self._timed_out_after:g} s",
                "raise the provider's timeout, or use an image that has the dependencies",
            )
        stderr = b"".join(iter(lambda: self._process.stderr.read(4096), b""))[-2000:]
        status = self._process.wait()
        reason = stderr.decode(errors="replace").strip() or f"its Python ended with status {status}"
        return Unavailable(f"the sandbox cannot be prepared: {reason}", PYTHON_FIX)

    def _make_protocol_error(self, reply: object) -> Unavailable:
        return Unavailable(f"the sandbox answered {reply!r:.200} while being prepared", PYTHON_FIX)


def _to_row(entry: UploadEntry) -> Row:
    detail = entry.source if entry.kind == receiver.LINK else entry.digest
    return entry.path, entry.kind, entry.mode, entry.mtime, detail


def _split_pages(entries: Sequence[UploadEntry]) -> Iterator[bytes]:
    """Split the listing at boundaries chosen by path hash, so one change affects one page."""
    page = []
    for entry in entries:
        page.append(_to_row(entry))
        name = entry.path.encode(errors="surrogatepass")
        if entry is entries[-1] or zlib.crc32(name) % _ROWS_PER_PAGE == 0:
            yield json.dumps(page).encode()
            page = []
