"""Special handling of third-party plugins: their options, private APIs and requirements."""

import argparse
import os
import threading
import types
from collections.abc import Mapping
from typing import Any

import pytest

from pytest_sandbox.compat import pytest_private

#: Options for a standalone worker, which only prints a listing.
NO_OUTPUT: dict[str, Any] = {"xmlpath": None, "no_cov": True, "log_file": "/dev/null"}
#: Hooks that affect test results, so a plugin that implements one must load in the worker.
_RESULT_HOOKS = (
    "pytest_collect_file", "pytest_fixture_setup", "pytest_generate_tests", "pytest_pyfunc_call",
    "pytest_runtest_call", "pytest_runtest_setup", "pytest_runtest_teardown",
)  # fmt: skip
#: Packages whose pytest_sessionfinish does not depend on in-process state left by tests.
_STATELESS = {"pyfakefs", "pytest_jsonreport", "pytest_sandbox", "syrupy"}
_RERUNS = "pytest_rerunfailures"


def replace_options(namespace: object, values: Mapping[str, object]) -> None:
    """Set `values` on `namespace`, skipping the options of plugins that are not loaded."""
    vars(namespace).update(
        {name: value for name, value in values.items() if hasattr(namespace, name)}
    )


def get_shared_options(flags: argparse.Namespace) -> dict[str, Any]:
    """Return the options that all processes of a run must share: pytest-randomly's seed."""
    seed = getattr(flags, "randomly_seed", None)
    return {"randomly_seed": int.from_bytes(os.urandom(4)) if seed == "default" else seed}


def list_main_plugins(config: pytest.Config) -> list[str]:
    """Return the names of the plugins passed to `pytest.main` that a worker must load."""
    names = []
    for plugin in config.invocation_params.plugins or ():
        affects_results = any(hasattr(plugin, hook) for hook in _RESULT_HOOKS)
        if isinstance(plugin, str):
            names.append(plugin)
        elif affects_results or pytest_private.has_fixtures(plugin):
            if not isinstance(plugin, types.ModuleType) or plugin.__name__ == "__main__":
                raise pytest.UsageError(
                    f"pytest.main was given the plugin {plugin!r}, which takes part in running "
                    "tests and cannot be sent to a sandbox. Put it in a module and pass that "
                    "module's name, or move it to conftest.py."
                )
            names.append(plugin.__name__)
        elif isinstance(plugin, types.ModuleType) and plugin.__name__ != "__main__":
            names += [plugin.__name__] * hasattr(plugin, "pytest_addoption")  # for its options
    return names


def find_other_test_loops(config: pytest.Config) -> list[object]:
    """Return the plugins that may run the tests in their own pytest_runtestloop."""
    hooks = config.hook.pytest_runtestloop.get_hookimpls()
    return [
        impl.plugin
        for impl in hooks
        if not (impl.wrapper or impl.hookwrapper or impl.plugin_name == "main")
    ]


def on_partial_run(config: pytest.Config) -> None:
    """Tell plugins that some tests did not run in this process.

    Call before the session finishes.
    """
    # syrupy would treat their snapshots as unused, and fail the run or delete them.
    if snapshots := getattr(config, "_syrupy", None):
        vars(config.option).update(disable_unused_snapshots=True, warn_unused_snapshots=True)
        snapshots.remove_unused_snapshots = lambda **collections: None


def find_stateful_plugin(session: pytest.Session) -> str | None:
    """Return the module of a plugin whose pytest_sessionfinish may use tests' process state."""
    config, stateless = session.config, set(_STATELESS)
    if not config.getoption("fail_on_flaky", False):
        stateless.add(_RERUNS)
    if not any("benchmark" in getattr(item, "fixturenames", ()) for item in session.items):
        stateless.add("pytest_benchmark")
    plugins = pytest_private.list_implementers(config, "pytest_sessionfinish", builtin=False)
    modules = map(pytest_private.get_module_name, plugins)
    return next((module for module in modules if module.partition(".")[0] not in stateless), None)


def is_idle_thread(thread: threading.Thread) -> bool:
    """Return True for pytest-rerunfailures' server thread, which only xdist workers call."""
    return getattr(getattr(thread, "_target", None), "__module__", "") == _RERUNS


def get_idle_descriptors(config: pytest.Config) -> list[int]:
    """Return the descriptor of pytest-rerunfailures' server socket, if it exists."""
    listener = getattr(getattr(config, "failures_db", None), "sock", None)
    return [listener.fileno()] if listener else []
