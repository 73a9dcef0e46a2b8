"""Runs commands interleaved on generated projects, and prints time, CPU time and peak memory."""

import argparse
import contextlib
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from functools import cache
from pathlib import Path

from environments import REPOSITORY, ensure_venv

NATIVE = "--sandbox-provider=native"
DOCKER = "--sandbox-provider=docker"
TRIVIAL = "def test_{n}():\n    assert {n} + 1\n"


class Bench:
    def __init__(self, directory, rounds):
        self.directory = directory
        self.rounds = rounds
        unset = ("PYTHONDONTWRITEBYTECODE", "PYTHONUNBUFFERED", "PYTEST_ADDOPTS")
        self.env = {name: value for name, value in os.environ.items() if name not in unset}
        self.env["XDG_CACHE_HOME"] = str(directory / "cache")
        self.python = cache(self._create_venv)

    def _create_venv(self, name, *requirements):
        return ensure_venv(self.directory / f"venv-{name}", *requirements)

    def get_pytest_command(self, name, *requirements):
        return [self.python(name, *requirements).with_name("pytest"), "-q"]

    @property
    def plain(self):
        return self.get_pytest_command("plain", "pytest")

    @property
    def with_plugin(self):
        return self.get_pytest_command("ours", REPOSITORY)

    @property
    def xdist(self):
        return self.get_pytest_command("xdist", "pytest-xdist")

    def create_project(self, count, test=TRIVIAL, per_file=50, files=()):
        path = Path(tempfile.mkdtemp(dir=self.directory, prefix="project"))
        contents = {"pytest.ini": "", **dict(files)}
        for first in range(0, count, per_file):
            numbers = range(first, min(count, first + per_file))
            contents[f"test_{first}.py"] = "".join(test.format(n=n) for n in numbers)
        for name, text in contents.items():
            (path / name).parent.mkdir(parents=True, exist_ok=True)
            (path / name).write_text(text)
        return path

    def compare_commands(self, title, project, commands, rounds=None):
        """Time `commands` against the first one, the baseline. Return each median in seconds.

        Sandboxed commands run in a copy of `project`, so that they cannot reuse bytecode written by
        the others.
        """
        copy = project
        # a real suite is installed from its own path
        if not (project / "pyproject.toml").exists():
            copy = project.with_name(f"{project.name}-copy")
            if not copy.exists():
                shutil.copytree(project, copy)
        directories = {
            name: copy if {NATIVE, DOCKER} & {*command} else project
            for name, command in commands.items()
        }
        memory = {
            name: self._measure_peak_memory(command, directories[name])
            for name, command in commands.items()
        }
        times, busy = ({name: [] for name in commands} for _ in range(2))
        for _ in range(rounds or self.rounds):
            for name, command in commands.items():
                was_busy, started = _read_cpu_seconds(), time.perf_counter()
                self._check_exit(self.start_command(command, directories[name]))
                times[name].append(time.perf_counter() - started)
                busy[name].append(_read_cpu_seconds() - was_busy)
        medians = {name: statistics.median(samples) for name, samples in times.items()}
        base = next(iter(medians.values()))
        print(f"\n{title}")
        for name, seconds in medians.items():
            figures = f"{seconds:7.3f} s {seconds - base:+7.3f} s {seconds / base:5.2f}x"
            figures += f" {statistics.mean(busy[name]):6.2f} s of CPU"
            print(f"  {name:24} {figures} {memory[name]:5.0f} MiB", flush=True)
        return medians

    def start_command(self, command, project):
        quiet = subprocess.DEVNULL
        return subprocess.Popen(command, cwd=project, env=self.env, stdin=quiet, stdout=quiet)

    def _check_exit(self, process):
        if process.wait():
            sys.exit(f"exit status {process.returncode} from {process.args}")

    def _measure_peak_memory(self, command, project):
        """Return the top-level process's peak RSS in MiB, after one run to warm the caches."""
        self._check_exit(self.start_command(command, project))
        process, peak = self.start_command(command, project), 0
        while process.poll() is None:
            status = Path(f"/proc/{process.pid}/status").read_text()
            peak = max(peak, int((status.partition("VmHWM:")[2] or "0").split()[0]))
            time.sleep(0.002)
        return peak / 1024


def _read_cpu_seconds():
    """Return machine-wide CPU time, since not all sandbox processes are children of the run."""
    user, nice, system = map(int, Path("/proc/stat").read_text().split()[1:4])
    return (user + nice + system) / os.sysconf("SC_CLK_TCK")


@contextlib.contextmanager
def create_bench(description, scenarios=()):
    """Parse the command line, and yield a `Bench` and the requested scenarios."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("scenarios", nargs="*", help=", ".join(scenarios) or argparse.SUPPRESS)
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--directory", type=Path, help="keep the environments here")
    options = parser.parse_args()
    if unknown := set(options.scenarios) - set(scenarios):
        parser.error(f"unknown scenario: {', '.join(unknown)}")
    with tempfile.TemporaryDirectory() as temporary:
        directory = (options.directory or Path(temporary)).resolve()
        directory.mkdir(parents=True, exist_ok=True)
        yield Bench(directory, options.rounds), options.scenarios or list(scenarios)
