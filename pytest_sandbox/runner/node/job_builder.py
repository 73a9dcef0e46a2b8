"""Builds the messages that start a worker, from the host's pytest configuration."""

import argparse
import os
import sys
from collections.abc import Iterable, Iterator
from functools import cached_property
from glob import iglob
from typing import Any

import pytest

from pytest_sandbox.compat import (
    coverage_py,
    debuggers,
    known,
    launch,
    plugins,
    pytest_private,
    xdist,
)
from pytest_sandbox.protocol.to_guest import ForkPlan, Invocation, Job, PluginPlan, ResetPlan, Role
from pytest_sandbox.providers.protocol import Sandbox
from pytest_sandbox.routing.policy import Policy
from pytest_sandbox.runner.node.agent_command import get_worker_variables
from pytest_sandbox.runner.node.persistent_state import CACHE, COVERAGE, LOG
from pytest_sandbox.runner.node.session import SandboxSession
from pytest_sandbox.runner.outputs import BASETEMP, Outputs
from pytest_sandbox.workspace.pathmap import PathMap
from pytest_sandbox.workspace.project import Project

#: Disables selection in a secondary worker, which must collect every already selected test.
_NO_SELECTION = dict.fromkeys(
    ("cacheclear", "failedfirst", "lf", "newfirst", "stepwise", "stepwise_reset", "stepwise_skip"),
    False,
)
#: A replay neither stops early nor prompts, and nobody reads its tracebacks.
_REPLAY_OPTIONS = {"maxfail": 0, "usepdb": False, "trace": False, "tbstyle": "no"}


class JobBuilder:
    """Builds worker startup messages. `flags` holds pytest's options as parsed at startup."""

    def __init__(
        self,
        config: pytest.Config,
        flags: argparse.Namespace,
        project: Project,
        outputs: Outputs,
        *,
        is_whole_run: bool,
    ) -> None:
        self.is_whole_run = is_whole_run
        self._external_paths = project.named
        self._outputs = outputs
        #: Options that the host and every worker must agree on.
        self.shared_options = plugins.get_shared_options(flags)
        #: The bytecode cache key, apart from the source. None if bytecode writing is disabled.
        self.bytecode_key = None
        if not sys.dont_write_bytecode:
            pass_hook = pytest_private.get_raw_ini(config, "enable_assertion_pass_hook")
            self.bytecode_key = f"{pytest.__version__} {pass_hook}"
        self._config = config
        self._flags = flags
        self._cwd = str(config.invocation_params.dir)
        self._coverage = coverage_py.get_settings(flags)

    @cached_property
    def plugin_names(self) -> list[str]:
        """The plugins passed to `pytest.main`. Raises UsageError if one cannot be sent."""
        return plugins.list_main_plugins(self._config)

    def build_invocation(
        self, session: SandboxSession[Any], *, audits: bool, may_fork: bool
    ) -> Invocation:
        sandbox = session.sandbox
        paths, launched = session.paths, launch.get_state(self._config)
        is_module = sys.argv[0].endswith("/pytest/__main__.py")
        arguments = _remove_editor_plugins(
            [*expand_argument_files(self._config.invocation_params.args)]
        )
        arguments = [
            self._translate_argument(argument, paths, session.cwd) for argument in arguments
        ]
        if not paths.preserves_parents and not self._flags.file_or_dir:
            test_paths = [
                os.path.abspath(f"{self._cwd}/{path}") for path in expand_testpaths(self._config)
            ]
            if any(paths.to_sandbox(path) == path for path in test_paths):
                arguments += (self._translate_test_path(path, paths) for path in test_paths)
        return Invocation(
            program=None if is_module else sys.argv[0],
            args=arguments,
            plugins=self.plugin_names,
            sys_path=[
                paths.to_sandbox(entry) for entry in launched.get_inserted_paths(self._config)
            ],
            hidden_env=list(get_worker_variables()),
            redirected=self._outputs.get_redirected_paths(session.sandbox_key, paths),
            patches=launched.patches,
            root=paths.sandbox_root,
            audits=audits,
            write_back_roots=session.transfer.write_back_roots,
            partial_roots=session.transfer.partial_roots,
            fork_plan=ForkPlan([*sandbox.private], sandbox.changes or "") if may_fork else None,
        )

    def build_job(
        self,
        session: SandboxSession[Any],
        role: Role,
        files: Iterable[str] | None,
        fatal_collectors: dict[str, str],
        plan: PluginPlan,
    ) -> Job:
        sandbox, paths, downloads = session.sandbox, session.paths, session.transfer.downloads
        traits, policy, scope = session.sandbox_key
        # In a marked run, a plugin may have changed its options since startup.
        shared = (
            self.shared_options
            if self.is_whole_run
            else plugins.get_shared_options(self._config.option)
        )
        options = xdist.DISABLED_OPTIONS | shared
        options |= plugins.NO_OUTPUT if role == "standalone" else {"pastebin": None}
        reset = None
        if scope != "session" and role != "standalone":
            preserved = [
                path
                for label, path in downloads.items()
                if label != "hypothesis" and os.path.isabs(path)
            ]
            private = [] if self._outputs.snapshots else get_resettable_directories(sandbox, policy)
            reset = ResetPlan(private, preserved)
        path_variants = {
            translate(file)
            for file in files or ()
            for translate in (paths.to_sandbox, paths.to_mirror)
        }
        adapter = debuggers.find_adapter()
        is_debugged = adapter and traits.name == "native" and adapter.port in policy.host_ports
        return Job(
            role=role,
            options=options | _NO_SELECTION if role == "secondary" else options,
            scratch_options={"log_file": LOG} if LOG in downloads else {},
            scratch_env={"COVERAGE_FILE": f"{COVERAGE}/.coverage"} if COVERAGE in downloads else {},
            cache=CACHE if downloads.get(CACHE) == CACHE else None,
            files=None if files is None else sorted(path_variants),
            fatal_collectors=fatal_collectors,
            host_has_conftests=not self.is_whole_run,
            coverage=_translate_paths(self._coverage, paths) if COVERAGE in downloads else None,
            overlay=sandbox.root if sandbox.changes or not traits.is_local else None,
            bytecode_root=sandbox.root if session.transfer.caches_bytecode else None,
            host_has_xdist=xdist.is_loaded(self._flags),
            reset=reset,
            plugins=plan,
            basetemps=[path for label, path in downloads.items() if label.startswith(BASETEMP)]
            or ([] if self._outputs.basetemp else list_shared_basetemps(sandbox, plan)),
            debugger=(adapter, paths.host_root, sandbox.root) if adapter and is_debugged else None,
        )

    def create_replay_job(
        self, session: SandboxSession[Any], files: Iterable[str] | None, plan: PluginPlan
    ) -> Job:
        """Return the job of a worker that runs trials. Its reset keeps no path for write-back."""
        job = self.build_job(session, "secondary", files, {}, plan)
        job.is_replay, job.reset = True, ResetPlan(list(session.sandbox.private), [])
        job.options |= _REPLAY_OPTIONS
        return job

    def _translate_argument(self, argument: str, paths: PathMap, cwd: str) -> str:
        """Translate `argument`, making a relative path absolute if it would resolve wrongly."""
        flags = self._flags
        option, equals, path = (
            argument.partition("=") if argument[:1] == "-" else ("", "", argument)
        )
        if path not in (*(flags.file_or_dir or ()), flags.rootdir, flags.inifilename):
            return paths.to_sandbox(argument)
        if not os.path.isabs(path):
            absolute = os.path.abspath(os.path.join(self._cwd, path))
            is_moved = paths.to_sandbox(absolute) != absolute
            is_cwd_moved = paths.to_sandbox(self._cwd) != self._cwd
            is_relative_valid = is_moved == is_cwd_moved or (
                is_cwd_moved and paths.preserves_parents
            )
            if is_relative_valid and cwd == self._cwd:
                return argument
            path = absolute
        if argument in (flags.file_or_dir or ()):
            return self._translate_test_path(path, paths)
        return option + equals + paths.to_sandbox(path)

    def _translate_test_path(self, argument: str, paths: PathMap) -> str:
        """Return the sandbox path at which pytest can collect the absolute path `argument`."""
        path, *rest = argument.partition("::")
        if os.path.abspath(path) not in self._external_paths:
            return paths.to_sandbox(argument)
        return "".join([paths.to_mirror(path), *rest])


