"""Runs published projects' own test suites plain and in a sandbox, and compares every outcome.

python benchmarks/real_suites.py [--suite NAME]... [--directory DIR] [-- PYTEST FLAGS]
"""

import argparse
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

from environments import REPOSITORY, ensure_venv, unpack_sdist

SUITES = {
    "click": ("click==8.5.1",),
    "cachetools": ("cachetools==8.0.5",),
    "itsdangerous": ("itsdangerous==2.2.0", "freezegun"),
    "platformdirs": ("platformdirs==4.9.4", "appdirs", "pytest-mock"),
    "more-itertools": ("more-itertools==11.2.1",),
}


def run_suite(python, tree, flags):
    report = tree.parent / "junit.xml"
    report.unlink(missing_ok=True)
    started = time.perf_counter()
    command = [python, "-m", "pytest", "-q", f"--junitxml={report}", *flags]
    result = subprocess.run(
        command, cwd=tree, stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    seconds = time.perf_counter() - started
    if not report.exists():
        sys.exit(f"pytest wrote no report in {tree}:\n{result.stdout}{result.stderr}")
    counts = Counter()
    for case in ElementTree.parse(report).iter("testcase"):
        kinds = sorted(
            child.get("type", child.tag)
            for child in case
            if child.tag in ("failure", "error", "skipped")
        )
        counts[f"{case.get('classname')}::{case.get('name')}", "+".join(kinds) or "passed"] += 1
    return result.returncode, counts, seconds


def compare_suite(directory, requirements, flags):
    tree = unpack_sdist(directory, requirements[0])
    extras = [
        name
        for name in ("docker", "kubernetes", "e2b", "daytona", "cubesandbox")
        if f"--sandbox-provider={name}" in flags
    ]
    package = f"{REPOSITORY}[{extras[0]}]" if extras else REPOSITORY
    python = ensure_venv(directory / f"venv-{tree.name}", package, *requirements[1:], "-e", tree)
    plain_status, plain, plain_seconds = run_suite(python, tree, [])
    status, sandboxed, seconds = run_suite(python, tree, flags)
    same = plain == sandboxed and status == plain_status and plain.total() > 0
    print(
        f"{tree.name}: {plain.total()} tests, exit {plain_status} and {status}, "
        f"{plain_seconds:.1f} s and {seconds:.1f} s: {'same' if same else 'DIFFERENT'}",
        flush=True,
    )
    for label, only in (("plain", plain - sandboxed), ("sandbox", sandboxed - plain)):
        for test, outcome in sorted(only)[:40]:
            print(f"  {label}: {outcome}: {test}")
    return same


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suite", action="append", help="a name, or NAME==VERSION,DEPENDENCY,...")
    parser.add_argument("--directory", type=Path, help="keep downloads and environments here")
    parser.add_argument("flags", nargs="*", default=["--sandbox-provider=native"])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        directory = (options.directory or Path(temporary)).resolve()
        suites = [SUITES.get(name) or name.split(",") for name in options.suite or SUITES]
        results = [compare_suite(directory, requirements, options.flags) for requirements in suites]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
