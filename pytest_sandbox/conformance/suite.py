"""The conformance checks. Most share two sandboxes: a default one, and one with grants."""

import os
import queue
import random
import socket
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Any

import pytest

from pytest_sandbox.conformance import outside as simulated
from pytest_sandbox.conformance.guest import (
    TIMEOUT_SECONDS,
    Guest,
    finish_process,
    read_output_line,
)
from pytest_sandbox.conformance.host import GREETING, SECRET, SECRETS, TRACKED, Host, Listener
from pytest_sandbox.errors import SandboxError, Unavailable
from pytest_sandbox.providers.protocol import Provider, Request
from pytest_sandbox.routing.policy import Policy
from pytest_sandbox.workspace.environment import build_sandbox_environment
from pytest_sandbox.workspace.project import find_project

GuestFactory = Callable[..., AbstractContextManager[Guest]]

_HOST_VARIABLES = {"CONFORMANCE_TOKEN": SECRET, "CONFORMANCE_PASSED": "passed", "TZ": "UTC"}
_PARTNER = (simulated.PARTNER, 80)
_NO_OUTSIDE = "requires an external host: use `python -m pytest_sandbox.conformance.namespaces`"
_MEMORY_LIMIT = 192 << 20
_SLEEP_CODE = "print('ready', flush=True); import time; time.sleep(600)"


