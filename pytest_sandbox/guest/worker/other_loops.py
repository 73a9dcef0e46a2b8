"""Rejects other plugins' test loops in a whole run, in which the host orders the tests."""

import pytest

from pytest_sandbox.compat import plugins


class _LoopRefusal:
    """A plugin that raises UsageError if any test is run."""

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self) -> None:
        raise _make_loop_error()


def refuse_other_loops(session: pytest.Session, worker: object) -> None:
    """Call other plugins' test loops, and raise UsageError if one runs or claims the tests."""
    manager = session.config.pluginmanager
    if not (
        loops := [
            plugin
            for plugin in plugins.find_other_test_loops(session.config)
            if plugin is not worker
        ]
    ):
        return
    rest = [plugin for plugin in manager.get_plugins() if plugin not in loops]
    others = manager.subset_hook_caller("pytest_runtestloop", rest)
    manager.register(refusal := _LoopRefusal())
    try:
        if others(session=session) is not None:
            raise _make_loop_error()
    finally:
        manager.unregister(refusal)


def _make_loop_error() -> pytest.UsageError:
    return pytest.UsageError(
        "a conftest or plugin runs the tests in its own pytest_runtestloop, which a whole run "
        "cannot follow. Mark the tests, or use `pytest-sandbox run -- pytest`."
    )
