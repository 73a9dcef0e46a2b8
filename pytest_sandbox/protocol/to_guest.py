"""The messages that the host sends to a sandbox."""

from typing import Any, Literal

from pytest_sandbox.protocol.structs import Struct

#: A primary worker collects and selects the tests of a whole run. A secondary worker collects again
#: to run tests selected elsewhere. A standalone worker is plain pytest, as for --collect-only.
Role = Literal["primary", "secondary", "standalone"]
Side = Literal["host", "sandbox", "both"]
#: (index of the test in the collection, index of the expected next test or -1, timeout or 0).
Assignment = tuple[int, int, float]

#: In the scratch directory. An output outside the project has its host path below this directory.
OUTPUT_MIRROR = "output"


class ToAgent(Struct):
    """A message for the agent."""


class WaitingFork(Struct):
    """A fork of another sandbox's worker, which waits in this sandbox's namespaces."""

    pid: int
    #: The scratch directory that the fork's configuration names.
    scratch: str


class Start(ToAgent):
    """Fork a child process that runs `command`, or a worker if `command` is None."""

    command: list[str] | None
    #: Which of the descriptors 0, 1 and 2 get a terminal, and its (rows, columns).
    terminal: list[int]
    size: tuple[int, int]
    #: The host's umask, so that a new file has the same mode on every provider.
    umask: int = 0o022
    #: If set, this fork becomes the worker, and the child only stands in for it.
    fork: WaitingFork | None = None
    #: The project root, if the agent is to report the failed lookups of `command`.
    observed_root: str = ""


class FilePlan(ToAgent):
    """Specifies the files to download. Followed by `Seed` messages, then `BeginWatching`."""

    #: The values of `Sandbox.root` and `Sandbox.changes`.
    root: str
    changes: str | None
    original: str | None
    rootdir: str
    artifacts: list[str]
    #: Label to path whose changes are downloaded. Relative paths are in the scratch directory.
    downloads: dict[str, str]
    caches_bytecode: bool
    lists_discarded: bool
    #: The prefix that `root` adds to the host path, if the two differ only by a prefix.
    root_prefix: str
    #: Initial contents of the home directory: name to file content, and name to symlink target.
    home_files: dict[str, str]
    home_links: dict[str, str]
    #: Label to the pattern that a changed path must match to be downloaded.
    patterns: dict[str, str] | None = None
    #: The label, name, `st_mode`, `st_mtime_ns` and symlink target of each entry that is copied in.
    seeds: list[tuple[str, str, int, int, str]] | None = None
    #: The symlinks to create in `OUTPUT_MIRROR`: name to target.
    mirror_links: dict[str, str] | None = None
    #: The `write` paths. Those outside the project are written directly, and not downloaded.
    write_paths: list[str] | None = None


class Seed(ToAgent):
    """Create a file under a labelled path. Its content follows in FILE frames."""

    label: str
    name: str


class BeginWatching(ToAgent):
    """Take the baseline snapshot. Later changes are attributed to the sandbox."""


class EndOfInput(ToAgent):
    """Close the child's stdin."""


class Resize(ToAgent):
    """The host's terminal has a new size."""

    size: tuple[int, int]


class Signal(ToAgent):
    """Signal the child's process group."""

    name: str


class Finish(ToAgent):
    """Once the child has exited, send the files and exit."""


class ToWorker(Struct):
    """A message for the worker."""


class ForkPlan(Struct):
    """Where a worker finds the files that its forks must copy: see `Sandbox`."""

    private: list[str]
    changes: str


