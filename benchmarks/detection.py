"""Measures detection and simulation overhead against comparable libraries.

Requires Linux, `unshare`, the `simulate` extra and cloud-detect. cloud-detect sends requests to
metadata addresses, so every process starts in a network namespace with no route out.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

OFFLINE = ["unshare", "--map-root-user", "--net", sys.executable]
PROGRAMS = {
    "python alone": "pass",
    "detect()": "from pytest_sandbox import detect; detect()",
    "cloud-detect": "import cloud_detect; cloud_detect.provider()",
}
FILE = repr("/sys/class/dmi/id/sys_vendor")
TESTS = {
    "no fixture": "(n): pass",
    "fake_provider": "(n, fake_provider): fake_provider('aws')",
    "  reading a file": f"(n, fake_provider): fake_provider('aws'); open({FILE}).close()",
    "fs and respx_mock": "(n, fs, respx_mock): pass",
    "  with that file": f"(n, fs, respx_mock): fs.create_file({FILE}); open({FILE}).close()",
}


def measure_medians(
    commands: dict[str, list[str]], rounds: int, directory: str
) -> dict[str, float]:
    """Return the median seconds per command. Runs are interleaved to spread background load."""
    env = {**os.environ, "PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": directory}
    seconds: dict[str, list[float]] = {name: [] for name in commands}
    for _ in range(rounds + 1):
        for name, arguments in commands.items():
            start = time.perf_counter()
            subprocess.run(
                [*OFFLINE, *arguments], cwd=directory, env=env, check=True, capture_output=True
            )
            seconds[name].append(time.perf_counter() - start)
    # The first round only writes bytecode.
    return {name: statistics.median(times[1:]) for name, times in seconds.items()}


def print_comparison(
    title: str, seconds: dict[str, float], subject: str, peer: str, target: float
) -> bool:
    print(title)
    for name, value in seconds.items():
        print(f"  {name:20}{value * 1000:8.2f} ms")
    ratio = seconds[subject] / seconds[peer]
    print(f"  {subject} takes {ratio:.2f} of the time of {peer}; the target is {target} or less")
    return ratio <= target


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tests", type=int, default=500)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        programs = {name: ["-c", code] for name, code in PROGRAMS.items()}
        started = measure_medians(programs, options.rounds, directory)
        suites = {}
        for number, (name, test) in enumerate(TESTS.items()):
            path = Path(directory, f"test_{number}.py")
            path.write_text(
                f"import pytest\n@pytest.mark.parametrize('n', range({options.tests}))\n"
                f"def test{test}\n"
            )
            suites[name] = ["-m", "pytest", "-q", "-p", "no:randomly", str(path)]
        ran = measure_medians(suites, options.rounds, directory)
    empty = ran.pop("no fixture")
    added = {name: (seconds - empty) / options.tests for name, seconds in ran.items()}
    met = [
        print_comparison("A new process", started, "detect()", "cloud-detect", 0.2),
        print_comparison("Added to each test", added, "fake_provider", "fs and respx_mock", 1),
    ]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
