"""Constructs the `DenialTracker` for a sandbox."""

from pathlib import Path

from pytest_sandbox.reporting.advice import Syntax
from pytest_sandbox.routing import subjects, values
from pytest_sandbox.routing.settings import Settings
from pytest_sandbox.runner.denials.host import HostView
from pytest_sandbox.runner.denials.tracker import DenialTracker
from pytest_sandbox.runner.sandboxes.manager import SandboxManager, StartedSandbox


def track_denials(
    sandboxes: SandboxManager, started: StartedSandbox, syntax: Syntax
) -> DenialTracker:
    sandbox_key = started.sandbox_key
    passed = sandboxes.build_environment(sandbox_key.provider, sandbox_key.policy)
    host = HostView(
        sandboxes.project,
        sandbox_key.policy,
        started.paths,
        sandboxes.environ,
        passed,
        started.left_out,
    )
    run_requirements = sandboxes.settings.get_requirements({}, "this run")
    return DenialTracker(host, started, run_requirements, syntax)


def detect_settings_syntax(settings: Settings, file: Path | None, *, by_markers: bool) -> Syntax:
    keys = (*subjects.KINDS, "hide")
    in_file = {
        key: _list_entries(key, value) for key in keys if (value := settings.raw_ini.get(key))
    }
    in_flags = frozenset(key for key in keys if settings.raw_flags.get(key) is not None)
    lacks_table = file and file.name == "pyproject.toml" and b"tool.pytest" not in file.read_bytes()
    table = "[tool.pytest.ini_options]" if lacks_table else ""
    # A marker's list would replace the one in the user's [defaults].
    by_markers &= settings.defaults.keys().isdisjoint(subjects.KINDS)
    return Syntax(file.name if file else "", in_file, in_flags, by_markers, table)


def _list_entries(key: str, value: object) -> tuple[str, ...]:
    if isinstance(value, dict):
        return tuple(f"{name}=" for name in value)
    # A list of hosts replaces `off`.
    is_switch = key == "network" and not isinstance(value, list) and "." not in str(value)
    return () if is_switch else values.parse_lines(value)
