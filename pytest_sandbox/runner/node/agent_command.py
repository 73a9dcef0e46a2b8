"""Builds the command line of a sandbox's agent, and preloads its interpreter.

`early_start` imports this module before pytest, so keep its imports minimal.
"""

import os
import sys

# -c puts the working directory first in sys.path, where a project's json.py would shadow the
# stdlib's.
_AGENT = (
    "import sys; sys.path[:] = filter(None, sys.path); "
    "from pytest_sandbox.guest.agent.main import main; main()"
)
_PRELOADED = ("pytest_sandbox.guest.agent.main", "pytest_sandbox.guest.worker.preload")
#: A shared seed gives every worker the same iteration order for sets of strings.
_HASH_SEED = str(int.from_bytes(os.urandom(4)) or 1)


def build_agent_arguments() -> list[str]:
    """Return the arguments for `python`: this interpreter's observable flags, and the code."""
    repeated = {"O": sys.flags.optimize, "b": sys.flags.bytes_warning}
    repeated["B"] = sys.flags.dont_write_bytecode
    flags = [f"-{letter * count}" for letter, count in repeated.items() if count]
    flags += (f"-W{option}" for option in sys.warnoptions)
    for name, value in sys._xoptions.items():
        if name not in ("pycache_prefix", "importtime"):
            flags.append(f"-X{name}" if value is True else f"-X{name}={value}")
    return [*flags, "-c", _AGENT]


def get_worker_variables() -> dict[str, str]:
    """Return the variables used only to start a worker's interpreter, hidden from tests."""
    is_random = os.environ.get("PYTHONHASHSEED", "random") == "random"
    return {"PYTHONHASHSEED": _HASH_SEED} if is_random else {}


def preload_worker(cwd: str) -> None:
    """Start a fork server that imports pytest, from which `native` sandboxes fork agents."""
    from pytest_sandbox.providers.native import forkserver

    forkserver.start(build_agent_arguments(), get_worker_variables(), cwd, _PRELOADED)
