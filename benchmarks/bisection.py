"""The time to name a polluter among 2,000 tests with 2 s of imports, beside detect-test-pollution.

python benchmarks/bisection.py [--rounds N] [--directory DIR]

Our time includes the run that finds the failure. detect-test-pollution is told which test fails.
"""

import statistics
import subprocess
import sys
import time

from bench import NATIVE, TRIVIAL, create_bench

TEST_COUNT = 2000
POLLUTER, VICTIM = "test_600_polluter.py::test_polluter", "test_victim.py::test_victim"
FILES = {
    "conftest.py": "import application\n",
    # A fixed amount of processor time, so that a machine's drift stays out of it.
    "application.py": """
from time import process_time
end = process_time() + 2
while process_time() < end:
    sum(range(1000))
REGISTRY = []
""",
    "test_600_polluter.py": "import application\n"
    "def test_polluter(): application.REGISTRY.append(1)\n",
    "test_victim.py": "import application\ndef test_victim(): assert not application.REGISTRY\n",
}


def time_command(command, project, env, expected_line):
    """Return the seconds that `command` takes. It must print `expected_line`."""
    start_time = time.perf_counter()
    process = subprocess.run(command, cwd=project, env=env, capture_output=True, text=True)
    seconds = time.perf_counter() - start_time
    if expected_line not in process.stdout:
        sys.exit(f"{command} did not print {expected_line!r}:\n{process.stdout}{process.stderr}")
    return seconds


def main():
    with create_bench(__doc__) as (bench, _):
        peer_python = bench.python("pollution", "detect-test-pollution==1.2.0", "pytest")
        peer_program = peer_python.with_name("detect-test-pollution")
        peer = [peer_program, "--failing-test", VICTIM, "--tests", "."]
        sandboxed = [*bench.with_plugin, NATIVE, "--sandbox-bisect"]
        commands = {
            "detect-test-pollution": (peer, f"the polluting test is: {POLLUTER}"),
            "--sandbox-bisect": (sandboxed, f"polluter: {POLLUTER}"),
        }
        projects = {
            name: bench.create_project(TEST_COUNT - 2, TRIVIAL, files=FILES) for name in commands
        }
        samples = {name: [] for name in commands}
        for _ in range(bench.rounds):
            for name, (command, expected_line) in commands.items():
                samples[name].append(
                    time_command(command, projects[name], bench.env, expected_line)
                )
        medians = {name: statistics.median(seconds) for name, seconds in samples.items()}
        print(f"Both name {POLLUTER}")
        for name, seconds in medians.items():
            print(
                f"  {name:24} {seconds:7.2f} s {seconds / medians['detect-test-pollution']:5.2f}x"
            )


if __name__ == "__main__":
    main()
