"""Overrides for plugins that `split` cannot classify correctly from their hooks."""

import argparse
from collections.abc import Collection, Iterator, Mapping
from typing import Any, Literal, NamedTuple

Side = Literal["host", "sandbox", "both"]


#: Regular expressions for the name of a snapshot directory.
SNAPSHOTS, CASSETTES = r"_*snapshots?_*", r"_*cassettes?_*"
#: A regular expression for a snapshot directory that must be next to a test module of its name.
MODULE_DIRECTORY = r"test_[^/.]*|[^/.]*_test"


class StatePath(NamedTuple):
    """A relative path that a plugin writes, although no option names it."""

    name: str
    #: The plugin may overwrite it only under one of these flags. Otherwise it may only create.
    overwritten_by: tuple[str, ...] = ()
    #: True if the plugin also deletes it, under the same flags.
    is_temporary: bool = False


class SnapshotRule(NamedTuple):
    """What a plugin may do in snapshot directories. Each field is a regular expression."""

    #: Matches FLAG or FLAG=VALUE.
    flag: str
    #: Matches the name of a directory in which the plugin overwrites files.
    overwrites: str = ""
    #: Matches the name of a directory in which the plugin is documented to delete files.
    deletes: str = ""


class Quirks(NamedTuple):
    """The special handling of one plugin."""

    side: Side | None = None
    #: Options that stop a worker from writing a report that the host writes.
    worker_options: Mapping[str, Any] = {}
    #: The flags and ini keys whose value is a path that the plugin creates or overwrites.
    outputs: tuple[str, ...] = ()
    #: Maps a flag to the name of another file that the plugin writes next to the flag's file.
    sibling_outputs: Mapping[str, tuple[StatePath, ...]] = {}
    #: For each of `outputs` that the plugin is documented to empty, the flag that makes it do so.
    cleared_by: Mapping[str, str] = {}
    #: The paths that the plugin keeps between runs, relative to the rootdir or the working
    #: directory.
    state: tuple[StatePath, ...] = ()
    snapshots: tuple[SnapshotRule, ...] = ()
    #: True if it connects to an editor on load, so a worker must not load it.
    is_host_only: bool = False
    #: True if it disables itself under xdist, which a marked run only emulates.
    is_disabled_by_xdist: bool = False
    #: True if no result depends on the worker id that it reads at startup, so forks may share it.
    may_share_worker_id: bool = False


_TESTMON = ("--testmon", "--testmon-noselect", "--testmon-nocollect", "--testmon-forceselect")
_RECORDING_MODES = "=(all|new_episodes|rewrite)"

