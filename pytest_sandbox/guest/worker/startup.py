"""The plugin that adjusts pytest's configuration in a worker."""

import argparse
import gc
import os
import tempfile
from collections.abc import Callable, Generator, Iterable
from functools import partial
from typing import TYPE_CHECKING

import pytest

from pytest_sandbox.compat import (
    coverage_py,
    debuggers,
    known,
    outputs,
    plugins,
    pytest_private,
    xdist,
)
from pytest_sandbox.guest import bytecode, postmortem, shutdown
from pytest_sandbox.guest.channel import Channel, WorkerEnds, copy_to_private_fd
from pytest_sandbox.guest.lookups.plugin import LookupReporter
from pytest_sandbox.guest.worker.bytecode_paths import redirect_bytecode
from pytest_sandbox.guest.worker.collection import Collection
from pytest_sandbox.guest.worker.plugins import WorkerPlugins
from pytest_sandbox.guest.worker.renames import allow_renaming_directories
from pytest_sandbox.guest.worker.runtest import Worker
from pytest_sandbox.guest.worker.side_effects import SideEffectReporter
from pytest_sandbox.guest.worker.terminal import QuietTerminal
from pytest_sandbox.options import WORKER_PLUGIN
from pytest_sandbox.protocol.to_guest import Job

if TYPE_CHECKING:
    from pytest_sandbox.guest.forking.template import Template
    from pytest_sandbox.guest.isolation.fork_safety import ProcessBaseline


