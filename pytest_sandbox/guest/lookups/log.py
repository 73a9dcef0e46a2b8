"""The lookups that have not been sent yet."""

from collections.abc import Callable
from posix import getpid  # tests patch `os`
from typing import Any

from pytest_sandbox.guest.lookups.callers import Callers
from pytest_sandbox.protocol.to_host import Lookup, LookupKind

#: The limit per lookup kind and caller type, in one test or collector.
MAX_LOOKUPS = 10_000


class LookupLog:
    """Stores each distinct lookup once, with its source location."""

    def __init__(self, root: str, *, audits: bool) -> None:
        self.root = root
        #: Whether lookups that succeed are recorded too.
        self.audits = audits
        #: The id of the node that current lookups may affect, or None for only the running test.
        self.scope: str | None = ""
        self.callers = Callers(root)
        #: The process that sends the lookups. Its other forks pass theirs to `send_from_fork`.
        self.pid = getpid()
        self.send_from_fork: Callable[..., None] = lambda *record: None
        self._pending: dict[tuple[str, bool], dict[tuple[object, ...], Lookup]] = {}

    def record_lookup(
        self, kind: LookupKind, subject: str, raw_subject: str | None, **fields: Any
    ) -> None:
        """Record a lookup. `raw_subject` is the caller's argument; `fields` go to `Lookup`."""
        if caller := self.callers.identify_caller(kind, raw_subject):
            self.store_lookup(Lookup(kind, subject, *caller, self.scope, **fields))

    def store_lookup(self, lookup: Lookup) -> None:
        group = self._pending.setdefault((lookup.kind, lookup.by_project), {})
        if len(group) < MAX_LOOKUPS:
            key = lookup.subject, lookup.scope, lookup.is_found, lookup.patterns
            if group.setdefault(key, lookup) is lookup and self.is_in_fork():
                self.send_from_fork("lookup", vars(lookup), None)

    def is_in_fork(self) -> bool:
        return getpid() != self.pid

    def has_pending_lookups(self, kind: LookupKind) -> bool:
        return (kind, True) in self._pending or (kind, False) in self._pending

    def discard_lookup(self, kind: LookupKind, subject: str) -> None:
        if self.is_in_fork():
            self.send_from_fork("retract", kind, subject)
        for by_project in (True, False):
            self._pending.get((kind, by_project), {}).pop((subject, self.scope, False, ""), None)

    def take_pending(self) -> list[Lookup]:
        pending, self._pending = self._pending, {}
        return [lookup for group in [*pending.values()] for lookup in [*group.values()]]