def list_shared_basetemps(sandbox: Sandbox, plan: PluginPlan) -> list[str]:
    """Return the worker's basetemp in the directory that it shares, or [] if it shares none."""
    if not (sandbox.shared_temp and plan.workerinput):
        return []
    return [f"{sandbox.shared_temp}/popen-{plan.workerinput['workerid']}"]


def get_resettable_directories(sandbox: Sandbox, policy: Policy) -> list[str]:
    """Return the directories to reset, or [] if each scope unit needs a new sandbox.

    Artifacts and `write` paths are downloaded only when a sandbox stops.
    """
    return [] if policy.artifacts or policy.write else list(sandbox.private)


def expand_testpaths(config: pytest.Config) -> list[str]:
    """Return the matches of `testpaths`, which pytest uses only when run from the rootdir."""
    root = config.rootpath
    patterns = config.getini("testpaths") if root == config.invocation_params.dir else ()
    return [
        path for glob in patterns for path in sorted(iglob(glob, root_dir=root, recursive=True))
    ]


def expand_argument_files(arguments: Iterable[str | os.PathLike[str]]) -> Iterator[str]:
    """Yield `arguments` with each @FILE replaced by its lines, as pytest does."""
    for argument in (os.fspath(raw) for raw in arguments):
        if argument.startswith("@") and os.path.isfile(argument[1:]):
            with open(argument[1:], "rb") as file:
                lines = os.fsdecode(file.read()).splitlines()
            yield from expand_argument_files(lines)
        else:
            yield argument


def _remove_editor_plugins(args: list[str]) -> list[str]:
    """Return `args` without the `-p NAME` of plugins that a worker must not load."""
    names = [package for package, quirks in known.KNOWN.items() if quirks.is_host_only]
    name_indices = {
        index for index, arg in enumerate(args) if arg in names and args[index - 1] == "-p"
    }
    joined = [f"-p{name}" for name in names]
    return [arg for i, arg in enumerate(args) if not ({i, i + 1} & name_indices or arg in joined)]


def _translate_paths(value: Any, paths: PathMap) -> Any:
    if isinstance(value, dict):
        return {name: _translate_paths(item, paths) for name, item in value.items()}
    if isinstance(value, list):
        return [_translate_paths(item, paths) for item in value]
    return paths.to_sandbox(value) if isinstance(value, str) else value