class Startup:
    """Applies the job to pytest's options, and registers the worker's other plugins."""

    def __init__(
        self,
        channel: Channel,
        ends: WorkerEnds,
        scratch: str,
        lookups: LookupReporter,
        redirected: dict[str, tuple[str, str]],
    ) -> None:
        self.__name__ = WORKER_PLUGIN
        self._channel = channel
        self._ends = ends
        self._scratch = scratch
        self._temp = os.environ.get("TMPDIR")
        self._lookups = lookups
        self._redirected = redirected
        #: Descriptors of the files for a crash's stack, captured stdout and captured stderr.
        self.files: list[int] = []
        #: Set if workers may be forked from this one.
        self.template: Template | None = None
        self._job: Job | None = None
        self._baseline: ProcessBaseline | None = None
        self._configured_basetemp: str | None = None
        #: The config, and the names of its attributes before `pytest_configure`.
        self._initial_config: tuple[pytest.Config, set[str]] | None = None

    @property
    def job(self) -> Job:
        """The job, received lazily because the host may still be starting."""
        self._job = self._job or self._channel.receive_message(Job)
        return self._job

    def release_config_attributes(self) -> None:
        """Drop what plugins and tests stored on the config, which can outlive finalization here."""
        if self._initial_config:
            config, initial_names = self._initial_config
            for name in (*(vars(config).keys() - initial_names), "stash", "_store"):
                vars(config).pop(name, None)

    def pytest_addoption(self, parser: pytest.Parser) -> None:
        pytest_private.set_program_name(parser, "pytest")

    @pytest.hookimpl(wrapper=True)
    def pytest_load_initial_conftests(
        self, early_config: pytest.Config, parser: pytest.Parser, args: list[str]
    ) -> Generator[None]:
        shutdown.freeze_objects()
        gc.enable()
        job = self.job
        if self.template:
            self.template.files.record_seeds()
        args[:] = outputs.with_values(args, self._redirected)  # now with `addopts`
        if job.debugger:
            debuggers.attach_debugger(debuggers.Adapter(*job.debugger[0]), *job.debugger[1:])
        os.environ.update(
            {name: f"{self._scratch}/{path}" for name, path in job.scratch_env.items()}
        )
        if job.reset:
            job.reset.preserved.append(self._scratch)
        pytest_private.patch_bytecode_filenames()
        if job.bytecode_root:
            redirect_bytecode(f"{self._scratch}/{bytecode.CACHE_DIRECTORY}", job.bytecode_root)
        if job.overlay:
            allow_renaming_directories(job.overlay)
        if job.scratch_env or job.scratch_options or job.cache:
            os.makedirs(os.path.join(self._scratch, "coverage"), exist_ok=True)
        if job.cache:
            pytest_private.override_ini(early_config, "cache_dir", f"{self._scratch}/{job.cache}")
        if job.host_has_xdist and not xdist.is_loaded(early_config.known_args_namespace):
            xdist.accept_options(parser)
        self._override_options(early_config.known_args_namespace)
        if job.role != "standalone":  # pytest-cov reads them this early
            plugins.replace_options(early_config.known_args_namespace, known.get_worker_options())
        if job.coverage is not None:
            coverage_py.measure_until_exit(job.coverage)
        return (yield)

    @pytest.hookimpl(specname="pytest_load_initial_conftests", tryfirst=True)
    def pytest_share_capture_files(self, early_config: pytest.Config) -> None:
        """Send the capture files to the agent. Capturing has begun, so they are fds 1 and 2."""
        with tempfile.TemporaryFile() as stack:
            self.files = [copy_to_private_fd(fd) for fd in (stack.fileno(), 1, 2)]
        postmortem.send_files(self._ends.files, self.files)
        self._record_baseline(early_config, ())

    def _record_baseline(self, config: pytest.Config, project_fds: Iterable[int]) -> None:
        if self.job.reset and self.job.reset.private:
            from pytest_sandbox.guest.isolation.fork_safety import BASELINE, ProcessBaseline

            self._baseline = config.stash[BASELINE] = ProcessBaseline({*project_fds})

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, object, object]:
        self._initial_config = config, set(vars(config))
        self._override_options(config.option)
        if "log_file" in self.job.scratch_options:
            config.option.log_file_mode = "a"  # an earlier worker may have written there
        self._configured_basetemp = config.getoption("basetemp", None)
        plugins.replace_options(config.option, {"basetemp": self._choose_basetemp()})
        if self.job.role != "standalone":
            # Registered last, so that their trylast hooks follow those of every other plugin.
            status = self._ends.status
            workerinput = self.job.plugins.workerinput
            if self.template and workerinput:
                workerinput = self.template.identity.watch_workerinput(workerinput)
                config.pluginmanager.register(self.template)
            extras = WorkerPlugins(config, self.job, workerinput)
            on_collected = partial(self._finish_collection, config, extras)
            collection = Collection(config, self.job, self._channel, status, extras)
            self._lookups.is_primary = self.job.role == "primary"
            for plugin in (
                collection,
                self._lookups,
                SideEffectReporter(config, status),
                extras,
                QuietTerminal(
                    config, self.job, self._channel, extras, dict(self._redirected.values())
                ),
                Worker(
                    config,
                    self.job,
                    self._channel,
                    status,
                    collection,
                    extras,
                    self.files,
                    on_collected,
                ),
            ):
                config.pluginmanager.register(plugin)
        return (yield)

    def _finish_collection(
        self, config: pytest.Config, extras: WorkerPlugins, send_collected: Callable[[], None]
    ) -> None:
        """Report the collection. If the host then requests forks, this returns only in those."""
        if self.template:
            self.template.check_safety(config)
        send_collected()
        project_fds = self._baseline.list_new_files() if self.template and self._baseline else {}
        if self.template and (forked := self.template.serve_forks(self.job, extras.list_notes)):
            job, files_socket = forked
            postmortem.send_files(files_socket, self.files)
            self._record_baseline(config, project_fds)
            self.job.role, self.job.basetemps = job.role, job.basetemps
            if self.job.reset and job.reset:
                self.job.reset.preserved = [*job.reset.preserved, self._scratch]
            extras.set_workerinput(job.plugins.workerinput or {})
            pytest_private.set_base_temp(config, self._choose_basetemp())

    def _choose_basetemp(self) -> str | None:
        candidates = [os.path.join(self._scratch, path) for path in self.job.basetemps]
        plan = self.job.plugins
        suffix = f"/popen-{plan.workerinput['workerid']}" if plan.workerinput else ""
        if not candidates and self._configured_basetemp:
            candidates = [self._configured_basetemp + suffix]
        if not candidates and self._is_temp_longer():
            # Keep the path short, so that a Unix socket path that fits on the host fits here.
            candidates = [f"{self._temp}/pt{suffix if plan.is_parallel else ''}"]
        return next(filter(_can_create, candidates), None)

    def _is_temp_longer(self) -> bool:
        """Return True if pytest would use the sandbox's private temp directory instead of /tmp."""
        temp_root = os.environ.get("PYTEST_DEBUG_TEMPROOT") or os.environ.get("TMPDIR")
        return (
            "PYTEST_SANDBOX" in os.environ
            and temp_root == self._temp
            and temp_root not in (None, "/tmp")
        )

    def _override_options(self, namespace: argparse.Namespace) -> None:
        paths = {name: f"{self._scratch}/{path}" for name, path in self.job.scratch_options.items()}
        plugins.replace_options(namespace, self.job.options | paths)


def _can_create(directory: str) -> bool:
    parent = os.path.dirname(os.path.abspath(directory))
    try:
        os.makedirs(parent, exist_ok=True)
        os.rmdir(tempfile.mkdtemp(dir=parent))  # os.access ignores Landlock rules
    except OSError:
        return False
    # pytest removes and recreates basetemp, which fails for a mount point.
    return not os.path.ismount(directory)
