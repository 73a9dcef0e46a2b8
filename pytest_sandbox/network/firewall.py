"""Decides what a sandbox may reach. Every mechanism calls it from outside the sandbox."""

import socket
import threading
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from ipaddress import IPv4Address

from pytest_sandbox.network import dns, resolver_files
from pytest_sandbox.network.addresses import (
    Address,
    get_family,
    is_link_local,
    is_local_address,
    parse_address,
)
from pytest_sandbox.network.rules import parse_rule

_LOOPBACK = [parse_address("127.0.0.1"), parse_address("::1")]
#: From the range that is reserved for benchmarks.
_FIRST_ALIAS = IPv4Address("198.19.0.1")
_NAMESERVER_SECONDS = 4


class Firewall:
    """Checks one sandbox's connections and DNS lookups against its policy. Thread-safe."""

    def __init__(
        self,
        allow_all: bool,
        hosts: Iterable[str],
        host_ports: Collection[int],
        on_refused: Callable[[str, int], None],
        *,
        is_remote: bool = False,
    ) -> None:
        """`allow_all` corresponds to `network=True`."""
        #: True on a cloud machine, where the listening ports of the user's host are unknown.
        self.is_remote = is_remote
        self._allow_all = allow_all
        self._rules = [parse_rule(entry) for entry in hosts]
        self._host_ports = host_ports
        self._on_refused = on_refused
        self._lock = threading.Lock()
        #: The host names under which the sandbox may have resolved each address.
        self._names: dict[Address, tuple[str, ...]] = {}
        #: Maps each IPv6 address resolved by an IPv4-only sandbox to an IPv4 alias.
        self._aliases: dict[Address, Address] = {}
        self._refused_names: set[str] = set()
        for address, *names in resolver_files.read_host_entries():
            with suppress(ValueError):
                self._record_names(parse_address(address), names)

    def is_permitted(self, address: Address, port: int, *, datagram: bool = False) -> bool:
        if address.is_loopback:
            return port in self._host_ports and not datagram
        if not datagram and self._is_listed(str(address), port):
            return True
        names = () if datagram else self._names.get(address, ())
        is_allowed = self._allow_all or any(self._is_listed(name, port) for name in names)
        return is_allowed and not (is_link_local(address) or is_local_address(address))

    def report_refusal(self, address: Address, port: int) -> None:
        """Record a refusal, under the name that the sandbox used if that is known."""
        names = () if address.is_loopback else self._names.get(address, ())
        self._on_refused(names[0] if names else str(address), port)

    def resolve_alias(self, address: Address) -> Address:
        with self._lock:
            return next(
                (real for real, alias in self._aliases.items() if alias == address), address
            )

    def resolve_query(self, query: bytes, *, has_ipv6: bool) -> bytes | None:
        """Return the reply to a DNS query. May block on the host's resolver."""
        if not (question := dns.parse_question(query)):
            return None
        name, is_address = question.name, question.record_type in (dns.A, dns.AAAA)
        if name.rpartition(".")[2] == "localhost" or name == socket.gethostname().lower():
            return _build_reply(question, _LOOPBACK)
        if not (self._allow_all or self._is_listed(name)):
            self._report_name(name)
            return question.build_reply(error=dns.NO_SUCH_NAME)
        if not is_address:
            return _query_nameserver(question)
        try:
            addresses = _look_up(name)
        except OSError as error:
            is_temporary = error.errno == socket.EAI_AGAIN
            return question.build_reply(
                error=dns.SERVER_FAILURE if is_temporary else dns.NO_SUCH_NAME
            )
        if not (addresses := [address for address in addresses if self._may_reveal(address)]):
            self._on_refused(name, 0)
            return question.build_reply(error=dns.NO_SUCH_NAME)
        for address in addresses:
            self._record_names(address, [name])
        # A client in the sandbox cannot detect whether the host has an IPv6 route.
        ipv4 = [address for address in addresses if address.version == 4]
        return _build_reply(
            question, ipv4 or (addresses if has_ipv6 else map(self._get_alias, addresses))
        )

    def _is_listed(self, host: str, port: int = 0) -> bool:
        return any(rule.matches_endpoint(host, port) for rule in self._rules)

    def _may_reveal(self, address: Address) -> bool:
        """Loopback addresses are safe to return: they refer to the sandbox itself."""
        is_forbidden = is_link_local(address) or is_local_address(address)
        return address.is_loopback or not is_forbidden or self._is_listed(str(address))

    def _record_names(self, address: Address, names: Iterable[str]) -> None:
        with self._lock:
            self._names[address] = tuple(dict.fromkeys((*names, *self._names.get(address, ()))))

    def _get_alias(self, address: Address) -> Address:
        if address.is_loopback:
            return _LOOPBACK[0]
        with self._lock:
            return self._aliases.setdefault(address, _FIRST_ALIAS + len(self._aliases))

    def _report_name(self, name: str) -> None:
        """Report `name`, except a resolver's own reverse lookups and search-domain retries."""
        stems = {
            name.removesuffix(f".{domain}") for domain in resolver_files.read_search_domains()
        } - {name}
        is_retry = any(stem in self._refused_names or self._is_listed(stem) for stem in stems)
        if name and not is_retry and not name.endswith(".arpa"):
            self._refused_names.add(name)
            self._on_refused(name, 0)


def _look_up(name: str) -> list[Address]:
    results = socket.getaddrinfo(name.encode(), None, type=socket.SOCK_STREAM)
    return list(dict.fromkeys(parse_address(str(result[4][0])) for result in results))


def _build_reply(question: dns.Question, addresses: Iterable[Address]) -> bytes:
    version = {dns.A: 4, dns.AAAA: 6}.get(question.record_type)
    return question.build_reply(
        [address.packed for address in addresses if address.version == version]
    )


def _query_nameserver(question: dns.Question) -> bytes:
    """Forward a question that getaddrinfo cannot answer, such as SRV, to a nameserver."""
    for server in resolver_files.read_nameservers():
        with suppress(OSError, ValueError):
            family = get_family(parse_address(server))
            with socket.socket(family, socket.SOCK_DGRAM) as connection:
                connection.settimeout(_NAMESERVER_SECONDS)
                connection.connect((server, dns.PORT))
                connection.send(question.build_query())
                return connection.recv(1 << 16)
    return question.build_reply(error=dns.SERVER_FAILURE)
