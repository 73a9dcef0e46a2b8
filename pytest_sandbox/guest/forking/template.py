"""The plugin that decides whether forking is safe, and forks workers on the host's request."""

import contextlib
import gc
import os
import posix
import sys
import threading
from collections.abc import Callable
from socket import socket  # bound now, because a conftest may replace it to block the network

import pytest

from pytest_sandbox.compat import plugins, pytest_private, xdist
from pytest_sandbox.guest import shutdown
from pytest_sandbox.guest.channel import Channel, WorkerEnds
from pytest_sandbox.guest.forking import handover
from pytest_sandbox.guest.forking.descriptors import DescriptorTable, replace_descriptor
from pytest_sandbox.guest.forking.files import TemplateFiles
from pytest_sandbox.guest.forking.identity import IdentityWatcher
from pytest_sandbox.guest.forking.namespaces import ForkEnds, fork_into_namespaces
from pytest_sandbox.guest.isolation import fork_exit, random_state
from pytest_sandbox.guest.isolation.fork_safety import ProcessBaseline
from pytest_sandbox.guest.lookups.plugin import LookupReporter
from pytest_sandbox.guest.monitor import client
from pytest_sandbox.guest.monitor.requests import COLLECTION, AttributeChanges
from pytest_sandbox.kernel import linux, observer, requests
from pytest_sandbox.protocol import framing
from pytest_sandbox.protocol.to_guest import ForkPlan, ForkWorker, Invocation, Job
from pytest_sandbox.protocol.to_host import Done, Forked, ForkRefused, Summary


class Template:
    """Create it before pytest starts. It becomes a template only if the host requests a fork."""

    def __init__(
        self,
        plan: ForkPlan,
        channel: Channel,
        ends: WorkerEnds,
        lookups: LookupReporter,
        project: str,
        scratch: str,
    ) -> None:
        self._channel, self._ends, self._lookups = channel, ends, lookups
        self._project, self._scratch = project, scratch
        self.files = TemplateFiles(plan, project, scratch)
        self._descriptors = DescriptorTable()
        self._baseline = ProcessBaseline()
        self.identity = IdentityWatcher()
        self._has_refused = False
        self._is_fork = False

    @pytest.hookimpl(trylast=True)
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        """Check early too, so that the other workers can still collect at the same time."""
        self.check_safety(session.config)

    def check_safety(self, config: pytest.Config) -> None:
        if not self._has_refused and (reason := self._find_blocker(config)):
            self._has_refused = True
            self._channel.send(ForkRefused(reason))
            self._channel.request_flush()

    def _find_blocker(self, config: pytest.Config) -> str | None:
        if reader := self.identity.reader:
            return f"{reader[0].removeprefix(f'{self._project}/')}:{reader[1]} read the worker id"
        if name := self.identity.find_derived_variable():
            return f"{name} contains the worker id"
        if pytest_private.get_base_temp(config):
            return "loading the tests used the worker's temp directory"
        if reason := self._baseline.find_shared_state():
            return reason
        if _has_process_handle():
            return "loading the tests left a psutil.Process, which would not recognize a fork"
        idle_fds = plugins.get_idle_descriptors(config)
        leftover = self._descriptors.record_open_files(idle_fds, self._scratch)
        leftover = leftover or self.files.record_entries()
        return leftover and f"loading the tests left {leftover}"

    def serve_forks(
        self, job: Job, list_notes: Callable[[], list[str]]
    ) -> tuple[Job, socket] | None:
        """Return None if the host assigns tests to this process. A template never returns.

        A fork returns its job, and the socket on which its agent expects the capture files.
        """
        self.identity.stop_watching()
        if not isinstance(self._channel.peek_message(), ForkWorker):
            return None
        self._channel.send(Summary([], [], 0, list_notes()))
        random_steps, directory = random_state.build_fork_steps(), posix.getcwd()
        shutdown.freeze_objects()  # or each fork's garbage collections would copy every page
        # The kernel allows a process one live seccomp listener, and each fork needs its own.
        requests.send_request(requests.RELEASE_LISTENER)
        if not (fork_ends := self._wait_for_fork()):
            for path in job.scratch_options.values():  # each fork returns its copy of the log
                with contextlib.suppress(OSError):
                    posix.truncate(f"{self._scratch}/{path}", 0)
            self._channel.send(Done(0, ""))
            posix._exit(0)  # the forks run the session's final hooks and exit handlers
        result = self._enter_sandbox(fork_ends, directory)
        self._is_fork = True
        for step in random_steps:
            step()
        return result

    def call_destructors(self) -> bool:
        """Call before finalization. Return True if that need not unfreeze the inherited objects.

        Unfreezing them to find garbage with a destructor would copy every page of the template.
        """
        if not self._is_fork or threading.active_count() > 1:
            return False
        fork_exit.call_destructors([*gc.get_objects(), *shutdown.list_finalizable()])
        return True

    def _wait_for_fork(self) -> ForkEnds | None:
        """Return in each fork, and with None in the template when the host ends its session."""
        try:
            while isinstance(self._channel.peek_message(), ForkWorker):
                self._channel.receive_message(ForkWorker)
                try:
                    result = fork_into_namespaces()
                except OSError as error:
                    self._channel.send(ForkRefused(f"forking failed: {error}"))
                    continue
                if isinstance(result, ForkEnds):
                    return result
                self._channel.send(Forked(result, posix.getpid(), self._scratch))
                self._channel.request_flush()
        except KeyboardInterrupt:
            pass
        return None

    def _enter_sandbox(self, fork_ends: ForkEnds, directory: str) -> tuple[Job, socket]:
        """If this fails, the fork exits, and its agent starts a worker that collects."""
        received: dict[str, int] = {}
        try:
            received = handover.receive_descriptors(fork_ends)
            linux.call_libc("setns", received["mounts"], linux.NEW_MOUNT)
            if "outbox" in received:
                observer.install_filter(received["outbox"])
            for name, fd in handover.list_agent_descriptors(self._ends).items():
                replace_descriptor(fd, received[name])
            self._ends.status.map_page(received["status"])
            self._channel.discard_messages()
            self._channel.receive_message(Invocation)
            job = self._channel.receive_message(Job)  # the agent has now prepared its files
            self.files.copy_entries()
            posix.chdir(directory)
            self._descriptors.reopen_files({fd: received[str(fd)] for fd in range(3)})
            linux.drop_privileges(linux.ROOT_CAPABILITIES if posix.geteuid() == 0 else 0)
            linux.call_libc("prctl", linux.SET_DUMPABLE, 1, 0, 0, 0)
        except BaseException as error:
            try:
                refusal = ForkRefused(f"a fork could not enter its sandbox: {error!r}")
                posix.write(received["channel"], framing.encode_message(refusal))
            finally:
                posix._exit(1)
        files = socket(fileno=received.pop("files"))
        for fd in received.values():
            posix.close(fd)
        threading.main_thread()._set_native_id()  # type: ignore[attr-defined]
        os.environ.update(xdist.get_variables(job.plugins.workerinput or {}))
        self._lookups.resume_in_fork()
        client.connection.send_request(AttributeChanges(COLLECTION, [], None, False))
        return job, files


def _has_process_handle() -> bool:
    """Return True if a `psutil.Process` exists. It identifies a process by its start time."""
    if not isinstance(process_type := getattr(sys.modules.get("psutil"), "Process", None), type):
        return False
    return any(type(referrer) is process_type for referrer in gc.get_referrers(process_type))
