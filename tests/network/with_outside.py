"""Host lists, `network=True` and DNS. `test_outside.py` runs this in a simulated network."""

import shutil
import socket
import subprocess
import sys

import pytest

from pytest_sandbox.conformance import outside
from pytest_sandbox.conformance.guest import TIMEOUT_SECONDS, read_output_line
from pytest_sandbox.conformance.host import GREETING, Listener
from pytest_sandbox.conformance.outside import HOST_ADDRESS, LINK_LOCAL, PARTNER, TRACKER
from pytest_sandbox.errors import Unavailable
from tests.runner.project import Project
from tests.runner.test_suggestions import apply_suggestions

assert outside.is_present(), "run this through test_outside.py"
NATIVE = ["native-namespaces", "native-landlock", "native-landlock-2"]
on_each_backend = pytest.mark.parametrize("backend", [*NATIVE, "docker"])

#: An echo service on port 7, and a nameserver that resolves `*.dns.test` and prints each query.
FAR = f"""
import socket, socketserver, threading
from pytest_sandbox.network import dns
class Stream(socketserver.StreamRequestHandler):
    def handle(self): self.wfile.write(self.rfile.read())
class Datagram(socketserver.BaseRequestHandler):
    def handle(self): self.request[1].sendto(self.request[0], self.client_address)
class Names(socketserver.BaseRequestHandler):
    def handle(self):
        question = dns.parse_question(self.request[0])
        print(question.name, flush=True)
        kinds = {{dns.A: [socket.inet_aton("{PARTNER}")], 16: [b"\\4text"]}}
        records = kinds.get(question.record_type, [])
        known = question.name.endswith(".dns.test")
        reply = question.build_reply(*([records] if known else [(), dns.NO_SUCH_NAME]))
        self.request[1].sendto(reply, self.client_address)
socketserver.TCPServer.request_queue_size, socketserver.TCPServer.allow_reuse_address = 200, True
for server in (
    socketserver.ThreadingTCPServer(("{PARTNER}", 7), Stream),
    socketserver.UDPServer(("{PARTNER}", 7), Datagram),
    socketserver.UDPServer(("{outside.NAMESERVER}", 53), Names),
):
    threading.Thread(target=server.serve_forever, daemon=True).start()
print(flush=True), input()
"""
ERROR = """
import errno
def error(*address):
    try:
        socket.create_connection(address, 30).close()
    except socket.gaierror:
        return "no such name"
    except OSError as error:
        return errno.errorcode[error.errno]
"""


@pytest.fixture
def far():
    command = outside.wrap_for_far_namespace(sys.executable, "-c", FAR)
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        yield process
        process.kill()


def get_refusals(guest, count):
    return {guest.refusals.get(timeout=TIMEOUT_SECONDS) for _ in range(count)}


@on_each_backend
def test_only_listed_names_are_looked_up_outside(start, far):
    with start(hosts=("*.dns.test:80",)) as guest:
        addresses = [("A.b.DNS.test", 80), ("a.dns.test", 5432), ("secret.other.test", 80)]
        addresses += [("dns.test", 80), ("a.dns.test", 81)]
        errors = guest.run(f"{ERROR}\nfor peer in {addresses}: print(error(*peer))").splitlines()
        assert errors == ["None", "ENETUNREACH", "no such name", "no such name", "ENETUNREACH"]
    refusals = set()
    while not guest.refusals.empty():
        refusals.add(guest.refusals.get())
    assert refusals == {
        *(("a.dns.test", port) for port in (5432, 81)),
        *((name, 0) for name in ("secret.other.test", "dns.test")),
    }
    far.kill()
    assert set(far.stdout.read().split()) == {b"a.b.dns.test", b"a.dns.test"}


@on_each_backend
def test_a_resolver_of_another_kind_gets_its_reply_from_the_nameserver(start, far):
    code = """
        server = [line.split()[1] for line in (read("/etc/resolv.conf") or "").splitlines()
                  if line.startswith("nameserver")] or ["127.0.0.1"]
        link = socket.socket(type=socket.SOCK_DGRAM)
        for receive in link.recvfrom, link.recvmsg:
            header = b"id\\1\\0\\0\\1" + bytes(6)
            link.sendto(header + b"\\1a\\3dns\\4test\\0\\0\\x10\\0\\1", (server[0], 53))
            reply = receive(512)
            print(reply[0][:2], reply[0][-4:], reply[-1] == (server[0], 53))
    """
    with start(hosts=("a.dns.test",)) as guest:
        assert guest.run(code).splitlines() == ["b'id' b'text' True"] * 2


@pytest.mark.parametrize("backend", [*NATIVE, "docker", "docker-other-disk"])
def test_many_connections_carry_data_both_ways_and_half_close(start, far):
    code = f"""
        from concurrent.futures import ThreadPoolExecutor
        def echoes(size):
            with socket.create_connection(("api.partner.test", 7)) as link:
                assert link.getpeername() == ("{PARTNER}", 7)
                link.sendall(data := os.urandom(size))
                link.shutdown(socket.SHUT_WR)
                return link.makefile("rb").read() == data
        print(set(ThreadPoolExecutor(30).map(echoes, [9 << 20, *range(90)])))
    """
    with start(hosts=("api.partner.test",)) as guest:
        assert guest.run(code) == "{True}\n"


