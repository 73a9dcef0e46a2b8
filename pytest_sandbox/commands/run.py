"""`pytest-sandbox run -- COMMAND`: runs a command in a sandbox."""

import argparse
import contextlib
import os
import signal
import sys
from typing import Any

from pytest_sandbox import options
from pytest_sandbox.clock import monotonic
from pytest_sandbox.commands import common, run_files
from pytest_sandbox.errors import SANDBOX_ERROR, InvalidValueError, SandboxError
from pytest_sandbox.reporting.advice import Syntax
from pytest_sandbox.reporting.denials import format_brief
from pytest_sandbox.reporting.summary import format_errors, format_file_changes
from pytest_sandbox.routing.routes import Route
from pytest_sandbox.routing.values import format_size
from pytest_sandbox.runner import console
from pytest_sandbox.runner.denials.start import track_denials
from pytest_sandbox.runner.node.command import CommandNode, run_to_end
from pytest_sandbox.runner.node.loop import EventLoop
from pytest_sandbox.runner.node.session import SandboxSession
from pytest_sandbox.runner.sandboxes.manager import SandboxManager
from pytest_sandbox.text import escape_unprintable

REPORT_VERSION = 1
#: The exit status that timeout(1) uses.
_TIMED_OUT = 124
_USAGE_ERROR = 2
_FLAGS = Syntax(flag_prefix="--")
_RUN_LEVEL = ("max_cost", "gpu_providers")
_POLICY_FIELDS = (
    "network",
    "hosts",
    "host_ports",
    "read",
    "write",
    "artifacts",
    "memory",
    "gpu",
    "simulate",
)
_FILE_FIELDS = (
    "discarded",
    "discarded_count",
    "undeleted",
    "undeleted_count",
    "written",
    "unwritten",
    "artifacts",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    per_test = (option for option in options.PER_TEST if option.name not in ("scope", "fail_on"))
    per_run = (option for option in options.PER_RUN if option.name in _RUN_LEVEL)
    common.add_options(
        parser,
        (*per_test, *options.DEPENDENCIES, *per_run),
        provider="auto, native, docker, kubernetes, e2b, daytona or cubesandbox",
        timeout="limit for the command: seconds, or such as 5m",
    )
    parser.add_argument("--report", metavar="FILE", help="write what happened as JSON")
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="-- COMMAND")


def main(arguments: argparse.Namespace) -> int:
    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not command:
        raise InvalidValueError("no command was given. For example: pytest-sandbox run -- pytest")
    sandboxes = common.make_manager(arguments)
    if len(sandboxes.settings.named) > 1:
        raise InvalidValueError(
            f"--provider={arguments.sandbox_provider!r}: name one provider, or auto."
        )
    root = sandboxes.project.root
    sandboxes.project = sandboxes.project._replace(venv=run_files.find_venv(root))
    (route,) = sandboxes.build_routes(sandboxes.settings.get_requirements({}, "the command"))
    run_files.refuse_links("--read", route.requirements.policy.read, root)
    run_files.refuse_links("--write", route.requirements.policy.write, root)
    path = None if arguments.report is None else _resolve_report_path(arguments.report, root)
    report, start_time = _make_empty_report(command, route), monotonic()
    try:
        report["status"] = status = _run_command(command, sandboxes, route, report)
        return status
    except SandboxError as error:
        report["error"] = str(error)
        report["status"] = _USAGE_ERROR if isinstance(error, InvalidValueError) else SANDBOX_ERROR
        raise
    except KeyboardInterrupt:
        report["status"] = 128 + signal.SIGINT
        raise
    finally:
        if path:
            report["seconds"] = round(monotonic() - start_time, 3)
            run_files.write_report(path, report, root)


