"""Scenarios for run.py: parallel workers, beside plain pytest and xdist."""

import os
import time
from pathlib import Path

from bench import NATIVE
from environments import REPOSITORY, unpack_sdist
from overhead import LANDLOCK

LIBRARIES = ("pandas", "scipy", "sqlalchemy")
CONFTEST = "import pandas, scipy.stats, sqlalchemy.orm\n"
#: Each test burns fixed CPU time rather than fixed work, to exclude CPU speed drift.
CPU_BOUND = """
def test_{n}():
    import pandas, time
    end = time.process_time() + 0.02 + {n} % 7 / 150
    while time.process_time() < end:
        assert pandas.Series(range(100)).sum() == 4950
"""
REAL_SUITE = "click==8.5.1"


def measure_workers(bench):
    project = bench.create_project(200, CPU_BOUND, per_file=10, files={"conftest.py": CONFTEST})
    sandboxed = [*bench.get_pytest_command("ours-data", REPOSITORY, *LIBRARIES), NATIVE]
    xdist = bench.get_pytest_command("xdist-data", "pytest-xdist", *LIBRARIES)
    title, rounds = (
        "200 CPU-bound tests that import pandas, scipy and SQLAlchemy",
        min(3, bench.rounds),
    )
    for count in (2, 8):
        commands = {"plain": [*xdist, "-p", "no:xdist"]} if count == 2 else {}
        commands[f"xdist -n{count}"] = [*xdist, f"-n{count}"]
        commands["namespaces"] = [*sandboxed, f"--sandbox-workers={count}"]
        commands["Landlock"] = [*LANDLOCK, *commands["namespaces"]]
        bench.compare_commands(f"{title}, on {count} workers", project, commands, rounds)
    for name, command in commands.items():
        print(f"  {name:24} {_measure_summed_pss(bench, command, project):5.0f} MiB of summed PSS")


def measure_auto(bench):
    tree = unpack_sdist(bench.directory, REAL_SUITE)
    pytest = bench.get_pytest_command(f"{tree.name}-xdist", REPOSITORY, "pytest-xdist", "-e", tree)
    commands = {"plain": [*pytest, "-p", "no:sandbox", "-p", "no:xdist"]}
    commands["xdist -n2"] = [*pytest, "-p", "no:sandbox", "-n2"]
    commands["namespaces"] = [*pytest, "-p", "no:xdist", NATIVE, "--sandbox-workers=auto"]
    commands["Landlock"] = [*LANDLOCK, *commands["namespaces"]]
    title = f"The suite of {tree.name}, with --sandbox-workers=auto"
    bench.compare_commands(title, tree, commands, min(5, bench.rounds))


def _measure_summed_pss(bench, command, project):
    """Return the peak sum of PSS in MiB, over all processes that start during `command`."""
    earlier_pids, peak = set(os.listdir("/proc")), 0
    process = bench.start_command(command, project)
    while process.poll() is None:
        peak = max(peak, sum(map(_read_pss, set(os.listdir("/proc")) - earlier_pids)))
        time.sleep(0.2)
    return peak / 1024


def _read_pss(pid):
    try:
        return int(Path(f"/proc/{pid}/smaps_rollup").read_text().split("Pss:")[1].split()[0])
    except (OSError, IndexError):  # it has exited, or is a kernel thread
        return 0
