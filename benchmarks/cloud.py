"""What a distant service costs, measured on the mock servers.

python -m benchmarks.cloud latency|workers [--latency 0.1] [--repeat 3] [--cloud NAME]...
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.standins import NAMES, run_server

TESTS = "import pytest, time\n@pytest.mark.parametrize('n', range({}))\ndef test_it(n): {}\n"


class Suite:
    def __init__(self, name, standin, directory):
        self.standin, self.project = standin, Path(directory, "project")
        self.project.mkdir()
        (self.project / "pytest.ini").write_text("[pytest]\nsandbox_install = none\n")
        inherited = {key: os.environ[key] for key in ("PATH", "HOME") if key in os.environ}
        self.env = inherited | standin.env | {"XDG_CACHE_HOME": f"{directory}/cache"}
        # The mock server's image is the host's Python, including its plugins.
        self.env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
        self.command = [sys.executable, "-m", "pytest", "-q", "-p", "sandbox"]
        self.command.append(f"--sandbox-provider={name}")

    def time_run(self, latency, tests, body="pass", workers=1):
        (self.project / "test_it.py").write_text(TESTS.format(tests, body))
        self.standin.latency = latency
        self.standin.log.clear()
        command = [*self.command, f"--sandbox-workers={workers}"]
        started = time.perf_counter()
        result = subprocess.run(
            command, cwd=self.project, env=self.env, capture_output=True, text=True
        )
        if f"{tests} passed" not in result.stdout:
            sys.exit(result.stdout + result.stderr)
        return time.perf_counter() - started


def measure_latency(suite, options):
    cold = suite.time_run(0, 1000)
    pairs = [
        (suite.time_run(0, 1000), suite.time_run(options.latency, 1000))
        for _ in range(options.repeat)
    ]
    warm, delayed = map(statistics.median, zip(*pairs, strict=True))
    return (
        f"1000 tests: cold {cold:.2f} s, warm {warm:.2f} s, with latency {delayed:.2f} s "
        f"({delayed - warm:+.2f} s) in {len(suite.standin.log)} requests"
    )


def measure_workers(suite, options):
    """Time sleeping tests, because the mock machines share the host's cores."""
    count, per_worker, sleep = options.workers, 10, options.nap
    sleeping = (options.latency, count * per_worker, f"time.sleep({sleep})", count)
    suite.time_run(0, 1)
    start_up = suite.time_run(options.latency, 1)
    cold = suite.time_run(*sleeping)
    warm = statistics.median(suite.time_run(*sleeping) for _ in range(options.repeat))
    machines = len(suite.standin.machines)
    return (
        f"{count * per_worker} tests of {sleep:g} s on {machines} machines: "
        f"ideal {per_worker * sleep:g} s, "
        f"one start-up {start_up:.1f} s, cold {cold:.1f} s, warm {warm:.1f} s "
        f"({warm / (per_worker * sleep + start_up):.2f}x)"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenario", choices=("latency", "workers"))
    parser.add_argument("--cloud", action="append", choices=NAMES)
    parser.add_argument("--latency", type=float, default=0.1, help="seconds added to each request")
    parser.add_argument("--repeat", type=int, default=3)
    parser.add_argument("--workers", type=int, default=50)
    parser.add_argument("--nap", type=float, default=3, help="seconds that each test sleeps")
    options = parser.parse_args()
    measure = measure_latency if options.scenario == "latency" else measure_workers
    for name in options.cloud or NAMES:
        with run_server(name) as standin, tempfile.TemporaryDirectory() as directory:
            print(f"{name}: {measure(Suite(name, standin, directory), options)}", flush=True)


if __name__ == "__main__":
    main()
