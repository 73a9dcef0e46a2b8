"""Scenarios for the cost of the seccomp supervisor: observed calls, and Landlock's file calls."""

from bench import NATIVE
from overhead import LANDLOCK

UNOBSERVED = ["env", "PYTEST_SANDBOX_OBSERVE=0"]
STARTS_PYTHON = """
def test_{n}():
    import subprocess, sys
    subprocess.run([sys.executable, "-c", "import argparse, json"], check=True)
"""
RUNS_GIT = """
def test_{n}(tmp_path):
    import subprocess
    for command in ("init", "add -A", "status"):
        subprocess.run(["git", *command.split()], cwd=tmp_path, check=True)
"""
TEMP_DIRECTORY = """
def test_{n}(tmp_path):
    (tmp_path / "file").write_text("x")
"""
NESTED_DIRECTORIES = """
def test_{n}(tmp_path, monkeypatch):
    import os
    monkeypatch.chdir(tmp_path)
    for _ in range(1500):
        os.mkdir("directory")
        os.chdir("directory")
    for _ in range(1500):
        os.chdir("..")
        os.rmdir("directory")
"""


def measure_observation(bench):
    """What observation adds to a suite that starts no process."""
    _compare_observation(bench, "500 trivial tests", bench.create_project(500), bench.rounds)


def measure_observed_python(bench):
    project = bench.create_project(30, STARTS_PYTHON)
    _compare_observation(bench, "30 tests that each start Python", project, min(3, bench.rounds))


def measure_observed_git(bench):
    """Short git commands are the worst case."""
    project = bench.create_project(100, RUNS_GIT)
    title = "100 tests that each run git three times"
    _compare_observation(bench, title, project, min(3, bench.rounds))


def _compare_observation(bench, title, project, rounds):
    for mechanism, prefix in (("namespaces", []), ("Landlock", LANDLOCK)):
        native = [*prefix, *bench.with_plugin, NATIVE]
        commands = {"not observed": [*UNOBSERVED, *native], "observed": native}
        bench.compare_commands(f"{title}, with {mechanism}", project, commands, rounds)


def measure_temp_directories(bench):
    commands = {"plain": bench.plain, "landlock": [*LANDLOCK, *bench.with_plugin, NATIVE]}
    project = bench.create_project(1000, TEMP_DIRECTORY)
    title = "1000 tests that each make a temp directory"
    bench.compare_commands(title, project, commands, min(5, bench.rounds))


def measure_nested_directories(bench):
    native = [*bench.with_plugin, NATIVE]
    commands = {"plain": bench.plain, "namespaces": native, "landlock": [*LANDLOCK, *native]}
    project = bench.create_project(1, NESTED_DIRECTORIES)
    title = "A test that creates 1,500 nested directories"
    bench.compare_commands(title, project, commands, min(5, bench.rounds))