class ProviderConformance:
    """Subclass it with a `provider` fixture of class scope or wider.

    The fixtures `policy` and `outside` and the attribute `declines` may be overridden too.
    """

    #: Which of "read", "write" (both outside the project), "memory", "network" and "host_ports" the
    #: provider cannot enforce. It must raise Unavailable for those.
    declines: Collection[str] = ()

    @pytest.fixture(scope="class")
    @classmethod
    def policy(cls) -> Policy:
        """The base policy of every sandbox. Override this fixture to set an image."""
        return Policy()

    @pytest.fixture(scope="class")
    @classmethod
    def outside(cls) -> tuple[str, int] | None:
        """The address of a `Listener` on another machine, or None if there is none."""
        return _PARTNER if simulated.is_present() else None

    @pytest.fixture(scope="class")
    @classmethod
    def host(cls) -> Iterator[Host]:
        with ExitStack() as stack:
            yield Host(stack)

    @pytest.fixture(scope="class")
    @classmethod
    def start(cls, provider: Provider, policy: Policy, host: Host) -> GuestFactory:
        """`with start(network=True) as guest`: a sandbox with these changes to the policy."""

        @contextmanager
        def start_guest(**changes: Any) -> Iterator[Guest]:
            with pytest.MonkeyPatch.context() as patch:
                for name, value in _HOST_VARIABLES.items():
                    patch.setenv(name, value)
                request = _build_request(provider, policy._replace(**changes), host)
                refusals: queue.SimpleQueue[tuple[str, int]] = queue.SimpleQueue()
                sandbox = provider.start(
                    request._replace(refused=lambda *endpoint: refusals.put(endpoint))
                )
            try:
                yield Guest(sandbox, refusals)
            finally:
                sandbox.stop()

        return start_guest

    @pytest.fixture(scope="class")
    @classmethod
    def guest(cls, start: GuestFactory) -> Iterator[Guest]:
        with start() as guest:
            yield guest

    @pytest.fixture(scope="class")
    @classmethod
    def granted(cls, start: GuestFactory, provider: Provider, host: Host) -> Iterator[Guest]:
        grants = {
            name: value for name, value in _build_grants(host).items() if name not in cls.declines
        }
        grants["read"] = (*grants.get("read", ()), str(host.project / ".env.local"))
        grants["env"] = (("CONFORMANCE_PASS*", None), ("CONFORMANCE_SET", "set"))
        grants.pop("network", None)
        if provider.traits.host_ports and "host_ports" not in cls.declines:
            grants["host_ports"] = (host.granted.address[1],)
        with start(**grants) as guest:
            yield guest

    def _skip_if_declined(self, name: str) -> None:
        if name in self.declines:
            pytest.skip(f"the provider declines `{name}`")

    # Processes

    def test_check_names_a_mechanism(self, provider: Provider, policy: Policy, host: Host) -> None:
        assert provider.check(_build_request(provider, policy, host)).strip()

    def test_python_has_pytest_and_the_plugin(self, guest: Guest) -> None:
        assert guest.run("import pytest, pytest_sandbox.errors; print('ok')") == "ok\n"

    def test_streams_stay_apart(self, guest: Guest) -> None:
        process = guest.spawn("os.write(1, b'out'); os.write(2, b'err')")
        assert finish_process(process) == (0, b"out", b"err")

    def test_large_binary_data_crosses_both_ways(self, guest: Guest) -> None:
        data = bytes(range(256)) + b"\r\n\x03\x04" + random.Random(0).randbytes(3 << 20)
        code = """
            while chunk := os.read(0, 1 << 16):
                sys.stdout.buffer.write(chunk)
                sys.stderr.buffer.write(chunk)
        """
        status, stdout, stderr = finish_process(guest.spawn(code), data)
        assert (status, stdout == data, stderr == data) == (0, True, True)

    def test_output_arrives_while_the_process_runs(self, guest: Guest) -> None:
        process = guest.spawn("for line in sys.stdin: print(line.strip().upper(), flush=True)")
        for word in ("one", "two"):
            process.stdin.write(f"{word}\n".encode())
            assert read_output_line(process) == word.upper()
        assert finish_process(process).status == 0

    def test_arguments_and_variables_arrive_as_given(self, guest: Guest) -> None:
        words = ["", "two words", "'\"$HOME`id`\\", "é\n*"]
        code = "print(ascii([*sys.argv[1:], os.environ['ODD']]))"
        printed = guest.run(code, *words, env={"ODD": "=".join(words)})
        assert printed.strip() == ascii([*words, "=".join(words)])
        assert guest.get_value("os.environ.get('ODD')") is None

    def test_cwd(self, guest: Guest) -> None:
        assert (
            guest.get_value("read('.env')", cwd=f"{guest.sandbox.root}/tests/data") == "test data"
        )

    @pytest.mark.parametrize("status", [1, 42, 255])
    def test_exit_status(self, guest: Guest, status: int) -> None:
        process = guest.spawn(f"sys.exit({status})")
        assert finish_process(process).status == process.wait() == status

    def test_death_by_signal_is_a_failure(self, guest: Guest) -> None:
        assert finish_process(guest.spawn("os.kill(os.getpid(), 9)")).status in (-9, 137)

    def test_a_missing_program_is_a_failure(self, guest: Guest) -> None:
        with suppress(SandboxError):
            process = guest.sandbox.spawn(["/no/such/program"], env={}, cwd=guest.sandbox.root)
            assert finish_process(process).status != 0
        assert guest.get_value("1") == 1

    def test_kill_ends_one_process_only(self, guest: Guest) -> None:
        bystander = guest.spawn("print(input())")
        process = guest.spawn(f"import signal; signal.signal(15, signal.SIG_IGN); {_SLEEP_CODE}")
        assert read_output_line(process) == "ready"
        process.kill()
        assert finish_process(process).status != 0
        process.kill()
        assert finish_process(bystander, b"alive\n") == (0, b"alive\n", b"")

    def test_processes_run_at_once_and_share_files(self, guest: Guest) -> None:
        code = "write(f'at-once-{sys.argv[1]}'); print('ready', flush=True); print(input())"
        processes = [guest.spawn(code, str(number)) for number in range(4)]
        assert [read_output_line(process) for process in processes] == ["ready"] * 4
        assert guest.get_value("sum(name.startswith('at-once-') for name in os.listdir())") == 4
        for number, process in reversed(list(enumerate(processes))):
            assert finish_process(process, b"%d\n" % number).stdout == b"%d\n" % number

    def test_terminals_threads_and_process_pools_work(self, guest: Guest) -> None:
        code = """
            import asyncio, multiprocessing
            controller, terminal = os.openpty()
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(os.isatty(terminal), pool.apply(abs, [-1]), end=" ")
            print(asyncio.run(asyncio.to_thread(int)))
        """
        assert guest.run(code) == "True 1 0\n"

    # Files

    def test_the_project_is_there(self, guest: Guest) -> None:
        files = {**TRACKED, "untracked.txt": "untracked"}
        del files["doomed.txt"], files["data.txt"]  # another check changes them
        assert guest.get_value(f"{{name: read(name) for name in {[*files]!a}}}") == files
        assert guest.get_value("os.readlink('link.txt')") == "data.txt"
        assert guest.get_value("subprocess.check_output('./tool.sh')") == b"tool\n"

    def test_changes_to_the_project_are_thrown_away(self, guest: Guest, host: Host) -> None:
        guest.run("write('data.txt', 'changed'); write('new.txt'); os.remove('doomed.txt')")
        names = ["data.txt", "new.txt", "doomed.txt"]
        assert guest.get_value(f"[read(name) for name in {names}]") == ["changed", "written", None]
        on_host = [path.exists() and path.read_text() for path in map(host.project.joinpath, names)]
        assert on_host == ["original", False, "original"]
        if guest.sandbox.changes:
            changed = guest.get_value(f"os.listdir({guest.sandbox.changes!r})")
            assert set(names) <= set(changed)
            assert {"untracked.txt", ".env"}.isdisjoint(changed)

    def test_the_hosts_project_cannot_be_changed_by_its_path(
        self, guest: Guest, host: Host
    ) -> None:
        planted = host.project / "planted.txt"
        guest.run(f"write({str(planted)!r})")
        assert not planted.exists()

    def test_secrets_in_the_project_are_hidden(self, guest: Guest, host: Host) -> None:
        assert guest.get_value(f"[name for name in {[*SECRETS]} if os.path.lexists(name)]") == []
        code = f"""
            for root in (".", {str(host.project)!r}):
                for directory, _, names in os.walk(root):
                    for path in (os.path.join(directory, name) for name in names):
                        if sys.argv[1] in (read(path) or ""):
                            print(path)
        """
        assert guest.run(code, SECRET) == ""

    def test_the_hosts_home_and_temp_are_out_of_reach(self, guest: Guest, host: Host) -> None:
        for path in (*host.private, host.readable / "file.txt"):
            before = path.read_text()
            assert guest.get_value(f"read({str(path)!r}), write({str(path)!r})")[0] is None
            assert path.read_text() == before

    def test_the_hosts_system_and_packages_cannot_be_changed(self, guest: Guest) -> None:
        for directory in (
            "/etc",
            "/usr",
            os.path.dirname(pytest.__file__),
            os.path.dirname(__file__),
        ):
            planted = os.path.join(directory, f"conformance-{os.urandom(4).hex()}")
            guest.run(f"write({planted!r})")
            if was_planted := os.path.exists(planted):
                os.remove(planted)
            assert not was_planted

    def test_sandboxes_share_nothing_and_start_empty(
        self, guest: Guest, start: GuestFactory
    ) -> None:
        directories = "(os.environ['HOME'], os.environ['TMPDIR'], '.')"
        assert guest.get_value(f"[write(path + '/mine') for path in {directories}]") == [True] * 3
        with start() as other:
            home, temp, project = other.get_value(f"[os.listdir(path) for path in {directories}]")
        assert (home, temp, "mine" in project) == ([], [], False)

    def test_read_reveals_one_hidden_file(self, granted: Guest) -> None:
        assert granted.get_value("read('.env.local'), read('.env')") == (SECRET, None)

    def test_read_exposes_a_path_read_only(self, granted: Guest, host: Host) -> None:
        self._skip_if_declined("read")
        path = host.readable / "file.txt"
        assert granted.get_value(f"read({str(path)!r}), write({str(path)!r})")[0] == "readable"
        assert path.read_text() == "readable"
        assert granted.get_value(f"read({str(host.private[0])!r})") is None

    def test_write_reaches_the_host(self, start: GuestFactory, host: Host) -> None:
        self._skip_if_declined("write")
        with start(write=(str(host.writable),)) as guest:  # changes may wait for the stop
            assert guest.get_value(f"read({str(host.writable / 'file.txt')!r})") == "writable"
            assert guest.get_value(f"write({str(host.writable / 'new.txt')!r})")
        assert (host.writable / "new.txt").read_text() == "written"

    # Environment

    def test_only_allowed_variables_go_in(self, guest: Guest, provider: Provider) -> None:
        environ = guest.get_value("dict(os.environ)")
        assert (environ["TZ"], environ["PYTEST_SANDBOX"]) == ("UTC", provider.traits.name)
        assert [name for name in environ if name.startswith("CONFORMANCE_")] == []

    def test_no_process_gives_withheld_variables_away(self, guest: Guest) -> None:
        environments = guest.get_value(
            "[read(f'/proc/{pid}/environ') for pid in (1, os.getppid(), os.getpid())]"
        )
        assert SECRET not in str(environments)

    def test_env_passes_and_sets_variables(self, granted: Guest) -> None:
        passed = granted.get_value("{k: v for k, v in os.environ.items() if 'CONFORMANCE' in k}")
        assert passed == {"CONFORMANCE_PASSED": "passed", "CONFORMANCE_SET": "set"}

    def test_the_interpreters_directory_leads_path(self, guest: Guest) -> None:
        first, interpreter_directory = guest.get_value(
            "os.environ['PATH'].split(':')[0], os.path.dirname(sys.executable)"
        )
        assert first == interpreter_directory

    # Network

    def test_there_is_no_network(
        self, guest: Guest, host: Host, outside: tuple[str, int] | None
    ) -> None:
        addresses = [host.granted.address, *host.unix_sockets, *filter(None, [outside])]
        assert guest.get_value(f"[peer for peer in {addresses!r} if greeting(peer)]") == []

    def test_subprocesses_have_no_network(self, guest: Guest, host: Host) -> None:
        code = f"import socket; socket.create_connection({host.other.address}, 3)"
        assert guest.get_value(f"subprocess.call([sys.executable, '-ISc', {code!r}])") == 1

    def test_processes_share_one_loopback(self, guest: Guest) -> None:
        code = """
            tcp = socket.create_server(("127.0.0.1", 0))
            udp = socket.socket(type=socket.SOCK_DGRAM)
            udp.bind(("127.0.0.1", 0))
            print(tcp.getsockname()[1], udp.getsockname()[1], flush=True)
            tcp.accept()[0].sendall(udp.recv(9))
        """
        server = guest.spawn(code)
        code = """
            tcp, udp = (("localhost", int(port)) for port in sys.argv[1:])
            socket.socket(type=socket.SOCK_DGRAM).sendto(b"shared", udp)
            print(greeting(tcp))
        """
        assert guest.run(code, *read_output_line(server).split()) == "shared\n"
        assert finish_process(server).status == 0

    def test_its_own_unix_sockets_work(self, guest: Guest) -> None:
        code = """
            os.chdir(os.environ["TMPDIR"])
            server = socket.create_server("own", family=socket.AF_UNIX)
            socket.socket(socket.AF_UNIX).connect("own")
            os.remove("own")
            print(server.accept()[0].recv(1))
        """
        assert guest.run(code) == "b''\n"

    def test_network_opens_the_outside(
        self, start: GuestFactory, outside: tuple[str, int] | None
    ) -> None:
        self._skip_if_declined("network")
        if outside is None:
            pytest.skip(_NO_OUTSIDE)
        with start(network=True) as guest:
            assert guest.get_value(f"greeting({outside!r})") == GREETING

    def test_network_leaves_the_host_and_link_local_addresses_outside(
        self, start: GuestFactory, outside: tuple[str, int] | None
    ) -> None:
        self._skip_if_declined("network")
        if outside != _PARTNER:
            pytest.skip(_NO_OUTSIDE)
        with Listener(socket.create_server(("", 0))) as host_listener, start(network=True) as guest:
            names = ("localhost", "0.0.0.0", simulated.HOST_ADDRESS, "own.partner.test")
            closed = [(name, host_listener.address[1]) for name in names]
            closed += [(simulated.LINK_LOCAL, 80), ("link.partner.test", 80)]
            assert _filter_reachable(guest, ("tracker.test", 80), *closed) == [("tracker.test", 80)]

    def test_hosts_open_only_those_outside(
        self, start: GuestFactory, provider: Provider, outside: tuple[str, int] | None
    ) -> None:
        if not provider.traits.hosts:
            pytest.skip("the provider does not support host lists")
        if outside != _PARTNER:
            pytest.skip(_NO_OUTSIDE)
        with (
            Listener(socket.create_server(("", 0))) as host_listener,
            start(hosts=("*.partner.test", f"{simulated.TRACKER}:5432")) as guest,
        ):
            opened = [
                ("API.Partner.test", 80),
                ("api.partner.test", 5432),
                (simulated.TRACKER, 5432),
            ]
            closed = [("tracker.test", 80), (simulated.TRACKER, 80), ("link.partner.test", 80)]
            closed += [
                ("own.partner.test", host_listener.address[1]),
                ("localhost", host_listener.address[1]),
            ]
            assert _filter_reachable(guest, *opened, *closed) == opened

    def test_a_listed_address_outside_opens_one_port_and_refusals_are_reported(
        self, start: GuestFactory, provider: Provider, outside: tuple[str, int] | None
    ) -> None:
        if not provider.traits.hosts:
            pytest.skip("the provider does not support host lists")
        if outside is None:
            pytest.skip(_NO_OUTSIDE)
        address, port = outside
        with start(hosts=(f"{address}:{port}",)) as guest:
            assert _filter_reachable(guest, outside, (address, 5432), ("unlisted.test.", 80)) == [
                outside
            ]
            assert guest.refusals.get(timeout=TIMEOUT_SECONDS)[1] == 5432
            assert guest.refusals.get(timeout=TIMEOUT_SECONDS) == ("unlisted.test", 0)

    def test_host_ports_opens_those_ports_only(
        self, granted: Guest, provider: Provider, host: Host, outside: tuple[str, int] | None
    ) -> None:
        self._skip_if_declined("host_ports")
        if not provider.traits.host_ports:
            pytest.skip("the provider has no host ports")
        port = host.granted.address[1]
        opened = [("127.0.0.1", port), ("localhost", port)]
        closed = [host.other.address, outside or host.other.address]
        greetings = granted.get_value(f"[greeting(peer) for peer in {opened + closed}]")
        assert greetings == [GREETING, GREETING, None, None]

    # Limits and shutdown

    def test_memory_stops_what_uses_too_much(self, granted: Guest) -> None:
        self._skip_if_declined("memory")
        code = f"held = b'x' * {3 * _MEMORY_LIMIT}; import time; time.sleep(5)"
        assert finish_process(granted.spawn(code)).status != 0
        assert granted.get_value(f"len(b'x' * {_MEMORY_LIMIT // 4})") == _MEMORY_LIMIT // 4

    def test_unenforceable_policies_are_declined(self, start: GuestFactory, host: Host) -> None:
        if not self.declines:
            pytest.skip("the provider declines nothing")
        grants = {**_build_grants(host), "host_ports": (host.granted.address[1],)}
        for name in self.declines:
            with pytest.raises(Unavailable) as refusal, start(**{name: grants[name]}):
                pass
            assert refusal.value.reason
            assert refusal.value.fix

    def test_stop_ends_everything(
        self, start: GuestFactory, provider: Provider, host: Host
    ) -> None:
        before = {leftover.id for leftover in provider.leftovers()}
        with start() as guest:
            # The daemon holds stdout open until it exits.
            process = guest.spawn(f"os.fork() and sys.exit(); os.setsid(); {_SLEEP_CODE}")
            assert read_output_line(process) == "ready"
            guest.sandbox.stop()
            with suppress(SandboxError):
                assert finish_process(process).stdout == b""
        new = [
            leftover
            for leftover in provider.leftovers()
            if leftover.in_use and leftover.id not in before
        ]
        project_path = os.path.realpath(host.project)  # other runs may be using the same engine
        assert [
            leftover
            for leftover in new
            if leftover.project == project_path or not os.path.isabs(leftover.project)
        ] == []


def _filter_reachable(guest: Guest, *addresses: tuple[str, int]) -> Any:
    return guest.get_value(f"[peer for peer in {addresses!r} if greeting(peer)]")


def _build_grants(host: Host) -> dict[str, Any]:
    return {
        "read": (str(host.readable),),
        "write": (str(host.writable),),
        "memory": _MEMORY_LIMIT,
        "network": True,
    }


def _build_request(provider: Provider, policy: Policy, host: Host) -> Request:
    environ = build_sandbox_environment(policy, provider.traits.name, os.environ)
    return Request(find_project(str(host.project)), policy, environ)
