"""Imports the modules that every worker needs, once, in the fork server."""

import contextlib
import importlib

from pytest_sandbox.compat import pytest_private

_WORKER_MODULES = (
    "agent.supervisor",
    "isolation.random_state",
    "lookups.restarts",
    "worker.main",
    "worker.startup",
)

for name in (
    *(f"pytest_sandbox.guest.{name}" for name in _WORKER_MODULES),
    "pdb",
    *pytest_private.list_builtin_plugins(),
):
    with contextlib.suppress(ImportError):
        importlib.import_module(name)
