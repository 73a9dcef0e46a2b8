"""Kills runs with SIGKILL at random moments, and looks for anything that they left.

python benchmarks/soak.py [--runs N] [-- PYTEST FLAGS]
"""

import argparse
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

TESTS = """
import os, subprocess, sys, time, pytest

@pytest.mark.parametrize("n", range(4))
def test_it(n, tmp_path):
    subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"], start_new_session=True)
    open(f"stray{n}", "w").close()
    time.sleep(0.02)
    if n == 2:
        os.abort()
"""


def find_leftovers(token, project, temp):
    leftovers = [f"file {path}" for path in temp.iterdir()]
    leftovers += (f"file {path}" for path in project.glob("stray*"))
    for process in Path("/proc").glob("[0-9]*"):
        try:
            text = (process / "environ").read_bytes() + (process / "cmdline").read_bytes()
            if token.encode() in text or token in (process / "mountinfo").read_text():
                leftovers.append(f"process or mount of {process.name}")
        except OSError:
            continue
    return leftovers


def list_containers(project):
    listing = [sys.executable, "-m", "pytest_sandbox", "ls", "--provider=docker", "--json"]
    items = json.loads(subprocess.check_output(listing, cwd=project))["items"]
    matching = (item for item in items if item["project"] == str(project.resolve()))
    return [
        f"container {item['id']}" for item in matching if not item["state"].startswith("cached")
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("flags", nargs="*", default=["--sandbox-provider=native"])
    options = parser.parse_args()
    token, rng = uuid.uuid4().hex, random.Random(0)
    with tempfile.TemporaryDirectory() as directory:
        project, temp = Path(directory, token), Path(directory, "temp")
        project.mkdir()
        temp.mkdir()
        (project / "test_it.py").write_text(TESTS)
        command = [sys.executable, "-m", "pytest", f"--sandbox-env=SOAK={token}", *options.flags]
        settings = {"cwd": project, "env": os.environ | {"TMPDIR": str(temp)}}
        for _ in range(2):  # the first fills the caches
            started = time.monotonic()
            whole = subprocess.run(command, capture_output=True, text=True, **settings)
            length = time.monotonic() - started
        if "1 failed, 3 passed" not in whole.stdout:
            sys.exit(whole.stdout + whole.stderr)
        quiet = dict.fromkeys(("stdout", "stderr"), subprocess.DEVNULL)
        for _ in range(options.runs):
            with subprocess.Popen(command, start_new_session=True, **quiet, **settings) as run:
                time.sleep(rng.uniform(0, length))
                rng.choice((os.kill, os.killpg))(run.pid, signal.SIGKILL)
        time.sleep(10)
        leftovers = find_leftovers(token, project, temp)
        if "docker (" in whole.stdout:
            leftovers += list_containers(project)
    print(
        f"{options.runs} runs killed within {length:.2f} s; {len(leftovers)} leftovers",
        *leftovers,
        sep="\n",
    )
    return int(bool(leftovers))


if __name__ == "__main__":
    sys.exit(main())
