"""`pytest-sandbox detect`: prints the provider that this process runs on."""

import argparse

from pytest_sandbox.commands.output import add_switches, print_json, print_table
from pytest_sandbox.detection import detect


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_switches(
        parser,
        network="also query metadata services, for at most 500 ms",
        identifiers="include sandbox, machine and account ids",
    )
    formats = parser.add_mutually_exclusive_group()
    add_switches(formats, json="print JSON", otel="print a value for OTEL_RESOURCE_ATTRIBUTES")


def main(options: argparse.Namespace) -> int:
    detection = detect(network=options.network, identifiers=options.identifiers)
    if options.json:
        print_json(detection.as_dict())
    elif options.otel:
        from urllib.parse import quote

        attributes = detection.resource_attributes().items()
        print(",".join(f"{key}={quote(value, errors='replace')}" for key, value in attributes))
    else:
        rows = [
            ("provider", detection.provider),
            ("confidence", detection.confidence),
            ("method", detection.method),
            ("layers", ", ".join(detection.layers) or "none"),
            *detection.metadata.items(),
            *(("evidence", signal) for signal in detection.evidence),
        ]
        print_table(rows)
    return 0
