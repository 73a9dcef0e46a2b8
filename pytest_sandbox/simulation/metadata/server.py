"""An HTTP and HTTPS server for sockets that the caller creates."""

import contextlib
import functools
import socket
import ssl
import threading
from collections.abc import Callable, Iterator, Mapping
from http.server import BaseHTTPRequestHandler
from typing import Any

from pytest_sandbox.simulation.metadata.documents import NoReply, Reply

#: Seconds after which a stalled connection is closed.
TIMEOUT_SECONDS = 30
BODY_LIMIT = 1 << 20
CONNECTION_LIMIT = 128

#: Takes the method, the target, the headers and the body. Raising OSError drops the connection.
Responder = Callable[[str, str, Mapping[str, str], bytes], Reply | tuple[int, bytes, Any]]


class Server:
    """An HTTP server with one thread per connection. `close()` shuts down every socket."""

    def __init__(self) -> None:
        self.closed = threading.Event()
        self._lock = threading.Lock()
        self._threads: dict[socket.socket, threading.Thread] = {}

    def serve_listener(
        self, listener: socket.socket, respond: Responder, certificate: str | None = None
    ) -> None:
        """Serve every connection to `listener`, taking ownership of the socket."""

        def accept_all() -> None:
            while not self.closed.is_set():
                with contextlib.suppress(ConnectionAbortedError, TimeoutError):
                    self.serve_connection(listener.accept()[0], respond, certificate)

        self._start_thread(listener, accept_all)

    def serve_connection(
        self, connection: socket.socket, respond: Responder, certificate: str | None = None
    ) -> None:
        def handle_connection() -> None:
            if certificate is None:
                _Handler(connection, respond, self.closed)
                return
            connection.settimeout(TIMEOUT_SECONDS)
            # Use a duplicate: TLS detaches its socket, and `close` needs one to shut down.
            with _create_tls_context(certificate).wrap_socket(
                connection.dup(), server_side=True
            ) as secure:
                _Handler(secure, respond, self.closed)

        self._start_thread(connection, handle_connection)

    def close(self) -> None:
        with self._lock:
            self.closed.set()
            threads = dict(self._threads)
            for connection in threads:
                with contextlib.suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)
        for thread in threads.values():
            thread.join(1)

    def _start_thread(self, connection: socket.socket, work: Callable[[], object]) -> None:
        def run() -> None:
            with self._close_on_exit(connection), contextlib.suppress(OSError):
                work()

        with self._lock:
            if self.closed.is_set() or len(self._threads) >= CONNECTION_LIMIT:
                connection.close()
                return
            self._threads[connection] = threading.Thread(target=run, name="metadata", daemon=True)
            self._threads[connection].start()

    @contextlib.contextmanager
    def _close_on_exit(self, connection: socket.socket) -> Iterator[None]:
        try:
            yield
        finally:
            with self._lock:
                del self._threads[connection]
                connection.close()


@functools.cache
def _create_tls_context(certificate: str) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate)
    return context


class _Handler(BaseHTTPRequestHandler):
    """Handles the single HTTP request of a connection by calling a `Responder`."""

    # Each connection ends with its reply, so that no client's pool outlives the simulation.
    protocol_version = "HTTP/1.0"
    timeout = TIMEOUT_SECONDS

    def __init__(self, peer: socket.socket, respond: Responder, closed: threading.Event) -> None:
        self._respond = respond
        self._closed = closed
        super().__init__(peer, ("", 0), None)  # type: ignore[arg-type]

    def do_GET(self) -> None:
        length = self.headers.get("Content-Length", "")
        body = self.rfile.read(min(int(length[:9]), BODY_LIMIT)) if length.isdecimal() else b""
        try:
            status, text, headers = self._respond(self.command, self.path, dict(self.headers), body)
        except NoReply:
            self._closed.wait(TIMEOUT_SECONDS)
            return
        content = text.encode() if isinstance(text, str) else text
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    do_DELETE = do_HEAD = do_OPTIONS = do_PATCH = do_POST = do_PUT = do_GET

    def log_message(self, format: str, *args: Any) -> None:
        """Discard the log message, so that it does not appear in the test's stderr."""
