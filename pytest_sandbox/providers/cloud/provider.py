"""The base `Provider` for cloud services, built on their settings and `CloudAPI`."""

import importlib.util
import math
import sys
import threading
from typing import TYPE_CHECKING, Generic, TypeVar

from pytest_sandbox.errors import (
    InvalidValueError,
    SandboxError,
    Unavailable,
    make_missing_extra_error,
)
from pytest_sandbox.providers.cloud import settings as variables
from pytest_sandbox.providers.cloud.progress import StartProgress
from pytest_sandbox.providers.cloud.service import CloudAPI, CloudClient, MachineSize, MachineSpec
from pytest_sandbox.providers.protocol import Leftover, Provider, Request, Sandbox

if TYPE_CHECKING:
    from pytest_sandbox.providers.cloud.pool import Pool

S = TypeVar("S", bound=variables.CloudSettings)

_SIZES = {"medium": MachineSize(2, 4096), "high": MachineSize(4, 8192)}
_SYSTEM_MEMORY_MB = 512


class CloudProvider(Provider, Generic[S]):
    """The base of the providers that rent machines."""

    #: The variable that overrides the price.
    rate_variable: str
    #: The prices of a vCPU, a GiB of memory and a GPU, in US dollars per hour.
    prices = (0.0, 0.0, 0.0)
    #: The size of the default image.
    default_size = MachineSize(2, 512)
    #: The size of a machine with a GPU, unless `resources` is set.
    gpu_size: MachineSize | None = None

    def __init__(self) -> None:
        self._pools: dict[S, Pool] = {}
        self._lock = threading.Lock()
        self._progress = StartProgress(self.traits.name)

    def load_settings(self) -> S:
        """Read the settings without importing the SDK. Raise Unavailable or InvalidValueError."""
        raise NotImplementedError

    def create_api(self, settings: S) -> CloudAPI:
        raise NotImplementedError

    def make_pool(self, client: CloudClient) -> "Pool":
        from pytest_sandbox.providers.cloud.pool import Pool

        return Pool(client)

    def reject_unsupported(self, request: Request, settings: S) -> None:
        """Raise Unavailable if this service is known not to support `request`."""

    def check(self, request: Request) -> str:
        settings = self._load_usable_settings()
        from pytest_sandbox.workspace.provision import refuse_outside_writes

        for feature in ("gpu", "host_ports", "simulate"):
            if getattr(request.policy, feature) and not getattr(self.traits, feature):
                reason = f"{settings.title} cannot provide `{feature}`"
                raise Unavailable(reason, "use another provider")
        refuse_outside_writes(request)
        self.reject_unsupported(request, settings)
        self.hourly_rate(request)
        return f"machine from {self.build_spec(request, settings).image or 'the default image'}"

    def start(self, request: Request) -> Sandbox:
        self.check(request)
        with self._progress.track_start(request.progress) as progress:
            return self._start_sandbox(request._replace(progress=progress))

    def _start_sandbox(self, request: Request) -> Sandbox:
        from pytest_sandbox.providers.cloud.sandbox import CloudSandbox, SetupTimeoutError

        pool = self.get_pool()
        spec = self.build_spec(request, self.load_settings())
        fresh = False
        restarted: set[str] = set()
        while True:
            lease = pool.acquire_lease(request.project.root, spec, request.progress, fresh=fresh)
            rate = self._get_hourly_rate(lease.machine.size or spec.size, gpu=spec.gpu)
            sandbox = None
            try:
                name, client = lease.machine.id, pool.client
                lacks_time = request.duration and not client.call_with_retry(
                    client.service.can_run_for, name, request.duration
                )
                if lacks_time and lease.is_reused and name not in restarted:
                    # Stop the relay first: on E2B, a command can stop responding after a pause.
                    restarted.add(name)
                    pool.release_and_pause(lease)
                    continue
                sandbox = CloudSandbox(pool, lease, request, rate)
                sandbox.provision_machine()
                return sandbox
            except BaseException as error:
                # not caused by the machine
                if sandbox is None or isinstance(error, InvalidValueError):
                    pool.release_lease(lease)
                    raise
                pool.discard_lease(lease)
                if not isinstance(error, SandboxError):
                    raise
                # A machine that has been used before may be full or damaged.
                fresh = lease.is_reused and not isinstance(error, SetupTimeoutError)
                if not fresh and isinstance(error, Unavailable):
                    raise
                if not fresh:
                    raise Unavailable(str(error), "run again") from None

    def hourly_rate(self, request: Request) -> float:
        return self._get_hourly_rate(self._get_size(request), gpu=request.policy.gpu)

    def leftovers(self) -> list[Leftover]:
        pool = self.get_pool()
        pool.close()
        return [
            Leftover(
                machine.id,
                machine.state,
                machine.labels.get("project", ""),
                pool.is_in_use(machine),
            )
            for machine in pool.list_machines()
        ]

    def remove(self, leftover: Leftover) -> None:
        if not self.get_pool().remove_machine(leftover.id, even_if_unresponsive=True):
            raise SandboxError(f"{leftover.id} was left alone, because a run is using it")

    def close(self) -> None:
        """Pause idle machines now, instead of after the pool's linger delay."""
        for pool in list(self._pools.values()):
            pool.close()

    def get_pool(self) -> "Pool":
        settings = self._load_usable_settings()
        with self._lock:
            if settings not in self._pools:
                self._pools[settings] = self.make_pool(
                    CloudClient(self._try_create_api(settings), settings)
                )
            return self._pools[settings]

    def build_spec(self, request: Request, settings: S) -> MachineSpec:
        policy = request.policy
        return MachineSpec(
            image=policy.image_for(settings.name) or settings.image,
            # The inner sandbox blocks tests from unlisted hosts, and from a network opened only for
            # setup.
            network=bool(policy.network or policy.hosts or policy.setup),
            gpu=policy.gpu,
            size=self._get_size(request),
            keep=settings.keep and not policy.gpu,
            setup=policy.setup,
        )

    def _try_create_api(self, settings: S) -> CloudAPI:
        try:
            return self.create_api(settings)
        except ImportError as error:
            fix = f"pip install --upgrade 'pytest-sandbox[{settings.name}]'"
            raise Unavailable(f"the {settings.title} SDK is unusable ({error})", fix) from None

    def _load_usable_settings(self) -> S:
        settings = self.load_settings()
        if sys.platform == "win32":
            raise Unavailable("cloud providers need Linux or macOS here", "run under WSL 2")
        if importlib.util.find_spec(settings.name) is None:
            raise make_missing_extra_error(settings.name)
        return settings

    def _get_size(self, request: Request) -> MachineSize | None:
        size = _SIZES.get(
            request.policy.resources or "", self.gpu_size if request.policy.gpu else None
        )
        if not request.policy.memory:
            return size
        size = size or self.default_size
        needed = math.ceil((request.policy.memory / 2**20 + _SYSTEM_MEMORY_MB) / 1024) * 1024
        return size._replace(memory_mb=max(size.memory_mb, needed))

    def _get_hourly_rate(self, size: MachineSize | None, *, gpu: bool) -> float:
        override = variables.get_float(self.rate_variable, "US dollars an hour", 0.12, minimum=0)
        size = size or self.default_size
        per_cpu, per_gib, per_gpu = self.prices
        listed = size.cpus * per_cpu + size.memory_mb / 1024 * per_gib + gpu * per_gpu
        return listed if override is None else override
