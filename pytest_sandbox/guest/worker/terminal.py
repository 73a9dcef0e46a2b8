"""Silences the worker's terminal reporter, because the host writes to the terminal."""

import contextlib
import io
import platform
from collections.abc import Generator, Iterator
from functools import partial
from typing import Any

import pytest

from pytest_sandbox.compat import html_report, pytest_private
from pytest_sandbox.guest.channel import Channel
from pytest_sandbox.guest.worker.plugins import WorkerPlugins
from pytest_sandbox.protocol.to_guest import Job
from pytest_sandbox.protocol.to_host import END_OF_LINE, Header, SessionFinishing, Summary


class QuietTerminal:
    """Sends the header and summaries of the worker's conftest files and plugins to the host."""

    def __init__(
        self,
        config: pytest.Config,
        job: Job,
        channel: Channel,
        plugins: WorkerPlugins,
        redirected: dict[str, str],
    ) -> None:
        """`redirected` maps each redirected output path to its host path."""
        self._plugins = plugins
        self._redirected = redirected
        self._config = config
        self._job = job
        self._channel = channel
        self._reporter: pytest.TerminalReporter | None = None

    @pytest.hookimpl(trylast=True)
    def pytest_configure(self, config: pytest.Config) -> None:
        # It stays registered, for the debugger, live logs and plugins that write through it.
        self._reporter = config.pluginmanager.get_plugin("terminalreporter")
        for plugin in (self._reporter, pytest_private.get_junit_writer(config)):
            if plugin is not None:
                pytest_private.disable_hooks(config, plugin)

    @pytest.hookimpl(trylast=True)
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        config = self._config
        if self._reporter:
            with pytest_private.redirect_terminal(config, io.StringIO()):
                pytest_private.start_reporter(self._reporter, session)
        lines: list[Any] = []
        if self._job.role == "primary":
            lines = config.hook.pytest_report_header(
                config=config, start_path=config.invocation_params.dir
            )
        # The host reports the cache directory, since the worker's may be a copy.
        header = [
            line
            for line in pytest_private.flatten_lines(lines)
            if not line.startswith("cachedir: ")
        ]
        sides = self._plugins.sides
        is_for_host = self._job.role == "primary" and sides.get("pytest_html") != "sandbox"
        html = html_report.collect_settings(config) if is_for_host else {}
        self._channel.send(
            Header(header, platform.python_version(), sides, self._plugins.idle, html)
        )
        self._channel.request_flush()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> Generator[None]:
        self._channel.send(SessionFinishing())
        try:
            return (yield)
        finally:
            summaries: list[tuple[str, str]] = []
            try:
                summaries += self._iter_summaries(exitstatus) if self._reporter else ()
            finally:  # a hook may call `sys.exit`
                properties = pytest_private.get_junit_suite_properties(self._config)
                notes = self._plugins.list_notes() if self._job.role == "primary" else []
                self._channel.send(Summary(summaries, properties, int(exitstatus), notes))

    def _iter_summaries(self, exitstatus: int) -> Iterator[tuple[str, str]]:
        """Yield (plugin name, summary text) for `Summary.sections`."""
        config, hook_name = self._config, "pytest_terminal_summary"
        plugins = pytest_private.list_implementers(config, hook_name, builtin=False)
        all_plugins = {*plugins, *pytest_private.list_implementers(config, hook_name, builtin=True)}
        for plugin in plugins:
            hook = config.pluginmanager.subset_hook_caller(hook_name, all_plugins - {plugin})
            text = io.StringIO()
            vars(self._reporter)["ensure_newline"] = partial(text.write, END_OF_LINE)
            try:
                with (
                    pytest_private.redirect_terminal(config, text),
                    contextlib.redirect_stdout(text),
                ):
                    hook(terminalreporter=self._reporter, exitstatus=exitstatus, config=config)
            finally:
                del vars(self._reporter)["ensure_newline"]
                if (output := text.getvalue()).replace(END_OF_LINE, "").strip():
                    for sandbox_path, host_path in self._redirected.items():
                        output = output.replace(sandbox_path, host_path)
                    yield self._plugins.get_summary_name(plugin), output
