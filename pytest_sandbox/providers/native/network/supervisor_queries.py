"""Answers the Landlock supervisor's queries about addresses outside the sandbox."""

import _socket
import functools

from pytest_sandbox.network import dns, resolver_files
from pytest_sandbox.network.addresses import Address, get_family, is_local_address, parse_address
from pytest_sandbox.providers.native.network.watcher import Watcher


class SupervisorQueryHandler:
    """Replies `yes`, `no`, or the loopback port of the proxy for a nameserver."""

    def __init__(self, supervisor: _socket.socket, watcher: Watcher) -> None:
        self._supervisor, self._watcher, self._firewall = supervisor, watcher, watcher.firewall
        self._nameservers: dict[Address, _socket.socket] = {}

    def handle_query(self, query: bytes) -> None:
        verdict = b"no"
        try:
            address, port, datagram, host_listens = query.decode().split()
            verdict = self._check_address(
                parse_address(address), int(port), datagram == "1", host_listens == "1"
            )
        finally:
            self._supervisor.send(verdict)

    def _check_address(
        self, address: Address, port: int, datagram: bool, host_listens: bool
    ) -> bytes:
        if datagram and port == dns.PORT and str(address) in resolver_files.read_nameservers():
            return b"%d" % self._get_dns_proxy(address).getsockname()[1]
        if self._firewall.is_permitted(address, port, datagram=datagram):
            return b"yes"
        # To sort the addresses of a name, the C library connects a UDP socket to each.
        is_sorting = datagram and (not port or self._firewall.is_permitted(address, port))
        may_exist = host_listens or self._firewall.is_remote or not is_local_address(address)
        if may_exist and not is_sorting:
            self._firewall.report_refusal(address, port)
        return b"no"

    def _get_dns_proxy(self, address: Address) -> _socket.socket:
        if address not in self._nameservers:
            socket = _socket.socket(get_family(address), _socket.SOCK_DGRAM)
            socket.bind(("127.0.0.1" if address.version == 4 else "::1", 0))
            handler = functools.partial(self._watcher.threads.start, self._resolve_query, socket)
            self._watcher.watch_socket(socket, handler)
            self._nameservers[address] = socket
        return self._nameservers[address]

    def _resolve_query(self, socket: _socket.socket, query: bytes, sender: tuple[str, int]) -> None:
        if reply := self._firewall.resolve_query(query, has_ipv6=True):
            socket.sendto(reply, sender)
