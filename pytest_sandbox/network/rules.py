"""The entries of a `network` list."""

import ipaddress
import re
from contextlib import suppress
from typing import NamedTuple

from pytest_sandbox.network.addresses import Address, parse_address, try_parse_address

FORMS = "api.example.com, *.example.org:443, 10.0.0.5:5432 or [2001:db8::1]:443"
_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_LABEL = r"[a-z0-9_]([a-z0-9_-]{0,61}[a-z0-9_])?"
_MAX_NAME_LENGTH = 253


class HostRule(NamedTuple):
    """One allowed host."""

    #: An address, a lower-case ASCII name, or `*.` and a name, which matches its subdomains.
    host: str
    #: 0 matches every port.
    port: int = 0

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{host}:{self.port}" if self.port else host

    @property
    def address(self) -> Address | None:
        return try_parse_address(self.host)

    @property
    def is_host_port(self) -> bool:
        """True if the rule is equivalent to an entry of `host_ports`."""
        return self.host in _LOOPBACK

    def matches_endpoint(self, host: str, port: int = 0) -> bool:
        """Return True if the rule allows `host` on `port`, or on any port if `port` is 0."""
        is_subdomain = self.host.startswith("*.") and host.endswith(self.host[1:])
        return (is_subdomain or host == self.host) and (not port or self.port in (0, port))


def parse_rule(entry: str) -> HostRule:
    """Parse `entry`, or raise a ValueError that lists the valid forms."""
    try:
        host, port = _split_host_port(entry.lower())
        rule = HostRule(_normalize_host(host), port)
    except ValueError as error:
        raise ValueError(f"{entry[:80]!r} {error}. Write hosts such as {FORMS}") from None
    address = rule.address
    is_loopback = rule.is_host_port or (address and (address.is_loopback or address.is_unspecified))
    if is_loopback and not (rule.is_host_port and rule.port):
        raise ValueError(
            f"{entry!r} is this machine. A test's own loopback needs no setting; for a server "
            "of the host, write localhost:5432 or name its port in host_ports"
        )
    return rule


def _split_host_port(entry: str) -> tuple[str, int]:
    if "/" in entry or "@" in entry:
        raise ValueError("is a URL or a range, not a host")
    if bracketed := re.fullmatch(r"\[([^\]]*:[^\]]*)\](?::(.*))?", entry):
        host, port = bracketed.groups()
    elif entry.count(":") == 1:
        host, port = entry.split(":")
    else:
        host, port = entry, None
    if port is not None and not (re.fullmatch(r"[0-9]{1,5}", port) and 0 < int(port) < 65536):
        raise ValueError("needs a port from 1 to 65535 after its colon")
    return host, int(port or 0)


def _normalize_host(host: str) -> str:
    if ":" in host or re.fullmatch(r"(.*\.)?[0-9]+\.?", host):
        try:
            ipaddress.ip_address(host.replace("%", "?"))  # a zone has no meaning in a sandbox
        except ValueError:
            raise ValueError("is not an IP address") from None
        return str(parse_address(host))
    name = host.removeprefix("*.").removesuffix(".")
    if "*" in name:
        raise ValueError(
            "may have a wildcard only as `*.` before a domain (`on` allows every host)"
        )
    with suppress(UnicodeError):
        name = name.encode("idna").decode()
    if len(name) > _MAX_NAME_LENGTH or not re.fullmatch(rf"{_LABEL}(\.{_LABEL})*", name):
        raise ValueError("is not a host name")
    return f"*.{name}" if host.startswith("*.") else name
