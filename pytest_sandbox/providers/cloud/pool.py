"""Acquires, reuses, pauses and deletes the cloud machines of a run."""

import atexit
import concurrent.futures.thread  # noqa: F401 - its exit hook must come before ours, to run after it
import contextlib
import itertools
import logging
import os
import re
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future

from pytest_sandbox.clock import monotonic
from pytest_sandbox.errors import SandboxError, Unavailable
from pytest_sandbox.providers.cloud.bindings import Bindings, LocalLock, compute_digest
from pytest_sandbox.providers.cloud.lease import Lease, LeaseConflictError
from pytest_sandbox.providers.cloud.service import (
    BROKEN,
    PAUSED,
    RUNNING,
    CloudClient,
    CloudError,
    ErrorCategory,
    Machine,
    MachineSpec,
)
from pytest_sandbox.threads import start_thread

log = logging.getLogger("pytest_sandbox")

#: The label on every machine that this plugin creates. Its value versions the labels and lease.
PLUGIN_LABEL = {"pytest_sandbox": "1"}
# With `scope="function"` the next sandbox is needed immediately, and pausing takes seconds.
_LINGER_SECONDS = 5
# How long an interrupted run waits for a machine that is still starting, in order to stop it.
_SHUTDOWN_TIMEOUT = 20
# In any other state, some run is starting or stopping it.
_STABLE_STATES = (RUNNING, PAUSED, BROKEN)


