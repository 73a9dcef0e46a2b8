"""`pytest-sandbox matrix`: prints a CI matrix, or merges the reports of its jobs."""

import argparse
import json
import os
import re
import sys

from pytest_sandbox.commands.common import build_registry
from pytest_sandbox.errors import InvalidValueError, check_choice
from pytest_sandbox.reporting import files
from pytest_sandbox.reporting.grid import escape_controls
from pytest_sandbox.reporting.jobs import FREE_PROVIDERS, NoxJob
from pytest_sandbox.reporting.merging import merge_reports
from pytest_sandbox.reporting.record import as_json
from pytest_sandbox.reporting.terminal import print_grid
from pytest_sandbox.routing import values
from pytest_sandbox.routing.selection import check_opt_in


def add_arguments(parser: argparse.ArgumentParser) -> None:
    jobs = parser.add_argument_group("the jobs, which are printed, or which --merge expects")
    for flag, metavar, summary in (
        ("--provider", "NAMES", f"providers, or all (default: {','.join(FREE_PROVIDERS)})"),
        ("--python", "VERSIONS", "run each job on each of these"),
        ("--simulate", "PROFILES", "add a job for each of these"),
    ):
        jobs.add_argument(flag, action="append", default=[], metavar=metavar, help=summary)
    merging = parser.add_argument_group("merging")
    merging.add_argument(
        "--merge",
        nargs="+",
        action="extend",
        metavar="PATH",
        help="reports, or directories of them",
    )
    merging.add_argument(
        "--expect", metavar="JOBS", help="the jobs that must have a report: names, or the matrix"
    )
    merging.add_argument(
        "--report", action="append", default=[], metavar="FILE", help="write .json, .md or .html"
    )
    merging.add_argument("-v", "--verbose", action="store_true", help="show every test")
    parser.add_argument("--json", action="store_true", help="print JSON, also when merging")


def main(options: argparse.Namespace) -> int:
    if options.merge:
        return _run_merge(options)
    if options.report or options.expect is not None:
        raise InvalidValueError("--report and --expect describe a merge. Add --merge PATH.")
    # On one line, for $GITHUB_OUTPUT. Any further key would count as a dimension of the matrix.
    entries = [
        {"job": job.name, "session": job.session, **job._asdict()} for job in _build_jobs(options)
    ]
    print(json.dumps({"include": entries}))
    return 0


def _run_merge(options: argparse.Namespace) -> int:
    files.check_paths(options.report, "--report")
    expected = [] if options.expect is None else _parse_expected_jobs(options.expect)
    if options.provider or options.python or options.simulate:
        expected += [job.name for job in _build_jobs(options)]
    record = merge_reports(options.merge, expected, outputs=options.report)
    files.write_reports(record, options.report)
    if options.json:
        print(as_json(record), end="")
        for warning in record.list_warnings():
            print(f"pytest-sandbox: {escape_controls(warning)}", file=sys.stderr)
    else:
        print_grid(record, show_all=options.verbose)
    if problem := record.describe_failure():
        print(f"pytest-sandbox: {escape_controls(problem)}", file=sys.stderr)
    return int(bool(problem))


def _build_jobs(options: argparse.Namespace) -> list[NoxJob]:
    known = build_registry().traits
    providers = values.parse_names(options.provider) if options.provider else FREE_PROVIDERS
    for name in providers or ("",):
        check_choice("--provider", name, [*known, "all"])
    pythons = values.parse_words(options.python)
    for version in pythons:
        if not re.fullmatch(r"[a-z-]*\d[\w.-]*", version):
            raise InvalidValueError(f"--python={version!r} is no version. Write one such as 3.12.")
    if profiles := values.parse_words(options.simulate):
        from pytest_sandbox.simulation import catalog

        for profile in profiles:
            catalog.resolve_names([profile])
    if "all" in providers:  # a job names its provider, which would bypass the opt-in
        providers = tuple(
            name for name in known if name in providers or not check_opt_in(known[name], os.environ)
        )
    jobs = [NoxJob(name) for name in providers]
    jobs += [NoxJob("native", simulate=profile) for profile in profiles]
    return [job._replace(python=version) for version in pythons or ("",) for job in jobs]


def _parse_expected_jobs(text: str) -> list[str]:
    try:
        if text.lstrip().startswith(("{", "[")):
            names = [values.parse_text(entry["job"]) for entry in json.loads(text)["include"]]
        else:
            names = list(values.parse_words(text))
    except (ValueError, KeyError, TypeError, RecursionError):
        names = []
    if not names:  # as when the step that should have printed the matrix failed
        raise InvalidValueError(
            f"--expect={text[:200]!r} names no job. Give names such as native,docker, or what "
            "`pytest-sandbox matrix` printed."
        )
    return names
