"""Chooses a provider for each route, and starts sandboxes on it."""

import logging
import os
import sys
import time
from collections import deque
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from pytest_sandbox.clock import monotonic
from pytest_sandbox.errors import NoProviderError, SandboxError, Unavailable
from pytest_sandbox.filesystem.signature import Signature
from pytest_sandbox.filesystem.snapshot import CACHE_DIRECTORY_NAMES, TreeSnapshot
from pytest_sandbox.paths import is_within
from pytest_sandbox.providers.protocol import Request, Sandbox
from pytest_sandbox.providers.registry import Registry
from pytest_sandbox.routing.policy import Policy
from pytest_sandbox.routing.routes import Route, Router
from pytest_sandbox.routing.settings import SandboxRequirements
from pytest_sandbox.routing.traits import UNCONFINED, Traits
from pytest_sandbox.runner.model import SandboxKey
from pytest_sandbox.runner.sandboxes.budget import DEFAULT_CAP, Budget
from pytest_sandbox.runner.sandboxes.shared_temp import SharedTemp
from pytest_sandbox.runner.sandboxes.threads import Threads
from pytest_sandbox.workspace.download.journal import Journal
from pytest_sandbox.workspace.environment import build_sandbox_environment
from pytest_sandbox.workspace.pathmap import PathMap
from pytest_sandbox.workspace.project import Project
from pytest_sandbox.workspace.request import Nesting

#: The (host clock time, host, port) of each connection that a provider refused.
Refusals = deque[tuple[float, str, int]]
_MAX_REFUSALS = 10_000
_now = time.time  # bound now, because a host test may freeze the clock
_SOCKET_PREFIXES = ("/run/", "/var/run/", "/tmp/.X11-unix", "/tmp/.s.PGSQL.")
_log = logging.getLogger("pytest_sandbox")


class StartedSandbox(NamedTuple):
    """A newly started sandbox, with its startup time in `seconds`."""

    sandbox_key: SandboxKey
    sandbox: Sandbox
    paths: PathMap
    #: For each `write` path in the project, a snapshot of the host's files before the start.
    write_snapshots: Mapping[str, dict[str, Signature]]
    seconds: float
    #: Reported by the provider through the request's callbacks. `refusals` keeps growing.
    left_out: Collection[str]
    refusals: Refusals


