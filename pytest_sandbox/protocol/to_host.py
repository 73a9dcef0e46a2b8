"""The messages that a sandbox sends to the host, which validates them against these types."""

from typing import Any, Literal

from pytest_sandbox.protocol.structs import Struct
from pytest_sandbox.protocol.to_guest import Side

Phase = Literal["setup", "call", "teardown"]
Activity = Literal["idle", "collect", "setup", "call", "teardown", "exit"]
#: A "listing" is of an existing directory, and an "entry" is a broken symlink in one. A "call" is a
#: system call that the mechanism refused. The subject of "unobserved" names the processes whose
#: lookups are not recorded, and the reason.
LookupKind = Literal[
    "variable", "path", "write", "listing", "entry", "module", "program", "address", "call",
    "unobserved",
]  # fmt: skip
SideEffectKind = Literal["project-write", "home-write", "process"]
#: The recipient of the environment: a copy made by project code or by a library, a child process, a
#: pool of new interpreters, or one of the project's shared libraries.
ExposureKind = Literal["copy", "library_copy", "command", "pool", "binary"]
#: A test's file, line and name, as pytest gives them.
Location = tuple[str, int | None, str]
END_OF_LINE = "\0"
#: A collected node, as serialized by `remote_item.build_outline`.
NodeOutline = tuple[
    str, str, str, str, str, int, int | None, str, str, str,
    list[tuple[str, list[Any], dict[str, Any]]],
]  # fmt: skip


class Output(Struct):
    """The child's stdout or stderr data. Sent in STDOUT and STDERR frames."""

    is_stderr: bool
    data: bytes


class FileData(Struct):
    """A chunk of the file named by the last `Change`. Sent in FILE frames."""

    data: bytes


class FromAgent(Struct):
    """A message from the agent."""


class FromWorker(Struct):
    """A message from the worker."""


class Exited(FromAgent, FromWorker):
    """The agent's child or a fork of the worker has exited."""

    #: Negative for a signal. The signal is sent by name, since numbers differ between systems.
    status: int
    signal: str
    #: The phase at exit, the test index or -1, and the active fixture or collector.
    activity: Activity
    test_index: int
    subject: str
    #: The last stack dump, and the output that pytest had captured.
    stack: str
    stdout: str
    stderr: str
    timed_out: bool = False
    is_fork: bool = False


class Finished(FromAgent):
    """Every file has been sent. This is the agent's last message."""


class Change(FromAgent):
    """A changed entry in a downloaded directory. `name` is relative to the labelled path."""

    kind: Literal["file", "directory", "link", "removed", "unreadable"]
    label: str
    name: str
    #: The target, if `kind` is "link".
    target: str = ""
    #: The permission bits. None if the sandbox did not change them.
    mode: int | None = None
    mtime_ns: int | None = None
    #: True if the content is known not to depend on what the file held before.
    is_rewritten: bool = False
    #: True if a process that was stopped at exit was still writing the file.
    is_unfinished: bool = False


class Unfinished(FromAgent):
    """The host files that a process was writing directly when it was stopped at exit."""

    paths: list[str]


class Discarded(FromAgent):
    """The first few project files whose changes are discarded, and the total count."""

    paths: list[str]
    count: int
    #: Whether those changes were deletions.
    are_deletions: bool = False


class ObservedEffect(Struct):
    """One side effect as the sandbox observed it, before the host checks it against its files."""

    kind: SideEffectKind
    action: Literal["created", "modified", "deleted", "running"]
    #: A path relative to the project or to the home directory, or a command.
    subject: str
    #: If the host's file has one of these digests, the change has been undone.
    digests: list[str]


class SideEffects(FromAgent):
    """The side effects of the test at `index`, or of a wider `fixture` that it set up."""

    #: -1 for the collection, and -2 if the test is unknown.
    index: int
    fixture: str
    effects: list[ObservedEffect]


class Header(FromWorker):
    """The session has started. From a primary worker, `lines` is its plugins' report header."""

    lines: list[str]
    python: str
    #: The side of each plugin that the host also has, and those that are inactive in the worker.
    sides: dict[str, Side]
    idle: list[str]
    #: See `html_report.collect_settings`.
    html: dict[str, Any]


class CollectReportData(FromWorker):
    """A serialized report of one collector, and the ids of its tests."""

    report: dict[str, Any]
    tests: list[str]


class Items(FromWorker):
    """Tests, later referenced by index. As a top-level message: tests added during the run."""

    ids: list[str]
    #: See `markers.format_parameter_indices`.
    indices: list[str]
    files: list[str]
    #: For each test, the index of its file in `files`.
    file_indices: list[int]


class Selection(Struct):
    """The collection results that only a primary worker reports."""

    deselected: list[str]
    #: The test index and the arguments of each sandbox marker.
    markers: list[tuple[int, dict[str, Any]]]
    #: The indices of the tests that are marked `skip`.
    skipped: list[int]
    #: What plugins print after collection.
    lines: list[str]
    stepwise: Any
    is_complete: bool
    #: The test index and the name of each `xdist_group`.
    groups: list[tuple[int, str]]
    #: The selected tests and their ancestors, if a plugin on the host may inspect them.
    outline: list[NodeOutline]


class Collected(FromWorker):
    """Collection has finished."""

    #: The selected tests, followed by a secondary worker's deselected tests.
    items: Items
    selected: int
    selection: Selection | None


