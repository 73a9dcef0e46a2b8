"""Starts native sandboxes for tests, also from a second host process on a restricted machine."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest_sandbox
from pytest_sandbox.conformance import Guest
from pytest_sandbox.errors import Unavailable
from pytest_sandbox.providers.native import PROVIDER
from pytest_sandbox.providers.protocol import Request
from pytest_sandbox.routing.policy import Policy
from pytest_sandbox.workspace.project import find_project
from tests.prerequisites import require_condition

PACKAGE = Path(pytest_sandbox.__file__).parent
WITH_OWN_ROOT = ["namespaces", "bubblewrap"]
MECHANISMS = [*WITH_OWN_ROOT, "landlock"]

_REFUSE = """
import os
from pytest_sandbox.kernel import linux, seccomp
seccomp.NUMBERS.update(clone3=435, landlock=444)
older = (56, 272) if linux.MACHINE == "x86_64" else (220, 97)
seccomp.NUMBERS.update(zip(("clone", "unshare"), older))
DENIED, ABSENT, NEW = seccomp.FAIL | 1, seccomp.FAIL | 38, linux.NEW_USER
os.close(seccomp.install_filter([{}]))
"""
_DOCKERS_RULES = '("clone unshare", [(0, NEW, NEW)], DENIED), ("clone3", [], ABSENT)'
#: Code that makes the host process's machine simulate each restriction.
NO_NAMESPACES = _REFUSE.format(_DOCKERS_RULES)
ONLY_BUBBLEWRAP = _REFUSE.format('("unshare", [(0, linux.NEW_PID, linux.NEW_PID)], DENIED)')
NO_XATTRS = _REFUSE.format('("setxattr", [], seccomp.FAIL | 95)')
NO_PIDFD_GETFD = _REFUSE.format('("pidfd_getfd", [], DENIED)')
NOTHING_WORKS = _REFUSE.format(f'{_DOCKERS_RULES}, ("landlock", [], ABSENT)')

_HOST = """
import json, sys
from pytest_sandbox.errors import Unavailable
from pytest_sandbox.providers.native import PROVIDER
from pytest_sandbox.providers.protocol import Request
from pytest_sandbox.routing.policy import Policy
from pytest_sandbox.workspace.project import find_project
project, code, policy = json.loads(sys.argv[1])
try:
    sandbox = PROVIDER.start(Request(find_project(project), Policy(**policy), {}))
except Unavailable as refusal:
    sys.exit(print(refusal))
print(sandbox.mechanism, flush=True)
process = sandbox.spawn([sandbox.python, "-uc", code], env={}, cwd=sandbox.root)
while data := process.stdout.read(4096) or process.stderr.read(4096):
    print(data.decode(), end="", flush=True)
sandbox.stop()
"""


def use_mechanism(mechanism, patch, directory):
    require_condition(sys.platform == "linux", "Linux")
    require_condition(mechanism != "bubblewrap" or shutil.which("bwrap"), "bubblewrap")
    patch.setenv("PYTEST_SANDBOX_NATIVE", mechanism)
    if mechanism not in _working:
        try:
            PROVIDER.check(make_request(directory))
        except Unavailable as refusal:
            require_condition(False, f"{mechanism}: {refusal.reason}")
        _working.add(mechanism)


_working = set()


def make_request(project, named=(), **policy):
    return Request(find_project(str(project), named), Policy(**policy), {})


@contextmanager
def start_guest(project, **policy):
    sandbox = PROVIDER.start(make_request(project, **policy))
    try:
        yield Guest(sandbox)
    finally:
        sandbox.stop()


def start_host(project, code, *, machine="", python=sys.executable, policy=None, env=(), **options):
    """Start a host process that prints its sandbox's mechanism, then the output of `code`."""
    return subprocess.Popen(
        [python, "-Pc", machine + _HOST, json.dumps([str(project), code, policy or {}])],
        env={**os.environ, "PYTHONPATH": str(PACKAGE.parent), **dict(env)},
        stdout=subprocess.PIPE,
        text=True,
        **options,
    )


def run_host(project, code, **options):
    return start_host(project, code, **options).communicate(timeout=120)[0].splitlines()


def write_files(directory, files):
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)
    return directory


def run_git(directory, *arguments):
    require_condition(shutil.which("git"), "git")
    settings = ["user.name=t", "user.email=t@example.invalid", "protocol.file.allow=always"]
    options = [word for setting in settings for word in ("-c", setting)]
    subprocess.run(["git", *options, *arguments], cwd=directory, check=True, capture_output=True)


def commit_all(directory):
    for command in (["init"], ["add", "-f", "."], ["commit", "-m", "first"]):
        run_git(directory, *command)
    return directory
