"""The user's upper limits for every sandbox. Settings can be stricter, but cannot exceed them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pytest_sandbox.errors import InvalidValueError, suggest_choice
from pytest_sandbox.routing import values
from pytest_sandbox.routing.grants import find_missing_grants
from pytest_sandbox.routing.policy import Policy

_LIMITS = ("timeout", "memory")
_LISTS = ("env", "read", "write", "host_ports")
_PARSERS: dict[str, Callable[[object], Any]] = {
    "network": values.parse_network,
    "timeout": values.parse_seconds,
    "memory": values.parse_size,
    "host": values.parse_boolean,
    "env": values.parse_words,
    "read": values.parse_lines,
    "write": values.parse_lines,
    "host_ports": values.parse_ports,
}


class Ceiling:
    """The `[ceiling]` table of the user's config file. Omitted keys have no limit."""

    def __init__(self, table: Mapping[str, object], source: str) -> None:
        self.source = source
        self._limits: dict[str, Any] = {}
        for key, value in table.items():
            if (name := key.lower().replace("-", "_")) not in _PARSERS:
                raise InvalidValueError(
                    f"{source}: a ceiling has no {key!r}. {suggest_choice(name, _PARSERS)}"
                )
            try:
                self._limits[name] = _PARSERS[name](value)
            except ValueError as error:
                raise InvalidValueError(f"{source}: {key}={value!r}: {error}") from None
        #: The limits that apply where no setting names one.
        self.defaults = {name: self._limits[name] for name in _LIMITS if name in self._limits}

    def check_policy(
        self, policy: Policy, timeout: float | None, rootdir: str, requester: str
    ) -> None:
        """Raise InvalidValueError if `policy` or `timeout` exceeds the ceiling."""
        limits = self._limits
        if (network := limits.get("network", True)) not in (True, "full"):
            self._check_network(policy, network or (), requester)
        if "timeout" in limits and timeout and timeout > limits["timeout"]:
            raise self._make_error(requester, f"a timeout of {timeout:g} s", "timeout")
        if "memory" in limits and policy.memory and policy.memory > limits["memory"]:
            raise self._make_error(
                requester, f"{values.format_size(policy.memory)} of memory", "memory"
            )
        for kind in sorted(limits.keys() & _LISTS):
            grants = [(kind, str(subject)) for subject in limits[kind]]
            for missing in find_missing_grants({kind: getattr(policy, kind)}, {}, grants, rootdir):
                raise self._make_error(requester, missing, kind)

    def check_host(self, requester: str) -> None:
        """Raise InvalidValueError unless the ceiling allows tests to run unconfined on the host."""
        if not self._limits.get("host", not self._limits):
            raise self._make_error(requester, "the host, where no limit holds", "host = true")

    def _check_network(self, policy: Policy, hosts: Sequence[str], requester: str) -> None:
        from pytest_sandbox.network.rules import parse_rule

        if policy.network:
            raise self._make_error(requester, "the whole network", "network")
        if policy.setup or policy.requirements:
            raise self._make_error(requester, "an installation that uses the network", "network")
        allowed = [parse_rule(host) for host in hosts]
        for requested in map(parse_rule, policy.hosts):
            if not any(
                rule.matches_endpoint(requested.host) and rule.port in (0, requested.port)
                for rule in allowed
            ):
                raise self._make_error(requester, f"network:{requested}", "network")
        ports = {
            *self._limits.get("host_ports", ()),
            *(rule.port for rule in allowed if rule.is_host_port),
        }
        for port in set(policy.host_ports) - ports:
            raise self._make_error(requester, f"host_ports:{port}", "host_ports")

    def _make_error(self, requester: str, permission: str, key: str) -> InvalidValueError:
        return InvalidValueError(
            f"{requester} asks for {permission}, which the ceiling in {self.source} does not "
            f"allow. Ask for less, or set `{key}` there."
        )
