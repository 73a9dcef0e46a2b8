"""The host side of a container's network, on a mock attach stream."""

import queue
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from pytest_sandbox.providers.docker.network.host import RelayedNetwork
from pytest_sandbox.providers.protocol import Request
from pytest_sandbox.providers.transport.mux import FIRST_CONNECTION, Mux
from pytest_sandbox.routing.policy import Policy
from pytest_sandbox.workspace.project import Project

pytestmark = pytest.mark.sandbox(provider="host")


def test_messages_are_handled_while_the_container_accepts_no_input(tmp_path):
    """Podman forwards no input until its output is read, so the reader must not wait to write."""
    frames, is_writable = queue.SimpleQueue(), threading.Event()
    mux = Mux(lambda size: b"", lambda frame: (is_writable.wait(60), frames.put(frame)))
    with socket.create_server(("127.0.0.1", 0)) as server, ThreadPoolExecutor() as reader:
        port = server.getsockname()[1]
        request = Request(Project(str(tmp_path), str(tmp_path)), Policy(host_ports=(port,)), {})
        network = RelayedNetwork(mux, request, None)
        is_writable.set()
        network.open_network()
        is_writable.clear()
        try:
            message = {"connect": FIRST_CONNECTION, "port": port}
            assert reader.submit(network.handle_message, message).result(30)
            with server.accept()[0] as connection:
                connection.sendall(b"greeting")
        finally:
            is_writable.set()
            network.stop()
        for expected in (b"open_network", b"start_sending", b"greeting"):
            assert expected in frames.get(timeout=30)
        assert list(mux.iter_messages()) == []  # EOF, which closes the relayed connection
