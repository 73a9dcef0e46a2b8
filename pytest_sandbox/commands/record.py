"""`pytest-sandbox record`: writes a simulation profile of this machine."""

import argparse
import re
import sys
from pathlib import Path

from pytest_sandbox.commands.output import add_switches, print_json
from pytest_sandbox.errors import InvalidValueError
from pytest_sandbox.simulation.profile import normalize_name
from pytest_sandbox.simulation.recording import record_profile


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="the profile's name; it goes to NAME.toml")
    parser.add_argument(
        "-o", "--output", metavar="PATH", help="another file, a directory, or - for standard output"
    )
    for flag, metavar, subject in (("--env", "GLOB", "variables"), ("--file", "PATH", "a file")):
        parser.add_argument(
            flag, metavar=metavar, action="append", default=[], help=f"also record {subject}"
        )
    add_switches(parser, force="replace an existing file", json="print what was written as JSON")


def main(options: argparse.Namespace) -> int:
    name = normalize_name(options.name).removesuffix(".toml")
    if not re.fullmatch(r"\w[\w.-]{0,63}", name):
        raise InvalidValueError(
            f"NAME is {options.name!r}. Fix: use letters, digits, '.' and '-'; -o sets the path."
        )
    recording = record_profile(name, options.env, options.file)
    if options.output == "-":
        sys.stdout.write(recording.toml)
        return 0
    path = Path(options.output or ".")
    if path.suffix.lower() != ".toml":
        path /= f"{name}.toml"
    if path.exists() and not options.force:
        raise InvalidValueError(f"{path} exists. Fix: add --force, or choose another name.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(recording.toml, encoding="utf-8")
    except OSError as error:
        raise InvalidValueError(
            f"cannot write {path}: {error.strerror}. Fix: give another -o."
        ) from None
    if options.json:
        print_json({"path": str(path), "left_out": recording.left_out})
        return 0
    print(f"Wrote {path}. Read it before you share it, and add it to sandbox_profiles.")
    if recording.left_out:
        print(f"Left out as secret: {', '.join(recording.left_out)}")
    return 0