class Invocation(ToWorker):
    """The arguments needed to load pytest and its plugins. Followed by a `Job`."""

    #: None for `python -m pytest`.
    program: str | None
    args: list[str]
    plugins: list[str]
    sys_path: list[str]
    #: Variables that were set only to start the interpreter. Tests do not see them.
    hidden_env: list[str]
    #: FLAG=VALUE to (replacement path, host path). The replacement may be relative to the agent's
    #: scratch directory.
    redirected: dict[str, tuple[str, str]]
    #: Library name to the arguments of the monkey patches applied on the host at startup.
    patches: dict[str, dict[str, bool]]
    #: The project root, and whether to report successful lookups too.
    root: str
    audits: bool
    #: The `write` paths and outputs, under which the worker records rewritten files.
    write_back_roots: list[str]
    #: Those of `write_back_roots` that lack some of the host's files, so that lookups count.
    partial_roots: list[str]
    #: Set if the host may send `ForkWorker`.
    fork_plan: ForkPlan | None = None


class ResetPlan(Struct):
    """Specifies the state to restore between the units of a module or function scope."""

    #: The value of `Sandbox.private`. If it is empty, a reset requires a new sandbox.
    private: list[str]
    #: Paths excluded from the reset.
    preserved: list[str]


class PluginPlan(Struct):
    """The inputs from which a worker decides where each plugin runs. See `compat.split`."""

    #: The plugins loaded on the host, and the sides configured by the user.
    on_host: list[str]
    configured: dict[str, Side]
    #: True if the host's plugins report on a run distributed over several processes.
    is_distributed: bool
    #: True if the host needs the collected node tree, regardless of the worker's plugins.
    needs_outline: bool
    #: Set if the worker emulates an xdist worker; and whether other workers run concurrently.
    workerinput: dict[str, Any] | None
    is_parallel: bool


class Job(ToWorker):
    """The worker's pytest configuration, adjusted so that it duplicates no work of the host."""

    role: Role
    #: Values that replace pytest's parsed options, where those options exist.
    options: dict[str, Any]
    #: Options and environment variables whose values are paths in the scratch directory.
    scratch_options: dict[str, str]
    scratch_env: dict[str, str]
    #: Replaces the cache_dir setting, in the scratch directory.
    cache: str | None
    #: The only files to collect, or None for all.
    files: list[str] | None
    #: Id of each collector that crashed an earlier worker, to the error to report instead.
    fatal_collectors: dict[str, str]
    #: True if the host also loaded the conftest files and calls their reporting hooks itself.
    host_has_conftests: bool
    #: A coverage.py configuration to measure with, where pytest-cov is not doing that.
    coverage: dict[str, Any] | None
    #: The project's root, where that may be an overlay.
    overlay: str | None
    #: The project's root, if bytecode is cached for the next run.
    bytecode_root: str | None
    #: If True, the arguments may include xdist options even if the sandbox lacks xdist.
    host_has_xdist: bool
    #: Set for a scope narrower than the session.
    reset: ResetPlan | None
    plugins: PluginPlan
    #: Candidate paths for --basetemp. The first that can be created is used. See `FilePlan`.
    basetemps: list[str]
    #: The fields of `debuggers.Adapter`, and the project's root on the host and inside.
    debugger: tuple[tuple[int, str | None, int, str], str, str] | None
    #: Whether the worker runs trials for --sandbox-bisect. It then has a `reset`.
    is_replay: bool = False


class RunTests(ToWorker):
    """Run these tests, in order, after those sent before."""

    #: The number of failures in the run so far, for --maxfail.
    failures: int
    assignments: list[Assignment]
    #: True if a plugin or option on the host uses the captured output of passing tests.
    reads_output: bool = True
    #: Whether side effects must be attributed exactly, even where that takes a scan per test.
    has_fail_on: bool = False


class RunTrial(ToWorker):
    """Run these tests from a clean state. Only a worker whose job `is_replay` accepts this."""

    orders: list[Assignment]
    #: Whether to send `StateChanges` for each test.
    observes_state: bool


class ForkWorker(ToWorker):
    """Fork a worker for another sandbox. It must precede `RunTests`, and rules that out."""


class EndSession(ToWorker):
    """End the session after the current test."""

    failures: int
