"""The host's end of the byte streams to one sandbox's agent."""

import contextlib
import select
from collections.abc import Iterator, Mapping
from typing import IO

from pytest_sandbox.errors import SandboxError
from pytest_sandbox.protocol import framing, to_guest, to_host
from pytest_sandbox.protocol.codec import write_all
from pytest_sandbox.protocol.structs import Struct
from pytest_sandbox.providers.protocol import Sandbox
from pytest_sandbox.runner.node.agent_command import build_agent_arguments
from pytest_sandbox.workspace.pathmap import PathMap

_MAX_STDERR_BYTES = 4000


class Connection:
    """Spawns the agent, validates its messages and translates their paths to host paths."""

    def __init__(self, sandbox: Sandbox, paths: PathMap, cwd: str, env: Mapping[str, str]) -> None:
        self._sandbox = sandbox
        self._paths = paths
        self._frames = framing.FrameReader()
        self._from_agent = framing.MessageReader(to_host.FromAgent, paths.to_host_json)
        self._from_worker = framing.MessageReader(to_host.FromWorker, paths.to_host_json)
        self._stderr = b""
        self._is_input_ended = False
        argv = [sandbox.python, *build_agent_arguments()]
        self._process = sandbox.spawn(argv, env=env, cwd=paths.to_sandbox(cwd))
        #: Call `read` with each of these when it is readable.
        self.streams = [self._process.stdout, self._process.stderr]

    def send(self, *messages: Struct) -> None:
        for message in messages:
            kind = framing.WORKER if isinstance(message, to_guest.ToWorker) else framing.AGENT
            self.send_bytes(kind, framing.encode_message(message))

    def send_bytes(self, kind: int, payload: bytes) -> None:
        # If the agent has exited, the next read reports the cause.
        with contextlib.suppress(OSError, ValueError):
            write_all(self._process.stdin, framing.encode_frames(kind, payload))

    def end_input(self) -> None:
        if not self._is_input_ended:
            self._is_input_ended = True
            self.send(to_guest.EndOfInput())

    def read(self, stream: IO[bytes]) -> Iterator[Struct]:
        """Yield the messages available on `stream`. Raises SandboxError."""
        try:
            data = stream.read(framing.MAX_FRAME)
        except OSError:
            data = b""
        if stream is self._process.stderr:
            self._stderr = (self._stderr + data)[-_MAX_STDERR_BYTES:]
            if not data:
                self.streams.remove(stream)
            return
        if not data:
            raise self._make_disconnect_error()
        for kind, payload in self._frames.feed_bytes(data):
            if kind == framing.WORKER:
                yield from self._from_worker.feed_bytes(payload)
            elif kind == framing.AGENT:
                for message in self._from_agent.feed_bytes(payload):
                    if isinstance(message, to_host.Exited):
                        self._from_worker.clear_buffer()  # it may have died in the middle of a line
                    yield message
            elif kind == framing.FILE:
                yield to_host.FileData(payload)
            else:
                yield to_host.Output(kind == framing.STDERR, payload)

    def close(self) -> None:
        """Stop the sandbox. This may take round trips, and may run in a thread."""
        self._sandbox.stop()
        for stream in (self._process.stdin, self._process.stdout, self._process.stderr):
            with contextlib.suppress(OSError):
                stream.close()

    def _make_disconnect_error(self) -> SandboxError:
        stderr = self._process.stderr
        with contextlib.suppress(OSError):
            if select.select([stderr], [], [], 0.2)[0]:
                self._stderr += stderr.read(_MAX_STDERR_BYTES)
        with contextlib.suppress(OSError):
            self._process.kill()
        status = self._process.wait()
        detail = self._stderr.decode(errors="replace").strip()
        cause = f"was killed by signal {-status}" if status < 0 else f"ended with status {status}"
        return SandboxError(
            f"the sandbox was lost: its agent {cause}" + (detail and f":\n{detail}")
        )
