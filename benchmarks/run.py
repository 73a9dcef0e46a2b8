"""Runs benchmark scenarios by name, or all of them.

python benchmarks/run.py [SCENARIO]... [--rounds N] [--directory DIR]

The scenario NAME is the function `measure_NAME(bench)` in any file of this directory.
"""

import importlib
import re
import sys
from pathlib import Path

from bench import create_bench

SCENARIO_DEFINITION = re.compile(r"^def measure_(\w+)\(bench\):", re.MULTILINE)


def find_scenarios():
    """Map each scenario to its module's name. Nothing is imported, as some scripts need extras."""
    modules = {}
    for path in sorted(Path(__file__).parent.glob("*.py")):
        for name in SCENARIO_DEFINITION.findall(path.read_text()):
            if modules.setdefault(name, path.stem) != path.stem:
                sys.exit(f"scenario {name} is defined in both {modules[name]}.py and {path.name}")
    return modules


def main():
    modules = find_scenarios()
    with create_bench(__doc__, modules) as (bench, names):
        for name in names:
            getattr(importlib.import_module(modules[name]), f"measure_{name}")(bench)


if __name__ == "__main__":
    main()
