"""`pytest-sandbox select`: prints the provider that is selected for a set of hints, and why."""

import argparse
from typing import Any

from pytest_sandbox import options
from pytest_sandbox.commands import common
from pytest_sandbox.commands.advice import substitute_flags
from pytest_sandbox.commands.output import add_switches, print_json
from pytest_sandbox.errors import InvalidValueError, Unavailable, check_choice
from pytest_sandbox.reporting.grid import escape_controls
from pytest_sandbox.routing import hints, values
from pytest_sandbox.routing.routes import Route
from pytest_sandbox.runner.sandboxes.manager import SandboxManager

_FLAGS = (*hints.PARSERS, "provider", "memory", "max_cost", "gpu_providers")
_OPTIONS = [option for option in options.ALL if option.name in _FLAGS]
_NOT_LISTED = Unavailable("--available does not list it", "add it to --available")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_options(parser, _OPTIONS)
    parser.add_argument(
        "--available", metavar="NAMES", help="assume that only these providers work, and probe none"
    )
    add_switches(
        parser,
        auto="as auto=True in a marker: a cloud is always offered",
        start="pull the image, to verify that it exists",
        json="print JSON",
    )


def main(arguments: argparse.Namespace) -> int:
    sandboxes = common.make_manager(arguments, may_pull=arguments.start)
    if len(sandboxes.settings.named) > 1:
        raise InvalidValueError(
            f"--provider={arguments.sandbox_provider!r}: name one provider, or auto. To choose "
            "among several, use --available."
        )
    available = None if arguments.available is None else values.parse_names(arguments.available)
    for name in available or ():
        check_choice("--available", name, sandboxes.registry.traits)
    marker = {"auto": True} if arguments.auto else {}
    (route,) = sandboxes.build_routes(sandboxes.settings.get_requirements(marker, "the hints"))
    choice = _choose_provider(sandboxes, route, available)
    if arguments.json:
        print_json(choice)
    else:
        rows = [("provider", choice["provider"] or "none"), ("reason", choice["reason"])]
        rows += [("mechanism", choice["mechanism"])]
        for name, refusal in choice["passed_over"].items():
            rows.append(("not used", f"{name}: {Unavailable(**refusal)}"))
        rows.append(("fallbacks", ", ".join(choice["fallbacks"])))
        print("\n".join(f"{label:9}  {escape_controls(value)}" for label, value in rows if value))
    return int(choice["provider"] is None)


def _choose_provider(
    sandboxes: SandboxManager, route: Route, available: tuple[str, ...] | None
) -> dict[str, Any]:
    if available is not None:
        chain = (
            (name, refusal or (None if name in available else _NOT_LISTED))
            for name, refusal in route.chain
        )
        route = route._replace(chain=tuple(chain))
    candidates = (name for name, ruled_out in route.chain if not ruled_out)
    # As in a run, nothing after the first one that works is probed.
    provider = next(
        (name for name in candidates if available or sandboxes.probe_mechanism(name, route)), None
    )
    refusals = sandboxes.get_refusals(route, provider)
    reason = route.reason
    if provider and refusals:
        reason += f"; fell back to {provider} from {', '.join(refusals)}"
    return {
        "provider": provider,
        "reason": reason,
        "mechanism": sandboxes.probe_mechanism(provider, route)
        if provider and not available
        else None,
        "passed_over": {
            name: {"reason": refusal.reason, "fix": _rewrite_fix(refusal.fix)}
            for name, refusal in refusals.items()
        },
        "fallbacks": list(candidates),
    }


def _rewrite_fix(fix: str) -> str:
    return substitute_flags(fix, _OPTIONS).replace("write auto=True in the marker", "add --auto")
