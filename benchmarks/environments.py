"""Throw-away virtual environments and source archives for the scripts in this directory."""

import json
import subprocess
import sys
import venv
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parent.parent


def run_pip(python, *arguments):
    command = [python, "-m", "pip", "--quiet", "--disable-pip-version-check", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{result.stdout}{result.stderr}")


def ensure_venv(directory, *requirements):
    """Return the interpreter of a venv with `requirements`. This checkout is always reinstalled."""
    python, stamp = directory / "bin/python", directory / "requirements.json"
    expected = json.dumps([str(requirement) for requirement in requirements])
    if not stamp.exists() or stamp.read_text() != expected:
        venv.create(directory, clear=True, with_pip=True, symlinks=True)
        run_pip(python, "install", *requirements)
        stamp.write_text(expected)
    elif any(str(requirement).startswith(str(REPOSITORY)) for requirement in requirements):
        run_pip(python, "install", "--no-deps", "--force-reinstall", REPOSITORY)
    return python


def unpack_sdist(directory, requirement):
    """Unpacks the sdist of `name==version` afresh, and returns its directory."""
    downloads = directory / "downloads" / requirement
    if not list(downloads.glob("*.tar.gz")):
        name = requirement.partition("==")[0]
        run_pip(
            sys.executable,
            "download",
            "--no-deps",
            "--no-binary",
            name,
            "-d",
            downloads,
            requirement,
        )
    (archive,) = downloads.glob("*.tar.gz")
    # `tarfile` refuses paths outside the destination only from Python 3.11.4.
    subprocess.run(["tar", "--no-same-owner", "-xf", archive, "-C", directory], check=True)
    return directory / archive.name.removesuffix(".tar.gz")