@on_each_backend
def test_the_outsides_own_refusal_is_no_denial(start):
    with start(hosts=("*.partner.test",)) as guest:
        assert guest.run(f"{ERROR}\nprint(error('api.partner.test', 81))") == "ECONNREFUSED\n"
        assert guest.run(f"{ERROR}\nprint(error('six.partner.test', 80))") == "None\n"
    assert guest.refusals.empty()


@on_each_backend
def test_datagrams_leave_only_for_the_whole_outside(start, far):
    code = f"""
        link = socket.socket(type=socket.SOCK_DGRAM)
        try:
            link.sendto(bytes(5000), ("{PARTNER}", 7))
            link.connect(("{PARTNER}", 7)), link.send(b"again")
            print(*((len(data), sender) for data, sender in map(link.recvfrom, [9999] * 2)))
        except OSError:
            print("refused")
    """
    with start(network=True) as guest:
        assert guest.run(code) == f"{(5000, (PARTNER, 7))} {(5, (PARTNER, 7))}\n"
    with start(hosts=(f"{PARTNER}:8",)) as guest:
        assert guest.run(code) == "refused\n"
        assert get_refusals(guest, 1) == {("api.partner.test", 7)}


@on_each_backend
def test_a_list_can_name_the_host_and_a_link_local_address(start):
    with Listener(socket.create_server((HOST_ADDRESS, 0))) as listener:
        addresses = [listener.address, (LINK_LOCAL, 80)]
        with start(hosts=tuple(f"{host}:{port}" for host, port in addresses)) as guest:
            assert guest.get_value(f"[greeting(peer) for peer in {addresses}]") == [GREETING] * 2


@on_each_backend
def test_by_default_every_way_out_fails_at_once_and_is_reported(start):
    with start() as guest:
        code = f"{ERROR}\nprint(error('{TRACKER}', 80), error('x.test', 80), sep='\\n')"
        assert guest.run(code).splitlines() == ["ENETUNREACH", "no such name"]
    assert get_refusals(guest, 2) == {("tracker.test", 80), ("x.test", 0)}


@pytest.mark.parametrize("backend", NATIVE)
@pytest.mark.parametrize("network", [False, True])
def test_other_machines_cannot_reach_a_server(start, network):
    code = """
        server = socket.create_server(("", 0))
        print(server.getsockname()[1], flush=True), input()
    """
    with start(network=network) as guest:
        address = (HOST_ADDRESS, int(read_output_line(server := guest.spawn(code))))
        connect_code = f"import socket; exit(socket.socket().connect_ex({address}))"
        assert (
            subprocess.call(outside.wrap_for_far_namespace(sys.executable, "-c", connect_code))
            == 111
        )
        for stream in (server.stdin, server.stdout, server.stderr):
            stream.close()


@pytest.mark.parametrize("backend", ["native-landlock"])
def test_the_hosts_address_leads_to_the_sandboxs_own_server(start):
    code = f"""
        for host in "", "{HOST_ADDRESS}":
            server = socket.create_server((host, 0))
            socket.create_connection(("{HOST_ADDRESS}", server.getsockname()[1])).send(b"own")
            print(server.accept()[0].recv(3))
    """
    with start() as guest:
        assert guest.run(code).split() == ["b'own'"] * 2


@pytest.mark.parametrize("backend", ["native-namespaces", "docker"])
def test_an_ipv6_address_is_declined_without_ipv6(start):
    with pytest.raises(Unavailable, match="IPv6 address"), start(hosts=("[2001:db8::10]:80",)):
        pass


@pytest.mark.parametrize("mechanism", ["namespaces", "landlock"], ids="native-{}".format)
def test_a_subprocesss_refusal_names_its_test(tmp_path, mechanism):
    assert shutil.which("curl")
    project = Project(tmp_path, "native", "whole")
    project.env["PYTEST_SANDBOX_NATIVE"] = mechanism
    project.write(
        test_it=f"""
        import subprocess
        def fetch(host):
            subprocess.run(["curl", "-s", "telnet://" + host], input=b"", check=True)
        def test_listed(): fetch("api.partner.test:80")
        def test_name(): fetch("unlisted.test")
        def test_address(): fetch("{TRACKER}:5432")
        """
    )
    result = project.run("--sandbox-network=API.partner.test")
    result.expect_exit(1, "to unlisted.test", "to tracker.test:5432", passed=1, failed=2)


@pytest.mark.parametrize("mechanism", ["namespaces", "landlock"], ids="native-{}".format)
def test_the_suggestion_for_an_outside_host_works(tmp_path, mechanism):
    project = Project(tmp_path, "native", "whole")
    project.env["PYTEST_SANDBOX_NATIVE"] = mechanism
    project.write(
        test_hosts=f"""
        import socket
        def test_name(): socket.create_connection(("api.partner.test", 80)).close()
        def test_address(): socket.create_connection(("{TRACKER}", 5432)).close()
        """
    )
    apply_suggestions(project).expect_exit(0, passed=2)
    settings = (project.path / "pytest.ini").read_text()
    assert "api.partner.test:80" in settings and ":5432" in settings
