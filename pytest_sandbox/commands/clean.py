"""`pytest-sandbox clean`: removes the containers and cloud sandboxes that no run is using."""

import argparse

from pytest_sandbox.commands import ls
from pytest_sandbox.errors import SandboxError

add_arguments = ls.add_arguments


def main(options: argparse.Namespace) -> int:
    leftovers, errors = ls.list_leftovers(options.provider)
    rows = []
    failed = False
    for provider, leftover in leftovers:
        result = "kept" if leftover.in_use else "removed"
        try:
            if not leftover.in_use:
                provider.remove(leftover)
        except SandboxError as error:
            result, failed = f"failed: {error}", True
        rows.append({**ls.to_row(provider, leftover), "result": result})
    return ls.print_rows(rows, errors, options, "nothing to remove") or int(failed)
