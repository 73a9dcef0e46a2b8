"""A fake host with packages and an index, and a directory that acts as a sandbox's disk."""

import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

from pytest_sandbox.providers.protocol import Request
from pytest_sandbox.routing.policy import Policy
from pytest_sandbox.workspace import editables
from pytest_sandbox.workspace.project import find_project
from pytest_sandbox.workspace.provision import provision

FOREIGN = "cp39-cp39-win_amd64"


def write_files(directory, files):
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)


def create_nested_directories(root, depth):
    """Create `depth` levels below `root`; the path may exceed PATH_MAX."""
    descriptor = os.open(root, os.O_RDONLY)
    for _ in range(depth):
        os.mkdir("level", dir_fd=descriptor)
        parent, descriptor = descriptor, os.open("level", os.O_RDONLY, dir_fd=descriptor)
        os.close(parent)
    os.close(descriptor)


def read_example(page, name):
    """The code block of a page under docs/ that starts with the comment `# name`."""
    text = (Path(__file__).parents[2] / "docs" / page).read_text()
    return text.partition(f"```python\n# {name}\n")[2].partition("```")[0]


def run_git(directory, *arguments):
    identity = ["-c", "user.name=a", "-c", "user.email=a@example.invalid"]
    subprocess.run(["git", *identity, *arguments], cwd=directory, check=True, capture_output=True)


def build_distribution(
    name, files, *, version="1.0", tag="py3-none-any", headers=(), extra_files=()
):
    info = f"{name}-{version}.dist-info"
    metadata = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}", *headers]
    files = files | {
        f"{info}/METADATA": "\n".join(metadata) + "\n",
        f"{info}/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n",
        **{f"{info}/{file}": text for file, text in dict(extra_files).items()},
    }
    return files | {f"{info}/RECORD": "".join(f"{path},,\n" for path in [*files, f"{info}/RECORD"])}


class CountingInput:
    def __init__(self, stream, sent):
        self._stream, self._sent = stream, sent
        self.close = stream.close

    def write(self, data):
        count = self._stream.write(data)
        self._sent.append(bytes(data[:count]))
        return count


class Machine:
    def __init__(self, directory, monkeypatch):
        self.directory = directory
        self.project, self.index = directory / "project", directory / "index"
        self.site = directory / "venv/lib/python3/site-packages"
        self.store, self.root = directory / "inside/the store", directory / "inside/project"
        for path in (self.project, self.index, self.site):
            path.mkdir(parents=True)
        # The image's Python must have no packages, whatever this one has.
        subprocess.run(
            [sys.executable, "-m", "venv", "--without-pip", directory / "image"], check=True
        )
        monkeypatch.setattr(editables, "get_site_directories", lambda: [str(self.site)])
        monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
        monkeypatch.setenv("PIP_NO_INDEX", "1")
        monkeypatch.setenv("PIP_FIND_LINKS", str(self.index))

    def install_package(self, name, files, *, origin=None, extra_files=(), **options):
        extra_files = {"INSTALLER": "pip", **dict(extra_files)}
        if origin:
            extra_files["direct_url.json"] = json.dumps(origin)
        write_files(self.site, build_distribution(name, files, extra_files=extra_files, **options))

    def publish_wheel(self, name, files, version="1.0", **options):
        with zipfile.ZipFile(self.index / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
            for path, text in build_distribution(name, files, version=version, **options).items():
                wheel.writestr(path, text)

    def run_provision(self, *, cloud=True, env=(), timeout=None, **policy):
        self.progress, self.writes = [], []

        def spawn(argv, *, env, cwd):
            pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
            self.receiver = subprocess.Popen(argv, env=env, cwd=cwd, bufsize=0, **pipes)
            self.receiver.stdin = CountingInput(self.receiver.stdin, self.writes)
            return self.receiver

        project = find_project(str(self.project))
        request = Request(project, Policy(**policy), dict(env), progress=self.progress.append)
        paths = {"store": str(self.store), "root": str(self.root)}
        python = str(self.directory / "image/bin/python")
        self.receiver = None
        try:
            self.result = provision(
                spawn, request, **paths, cloud=cloud, python=python, timeout=timeout
            )
        finally:
            if self.receiver:
                self.receiver.wait()

    @property
    def sent(self):
        return b"".join(self.writes)

    @property
    def installed_anything(self):
        return any(line.startswith("installing") for line in self.progress)

    def list_files(self):
        paths = (path for path in self.root.glob("**/*") if not path.is_dir())
        return {str(path.relative_to(self.root)) for path in paths}

    def run(self, *argv):
        result = subprocess.run(argv, env=self.result.env, cwd="/", capture_output=True, text=True)
        return (result.stdout or result.stderr).strip().splitlines()[-1]

    def run_python(self, code):
        return self.run(self.result.python, "-c", code)
