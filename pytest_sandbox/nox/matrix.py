"""Implements the nox sessions: each runs one job, and a final one merges the reports."""

import contextlib
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import nox

from pytest_sandbox.errors import InvalidValueError
from pytest_sandbox.nox import requirements
from pytest_sandbox.nox.internals import ScheduledSession
from pytest_sandbox.reporting import files
from pytest_sandbox.reporting.jobs import UNAVAILABLE, NoxJob
from pytest_sandbox.reporting.merging import MERGED, merge_reports
from pytest_sandbox.reporting.provenance import get_commit, get_timestamp
from pytest_sandbox.reporting.record import Column, Record
from pytest_sandbox.reporting.terminal import print_grid
from pytest_sandbox.routing.policy import ANY_PROVIDER
from pytest_sandbox.workspace.download.receiver import create_self_ignoring

REPORT_SESSION = "sandbox_report"
_MERGED_FILES = ("index.html", "summary.md", MERGED)


@dataclass
class Matrix:
    """The jobs of one `add_sessions` call, with its arguments parsed."""

    required: Sequence[str]
    #: By version of Python, then by provider.
    images: Mapping[str, Mapping[str, str]]
    install: Sequence[str] | None
    args: Sequence[str]
    plugin: str | None
    directory: Path
    #: The reports of this invocation only, so that stale results are not merged.
    _reports: list[Path] = field(default_factory=list)

    @contextlib.contextmanager
    def ensure_report(self, session: ScheduledSession, job: NoxJob) -> Iterator[None]:
        """Write a placeholder report if `session` writes none, so that `job` has a column."""
        report = self._get_report_path(job)
        create_self_ignoring(str(self.directory))
        for stale in (report, *(self.directory / name for name in _MERGED_FILES)):
            stale.unlink(missing_ok=True)
        self._reports.append(report)
        session.queue_session(REPORT_SESSION)
        try:
            yield
        finally:
            if not report.exists():
                if session.is_skipped and (session.is_named or job.provider in self.required):
                    session.mark_failed()
                column = Column(
                    job.name,
                    "skipped" if session.is_skipped else "incomplete",
                    session.reason or "the session ended before pytest wrote a report",
                    commit=get_commit(session.directory),
                    started=get_timestamp(),
                )
                files.write_reports(Record([column]), [report])

    def run(self, session: nox.Session, job: NoxJob) -> None:
        python = sys.executable
        if session.venv_backend != "none":
            python = "python"
            self._install_requirements(session, job)
        pytest = [python, "-m", "pytest", *self.args, *self._get_image_flags(job), *session.posargs]
        pytest += [f"--sandbox-provider={job.provider}", "--sandbox-own-pins"]
        pytest += [f"--sandbox-simulate={job.simulate}"] if job.simulate else []
        probe = ["--sandbox-marked-only", "-p", "pytest_sandbox.runner.modes.availability"]
        output = session.run(*pytest, *probe, silent=True, log=False, success_codes=range(256))
        if reason := " ".join(str(output).partition(UNAVAILABLE)[2].split()):
            session.skip(reason)
        report = self._get_report_path(job)
        # Exit code 5 (no tests) is expected if all tests are pinned to other providers.
        if not session.run(*pytest, f"--sandbox-report={report}", success_codes=(0, 5)):
            return
        if not report.exists():
            session.warn("pytest wrote no report")
            return
        # A merge also checks the Python that the job is named for.
        (column,) = merge_reports([report]).columns
        if column.is_broken:
            files.write_reports(Record([column]), [report])
            session.error(column.note)
        if column.state == "skipped":
            session.skip(column.note)

    def merge_reports(self, session: nox.Session) -> None:
        outputs = [self.directory / name for name in _MERGED_FILES]
        try:
            record = merge_reports(self._reports or [self.directory], outputs=outputs)
        except InvalidValueError as error:
            session.error(str(error))
        files.write_reports(record, outputs)
        print_grid(record)
        session.log(f"wrote {', '.join(_MERGED_FILES)} in {self.directory}")
        # Sessions in this invocation have already reported their own failures.
        if not self._reports and (problem := record.describe_failure()):
            session.error(problem)

    def _get_report_path(self, job: NoxJob) -> Path:
        return self.directory / f"{job.name}.json"

    def _get_image_flags(self, job: NoxJob) -> list[str]:
        images = {} if job.provider == "native" else self.images.get(job.python, {})
        image = images.get(job.provider) or images.get(ANY_PROVIDER)
        return [f"--sandbox-image={job.provider}={image}"] if image else []

    def _install_requirements(self, session: nox.Session, job: NoxJob) -> None:
        try:
            session.install(*requirements.get_plugin_requirements(self.plugin, job.provider))
        except InvalidValueError as error:
            session.error(str(error))
        if (
            arguments := requirements.get_test_requirements()
            if self.install is None
            else self.install
        ):
            session.install(*arguments)
