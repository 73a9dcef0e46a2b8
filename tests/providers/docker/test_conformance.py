import os

import pytest

from pytest_sandbox.conformance import ProviderConformance
from pytest_sandbox.providers.docker import PROVIDER
from tests.providers.docker.engine import make_image_policy

pytestmark = pytest.mark.sandbox(provider="host")


class TestDocker(ProviderConformance):
    declines = os.environ.get("PYTEST_SANDBOX_TEST_DECLINES", "").split()

    @pytest.fixture(scope="class")
    @classmethod
    def provider(cls):
        return PROVIDER

    @pytest.fixture(scope="class")
    @classmethod
    def policy(cls):
        return make_image_policy()
