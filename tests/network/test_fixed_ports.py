"""A sandbox can bind any port, whether the host or another sandbox uses it or not."""

import contextlib
import socket
import subprocess
import sys

import pytest

from pytest_sandbox.conformance.guest import finish_process, read_output_line
from pytest_sandbox.network.ports import is_host_listening
from tests.network.test_loopback import PRELUDE, on_each_mechanism, under_landlock
from tests.providers.native import machines

pytestmark = pytest.mark.sandbox(provider="host")

#: Uses the port PORT in every way, and prints only what is the same on every machine.
USE_PORT = """
socket.setdefaulttimeout(30)
for family, bind_host, host in [
    (socket.AF_INET, "127.0.0.1", "127.0.0.1"), (socket.AF_INET, "", "127.0.0.2"),
    (AF_INET6, "::1", "::1"), (AF_INET6, "::", "::1"),
]:
    with create_server((bind_host, PORT), family=family) as server:
        client = create_connection((host, PORT))
        accepted, peer = server.accept()
        print(server.getsockname(), client.getpeername(), accepted.getsockname())
        print(peer == client.getsockname() == accepted.getpeername())
        print(fails(socket.socket(family).bind, (host, PORT)))
        code = f"import socket; socket.create_connection({host, PORT}).send(b'child')"
        subprocess.run([sys.executable, "-Sc", code], check=True)
        print(server.accept()[0].recv(9))
        accepted.close(), client.close()
    with socket.socket(family, SOCK_DGRAM) as server, socket.socket(family, SOCK_DGRAM) as client:
        host = host.replace(".2", ".1")
        server.bind((bind_host, PORT)), client.sendto(b"request", (host, PORT))
        server.sendto(*server.recvfrom(9)), print(server.getsockname(), client.recvfrom(9))
        client.setsockopt(socket.IPPROTO_IP, 8, 1)  # IP_PKTINFO
        client.connect((host, PORT)), server.sendto(b"truncated", client.getsockname())
        print(client.getpeername(), client.recvmsg(5, 99))
        print(fails(socket.socket(family, SOCK_DGRAM).bind, (host, PORT)))
        client.settimeout(None)
        threading.Timer(0.02, client.shutdown, [socket.SHUT_RD]).start()
        print(client.recvmsg(1)[0])
servers = [create_server(("127.0.0.1", PORT), reuse_port=True) for _ in range(2)]
servers.append(create_server(("::1", PORT), family=AF_INET6))
print([server.getsockname() for server in servers])
"""
#: Binds, listens and connects, each after a line of input.
STEPS = """
address, name = ("127.0.0.1", int(sys.argv[1])), sys.argv[2].encode()
socket.setdefaulttimeout(30)
(udp_client := socket.socket(type=SOCK_DGRAM)).connect(address)
print(fails(create_connection, address), flush=True), input()
tcp, udp = socket.socket(), socket.socket(type=SOCK_DGRAM)
for server in tcp, udp:
    server.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1), server.bind(address)
print("bound", flush=True), input()
tcp.listen(), print("listening", flush=True), input()
create_connection(address).send(name), udp_client.send(name)
print(tcp.accept()[0].recv(9).decode(), udp.recv(9).decode(), flush=True), input()
"""


@pytest.fixture(scope="module")
def plain():
    """A free port, a program that uses it, and that program's output without a sandbox."""
    with socket.create_server(("::", 0), family=socket.AF_INET6, dualstack_ipv6=True) as probe:
        port = probe.getsockname()[1]
    program = f"{PRELUDE}\nPORT = {port}\n{USE_PORT}"
    return port, program, subprocess.check_output([sys.executable, "-c", program], text=True)


@contextlib.contextmanager
def occupy_port(port):
    """Bind `port` on the host with options that permit sharing. Assert that nothing arrives."""
    with (
        socket.create_server(("", port), reuse_port=True) as tcp,
        socket.socket(type=socket.SOCK_DGRAM) as udp,
    ):
        udp.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        udp.bind(("", port))
        yield
        for receiver, receive in ((tcp, tcp.accept), (udp, lambda: udp.recv(1))):
            receiver.setblocking(False)
            with pytest.raises(BlockingIOError):
                receive()


@on_each_mechanism
def test_port_of_the_host_is_free_in_a_sandbox(start, plain):
    port, program, expected = plain
    with occupy_port(port), start() as guest:
        assert guest.run(program) == expected
    assert guest.refusals.empty()


def test_port_is_remapped_without_pidfd_getfd(project, plain, monkeypatch):
    machines.use_mechanism("landlock", monkeypatch, project)
    port, program, expected = plain
    with occupy_port(port):
        lines = machines.run_host(project, program, machine=machines.NO_PIDFD_GETFD)
    assert lines[1:] == expected.splitlines()


@under_landlock
def test_port_in_host_ports_is_not_remapped(start, plain):
    port = plain[0]
    with occupy_port(port), start(host_ports=(port,)) as guest:
        code = f"print(fails(lambda: create_server(('127.0.0.1', {port}), reuse_port=True)))"
        assert guest.run(PRELUDE + code) == "EADDRINUSE\n"


@under_landlock
def test_sandboxes_reach_their_own_servers_on_one_port(start, plain):
    port = plain[0]

    def advance_step(process):
        process.stdin.write(b"\n")
        return read_output_line(process)

    with start() as first, start() as second, start() as third:
        processes = [
            guest.spawn(PRELUDE + STEPS, str(port), name)
            for guest, name in ((first, "a"), (second, "b"))
        ]
        assert [*map(read_output_line, processes)] == ["ECONNREFUSED"] * 2
        assert [*map(advance_step, processes)] == ["bound"] * 2
        assert [*map(advance_step, processes)] == ["listening"] * 2
        # Another sandbox's server is no denial: the host does not have it.
        assert third.get_value(f"greeting(('127.0.0.1', {port}))") is None
        assert not is_host_listening(port)
        assert [*map(advance_step, processes)] == ["a a", "b b"]
        assert [finish_process(process, b"\n").status for process in processes] == [0, 0]
    assert all(guest.refusals.empty() for guest in (first, second, third))