#: By top-level package.
KNOWN: dict[str, Quirks] = {
    # These collect data in the sandbox and report on the host, so reports include crashes.
    "pytest_cov": Quirks(
        "both", {"cov_append": True, "cov_fail_under": 0, "cov_report": {"": None}}
    ),
    "pytest_html": Quirks(
        "both",
        {"htmlpath": None},
        outputs=("--html",),
        sibling_outputs={
            "--html": (StatePath("assets"), StatePath("assets/style.css", ("--html",)))
        },
    ),
    "pytest_jsonreport": Quirks(
        "both",
        {"json_report_file": None},
        outputs=("--json-report-file",),
        state=(StatePath(".report.json", ("--json-report",)),),
    ),
    "pytest_md_report": Quirks(
        "both", {"md_report": False}, outputs=("--md-report-output", "md_report_output")
    ),
    "pytest_split": Quirks("both", {"store_durations": False}),
    "pytest_metadata": Quirks("both"),
    # It copies `os.environ`. A variable into which it expands the worker id is detected by value.
    "pytest_env": Quirks(may_share_worker_id=True),
    # These only inspect the items that they receive.
    "vscode_pytest": Quirks("host", is_host_only=True),
    "teamcity": Quirks("host"),
    "pytest_tap": Quirks("host"),
    # On a host that collects nothing, testmon would record every test as deleted.
    "testmon": Quirks(
        "sandbox",
        state=(
            StatePath(".testmondata", _TESTMON),
            StatePath(".testmondata-shm", _TESTMON, is_temporary=True),
            StatePath(".testmondata-wal", _TESTMON, is_temporary=True),
        ),
    ),
    # These are listed for the files that they write.
    "allure_pytest": Quirks(
        outputs=("--alluredir",), cleared_by={"--alluredir": "--clean-alluredir"}
    ),
    "ctrf": Quirks(outputs=("--ctrf",)),
    "pytest_bdd": Quirks(outputs=("--cucumberjson", "--cucumber-json")),
    "pytest_benchmark": Quirks(
        outputs=("--benchmark-json",),
        state=(StatePath(".benchmarks"),),
        is_disabled_by_xdist=True,
        may_share_worker_id=True,
    ),
    "pytest_csv": Quirks(outputs=("--csv",)),
    "pytest_memray": Quirks(outputs=("--memray-bin-path",)),
    "pytest_mpl": Quirks(outputs=("--mpl-generate-path", "--mpl-results-path", "mpl-results-path")),
    "pytest_playwright": Quirks(outputs=("--output",), cleared_by={"--output": "--output"}),
    "pytest_profiling": Quirks(
        outputs=("--pstats-dir",), state=(StatePath("prof", ("--profile", "--profile-svg")),)
    ),
    "pytest_recording": Quirks(
        snapshots=(SnapshotRule("--record-mode" + _RECORDING_MODES, CASSETTES),)
    ),
    "pytest_regressions": Quirks(
        snapshots=(SnapshotRule("--force-regen|--regen-all", MODULE_DIRECTORY),)
    ),
    "pytest_reportlog": Quirks(outputs=("--report-log",)),
    "pytest_snapshot": Quirks(
        snapshots=(SnapshotRule("--allow-snapshot-deletion", deletes=SNAPSHOTS),)
    ),
    "pytest_vcr": Quirks(
        snapshots=(SnapshotRule("--vcr-record(-mode)?" + _RECORDING_MODES, CASSETTES),)
    ),
    "syrupy": Quirks(
        snapshots=(SnapshotRule("--snapshot-update", deletes="__snapshots__"),),
        may_share_worker_id=True,
    ),
}
#: These flags state what they overwrite, whichever plugin or conftest defines them.
SNAPSHOT_UPDATE_FLAGS = tuple(
    SnapshotRule(rf"--({noun}s?-update|update-{noun}s?)(=(1|true|yes))?", rf"_*{noun}s?_*")
    for noun in ("snapshot", "golden", "baseline")
)


def get_quirks(package: str) -> Quirks:
    return KNOWN.get(package) or Quirks()


def get_worker_options(excluded: Collection[str] = ()) -> dict[str, Any]:
    option_sets = (
        quirks.worker_options for package, quirks in KNOWN.items() if package not in excluded
    )
    return {name: value for options in option_sets for name, value in options.items()}


def iter_option_errors(
    flags: argparse.Namespace, *, is_whole_run: bool, is_distributed: bool, may_write: bool
) -> Iterator[str]:
    """Yield an error and a fix for each option that gives wrong results in this kind of run."""
    get_flag = vars(flags).get
    testmon = any(
        get_flag(f"testmon{suffix}") for suffix in ("", "_noselect", "_nocollect", "_forceselect")
    )
    if testmon and not is_whole_run and not get_flag("no-testmon"):
        yield (
            "--testmon would not see the code that marked tests run, and would skip them after "
            "it changed. Send the whole run, with --sandbox-provider=auto."
        )
    if is_distributed and get_flag("cucumber_json_path"):
        yield (
            "--cucumberjson needs every scenario in one process. Send the whole run to one "
            "worker, with --sandbox-provider=auto and without -n."
        )
    edits = {"create", "fix", "review", "trim", "update"}
    if edits & set(str(get_flag("inline_snapshot")).split(",")) and (
        is_distributed or not may_write
    ):
        yield (
            "--inline-snapshot rewrites test modules, which only a whole run on one worker can "
            "download, and only if you allow it: add --sandbox-write=DIRECTORY for their directory."
        )