class Pool:
    """One user's machines at one service."""

    def __init__(self, client: CloudClient) -> None:
        self.client = client
        self._service, self._settings = client.service, client.settings
        self._owner = PLUGIN_LABEL | {"user_id": _sanitize_label(client.settings.user)}
        self._lock = threading.Lock()
        self._pause_lock = threading.Lock()
        self._held: dict[Lease, dict[str, str]] = {}
        self._idle: dict[Lease, threading.Timer] = {}
        self._used: dict[str, dict[str, str]] = {}
        self._acquiring: dict[threading.Thread, Callable[[str], None]] = {}
        self._is_shutting_down = False
        self._pid = os.getpid()
        # Daytona's SDK refuses calls from `atexit`; this hook runs while threads still work.
        getattr(threading, "_register_atexit", atexit.register)(self._shut_down)

    def acquire_lease(
        self,
        project: str,
        spec: MachineSpec,
        progress: Callable[[str], None],
        *,
        fresh: bool = False,
    ) -> Lease:
        """Lease a machine. Runs in a thread, so that Ctrl-C cannot lose a new machine's id."""
        outcome: Future[Lease] = Future()

        def acquire_in_thread() -> None:
            try:
                outcome.set_result(self._find_or_create(project, spec, progress, fresh))
            except BaseException as error:
                outcome.set_exception(error)

        with self._lock:
            if self._is_shutting_down:
                raise Unavailable("the run is over", "run again")
            self._acquiring = {
                thread: callback
                for thread, callback in self._acquiring.items()
                if thread.is_alive()
            }
            self._acquiring[start_thread(acquire_in_thread)] = progress
        try:
            return outcome.result()
        except KeyboardInterrupt:
            outcome.add_done_callback(self._release_abandoned)
            raise

    def _release_abandoned(self, outcome: Future[Lease]) -> None:
        if not outcome.exception():
            self.release_lease(outcome.result())

    def _find_or_create(
        self, project: str, spec: MachineSpec, progress: Callable[[str], None], fresh: bool
    ) -> Lease:
        labels = self._owner | {
            "project": _sanitize_label(os.path.basename(project)),
            "project_id": compute_digest(project),
            "shape": compute_digest(spec, self._settings.lifecycle),
        }
        lease = None if fresh else self._take_idle_lease(labels) or self._claim_existing(labels)
        lease = lease or self._create_lease(spec, labels, progress)
        action = "reusing" if lease.is_reused else "created"
        log.info("%s the %s sandbox %s", action, self._settings.title, lease.machine.id)
        with self._lock:
            self._held[lease] = self._used[lease.machine.id] = labels
        if spec.keep:
            self._bindings.bind_machine(self._get_binding_key(labels), lease.machine.id)
        else:
            lease.is_single_run = True
        return lease

    def release_lease(self, lease: Lease) -> None:
        """Return a reusable machine to the pool. It is paused after _LINGER_SECONDS."""
        lease.is_reused = True
        with self._lock:
            if lease not in self._held:
                return
            timer = self._idle[lease] = threading.Timer(
                _LINGER_SECONDS, self._pause_idle, [[lease]]
            )
            timer.daemon = True
            timer.start()

    def release_and_pause(self, lease: Lease) -> None:
        """Return a machine to the pool and pause it immediately."""
        self.release_lease(lease)
        self._pause_idle([lease], sweep=False)

    def discard_lease(self, lease: Lease) -> None:
        """Delete a machine that cannot be reused."""
        with self._lock:
            if not self._held.pop(lease, None):  # `_shut_down` has already discarded it
                return
        self._destroy_machine(lease)

    def close(self) -> None:
        """Pause all idle machines, and wait for that to finish."""
        self._pause_idle(list(self._idle))

    def list_machines(self) -> list[Machine]:
        machines = self._find_machines(self._owner)
        # Some servers lose a machine's labels when they pause it.
        unlisted = set(self._bindings.list_machines()) - {machine.id for machine in machines}
        return machines + [
            machine
            for machine in map(self._get_machine, sorted(unlisted))
            if machine and not machine.labels
        ]

    def is_in_use(self, machine: Machine) -> bool:
        try:
            with self._lock_machine(machine.id) as lock:
                # A probe counts as activity, and would keep a killed run's machine running.
                if machine.state == RUNNING and lock.is_resolved:
                    self.client.call_with_retry(self._service.wake_machine, machine.id)
                    Lease(self.client, machine, lock, idle=False, probe_only=True)
        except LeaseConflictError:
            return True
        except Unavailable as error:  # then no run can be using it either
            log.debug("%s", error)
        return machine.state not in _STABLE_STATES

    def remove_machine(self, name: str, *, even_if_unresponsive: bool = False) -> bool:
        """Delete machine `name` unless a run is using it. Return True if it no longer exists."""
        with (
            contextlib.suppress(LeaseConflictError),
            self._lock_machine(name) as lock,
            contextlib.ExitStack() as held,
        ):
            machine = self._get_machine(name)
            if machine and machine.state not in _STABLE_STATES:
                return False
            if machine and machine.state == RUNNING:
                try:
                    held.callback(self._claim_machine(machine, lock).close_channel)
                except Unavailable:
                    if not even_if_unresponsive:  # a run may be waiting for it to recover
                        return False
            if machine:
                self._delete_machine(name)
            lock.is_resolved = True
            return True
        return False

    def _shut_down(self) -> None:
        if os.getpid() == self._pid:  # a forked child must not end its parent's machines
            with self._lock:
                self._is_shutting_down = True
            self._await_acquiring()
            self.close()
            for lease in list(self._held):  # their set-up was interrupted
                self.discard_lease(lease)

    def _await_acquiring(self) -> None:
        title, deadline = self._settings.title, monotonic() + _SHUTDOWN_TIMEOUT
        with contextlib.suppress(KeyboardInterrupt):
            for thread, progress in self._acquiring.items():
                if thread.is_alive():
                    progress(f"waiting for a machine on {title}, to stop it")
                    thread.join(max(0, deadline - monotonic()))
        for thread, progress in self._acquiring.items():
            if thread.is_alive():
                progress(f"a machine on {title} may be left, which stops within 5 minutes")

    @property
    def _bindings(self) -> Bindings:
        return Bindings(self._settings.name)

    def _get_binding_key(self, labels: dict[str, str]) -> str:
        return compute_digest(self._settings.endpoint, labels)

    def _take_idle_lease(self, labels: dict[str, str]) -> Lease | None:
        while True:
            with self._lock:
                lease = next((idle for idle in self._idle if self._held[idle] == labels), None)
                if lease is None:
                    return None
                self._idle.pop(lease).cancel()
            if lease.is_healthy():
                return lease
            self.discard_lease(lease)

    def _claim_existing(self, labels: dict[str, str]) -> Lease | None:
        with self._pause_lock:  # a matching machine may be in the middle of pausing
            pass

        def iter_candidates() -> Iterator[str]:
            yield from (bound := self._bindings.list_machines(self._get_binding_key(labels)))
            yield from (
                machine.id for machine in self._find_machines(labels) if machine.id not in bound
            )

        for name in iter_candidates():
            with contextlib.suppress(LeaseConflictError), self._lock_machine(name) as lock:
                if lease := self._try_reuse(name, labels, lock):
                    lock.is_transferred = True
                    return lease
        return None

    def _try_reuse(self, name: str, labels: dict[str, str], lock: LocalLock) -> Lease | None:
        machine = self._get_machine(name)  # listings may be stale
        if machine and machine.labels and not _has_labels(machine, labels):
            self._bindings.remove_machine(name)
        elif machine and machine.state in (RUNNING, PAUSED):
            try:
                return self._claim_machine(machine, lock)
            except Unavailable as error:
                if isinstance(error, CloudError) and error.category in (
                    ErrorCategory.DENIED,
                    ErrorCategory.THROTTLED,
                ):
                    raise
                log.info("passing over %s: %s", name, error.reason)
                self._bindings.remove_machine(name)
                # A running machine may belong to another run that is waiting for it to recover.
                if machine.state == PAUSED:
                    with _log_failure(f"delete {name}"):
                        self._delete_machine(name)
                with self._lock:
                    self._used[name] = labels
        return None

    def _create_lease(
        self, spec: MachineSpec, labels: dict[str, str], progress: Callable[[str], None]
    ) -> Lease:
        progress(f"creating a sandbox on {self._settings.title}")
        began = monotonic()
        machine = self._create_machine(spec, labels)
        lock = LocalLock(self._settings.name, machine.id, wait=True)
        try:
            lease = Lease(self.client, self._wait_until_running(machine, progress), lock, idle=True)
        except LeaseConflictError:
            lock.release_lock()
            reason = f"another run took the new {self._settings.title} sandbox"
            raise Unavailable(reason, "run again") from None
        except BaseException:
            with _log_failure(f"delete {machine.id}"):
                self._delete_machine(machine.id)
            lock.release_lock()
            raise
        lease.is_reused, lease.unbilled_since = False, began
        return lease

    def _create_machine(self, spec: MachineSpec, labels: dict[str, str]) -> Machine:
        """Create a machine. A failed call may still create one, which a unique label identifies."""
        token = os.urandom(16).hex()
        labels, tries = labels | {"creation": token}, itertools.count()

        def delete_failed() -> None:
            with _log_failure("delete the machine of a failed creation"):
                for machine in self._find_machines(labels):
                    if self._get_machine(machine.id):
                        self._delete_machine(machine.id)

        def try_create() -> Machine:
            if next(tries) and not self._service.is_idempotent:
                delete_failed()
            return self._service.create_machine(spec, labels, token)

        try:
            return self.client.call_with_retry(try_create, timeout=self._settings.create_timeout)
        except CloudError as fault:
            if fault.category in (ErrorCategory.TRANSIENT, ErrorCategory.TIMEOUT):
                delete_failed()
            raise

    def _wait_until_running(self, machine: Machine, progress: Callable[[str], None]) -> Machine:
        """Return `machine` once it runs. Override if the service's create call does not wait."""
        return machine

    def _claim_machine(self, machine: Machine, lock: LocalLock) -> Lease:
        self.client.call_with_retry(
            self._service.wake_machine, machine.id, timeout=self._settings.create_timeout
        )
        lease = Lease(self.client, machine, lock, idle=machine.state == PAUSED)
        if machine.state == RUNNING:  # its TTL may be about to expire
            with _log_failure(f"renew {machine.id}"):
                self.client.call_with_retry(self._service.renew_machine, machine.id)
        return lease

    def _pause_idle(self, leases: list[Lease], *, sweep: bool = True) -> None:
        with self._pause_lock:
            with self._lock:
                leases = [lease for lease in leases if lease in self._idle]
                for lease in leases:
                    self._idle.pop(lease).cancel()
                    del self._held[lease]
                used = {} if self._held else self._used.copy()
            jobs = [start_thread(self._pause_machine, lease) for lease in leases]
            if sweep and leases and used:
                self._delete_surplus(used)
            for job in jobs:
                job.join()

    def _pause_machine(self, lease: Lease) -> None:
        if lease.is_single_run or lease.loss_reason or not lease.is_owned:
            return self._destroy_machine(lease)
        with _log_failure(f"pause {lease.machine.id}"):
            try:
                lease.stop_relay()
                lease.close_channel()
                self.client.call_with_retry(self._service.pause_machine, lease.machine.id)
            finally:
                lease.lock.release_lock()

    def _destroy_machine(self, lease: Lease) -> None:
        machine, is_owned = lease.machine, lease.is_owned
        with _log_failure(f"delete {machine.id}"):
            try:
                if is_owned:
                    self._delete_machine(machine.id)
            finally:
                lease.close_channel()
                lease.lock.release_lock()
            if not is_owned:
                self.remove_machine(machine.id)

    def _delete_surplus(self, used: dict[str, dict[str, str]]) -> None:
        """Delete duplicate and expired machines, once it is known which ones this run `used`."""
        expiry = time.time() - self._settings.retention

        def try_remove(name: str) -> None:
            with _log_failure(f"delete {name}"):
                self.remove_machine(name)

        jobs = []
        with _log_failure("look for duplicates"):
            for machine in self._find_machines(self._owner):
                is_duplicate = any(_has_labels(machine, labels) for labels in used.values())
                is_expired = machine.state == PAUSED and (machine.idle_since or expiry) < expiry
                if machine.id not in used and (is_duplicate or is_expired):
                    jobs.append(start_thread(try_remove, machine.id))
        for job in jobs:
            job.join()

    def _find_machines(self, labels: dict[str, str]) -> list[Machine]:
        machines = self.client.call_with_retry(lambda: list(self._service.find_machines(labels)))
        # A server may ignore the filter.
        return [machine for machine in machines if _has_labels(machine, labels)]

    def _get_machine(self, name: str) -> Machine | None:
        with _ignore_not_found():
            return self.client.call_with_retry(self._service.get_machine, name)
        self._bindings.remove_machine(name)
        return None

    def _delete_machine(self, name: str) -> None:
        with _ignore_not_found():
            self.client.call_with_retry(self._service.delete_machine, name)
        self._bindings.remove_machine(name)

    @contextlib.contextmanager
    def _lock_machine(self, name: str) -> Iterator[LocalLock]:
        try:
            lock = LocalLock(self._settings.name, name)
        except BlockingIOError:
            raise LeaseConflictError from None
        try:
            yield lock
        finally:
            if not lock.is_transferred:
                lock.release_lock()


def _has_labels(machine: Machine, labels: dict[str, str]) -> bool:
    return labels.items() <= machine.labels.items()


def _sanitize_label(text: str) -> str:
    """Return `text` as a label value that every service accepts and can filter by."""
    plain = re.sub(r"[^\w.-]+", "-", text, flags=re.ASCII).strip("-._")[:40]
    return plain if plain == text else f"{plain}-{compute_digest(text)[:6]}".lstrip("-")


@contextlib.contextmanager
def _ignore_not_found() -> Iterator[None]:
    try:
        yield
    except CloudError as fault:
        if fault.category is not ErrorCategory.NOT_FOUND:
            raise


@contextlib.contextmanager
def _log_failure(operation: str) -> Iterator[None]:
    """Log errors instead of raising. Clean-up must not fail a run; idle machines time out."""
    try:
        with _ignore_not_found():
            yield
    except SandboxError as error:
        log.warning("could not %s: %s", operation, error)
