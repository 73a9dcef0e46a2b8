"""Named events that order the steps of tests in different processes and sandboxes."""

import collections
import contextlib
import itertools
import socketserver
import threading

from tests.waiting import TIMEOUT_SECONDS

#: The module `events` of the project under test.
CLIENT_SOURCE = """
import socket

def send_request(operation, name):
    connection = socket.create_connection(("127.0.0.1", {port}), timeout={timeout})
    connection.sendall(f"{{operation}} {{name}}\\n".encode())
    assert connection.recv(1), f"{{operation}} {{name!r}} timed out"
    return connection

def set_event(name): send_request("set", name).close()
def wait_for_event(name): send_request("wait", name).close()
def set_event_on_close(name): return send_request("set_on_close", name)
def wait_for_peer(): send_request("wait_for_peer", "two callers").close()
"""
#: A conftest with which no test runs until two workers each have one.
WAIT_FOR_BOTH_WORKERS = """
    import events, pytest
    @pytest.fixture(scope="session", autouse=True)
    def both_workers(): events.wait_for_peer()
"""


@contextlib.contextmanager
def serve_events(project):
    """Write the client into `project`, and yield the flag that lets its sandboxes connect."""
    events, lock = collections.defaultdict(threading.Event), threading.Lock()
    peer_count = itertools.count(1)

    class RequestHandler(socketserver.StreamRequestHandler):
        timeout = TIMEOUT_SECONDS

        def handle(self):
            operation, _, name = self.rfile.readline().decode().partition(" ")
            with lock:
                event = events[name]
                if operation == "wait_for_peer" and next(peer_count) == 2:
                    event.set()
            if operation.startswith("wait") and not event.wait(TIMEOUT_SECONDS):
                return
            self.wfile.write(b".")
            if operation == "set_on_close":
                self.rfile.read()
            event.set()

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), RequestHandler) as server:
        server.daemon_threads = True
        port = server.server_address[1]
        project.write(events=CLIENT_SOURCE.format(port=port, timeout=TIMEOUT_SECONDS))
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        try:
            yield f"--sandbox-host-ports={port}"
        finally:
            server.shutdown()