class Forked(FromWorker):
    """The reply to `ForkWorker`. The last two fields are those of `WaitingFork`."""

    #: The init process of the fork's namespaces, by its pid in the sender's sandbox.
    init_pid: int
    pid: int
    scratch: str


class ForkRefused(FromWorker):
    """The worker cannot be forked. Sent during collection, or in reply to `ForkWorker`."""

    reason: str


class Lookup(Struct):
    """A process's attempt to access a resource. Only failed ones are sent, except for an audit."""

    kind: LookupKind
    #: A name, an absolute path, one that begins with `~`, or `HOST:PORT`.
    subject: str
    #: The caller's file and line, and whether project code requested `subject` by name.
    location: str
    by_project: bool
    #: The id of the collector whose tests may be affected, or None for only the running test.
    scope: str | None
    #: A listing's globs, one per line. A `!` prefix marks a directory that it would skip.
    patterns: str = ""
    #: A listing's entries, one per line, if the directory is outside the project.
    entries: str = ""
    #: True if the lookup succeeded. These are reported only for an audit.
    is_found: bool = False
    #: The program that asked, and its script, unless that was pytest's process. `location` is then
    #: the line that named the subject in a command, or empty.
    command: str = ""
    #: True if project code was waiting for a command, which then exited with a nonzero status.
    has_command_failed: bool = False


class CommandLookups(FromAgent):
    """The failed lookups of a command's processes. Sent before its `Exited`."""

    lookups: list[Lookup]


class EnvironmentExposure(Struct):
    """The environment reached code whose reads cannot be observed."""

    kind: ExposureKind
    #: The file and line of each of the project's frames, innermost first, and then of the running
    #: test. Line 0 stands for a whole file.
    frames: list[tuple[str, int]]
    #: The variables that the run had set or removed, so that the host's values would not apply.
    overridden: list[str]
    #: The command and its working directory, or the path of a binary.
    argv: list[str]
    directory: str
    #: The same as `Lookup.scope`.
    scope: str | None


class Lookups(FromWorker):
    """The lookups since the previous `Lookups` message. Sent before the related report."""

    lookups: list[Lookup]
    exposures: list[EnvironmentExposure]


class LogStart(FromWorker):
    """An attempt at the running test begins."""

    location: Location


class LogFinish(FromWorker):
    """The attempt at the running test has finished."""


class Passed(FromWorker):
    """A compact report of a passed phase. Full serialization costs more than a typical test."""

    when: Phase
    duration: float
    start: float
    stop: float
    #: The location and the keywords, if they differ from the previous report's.
    metadata: tuple[Location, dict[str, Any]] | None


class ReportData(FromWorker):
    """Any other report of the running test, serialized."""

    report: dict[str, Any]
    #: A conftest's return value for pytest_report_teststatus.
    status: tuple[str, str, Any] | None = None
    junit_attributes: dict[str, str] | None = None
    #: True if it failed through subtests, whose failures the session has already counted.
    is_uncounted: bool = False
    #: The number of leading sections shared with the previous report, and omitted here.
    shared_section_count: int = 0


class LateReportData(FromWorker):
    """A teardown that failed after its test had ended."""

    report: dict[str, Any]


class TestDone(FromWorker):
    """The running test has ended. The fields are its effects on pytest's session."""

    failures: int
    shouldfail: str
    shouldstop: str


class WarningData(FromWorker):
    """A serialized warning. It includes `line` so that the host never opens `filename`."""

    category: str
    text: str
    filename: str
    lineno: int
    line: str
    when: str
    nodeid: str


class DebuggerEntered(FromWorker):
    """The worker waits at a prompt."""


class ExitCalled(FromWorker):
    """A test or a plugin called pytest.exit."""

    reason: str
    status: int | None


class Interrupted(FromWorker):
    """KeyboardInterrupt was raised in the worker."""

    file: str
    line: int


class UsageFailure(FromWorker):
    """pytest.UsageError was raised in the worker."""

    lines: list[str]


class InternalFailure(FromWorker):
    """pytest itself failed."""

    text: str


class ResetFailed(FromWorker):
    """The sandbox cannot be reset, so the next unit of a narrow scope needs a new one."""

    reason: str | None = None


class StateChanges(FromWorker):
    """What the test at `index` changed in a trial, apart from its side effects."""

    index: int
    descriptions: list[str]


class TrialDone(FromWorker):
    """A trial has ended. Unless `is_reset`, the next one needs a new sandbox."""

    is_reset: bool


class SessionFinishing(FromWorker):
    """The plugins' pytest_sessionfinish hooks are about to run."""


class Summary(FromWorker):
    """The results of the pytest_sessionfinish hooks, and the exit status passed to them."""

    #: (plugin name, terminal summary). The name is empty if the plugin's host instance has the same
    #: data. `END_OF_LINE` marks where the reporter would have ended an open line.
    sections: list[tuple[str, str]]
    junit_properties: list[tuple[str, str]]
    status: int
    #: Lines for the sandbox section of the summary.
    notes: list[str]


class Abandoned(FromWorker):
    """Threads and processes that were still running `timeout_seconds` after the exit began."""

    descriptions: list[str]
    timeout_seconds: float


class Done(FromWorker):
    """pytest has returned this status, or raised this traceback. Python finalizes next."""

    status: int
    traceback: str
