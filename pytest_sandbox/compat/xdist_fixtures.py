"""`worker_id` and `testrun_uid` for an emulated xdist worker that lacks xdist."""

import os

import pytest


@pytest.fixture(scope="session")
def worker_id() -> str:
    return os.environ["PYTEST_XDIST_WORKER"]


@pytest.fixture(scope="session")
def testrun_uid() -> str:
    return os.environ.get("PYTEST_XDIST_TESTRUNUID", "")