def _run_command(
    command: list[str], sandboxes: SandboxManager, route: Route, report: dict[str, Any]
) -> int:
    started = sandboxes.start_first(route)
    report |= {"provider": started.sandbox_key.provider, "mechanism": started.sandbox.mechanism}
    with contextlib.ExitStack() as stack:
        stack.callback(sandboxes.close)
        stack.callback(started.sandbox.stop)
        for name, refusal in sandboxes.get_refusals(route, started.sandbox_key.provider).items():
            _print_message(f"{name} not used: {refusal}")
        session = SandboxSession[CommandNode](sandboxes, started, os.getcwd(), {})
        session.node = node = CommandNode(route.requirements.timeout, None)
        stack.callback(session.transfer.close)
        if started.sandbox_key.traits.confines:
            run_files.keep_pytest_cache(session, command)
        session.transfer.send_plan(session.connection)
        streams = (0, 1, 2) if console.is_interactive() else (1, 2)
        argv = [session.paths.to_sandbox(arg) for arg in command]
        start = console.build_start_message(argv, *streams)
        start.observed_root = session.paths.sandbox_root
        session.connection.send(start)
        if 0 in streams:
            stack.enter_context(console.use_raw_terminal(lambda resize: node.outbox.append(resize)))
        exited = run_to_end(session, EventLoop(sandboxes, claim_input=lambda: None))
    status = exited.status if exited.status >= 0 else 128 - exited.status
    memory, record = started.sandbox_key.policy.memory, session.record
    if node.timed_out:
        _print_message(
            f"the command exceeded its timeout of {route.requirements.timeout:g} s and was killed"
        )
        status = _TIMED_OUT
    elif memory and exited.signal == "SIGKILL":
        _print_message(
            f"out of memory: SIGKILL ended the command at --memory={format_size(memory)}"
        )
    tracker = track_denials(sandboxes, started, _FLAGS)
    tracker.add_lookups(node.lookups)
    denials = tracker.finalize_denials(())
    if refused := [denial for denial in denials if denial.effect != "hidden"]:
        for line in (f"blocked: {format_brief(refused)}", *_FLAGS.suggest_allow(refused)):
            _print_message(escape_unprintable(line))
    for line in format_file_changes([record]):
        _print_message(line)
    for venv in run_files.find_written_venvs(record.written):
        _print_message(
            f"warning: code in the sandbox wrote the virtual environment {venv!r}. Do not activate "
            "or run it on the host, nor let an editor do so; `pytest-sandbox run` uses it inside."
        )
    for line in format_errors([record]):
        _print_message(line)
        status = status or SANDBOX_ERROR
    if cost := started.sandbox.cost():
        _print_message(f"{record.provider} cost about ${cost:.4f}")
    report |= {"timed_out": node.timed_out, "signal": exited.signal or None, "cost": cost}
    report["denials"] = [{"kind": denial.kind, "name": denial.name} for denial in denials]
    report |= {name: getattr(record, name) for name in _FILE_FIELDS}
    return status


def _resolve_report_path(value: str, root: str) -> str:
    path = os.path.abspath(os.path.expanduser(value))
    if os.path.isdir(path):
        raise InvalidValueError(
            f"--report={value!r} is a directory. Name a file, such as report.json."
        )
    run_files.refuse_links("--report", [path], root)
    return path


def _make_empty_report(command: list[str], route: Route) -> dict[str, Any]:
    """Return a report with every key, so that its schema is the same if no sandbox starts."""
    policy = route.requirements.policy
    return {
        "format": "pytest-sandbox-run",
        "version": REPORT_VERSION,
        "command": command,
        "provider": None,
        "mechanism": None,
        "policy": {
            **{name: getattr(policy, name) for name in _POLICY_FIELDS},
            "env": [name for name, _ in policy.env],  # a value may be a secret
            "timeout": route.requirements.timeout,
        },
        "status": SANDBOX_ERROR,
        "signal": None,
        "timed_out": False,
        "error": None,
        "seconds": 0.0,
        "cost": 0.0,
        "denials": [],
        **{name: 0 if name.endswith("_count") else [] for name in _FILE_FIELDS},
    }


def _print_message(line: str) -> None:
    print(f"pytest-sandbox: {line}", file=sys.stderr)
