"""`pytest-sandbox ls`: lists this plugin's containers and cloud sandboxes."""

import argparse
import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from pytest_sandbox.commands.common import build_registry
from pytest_sandbox.commands.output import add_switches, print_json, print_table
from pytest_sandbox.errors import SandboxError, check_choice
from pytest_sandbox.providers.protocol import Leftover, Provider
from pytest_sandbox.routing.selection import check_opt_in


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--provider", action="append", metavar="NAME", help="only this provider; repeatable"
    )
    add_switches(parser, json="print JSON")


def main(options: argparse.Namespace) -> int:
    leftovers, errors = list_leftovers(options.provider)
    rows = [to_row(provider, leftover) for provider, leftover in leftovers]
    return print_rows(rows, errors, options, "no containers or cloud sandboxes found")


def list_leftovers(
    names: list[str] | None,
) -> tuple[list[tuple[Provider, Leftover]], dict[str, str]]:
    """Return each provider's leftovers, and the errors of providers that could not be queried."""
    providers = build_registry()
    for name in names or ():
        check_choice("--provider", name, providers.traits)
    leftovers: list[tuple[Provider, Leftover]] = []
    errors = {}
    for name in dict.fromkeys(names or providers.traits):
        try:
            if not names and (refusal := check_opt_in(providers.traits[name], os.environ)):
                raise refusal
            leftovers += [(providers[name], leftover) for leftover in providers[name].leftovers()]
        except SandboxError as error:
            errors[name] = str(error)
    return leftovers, errors


def to_row(provider: Provider, leftover: Leftover) -> dict[str, Any]:
    return {"provider": provider.traits.name, **leftover._asdict()}


def print_rows(
    rows: Sequence[Mapping[str, Any]],
    errors: Mapping[str, str],
    options: argparse.Namespace,
    if_empty: str,
) -> int:
    """Print `rows`. Return exit status 1 if there are `errors` and --provider was passed."""
    if options.json:
        print_json({"items": rows, "unavailable": errors})
    else:
        headings = [name.replace("_", " ").upper() for name in rows[0]] if rows else [if_empty]
        print_table([headings, *(map(_format_cell, row.values()) for row in rows)])
        for name, reason in errors.items():
            print(f"{name} was not queried: {reason}", file=sys.stderr)
    return int(bool(errors and options.provider))


def _format_cell(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return str(value)
