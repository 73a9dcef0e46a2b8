"""Reports the worker's collection to the host."""

import os
from collections.abc import Generator, Sequence
from pathlib import Path

import pytest

from pytest_sandbox.compat import pytest_private, remote_item, xdist
from pytest_sandbox.guest.channel import Channel
from pytest_sandbox.guest.encoding import serialize_report
from pytest_sandbox.guest.status import COLLECT, IDLE, Status
from pytest_sandbox.guest.worker.plugins import WorkerPlugins
from pytest_sandbox.protocol.to_guest import Job
from pytest_sandbox.protocol.to_host import Collected, CollectReportData, Items, Selection
from pytest_sandbox.routing import markers


class Collection:
    """The plugin that limits collection to the job's files, and sends the result to the host."""

    def __init__(
        self,
        config: pytest.Config,
        job: Job,
        channel: Channel,
        status: Status,
        plugins: WorkerPlugins,
    ) -> None:
        #: Indexed by the host: the selected tests, then a secondary worker's deselected tests.
        self.items: list[pytest.Item] = []
        self._reported_count = 0
        self._config = config
        self._job = job
        self._channel = channel
        self._status = status
        self._plugins = plugins
        self._deselected: list[pytest.Item] = []
        self._included_paths: set[Path] | None = None
        if job.files is not None:
            files = [Path(file) for file in job.files]
            self._included_paths = {
                *files,
                *(directory for file in files for directory in file.parents),
            }

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection(self) -> Generator[None, object, object]:
        option = self._config.option
        maxfail = option.maxfail
        if self._job.role != "primary":
            option.maxfail = 0  # one file's error must not keep the next from being collected
        if self._included_paths is not None and not option.pyargs:
            self._config.args = [arg for arg in self._config.args if self._is_included(arg)]
        try:
            return (yield)
        finally:
            option.maxfail = maxfail

    def _is_included(self, argument: str) -> bool:
        path = os.path.join(self._config.invocation_params.dir, argument.partition("::")[0])
        return Path(os.path.abspath(path)) in (self._included_paths or ())

    @pytest.hookimpl(tryfirst=True)
    def pytest_ignore_collect(self, collection_path: Path) -> bool | None:
        return (
            self._included_paths is not None and collection_path not in self._included_paths
        ) or None

    @pytest.hookimpl(tryfirst=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> pytest.CollectReport | None:
        self._status.enter_phase(COLLECT, subject=collector.nodeid)
        if (error := self._job.fatal_collectors.get(collector.nodeid)) is None:
            return None
        return pytest.CollectReport(collector.nodeid, "failed", error, [])

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        self._status.enter_phase(IDLE)
        if self._job.role == "primary" or not report.passed:
            tests = [node.nodeid for node in report.result if isinstance(node, pytest.Item)]
            self._channel.queue_message(
                CollectReportData(serialize_report(self._config, report), tests)
            )

    def pytest_deselected(self, items: Sequence[pytest.Item]) -> None:
        self._deselected += items

    def send_collected(self, session: pytest.Session, *, complete: bool) -> None:
        config, selected = self._config, session.items
        self.items, self._reported_count, selection = list(selected), len(selected), None
        if self._job.role == "primary":
            lines = config.hook.pytest_report_collectionfinish(
                config=config, start_path=config.invocation_params.dir, items=selected
            )
            arguments = enumerate(map(markers.get_arguments, selected))
            marked = [(index, markers.as_data(marker)) for index, marker in arguments if marker]
            grouped = selected if self._job.plugins.is_parallel else ()
            selection = Selection(
                deselected=[item.nodeid for item in self._deselected],
                markers=marked,
                skipped=[index for index, _ in marked if markers.is_skipped(selected[index])],
                lines=pytest_private.flatten_lines(lines),
                stepwise=pytest_private.get_stepwise_state(config),
                is_complete=complete,
                groups=[
                    (index, group)
                    for index, group in enumerate(map(xdist.get_group, grouped))
                    if group
                ],
                outline=remote_item.build_outline(selected) if self._plugins.needs_outline else [],
            )
        else:
            self.items += self._deselected
        self._channel.send(Collected(_serialize_items(self.items), len(selected), selection))

    def send_added_items(self, session: pytest.Session) -> None:
        """Report items appended to `session.items` during the run, which pytest would run too."""
        if added := session.items[self._reported_count :]:
            self._reported_count += len(added)
            self.items += added
            self._channel.queue_message(_serialize_items(added))


def _serialize_items(items: Sequence[pytest.Item]) -> Items:
    files: dict[Path, int] = {}
    file_indices = [files.setdefault(item.path, len(files)) for item in items]
    indices = [markers.format_parameter_indices(item) for item in items]
    return Items([item.nodeid for item in items], indices, [*map(str, files)], file_indices)
