"""A temporary project, with helpers that run pytest on it in a subprocess."""

import contextlib
import difflib
import os
import re
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
import uuid
from pathlib import Path
from xml.etree import ElementTree

RUN_TIMEOUT_SECONDS = 540
MARK_EVERYTHING = """
import pytest

@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if not item.get_closest_marker("sandbox"):
            item.add_marker("sandbox")
"""
XDIST_ON_THE_HOST = """
import os

pytest_plugins = [] if "PYTEST_SANDBOX" in os.environ else ["xdist.plugin"]
"""
SECTIONS = "(?:summary|side effects)"
# Patterns for output that varies between runs, or that the plugin adds.
NOISE = [
    (rf"(?m)^=+ sandbox {SECTIONS} =+\n(?:[^=!\n].*\n)*?(?=[=!]|.* in \d+\.\d+s|\Z)", ""),
    (r"(?m)^sandbox: .*\n", ""),
    (r"(?m)^=* ?(.*) in \d+\.\d+s ?=*$", r"\1"),
    (r"(?m)^platform .*\n", ""),  # an image has a Python of its own
    (r"0x[0-9a-f]+", "0x"),
    (r"(?m)^\d+\.\d+s ", "0s "),
]


class Result:
    def __init__(self, process):
        self.code, self.out, self.err = process.returncode, process.stdout, process.stderr
        self.text = self.out + self.err

    @property
    def counts(self):
        last = re.findall(r"(?m)^.* in \d+\.\d+s.*$", self.out)
        assert last, self.text
        matches = re.findall(r"(\d+) ([a-z ]+?)s?(?:,| in)", last[-1])
        return {outcome: int(count) for count, outcome in matches}

    @property
    def comparable(self):
        text = self.out
        for pattern, replacement in NOISE:
            text = re.sub(pattern, replacement, text)
        return text

    def expect_exit(self, code, *phrases, **counts):
        __tracebackhide__ = True
        assert self.code == code, self.text
        for phrase in phrases:
            assert phrase in self.text, f"{phrase!r} is not in:\n{self.text}"
        if counts:
            assert self.counts == counts, self.text
        return self


def create_project_env():
    """Return the environment in which a project's commands run, unless its test changes it."""
    excluded_prefixes = ("PYTEST_XDIST", "PYTEST_CURRENT", "COV_", "PYTEST_ADDOPTS")
    env = {
        name: value for name, value in os.environ.items() if not name.startswith(excluded_prefixes)
    }
    return env | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "COLUMNS": "120"}


class Project:
    """`mode` is "whole", "marked" (every test gets the marker) or "mixed" (no test does).

    `preloaded_pytest` runs the commands that it can. The others start a new interpreter.
    """

    def __init__(self, path, provider, mode, preloaded_pytest=None):
        self.path = Path(path)
        self.provider = provider
        self.mode = mode
        self.plugins = []
        self.env = create_project_env()
        self._preloaded_pytest = preloaded_pytest
        self.write({"pytest.ini": "[pytest]\n", "mark_everything.py": MARK_EVERYTHING})

    def write(self, files=(), **modules):
        for name, text in (
            dict(files) | {f"{name}.py": source for name, source in modules.items()}
        ).items():
            path = self.path / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(textwrap.dedent(text).lstrip("\n"), encoding="utf-8")

    def commit_files(self):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for command in (["init", "-q"], ["add", "-A"], [*identity, "commit", "-qm", "start"]):
            self.run_git(*command)

    def run_git(self, *arguments):
        return subprocess.check_output(["git", *arguments], cwd=self.path, text=True)

    def mark_processes(self):
        """Return a token for `find_processes`. It is set in TZ, which even the fork server gets."""
        self.env["TZ"] = f"<{uuid.uuid4().hex}>0"
        return self.env["TZ"]

    def build_command(self, *arguments, plain=False):
        plugins = ["sandbox", *self.plugins, *(["mark_everything"] * (self.mode == "marked"))]
        flags = [f"--sandbox-provider={self.provider}"]
        if self.mode != "whole":
            flags.append("--sandbox-marked-only")
        if self.provider == "docker":
            flags.append(f"--sandbox-image={os.environ['PYTEST_SANDBOX_TEST_IMAGE']}")
        loading = [token for name in plugins for token in ("-p", name)]
        return [
            sys.executable,
            "-m",
            "pytest",
            *loading,
            *(["--no-sandbox"] if plain else flags),
            *arguments,
        ]

    def run_command(self, command, input="", cwd=".", env=()):
        cwd, env = self.path / cwd, self.env | dict(env)
        if self._preloaded_pytest and self._preloaded_pytest.can_run(command, env):
            return Result(self._preloaded_pytest.run(command, cwd, env, input, RUN_TIMEOUT_SECONDS))
        process = subprocess.run(
            command,
            cwd=cwd,
            env=env,
            input=input,
            capture_output=True,
            errors="backslashreplace",
            timeout=RUN_TIMEOUT_SECONDS,
        )
        return Result(process)

    def run(self, *arguments, **options):
        return self.run_command(self.build_command(*arguments), **options)

    def run_plain(self, *arguments, **options):
        # Two runs that clear out one temp directory at once can each print a warning.
        with tempfile.TemporaryDirectory() as temp:
            command = self.build_command(*arguments, plain=True)
            return self.run_command(command, env={"PYTEST_DEBUG_TEMPROOT": temp}, **options)

    def run_bare(self, *arguments):
        """Run pytest with the plugin loaded and no flags except `arguments`."""
        return self.run_command([sys.executable, "-m", "pytest", "-p", "sandbox", *arguments])

    @contextlib.contextmanager
    def start(self, *arguments, **options):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True} | options
        options["preexec_fn"] = restore_sigint
        command = self.build_command(*arguments)
        with subprocess.Popen(
            command, cwd=self.path, env=self.env, start_new_session=True, **options
        ) as process:
            try:
                yield process
            except BaseException:
                process.kill()  # or a failed test would wait for it
                raise

    def assert_same_as_plain(self, *arguments, ran=True, **options):
        """Run with and without a sandbox, and assert the same output and exit status."""
        __tracebackhide__ = True
        sandboxed, plain = self.run(*arguments, **options), self.run_plain(*arguments, **options)
        difference = difflib.unified_diff(
            *(result.comparable.split("\n") for result in (plain, sandboxed))
        )
        assert sandboxed.comparable == plain.comparable, "\n".join(difference) + sandboxed.err
        assert sandboxed.code == plain.code, sandboxed.text
        if ran:
            assert re.search(rf"\d+ tests? ran on {self.provider} ", sandboxed.out), sandboxed.text
        return sandboxed

    def read_junit_cases(self, name):
        return list(ElementTree.parse(self.path / name).iter("testcase"))


def get_suggestion(result, heading):
    """Return the settings that the denial summary suggests under `heading`."""
    (block,) = re.findall(
        rf"(?m)^{heading}.*:\n((?:    .*\n)+)", result.out.split("sandbox denials")[1]
    )
    return textwrap.dedent(block)


def restore_sigint():
    """Reset SIGINT to its default, because a shell ignores it in background jobs."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def find_processes(token):
    """Return the pids of processes whose command line or environment contains `token`."""
    pids = []
    for directory in Path("/proc").glob("[0-9]*"):
        try:
            if any(
                token.encode() in (directory / name).read_bytes() for name in ("cmdline", "environ")
            ):
                pids.append(int(directory.name))
        except OSError:
            continue
    return pids


def wait_until_gone(token):
    deadline = time.monotonic() + 15
    while find_processes(token) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert find_processes(token) == []
