"""A background command with piped input, which CubeSandbox's agent has and its SDK does not.

The agent speaks the Connect protocol: a stream is JSON messages, each after a flag and a length.
"""

import base64
import json
from collections.abc import Callable, Generator
from typing import Any, NamedTuple

import httpx

from pytest_sandbox.protocol.codec import FrameCodec
from pytest_sandbox.providers.cloud.service import RemoteCommand

PORT = 49983
_ENVELOPE = FrameCodec("!BI")
_ROOT = "Basic " + base64.b64encode(b"root:").decode()
_STATUSES = {"not_found": 404, "unauthenticated": 401, "resource_exhausted": 429}


class HTTPFailure(Exception):
    """An error status in a reply."""

    def __init__(self, status_code: int, message: str) -> None:
        super().__init__(f"{status_code}: {message}")
        self.status_code = status_code


def check_response(response: httpx.Response) -> httpx.Response:
    if not response.is_success:
        raise HTTPFailure(response.status_code, response.read().decode(errors="replace"))
    return response


class Envd(NamedTuple):
    """A client of envd, the agent in each machine."""

    client: httpx.Client
    url: httpx.URL
    headers: dict[str, str]

    def call_method(self, method: str, request: object) -> None:
        check_response(
            self.client.post(self._build_url(method), json=request, headers=self._build_headers())
        )

    def stream_events(self, method: str, request: object) -> Generator[dict[str, Any], None, None]:
        content = _ENVELOPE.encode_frame(0, payload=json.dumps(request).encode())
        headers = self._build_headers() | {"Content-Type": "application/connect+json"}
        # No read timeout: the channel's heartbeats detect a dead stream.
        timeout = httpx.Timeout(self.client.timeout.connect, read=None)
        with self.client.stream(
            "POST", self._build_url(method), content=content, headers=headers, timeout=timeout
        ) as response:
            pending = bytearray()
            for chunk in check_response(response).iter_bytes():
                pending += chunk
                for _, payload in _ENVELOPE.pop_frames(pending):
                    message = json.loads(payload)
                    if error := message.get("error"):
                        status = _STATUSES.get(error.get("code"), 500)
                        raise HTTPFailure(status, error.get("message", ""))
                    yield message.get("event", {})
        raise ConnectionError("the stream ended before the command did")

    def _build_url(self, method: str) -> httpx.URL:
        return self.url.copy_with(path=f"/process.Process/{method}")

    def _build_headers(self) -> dict[str, str]:
        return self.headers | {"Authorization": _ROOT, "Connect-Protocol-Version": "1"}


class EnvdCommand(RemoteCommand):
    """A running command, and the stream of its output."""

    def __init__(self, envd: Callable[[], Envd], command: str) -> None:
        self._envd = envd
        process = {"cmd": "/bin/bash", "args": ["-l", "-c", command]}
        events = envd().stream_events("Start", {"process": process, "stdin": True})
        self._selector = {"process": {"pid": next(events)["start"]["pid"]}}
        self._unread = [events]

    def stream_output(self, on_text: Callable[[str], None]) -> None:
        events = (
            self._unread.pop()
            if self._unread
            else self._envd().stream_events("Connect", self._selector)
        )
        try:
            for event in events:
                if "end" in event:
                    return
                for packed in event.get("data", {}).values():
                    on_text(base64.b64decode(packed).decode(errors="replace"))
        finally:
            events.close()

    def write(self, text: str) -> None:
        packed = base64.b64encode(text.encode()).decode()
        self._envd().call_method("SendInput", self._selector | {"input": {"stdin": packed}})
