"""`pytest-sandbox profiles [NAME ...]`: lists the simulation profiles, or shows their machine."""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pytest_sandbox.commands.common import list_plugin_profiles
from pytest_sandbox.commands.output import add_switches, print_json, print_table
from pytest_sandbox.simulation import catalog
from pytest_sandbox.simulation.environment import merge_profiles
from pytest_sandbox.simulation.profile import Profile

_MAX_VALUE_WIDTH = 100


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "names",
        metavar="NAME",
        nargs="*",
        help="a profile or .toml file to show; several are stacked",
    )
    parser.add_argument(
        "--path",
        action="append",
        default=[],
        help="add a file or directory, as sandbox_profiles does",
    )
    add_switches(parser, json="print JSON")


def main(options: argparse.Namespace) -> int:
    paths = [*map(Path, options.path), *list_plugin_profiles()]
    if options.names:
        machine = _describe_machine(*catalog.load_layers(options.names, paths))
        data, rows = machine, list(_iter_machine_rows(machine))
    else:
        listed = [
            _summarize_profile(*catalog.load_layers([name], paths))
            for name in catalog.list_names(paths)
        ]
        data = {"profiles": listed}
        rows = [("NAME", "ANSWER", "MACHINE")]
        rows += [
            (summary["name"], _format_detection(summary), summary["description"])
            for summary in listed
        ]
    if options.json:
        print_json(data)
    else:
        print_table(rows)
    return 0


def _summarize_profile(requested: list[Profile], layers: list[Profile]) -> dict[str, Any]:
    environment = merge_profiles("+".join(layer.name for layer in requested), layers)
    return {
        "name": environment.name,
        "provider": environment.provider,
        "resembles": environment.resembles,
        "description": "; ".join(layer.description for layer in requested if layer.description),
    }


def _describe_machine(requested: list[Profile], layers: list[Profile]) -> dict[str, Any]:
    environment = merge_profiles("", layers)
    return _summarize_profile(requested, layers) | {
        "layers": [
            {
                "name": layer.name,
                "path": layer.path,
                "sources": layer.sources,
                "inferred": layer.inferred,
            }
            for layer in layers
        ],
        "user": environment.user,
        "hostname": environment.hostname,
        "env": dict(sorted(environment.env.items())),
        "files": {
            path: environment.files[path].decode(errors="replace")
            for path in sorted(environment.files)
        },
        "dirs": sorted(set(environment.dirs)),
        "modules": environment.modules,
        "services": [
            {"hosts": service.hosts, "port": service.port} for service in environment.services
        ],
    }


def _iter_machine_rows(machine: dict[str, Any]) -> Iterator[tuple[str, ...]]:
    yield "name", machine["name"]
    yield "answer", _format_detection(machine)
    yield from ((key, machine[key]) for key in ("description", "user", "hostname") if machine[key])
    yield from (("env", f"{name}={value}") for name, value in machine["env"].items())
    for path, text in machine["files"].items():
        yield "file", f"{path}: {text[:_MAX_VALUE_WIDTH]!r}{'...' * (len(text) > _MAX_VALUE_WIDTH)}"
    yield from (("dir", path) for path in machine["dirs"])
    yield from (("module", name) for name in machine["modules"])
    for service in machine["services"]:
        yield "service", f"port {service['port']} of {', '.join(service['hosts'])}"
    for layer in machine["layers"]:
        yield "layer", layer["path"]
        yield from (("  source", source) for source in layer["sources"])
        if layer["inferred"]:
            yield "  inferred", ", ".join(layer["inferred"])


def _format_detection(summary: dict[str, Any]) -> str:
    if summary["provider"] != "unknown":
        return str(summary["provider"])
    return f"not {summary['resembles']}" if summary["resembles"] else "none"
