"""python -m tests.standins NAME [--latency SECONDS] -- COMMAND..."""

import argparse
import os
import subprocess
import sys
import tempfile

from tests.standins import NAMES, get_unavailable_reason, run_server

parser = argparse.ArgumentParser(usage=__doc__, description="Run a command against a mock server.")
parser.add_argument("name", choices=NAMES)
parser.add_argument("--latency", type=float, default=0, help="seconds to add to each request")
# Split manually, because argparse would also remove a `--` from the command.
end = [*sys.argv, "--"].index("--")
options, command = parser.parse_args(sys.argv[1:end]), sys.argv[end + 1 :]
if not command:
    parser.error("give a command after --")
if reason := get_unavailable_reason(options.name):
    sys.exit(f"the {options.name} mock server cannot run: {reason}")

# Exclude real accounts and the user's bindings.
prefixes = ("E2B_", "DAYTONA_", "CUBE_")
inherited = {name: value for name, value in os.environ.items() if not name.startswith(prefixes)}
with run_server(options.name) as standin, tempfile.TemporaryDirectory() as cache:
    standin.latency = options.latency
    env = inherited | standin.env | {"XDG_CACHE_HOME": cache}
    sys.exit(subprocess.call(command, env=env))
