"""Sockets inside a sandbox behave normally, and the host's sockets are unreachable."""

import contextlib
import socket
import subprocess
import sys
import textwrap
import uuid

import pytest

from pytest_sandbox.conformance import Listener
from pytest_sandbox.conformance.guest import TIMEOUT_SECONDS
from tests.providers.native import machines

pytestmark = pytest.mark.sandbox(provider="host")
LANDLOCK = ["native-landlock", "native-landlock-2"]
on_each_mechanism = pytest.mark.parametrize("backend", ["native-namespaces", *LANDLOCK])
under_landlock = pytest.mark.parametrize("backend", LANDLOCK)

PRELUDE = """
import array, asyncio, ctypes, errno, os, select, signal, socket, struct, subprocess, sys, threading
from socket import AF_INET6, AF_UNIX, SOCK_DGRAM, SOCK_SEQPACKET, create_connection, create_server
os.chdir(os.environ.get("TMPDIR", "."))
libc = ctypes.CDLL(None, use_errno=True)
def fails(call, *arguments):
    try:
        call(*arguments)
    except OSError as error:
        return errno.errorcode.get(error.errno, "timeout")
def bound(host="127.0.0.1", family=socket.AF_INET, kind=socket.SOCK_STREAM):
    it = socket.socket(family, kind)
    it.bind((host, 0))
    return it
"""
#: Programs that must print the same output in a sandbox as on the host.
PROGRAMS = {
    "every spelling of loopback": """
        for listen, family, dial in [
            ("", socket.AF_INET, "127.8.8.8"), ("127.0.0.1", socket.AF_INET, "0.0.0.0"),
            ("::1", AF_INET6, "::1"), ("::", AF_INET6, "::ffff:127.0.0.1"),
            ("::", AF_INET6, "localhost"), ("127.0.0.2", socket.AF_INET, "127.0.0.1"),
        ]:
            (server := bound(listen, family)).listen()
            print(fails(create_connection, (dial, server.getsockname()[1])))
    """,
    "options set before connecting": """
        server, client = create_server(("127.0.0.1", 0)), bound()
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        twin = client.dup()
        client.connect(server.getsockname())
        print(twin.getpeername() == server.getsockname(), server.accept()[1] == twin.getsockname())
        print(twin.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY))
        print(os.get_blocking(twin.fileno()))
        print(fails(client.connect, server.getsockname()), client.get_inheritable())
    """,
    "a closed port, until it opens": """
        server, client = bound(), socket.socket()
        print(fails(client.connect, server.getsockname()))
        (other := socket.socket()).setblocking(False)
        print(fails(other.connect, server.getsockname()), select.select([], [other], [])[1] != [])
        print(other.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR) == errno.ECONNREFUSED)
        server.listen()
        print(fails(client.connect, server.getsockname()))
    """,
    "a free port that is found and then taken": """
        for kind in socket.SOCK_STREAM, SOCK_DGRAM:
            with bound(kind=kind) as probe:
                address = probe.getsockname()
                print(fails(socket.socket(type=kind).bind, address))
            print(fails(socket.socket(type=kind).bind, address))
    """,
    "closing ends a connection and a server": """
        with create_server(("127.0.0.1", 0)) as server:
            create_connection(address := server.getsockname()).close()
            print(server.accept()[0].recv(1))
        print(fails(create_connection, address))
    """,
    "two servers on one port": """
        first = create_server(("127.0.0.1", 0), reuse_port=True)
        second = create_server(first.getsockname(), reuse_port=True)
        print(fails(create_connection, first.getsockname()))
    """,
    "a socket that a child takes over": """
        server = bound()
        code = "import socket; s = socket.socket(fileno=0); s.listen(); print()"
        code += "; s.accept()[0].send(b'hi')"
        command = [sys.executable, "-uc", code]
        child = subprocess.Popen(command, stdin=server, stdout=subprocess.PIPE)
        address = server.getsockname()
        server.close(), child.stdout.readline()
        print(create_connection(address).recv(2))
    """,
    "datagrams": """
        for host, family in ("127.0.0.1", socket.AF_INET), ("::1", AF_INET6):
            a, b = bound(host, family, SOCK_DGRAM), socket.socket(family, SOCK_DGRAM)
            b.sendto(b"", a.getsockname()), b.sendmsg([b"in ", b"parts"], [], 0, a.getsockname())
            print(a.recv(9), a.recvmsg(9)[0], fails(b.sendto, bytes(70000), a.getsockname()))
            b.connect(a.getsockname()), os.write(b.fileno(), b"written")
            data, sender = a.recvfrom(9)
            a.sendto(data, sender), print(b.recv(9))
            a.close(), b.sendto(b"lost", b.getpeername()), b.settimeout(30), print(fails(b.recv, 1))
    """,
    "unix sockets": """
        for name in "named", f"\\0{os.urandom(8).hex()}":
            for kind in socket.SOCK_STREAM, SOCK_SEQPACKET, SOCK_DGRAM:
                server, client = socket.socket(AF_UNIX, kind), socket.socket(AF_UNIX, kind)
                print(fails(client.connect, name))
                server.bind(name), kind == SOCK_DGRAM or server.listen()
                client.connect(name), client.sendmsg([b"x"])
                print((server if kind == SOCK_DGRAM else server.accept()[0]).recv(1))
                client.close(), server.close(), name == "named" and os.remove(name)
    """,
    "a datagram server that has closed": """
        with socket.socket(AF_UNIX, SOCK_DGRAM) as server:
            server.bind("closed")
        client = socket.socket(AF_UNIX, SOCK_DGRAM)
        print(fails(client.sendto, b"x", "closed"), fails(client.connect, "closed"))
        client.close()
    """,
    "credentials, and a path through a descriptor": """
        path = f"/dev/fd/{os.open('.', os.O_RDONLY)}/notify"
        (server := socket.socket(AF_UNIX, SOCK_DGRAM)).bind(path)
        own = struct.pack("3i", os.getpid(), os.getuid(), os.getgid())
        control = (socket.SOL_SOCKET, socket.SCM_CREDENTIALS, own)
        print(socket.socket(AF_UNIX, SOCK_DGRAM).sendmsg([b"x"], [control], 0, path))
        server.close()
    """,
    "descriptors and large messages, from threads": """
        a, b = socket.socketpair()
        def send():
            socket.send_fds(a, [b"x"], [os.open(os.devnull, os.O_RDONLY)])
            print(a.sendmsg([bytes(3 << 20), b"end"]))
            a.close()
        (sender := threading.Thread(target=send)).start()
        count, data = len(socket.recv_fds(b, 1, 1)[1]), b.makefile("rb").read()
        sender.join(), print(count, len(data), data[-3:])
    """,
    "a message while another thread has a datagram socket for a moment": """
        a, b = socket.socketpair()
        threading.Timer(0.1, socket.socket(type=SOCK_DGRAM).close).start()
        print(a.sendmsg([b"x"]), b.recv(1))
    """,
    "a signal interrupts a connection that waits": """
        (server := socket.socket(AF_UNIX)).bind("full"), server.listen(0)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.3)
        try:
            [socket.socket(AF_UNIX).connect("full") for _ in range(9)]
        except KeyboardInterrupt:
            print("interrupted")
    """,
    "asyncio": """
        async def main():
            async def echo(reader, writer):
                writer.writelines([await reader.read()]), writer.close()
            server = await asyncio.start_server(echo, "127.0.0.1", 0, backlog=200)
            async def ask(number):
                reader, writer = await asyncio.open_connection(*server.sockets[0].getsockname())
                writer.write(b"%d" % number), writer.write_eof()
                return int(await reader.read())
            print(sum(await asyncio.gather(*map(ask, range(150)))))
        asyncio.run(main())
    """,
    "interfaces": """
        print("lo" in dict(socket.if_nameindex()).values(), socket.if_nametoindex("lo"))
    """,
    "bad arguments": """
        it = socket.socket()
        for call in [(999, b"x" * 16, 16), (0, b"x" * 16, 16), (it.fileno(), 8, 16),
                     (it.fileno(), b"x" * 16, 16), (it.fileno(), b"\\2\\0", 2),
                     (it.fileno(), b"", -1)]:
            print(libc.connect(*call), ctypes.get_errno() != 0)
    """,
}
#: One thread keeps changing the address, or the socket, while another makes the call.
RACE = """
own_tcp, own_udp = create_server(("127.0.0.1", 0), backlog=4096), bound(kind=SOCK_DGRAM)
tcp_port, udp_port = map(int, sys.argv[1:])
def spell(port):
    return struct.pack("H", socket.AF_INET) + struct.pack("!H4B8x", port, 127, 0, 0, 1)
name, harmless = ctypes.create_string_buffer(16), socket.socketpair()
target, changes = os.dup(harmless[0].fileno()), []
def change():
    while True:
        for step in list(changes):
            step()
sys.setswitchinterval(1e-5)
threading.Thread(target=change, daemon=True).start()
def writing(*ports):
    return [lambda it=spell(port): ctypes.memmove(name, it, 16) for port in ports]
changes[:] = writing(own_tcp.getsockname()[1], tcp_port)
connected = 0
while connected < 100:
    with socket.socket() as it:
        connected += libc.connect(it.fileno(), name, 16) == 0
changes[:] = writing(own_udp.getsockname()[1], udp_port)
for _ in range(300):
    libc.sendto(own_udp.fileno(), b"x", 1, 0, name, 16)
changes[:] = [lambda it=it: os.dup2(it.fileno(), target) for it in (harmless[0], own_udp)]
swapped = socket.socket(fileno=target)
host, data = ctypes.create_string_buffer(spell(udp_port)), ctypes.create_string_buffer(1)
vector = (ctypes.c_size_t * 2)(ctypes.addressof(data), 1)
header = (ctypes.c_size_t * 7)(ctypes.addressof(host), 16, ctypes.addressof(vector), 1)
for _ in range(300):
    libc.sendmsg(target, header, socket.MSG_DONTWAIT), libc.connect(target, host, 16)
    libc.send(own_udp.fileno(), b"x", 1, 0)
print("done")
"""


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """All PROGRAMS as one script, and its output without a sandbox."""
    parts = (f"print({name!r})\n{textwrap.dedent(code)}" for name, code in PROGRAMS.items())
    program = PRELUDE + "\n".join(parts)
    env = {"TMPDIR": str(tmp_path_factory.mktemp("plain"))}
    printed = subprocess.check_output([sys.executable, "-c", program], env=env, input="", text=True)
    return program, printed.splitlines()


