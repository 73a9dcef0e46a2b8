"""Workers' end-of-session results: plugin summaries, JUnit properties and exit statuses."""

import pytest

from pytest_sandbox.compat import pytest_private
from pytest_sandbox.protocol.to_host import END_OF_LINE, Summary


class Summaries:
    """Collects the workers' summaries, and merges them with the host's."""

    def __init__(self, config: pytest.Config, *, is_whole_run: bool) -> None:
        #: Exceptions that escaped from pytest's own shutdown.
        self.tracebacks: list[str] = []
        #: Lines for the sandbox section of the summary.
        self.notes: list[str] = []
        self._config = config
        self._is_whole_run = is_whole_run
        #: Section text to (provider, plugin name as in `Summary.sections`).
        self._sections: dict[str, tuple[str, str]] = {}
        #: Each worker's exit status, before and after its pytest_sessionfinish hooks.
        self._statuses: list[tuple[int, int]] = []

    def add_summary(self, provider: str, summary: Summary) -> None:
        sections = (
            section for section in summary.sections if section[1].replace(END_OF_LINE, "").strip()
        )
        self._sections |= {text: (provider, plugin) for plugin, text in sections}
        self.notes += summary.notes
        pytest_private.add_junit_suite_properties(self._config, summary.junit_properties)

    @property
    def plugins(self) -> list[str]:
        """The installed plugins whose summary covers only one worker's tests."""
        return sorted({plugin for _, plugin in self._sections.values()} - {"", "conftest.py"})

    def record_status(
        self, initial_status: int, status: int, traceback: str, is_authoritative: bool
    ) -> None:
        if traceback:
            self.tracebacks.append(traceback)
        # otherwise the host has the same conftest files
        elif is_authoritative and self._is_whole_run:
            self._statuses.append((initial_status, status))

    def merge_exit_status(self, host_status: int, *, one_worker: bool) -> int:
        """Return the run's status. Any worker can fail it; only a sole worker can make it pass."""
        for before, after in self._statuses:
            if (before == host_status and one_worker) or (
                after and host_status == pytest.ExitCode.OK
            ):
                return after
        return host_status or int(bool(self.tracebacks))

    def write(self, reporter: pytest.TerminalReporter, host_output: str) -> None:
        """Write the workers' sections, except those that `host_output` already contains."""
        for marked, (provider, plugin) in self._sections.items():
            text = "".join(parts := marked.split(END_OF_LINE))
            title, *rest = text.strip().splitlines()
            if title in host_output and (not plugin or set(rest) <= set(host_output.splitlines())):
                continue
            if plugin and (
                title in host_output or (plugin == "conftest.py" and not self._is_whole_run)
            ):
                reporter.write_sep("-", f"as {plugin} saw it in a {provider} sandbox")
            reporter.write(parts[0])
            for part in parts[1:]:
                reporter.ensure_newline()
                reporter.write(part)
            host_output += text if plugin else ""
        for traceback in self.tracebacks:
            reporter.write_sep("!", "pytest failed as it shut down in a sandbox", red=True)
            reporter.write(traceback)
