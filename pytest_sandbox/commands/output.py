"""The output formats that the commands share."""

import argparse
import json
from collections.abc import Iterable, Mapping

from pytest_sandbox.text import escape_unprintable

FORMAT_VERSION = 1


def add_switches(parser: argparse._ActionsContainer, **helps: str) -> None:
    """Add a flag that takes no value for each name in `helps`."""
    for name, help_text in helps.items():
        parser.add_argument(f"--{name}", action="store_true", help=help_text)


def print_json(fields: Mapping[str, object]) -> None:
    print(json.dumps({"version": FORMAT_VERSION, **fields}, indent=2))


def print_table(rows: Iterable[Iterable[str]]) -> None:
    """Print `rows` in aligned columns, with control characters escaped."""
    cells = [[*map(escape_unprintable, row)] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