@on_each_mechanism
def test_sockets_behave_as_they_do_outside(start, plain):
    program, printed = plain
    with start() as guest:
        assert guest.run(program).splitlines() == printed
    assert guest.refusals.empty()


@pytest.mark.parametrize("version", [2, 99])
def test_sockets_behave_normally_without_pidfd_getfd(project, plain, monkeypatch, version):
    """A default Docker container refuses pidfd_getfd."""
    machines.use_mechanism("landlock", monkeypatch, project)
    machine = machines.NO_PIDFD_GETFD + "from pytest_sandbox.providers.native import sandbox\n"
    machine += f"sandbox.NEWEST_LANDLOCK = min(sandbox.NEWEST_LANDLOCK, {version})\n"
    program, printed = plain
    assert machines.run_host(project, program, machine=machine)[1:] == printed


@on_each_mechanism
def test_a_socket_that_can_be_borrowed_is_not_held(start):
    code = """
        (server := create_server(("127.0.0.1", 0))).shutdown(socket.SHUT_RD)
        server.listen(), (client := socket.socket()).setblocking(False)
        client.connect_ex(server.getsockname()), select.select([], [client], [])
        print(client.connect_ex(server.getsockname()), fails(client.listen))
        (poller := select.epoll()).register(unused := socket.socket(), select.EPOLLOUT)
        unused.close(), print(poller.poll(0))
    """
    with start() as guest:
        assert guest.run(PRELUDE + textwrap.dedent(code)).split() == ["0", "EINVAL", "[]"]


