"""`pytest-sandbox doctor`: checks each provider, and prints a fix for each unavailable one."""

import argparse
import contextlib
import platform
import tempfile
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field

from pytest_sandbox import options
from pytest_sandbox.commands import common
from pytest_sandbox.commands.advice import substitute_flags
from pytest_sandbox.commands.output import add_switches, print_json
from pytest_sandbox.detection import detect
from pytest_sandbox.errors import InvalidValueError, SandboxError, Unavailable
from pytest_sandbox.reporting.grid import escape_controls
from pytest_sandbox.routing import values
from pytest_sandbox.routing.routes import Route
from pytest_sandbox.runner.modes.availability import get_refusal
from pytest_sandbox.runner.sandboxes.manager import SandboxManager
from pytest_sandbox.workspace.user_config import get_config_path

_OPTIONS = [option for option in options.ALL if option.name in ("provider", "image")]
#: Marker arguments that a provider may not support, each with a value to probe with.
_PROBED_ARGUMENTS = {"gpu": True, "host_ports": 9, "simulate": "none", "memory": "512M"}
_COPY_MECHANISMS = ("landlock", "seatbelt")


@dataclass
class Finding:
    """The result of checking one provider."""

    provider: str
    works: bool = False
    mechanism: str | None = None
    limits: list[str] = field(default_factory=list)
    #: The cost in US dollars.
    hourly_rate: float | None = None
    startup_seconds: float | None = None
    reason: str | None = None
    fix: str | None = None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_options(parser, _OPTIONS)
    add_switches(
        parser,
        start="also pull images, and time a sandbox on each free provider",
        network="also query metadata services to detect this machine's provider",
        json="print JSON",
    )


def main(arguments: argparse.Namespace) -> int:
    is_named = values.parse_names(arguments.sandbox_provider or "") not in ((), ("all",), ("auto",))
    if not is_named:
        arguments.sandbox_provider = "all"
    arguments.sandbox_install = "none"
    # Use an empty project, so the result describes the machine and no user file is uploaded.
    with tempfile.TemporaryDirectory() as project, contextlib.chdir(project):
        sandboxes = common.make_manager(arguments, may_pull=arguments.start)
        findings = [
            _check_provider(sandboxes, name, arguments.start) for name in sandboxes.settings.named
        ]
    detection = detect(network=arguments.network)
    system = f"{platform.system()} {platform.release()} {platform.machine()}"
    system += f", Python {platform.python_version()}"
    if arguments.json:
        providers = [*map(asdict, findings)]
        print_json({"system": system, "running_on": detection.as_dict(), "providers": providers})
    else:
        layers = f" (layers: {', '.join(detection.layers)})" if detection.layers else ""
        lines = [f"running on: {detection.provider}{layers}", f"system: {system}"]
        lines += (line for finding in findings for line in _describe_finding(finding))
        print("\n".join(escape_controls(line, keep="\n") for line in lines))
    return int(not (all if is_named else any)(finding.works for finding in findings))


def _check_provider(sandboxes: SandboxManager, name: str, start: bool) -> Finding:
    finding = Finding(name)
    try:
        route = _build_route(sandboxes, name, {})
        if refusal := get_refusal(sandboxes, route):
            raise refusal
        if sandboxes.get_traits(name).is_paid:
            provider = sandboxes.registry[name]
            provider.leftovers()  # a free call that verifies the API key
            finding.hourly_rate = provider.hourly_rate(sandboxes.build_request(name, route))
        elif start:
            started = sandboxes.start(sandboxes.resolve_key(route), route)
            started.sandbox.stop()
            finding.startup_seconds = round(started.seconds, 3)
        finding.mechanism = sandboxes.probe_mechanism(name, route)
        finding.limits = list(_iter_limits(sandboxes, name, finding.mechanism or ""))
        finding.works = True
    except Unavailable as error:
        finding.reason, finding.fix = error.reason, substitute_flags(error.fix, _OPTIONS)
    except SandboxError as error:
        finding.reason = substitute_flags(str(error), _OPTIONS)
    return finding


def _build_route(sandboxes: SandboxManager, name: str, marker: dict[str, object]) -> Route:
    return sandboxes.router.build_pinned_route(
        sandboxes.settings.get_requirements(marker, "doctor"), name, "doctor"
    )


def _iter_limits(sandboxes: SandboxManager, name: str, mechanism: str) -> Iterator[str]:
    if name not in sandboxes.registry.traits:
        return
    if not sandboxes.registry.traits[name].image:
        yield "`image` is not supported: tests use this machine's Python and packages"
    for argument, value in _PROBED_ARGUMENTS.items():
        try:
            route = _build_route(sandboxes, name, {argument: value})
        except InvalidValueError:
            yield f"`{argument}` was not checked: the [ceiling] in {get_config_path()} restricts it"
            continue
        if refusal := get_refusal(sandboxes, route):
            yield f"`{argument}` is not supported: {refusal.reason}"
    if mechanism.startswith(_COPY_MECHANISMS):
        yield "/tmp is not writable (use $TMPDIR), and tests run in a copy of the project"


def _describe_finding(finding: Finding) -> Iterator[str]:
    state = f"works ({finding.mechanism})" if finding.works else "does not work"
    yield f"\n{finding.provider}: {state}"
    if finding.startup_seconds is not None:
        yield f"  started in {finding.startup_seconds:.2f} s"
    if finding.hourly_rate:
        yield f"  costs about ${finding.hourly_rate:.3f} an hour"
    yield from (f"  {limit}" for limit in finding.limits)
    for label, text in (("reason", finding.reason), ("fix", finding.fix)):
        if text:
            yield f"  {label}: {text}"