class SandboxManager:
    """Tries the providers on each route in order, and caches their refusals."""

    def __init__(
        self,
        registry: Registry,
        router: Router,
        project: Project,
        environ: Mapping[str, str],
        journal: Journal,
    ) -> None:
        self.registry = registry
        self.router = router
        self.settings = router.settings
        self.project = project
        self.environ = environ
        self.journal = journal
        #: Variables of the host whose values appear literally in the project's configuration.
        self.declared_variables: dict[str, str] = {}
        self.budget = Budget(self.settings.defaults.get("max_cost", DEFAULT_CAP), journal)
        self.threads = Threads()
        self.shared_temp = SharedTemp(project.root)
        #: How many sandboxes the run may use at once on each provider.
        self.workers = 1
        #: See `Request.observes_calls`.
        self.observes_calls = True
        self._refusals: dict[tuple[str, Policy, object], Unavailable] = {}
        self._mechanisms: dict[tuple[str, Policy, object], str] = {}
        #: The providers that "all" does not include, and why.
        self.excluded_providers: dict[str, Unavailable] = {}

    def get_traits(self, provider: str) -> Traits:
        return self.registry.traits.get(provider, UNCONFINED)

    @property
    def skips_unavailable(self) -> bool:
        return self.settings.defaults.get("unavailable") == "skip"

    def build_routes(self, requirements: SandboxRequirements) -> list[Route]:
        routes = self.router.build_routes(requirements)
        if not self.settings.every_provider or requirements.pinned:
            return routes
        # "all" means the available providers. If there are none, one route keeps every refusal.
        available = [
            route
            for route in routes
            if not route.chain[0][1] and self.probe_mechanism(route.chain[0][0], route)
        ]
        for route in routes if available else ():
            self.excluded_providers |= self.get_refusals(route, None)
        return available or [routes[0]._replace(chain=tuple(route.chain[0] for route in routes))]

    def build_primary_route(self, routes: list[Route], *, may_pay: bool) -> Route:
        """Return the route for a whole run's collection: a named provider, or else a free one."""
        chain = [link for route in routes for link in route.chain]
        free = [link for link in chain if not self.get_traits(link[0]).is_paid]
        paid = [link for link in chain if link not in free] if may_pay else []
        # Any free provider can collect, so each test can still report why it did not run.
        fallbacks = [
            (name, None) for name, traits in self.registry.traits.items() if not traits.is_paid
        ]
        return routes[0]._replace(chain=(*free, *paid, *fallbacks))

    def resolve_key(self, route: Route, *, probe: bool = False) -> SandboxKey:
        """Return the key of the first provider on `route` that has not refused.

        Unless `probe` is set, skips the availability check for a local provider, which starts as
        quickly, and for a free provider with no fallback. Raises NoProviderError.
        """
        for name, ruled_out in route.chain:
            if ruled_out or self._make_cache_key(name, route) in self._refusals:
                continue
            traits = self.get_traits(name)
            needs_check = probe or traits.is_paid or (not traits.is_local and len(route.chain) > 1)
            if needs_check and not self.probe_mechanism(name, route):
                continue
            return SandboxKey(
                traits,
                self.router.normalize_policy(name, route.requirements.policy),
                route.requirements.scope,
            )
        raise NoProviderError(self.get_refusals(route, None))

    def get_refusals(self, route: Route, chosen: str | None) -> dict[str, Unavailable]:
        refusals = {}
        for name, ruled_out in route.chain:
            if name == chosen:
                break
            if refusal := self._refusals.get(self._make_cache_key(name, route)) or ruled_out:
                refusals[name] = refusal
        return refusals

    def probe_mechanism(self, name: str, route: Route) -> str | None:
        """Return the provider's confinement mechanism, or None if it is unavailable."""
        key = self._make_cache_key(name, route)
        if key not in self._mechanisms and key not in self._refusals:
            try:
                self._mechanisms[key] = self.registry[name].check(self.build_request(name, route))
                if self.get_traits(name).is_paid:
                    self.budget.check_estimate(self.estimate_cost(name, route))
            except Unavailable as refusal:
                self.record_refusal(name, route, refusal)
        return None if key in self._refusals else self._mechanisms[key]

    def start(
        self,
        sandbox_key: SandboxKey,
        route: Route,
        *,
        is_replay: bool = False,
        nesting: Nesting | None = None,
    ) -> StartedSandbox:
        """Start a sandbox. Raises Unavailable. May run in a background thread."""
        start_time = monotonic()
        if sandbox_key.traits.is_paid:
            self.budget.check_estimate(0)
        snapshots = _snapshot_write_paths(self.project, sandbox_key.policy)
        left_out: set[str] = set()
        refusals: Refusals = deque(maxlen=_MAX_REFUSALS)
        request = self.build_request(sandbox_key.provider, route)._replace(
            shared_temp="" if is_replay else self._choose_shared_temp(sandbox_key),
            nesting=nesting,
            left_out=left_out.update,
            refused=lambda host, port: refusals.append((_now(), host.lower(), port)),
        )
        sandbox = self.registry[sandbox_key.provider].start(request)
        if sandbox_key.traits.is_paid:
            self.budget.add_sandbox(sandbox)
        _log.info("%s (%s): %s", sandbox_key.provider, sandbox.mechanism, route.reason)
        paths = PathMap(self.project.root, sandbox.root, sandbox.mirror)
        return StartedSandbox(
            sandbox_key, sandbox, paths, snapshots, monotonic() - start_time, left_out, refusals
        )

    def start_async(
        self,
        sandbox_key: SandboxKey,
        route: Route,
        callback: Callable[[StartedSandbox | SandboxError], None],
        in_thread: bool,
        nesting: Nesting | None,
    ) -> None:
        """Start a sandbox, and call `callback` on the main thread with it or with the error."""

        def try_start() -> StartedSandbox | Exception:
            try:
                return self.start(sandbox_key, route, nesting=nesting)
            except Exception as error:
                return error

        def deliver_outcome(outcome: StartedSandbox | Exception) -> None:
            if not isinstance(outcome, StartedSandbox | SandboxError):
                raise outcome
            callback(outcome)

        def discard_outcome(outcome: StartedSandbox | Exception) -> None:
            if isinstance(outcome, StartedSandbox):
                outcome.sandbox.stop()

        if in_thread:
            self.registry[sandbox_key.provider]  # imported here, not by racing threads
            self.threads.start(try_start, deliver_outcome, discard_outcome)
        else:
            deliver_outcome(try_start())

    def start_first(self, route: Route) -> StartedSandbox:
        """Start a sandbox on the first working provider of `route`. Raises NoProviderError."""
        while True:
            sandbox_key = self.resolve_key(route)
            try:
                return self.start(sandbox_key, route)
            except Unavailable as refusal:
                self.record_refusal(sandbox_key.provider, route, refusal)

    def close(self) -> None:
        self.budget.close()
        self.registry.close()
        self.shared_temp.close()

    def record_refusal(self, name: str, route: Route, refusal: Unavailable) -> None:
        _log.info("passed over %s: %s", name, refusal)
        self._refusals[self._make_cache_key(name, route)] = refusal

    def build_request(self, name: str, route: Route) -> Request:
        policy = self.router.normalize_policy(name, route.requirements.policy)
        # One committed `read` setting must work on machines that lack some of its paths.
        # A missing `write` path is an error, since output would be lost, but a socket holds none.
        write = (path for path in policy.write if os.path.exists(path) or not _is_socket_path(path))
        policy = policy._replace(read=(*filter(os.path.exists, policy.read),), write=(*write,))
        env = self.build_environment(name, policy)
        return Request(
            self.project,
            policy,
            env,
            _get_duration_seconds(route),
            _show_progress,
            workers=self.workers,
            observes_calls=self.observes_calls,
        )

    def build_environment(self, name: str, policy: Policy) -> dict[str, str]:
        keys = {key for traits in self.registry.traits.values() for key in traits.keys}
        return self.declared_variables | build_sandbox_environment(policy, name, self.environ, keys)

    def estimate_cost(self, name: str, route: Route) -> float:
        """Return the cost in US dollars of the route's expected duration."""
        rate = self.registry[name].hourly_rate(self.build_request(name, route))
        return rate * (_get_duration_seconds(route) or 0) / 3600

    def _choose_shared_temp(self, sandbox_key: SandboxKey) -> str:
        """Return `Request.shared_temp`. A narrower scope must see no file of an earlier sandbox."""
        traits, policy, scope = sandbox_key
        is_parallel = self.workers > 1 or self.shared_temp.spans_processes
        is_shared = is_parallel and traits.is_local and scope == "session" and os.name == "posix"
        return self.shared_temp.ensure_directory(policy) if is_shared else ""

    def _make_cache_key(self, name: str, route: Route) -> tuple[str, Policy, object]:
        # Only a cloud provider can refuse a test because of its duration.
        duration = route.requirements.hints.duration if self.get_traits(name).is_paid else None
        return name, self.router.normalize_policy(name, route.requirements.policy), duration


def _snapshot_write_paths(project: Project, policy: Policy) -> dict[str, dict[str, Signature]]:
    paths = {path for path in map(os.path.realpath, policy.write) if is_within(path, project.root)}
    outermost = (
        path for path in paths if not any(is_within(path, other) for other in paths - {path})
    )
    return {
        root: TreeSnapshot(root, CACHE_DIRECTORY_NAMES, cross_mounts=True).signatures
        for root in sorted(outermost)
    }


def _get_duration_seconds(route: Route) -> float | None:
    minutes = route.requirements.hints.duration
    return minutes * 60 if isinstance(minutes, float) else None


def _show_progress(line: str) -> None:
    print(f"sandbox: {line}", file=sys.stderr, flush=True)


def _is_socket_path(path: str) -> bool:
    """Return True if `path` has the conventional name or location of a service's socket."""
    return path.endswith((".sock", ".socket")) or path.startswith(_SOCKET_PREFIXES)
