"""Merges the reports of separate jobs. A job is named after its report file."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from pytest_sandbox.reporting.denials import merge_denials
from pytest_sandbox.reporting.jobs import parse_python_version
from pytest_sandbox.reporting.record import Column, Record, load_record
from pytest_sandbox.reporting.side_effects.model import merge_side_effects

#: The file name of a merge of the other reports in its directory.
MERGED = "_merged.json"


def merge_reports(
    paths: Iterable[str | Path], expected: Sequence[str] = (), outputs: Iterable[str | Path] = ()
) -> Record:
    """Merge the reports at `paths`. Raises InvalidValueError for an invalid report.

    A directory expands to the JSON files under it, except earlier merge results: `outputs`, and a
    `MERGED` file next to other reports.
    """
    stale = {Path(output).resolve() for output in outputs}
    files = list(
        {
            file.resolve(): file for path in paths for file in _expand_path(Path(path), stale)
        }.values()
    )
    jobs = _get_job_names(files)
    job_columns = [
        (job, column)
        for job, file in zip(jobs, files, strict=True)
        for column in _load_columns(job, file)
    ]
    uses = Counter(column.name for _, column in job_columns)
    columns = [
        replace(column, name=f"{job}/{column.name}")
        if uses[column.name] > 1 and job != column.name
        else column
        for job, column in job_columns
    ]
    columns += (
        _make_missing_column(job) for job in dict.fromkeys(expected) if job not in (*jobs, *uses)
    )
    order = {job: number for number, job in enumerate(expected)}
    return Record(
        sorted(columns, key=lambda column: order.get(column.name, len(order))), matrix=True
    )


def _expand_path(path: Path, stale: set[Path]) -> list[Path]:
    reports = [file for file in path.rglob("*.json") if file.resolve() not in stale]
    with_jobs = {file.parent for file in reports if file.name != MERGED}
    reports = [file for file in reports if file.name != MERGED or file.parent not in with_jobs]
    # An empty directory is a job that wrote no report, so it is returned itself.
    return (path.is_dir() and sorted(reports)) or [path]


def _get_job_names(files: list[Path]) -> list[str]:
    """Return each file's stem, or its relative path if the stem is not unique."""
    stems = Counter(file.stem for file in files)
    root = os.path.commonpath([os.path.abspath(file.parent) for file in files]) if files else ""
    return [
        file.stem if stems[file.stem] == 1 else os.path.relpath(file, root).removesuffix(".json")
        for file in files
    ]


def _load_columns(job: str, file: Path) -> list[Column]:
    if not file.exists() or file.is_dir():
        return [_make_missing_column(job)]
    record = load_record(str(file))
    version = parse_python_version(file.stem, (column.name for column in record.columns))
    columns = [_check_python(version, column) for column in record.columns]
    return columns if record.matrix else [_combine_columns(job, columns)]


def _check_python(version: str, column: Column) -> Column:
    """Mark `column` incomplete if its tests ran on a Python other than `version`."""
    expected = re.findall(r"\d+", version)
    others = [
        python
        for python in column.pythons
        if re.findall(r"\d+", python)[: len(expected)] != expected
    ]
    if not others or column.is_broken:
        return column
    note = (
        f"the job is named for Python {version}, but ran on {' and '.join(others)}. Fix: give it "
        f"an interpreter or an image of {version}; in nox, with add_sessions(images=...)"
    )
    return replace(column, state="incomplete", note=note)


def _combine_columns(job: str, parts: list[Column]) -> Column:
    """Combine the columns that partition one run's tests into a single column."""
    worst = max(parts, key=lambda column: (column.is_broken, column.state != "complete"))
    return replace(
        worst,
        name=job,
        sandboxes=[sandbox for column in parts for sandbox in column.sandboxes],
        startup_seconds=max(column.startup_seconds for column in parts),
        cost=sum(column.cost for column in parts),
        remarks=[remark for column in parts for remark in column.remarks],
        results={test: result for column in parts for test, result in column.results.items()},
        denials=merge_denials(denial for column in parts for denial in column.denials),
        side_effects=merge_side_effects(part.side_effects for part in parts),
        bisections=[bisection for part in parts for bisection in part.bisections],
        pythons=sorted({python for part in parts for python in part.pythons}),
        simulated=dict(sum((Counter(part.simulated) for part in parts), Counter[str]())),
    )


def _make_missing_column(job: str) -> Column:
    return Column(job, "missing", "this job left no report")
