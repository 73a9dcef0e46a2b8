"""Fetches a sandbox's wheels with the host's pip, so index credentials stay on the host."""

import importlib.util
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence

from pytest_sandbox.errors import Unavailable
from pytest_sandbox.workspace.dependencies.target import TargetPython

_NOT_FOUND = "No matching distribution found for "
_WOULD_BUILD = "would have to be built on the host"
# pip evaluates markers for the interpreter that runs it, and builds local directories and URLs even
# with --only-binary. A build runs project code, which must not run on the host.
_PIP = f"""
import json, os, runpy, sys

def refuse_programs(event, arguments):
    if event == "subprocess.Popen" and "keyring" not in os.path.basename(arguments[0] or ""):
        raise PermissionError("a requirement {_WOULD_BUILD}")

from pip._vendor.packaging import markers
target = json.loads(sys.argv.pop(1))
markers.default_environment = target.copy
sys.addaudithook(refuse_programs)
runpy.run_module("pip", run_name="__main__", alter_sys=True)
"""
# Fetch errors appear only in pip's log. On stderr, pip reports no matching version.
_FETCH_ERROR = re.compile(
    r"Could not fetch URL (\S+): (?!404 )(.*?)(?: - skipping)?$", re.MULTILINE
)
_ALTERNATIVES = (
    "list what the tests need in sandbox_requirements, install it with sandbox_setup, or "
    "choose an image that has it and set sandbox_install = none"
)


def fetch_wheels(
    arguments: Sequence[str], target: TargetPython, directory: str, description: str
) -> None:
    """Unpack into `directory` what `pip install *arguments` would install in the sandbox."""
    if importlib.util.find_spec("pip") is None:
        raise Unavailable(
            f"{description} must be fetched for the sandbox's {target}, "
            "and this environment has no pip",
            "python -m ensurepip, or uv pip install pip",
        )
    options = [
        "install",
        *("--quiet", "--no-input", "--disable-pip-version-check", "--no-compile", "--no-user"),
        *("--only-binary=:all:", f"--target={directory}", f"--python-version={target.version}"),
        *(f"--implementation={target.implementation}", f"--abi={target.abi}"),
        *(f"--platform={platform}" for platform in target.platforms),
    ]
    with tempfile.NamedTemporaryFile("r", errors="replace", dir=os.path.dirname(directory)) as log:
        options += [f"--log={log.name}", *arguments]
        result = subprocess.run(
            [sys.executable, "-P", "-c", _PIP, json.dumps(target.markers), *options],
            env={name: value for name, value in os.environ.items() if name != "PYTHONPATH"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
        )
        if not result.returncode:
            return
        fetch_error = _FETCH_ERROR.search(log.read())
    if fetch_error and _NOT_FOUND in result.stderr:
        url, reason = fetch_error.groups()
        raise Unavailable(
            f"{description} must be fetched for the sandbox's {target}, and the package index at "
            f"{url} cannot be reached ({reason.rpartition('Caused by ')[2][:300]})",
            "check the network, and pip's index and credentials (`pip config list`)",
        )
    raise make_install_error(description, target, _explain_pip_error(result.stderr))


def make_install_error(description: str, target: TargetPython, reason: str) -> Unavailable:
    return Unavailable(
        f"{description} cannot be installed for the sandbox's {target}: {reason}", _ALTERNATIVES
    )


def _explain_pip_error(output: str) -> str:
    if _WOULD_BUILD in output:
        return (
            f"a directory, repository or source archive there {_WOULD_BUILD}. The host's editable "
            "packages are installed anyway, so a line such as `-e .` can go"
        )
    lines = output.strip().splitlines()
    errors = [line.removeprefix("ERROR: ") for line in lines if line.startswith("ERROR: ")]
    if errors and errors[-1].startswith(_NOT_FOUND):
        return f"the package index has no wheel of {errors[-1].rpartition(' for ')[2]} for it"
    return " ".join(errors or lines[-3:])[-1000:]
