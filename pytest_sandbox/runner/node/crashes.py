"""Formats the error message for a crashed worker."""

import re

from pytest_sandbox.protocol.to_host import Exited
from pytest_sandbox.routing.values import format_size
from pytest_sandbox.runner.results.events import Crash

_ACTIVITY_LABELS = {
    "collect": "while it was collected",
    "setup": "during setup",
    "call": "during the call",
    "teardown": "during teardown",
    "idle": "between tests",
    "exit": "during interpreter shutdown",
}
# Matches stack frames of pytest, pluggy and pytest-sandbox.
_FRAMEWORK = re.compile(
    r'  File ".*[/\\](_pytest|pluggy|pytest_sandbox[/\\](guest|providers))[/\\].*\n?'
)
_BOOT = re.compile(r'(\n  File "<string>", line 1 in <module>)+$')
_MODULE_LIST = re.compile(r"\nExtension modules: .*")


def describe_crash(exited: Exited, *, timeout: float | None, memory: int | None) -> Crash:
    """Build a Crash from `exited`. `timeout` is set only if a timeout killed the process."""
    if timeout:
        cause = f"Timeout: the test ran past its timeout of {timeout:g} s and was killed"
    elif exited.signal == "SIGKILL" and memory:
        cause = f"out of memory: SIGKILL ended the test's process at memory={format_size(memory)}"
    elif exited.signal:
        cause = f"the test's process crashed with {exited.signal}"
    else:
        cause = f"the test's process ended with exit status {exited.status}"
    message = f"{cause} {_ACTIVITY_LABELS[exited.activity]}"
    if exited.subject and exited.activity not in ("collect", "call"):
        message += f" of fixture {exited.subject!r}"
    if exited.signal == "SIGKILL" and not (timeout or memory):
        message += "\nThe kernel sends that when a machine, container or pod is out of memory."
    stack = _BOOT.sub("", _MODULE_LIST.sub("", _FRAMEWORK.sub("", exited.stack)).strip())
    return Crash(exited.activity, f"{message}\n\n{stack}".strip(), exited.stdout, exited.stderr)


def format_with_output(crash: Crash) -> str:
    streams = {"stdout": crash.stdout, "stderr": crash.stderr}
    captured = (f"\n\nCaptured {name}:\n{text}" for name, text in streams.items() if text)
    return crash.message + "".join(captured)
