"""Skips a test whose prerequisite is missing. In strict mode, which CI uses, it fails instead.

Use `pytest.skip` only for a test that does not apply to the platform, provider or version.
"""

import importlib.util
import os

import pytest

from tests import standins


def require_condition(is_present, prerequisite):
    """Skip the test or module unless `is_present`. `prerequisite` completes "needs ..."."""
    __tracebackhide__ = True
    if is_present:
        return
    if os.environ.get("PYTEST_SANDBOX_TEST_STRICT"):
        pytest.fail(f"PYTEST_SANDBOX_TEST_STRICT is set, and this test needs {prerequisite}")
    pytest.skip(f"needs {prerequisite}", allow_module_level=True)


def require_package(name):
    """Require the top-level package `name`, without importing it."""
    __tracebackhide__ = True
    require_condition(importlib.util.find_spec(name), f"the package {name}")


def require_mock_server(provider):
    """Require what the mock server of the cloud `provider` needs: its SDK, and namespaces."""
    __tracebackhide__ = True
    reason = standins.get_unavailable_reason(provider)
    require_condition(not reason, f"the mock server for {provider}, but {reason}")