@under_landlock
def test_a_thread_cannot_slip_the_hosts_address_in(start):
    with (
        socket.create_server(("127.0.0.1", 0)) as tcp,
        socket.socket(type=socket.SOCK_DGRAM) as udp,
        start() as guest,
    ):
        udp.bind(("127.0.0.1", 0))
        ports = (str(sock.getsockname()[1]) for sock in (tcp, udp))
        assert guest.run(PRELUDE + RACE, *ports) == "done\n"
        for receiver, receive in ((tcp, tcp.accept), (udp, lambda: udp.recv(1))):
            receiver.setblocking(False)
            with pytest.raises(BlockingIOError):
                receive()


@under_landlock
def test_no_other_call_leads_to_the_host(start, tmp_path):
    with contextlib.ExitStack() as stack:
        tcp = stack.enter_context(socket.create_server(("127.0.0.1", 0), reuse_port=True))
        udp = stack.enter_context(socket.socket(type=socket.SOCK_DGRAM))
        udp.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        udp.bind(("127.0.0.1", 0))
        names = [f"{tmp_path}/s", f"\0{uuid.uuid4().hex}"]
        for name in names:
            stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)).bind(name)
        code = f"""
            tcp, udp, names = {tcp.getsockname()}, {udp.getsockname()}, {names}
            os.symlink(names[0], "link"), names.append("link")
            print(
                fails(socket.socket().sendto, b"x", socket.MSG_FASTOPEN, tcp),
                fails(socket.socket(AF_INET6).connect, ("::ffff:127.0.0.1", tcp[1])),
                fails(socket.socket(type=SOCK_DGRAM).sendmsg, [b"x"], [], 0, udp),
                fails(socket.socket, socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_TCP),
                fails(socket.socket, socket.AF_INET, socket.SOCK_STREAM, 262),
                *(fails(socket.socket(AF_UNIX, SOCK_DGRAM).sendto, b"x", it) for it in names),
            )
            set_link = struct.pack("IHH8x4xi8x", 32, 19, 1, 1)
            print(fails(socket.socket(socket.AF_NETLINK, socket.SOCK_RAW).sendto, set_link, (0, 0)))
        """
        with start() as guest:
            assert guest.run(PRELUDE + textwrap.dedent(code)).split() == [
                *("ENOTSUP", "ECONNREFUSED", "ENETUNREACH", "EPERM"),
                *("EPROTONOSUPPORT", "EACCES", "ECONNREFUSED", "EACCES", "EPERM"),
            ]


@pytest.mark.parametrize("backend", ["native-namespaces", "native-bubblewrap", *LANDLOCK, "docker"])
def test_a_port_of_the_host_is_reported_and_a_closed_one_is_not(start):
    with Listener() as listener, socket.socket() as closed, start() as guest:
        closed.bind(("127.0.0.1", 0))
        assert guest.get_value(
            f"greeting({closed.getsockname()}), greeting({listener.address})"
        ) == (
            None,
            None,
        )
        assert guest.refusals.get(timeout=TIMEOUT_SECONDS) == listener.address
