import os

import pytest

from pytest_sandbox.conformance import ProviderConformance
from pytest_sandbox.errors import Unavailable
from pytest_sandbox.providers.registry import Registry
from pytest_sandbox.routing.policy import Policy
from tests.providers.cloud.support import THOROUGH
from tests.standins import NAMES

pytestmark = pytest.mark.sandbox(provider="host")


def pytest_generate_tests(metafunc):
    names = NAMES if THOROUGH or metafunc.config.getoption("live") else NAMES[:1]
    metafunc.parametrize("provider", names, indirect=True, scope="class")


class TestCloud(ProviderConformance):
    """Through a mock server, or with `--live` against each service whose key is set."""

    declines = ("write", "host_ports")

    @pytest.fixture(scope="class")
    @classmethod
    def provider(cls, request, servers):
        provider = type(Registry()[request.param])()
        standin = None
        with pytest.MonkeyPatch.context() as patch:
            if not request.config.getoption("live"):
                standin = servers(request.param)
                for name, value in standin.env.items():
                    patch.setenv(name, value)
            try:
                provider.load_settings()
            except Unavailable as refusal:
                (pytest.fail if standin else pytest.skip)(str(refusal))
            patch.setenv("SANDBOX_USER_ID", f"conformance-{os.urandom(4).hex()}")
            yield provider
            for leftover in provider.leftovers():
                provider.remove(leftover)
        if standin:
            left = list(standin.machines)
            standin.reset_state()
            assert left == []

    @pytest.fixture(scope="class")
    @classmethod
    def policy(cls):
        return Policy(install="none")
