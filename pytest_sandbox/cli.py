"""The `pytest-sandbox` command. Only the chosen subcommand's module is imported."""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence

from pytest_sandbox.errors import SANDBOX_ERROR, InvalidValueError, SandboxError

COMMANDS = {
    "detect": "print the provider that this process runs on",
    "doctor": "check each provider, and print a fix for each unavailable one",
    "select": "print the provider that is selected for a set of hints, and the reason",
    "run": "run a command in a sandbox",
    "ls": "list the containers, cloud sandboxes and caches that pytest-sandbox created",
    "clean": "remove the containers, cloud sandboxes and caches that no run is using",
    "profiles": "list the simulation profiles, or show one",
    "record": "write a simulation profile of this machine",
    "matrix": "print a CI matrix, or merge the reports of its jobs",
}
USAGE_ERROR = 2
INTERRUPTED, BROKEN_PIPE = 130, 141


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(prog="pytest-sandbox")
    parser.add_argument("--version", action="version", version=_get_version(arguments))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if arguments[:1] == [name]:
            module = importlib.import_module(f"pytest_sandbox.commands.{name}")
            module.add_arguments(command)
            command.set_defaults(main=module.main)
    options = parser.parse_args(arguments)
    try:
        return int(options.main(options))
    except SandboxError as error:
        print(f"pytest-sandbox: {error}", file=sys.stderr)
        return USAGE_ERROR if isinstance(error, InvalidValueError) else SANDBOX_ERROR
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or the flush at exit would fail too
        return BROKEN_PIPE
    except KeyboardInterrupt:
        return INTERRUPTED


def _get_version(arguments: Sequence[str]) -> str:
    """Return the version string, or "" for a subcommand: the lookup is slower than `detect`."""
    if not arguments or arguments[0] in COMMANDS:
        return ""
    from importlib.metadata import version

    return f"pytest-sandbox {version('pytest-sandbox')}"
