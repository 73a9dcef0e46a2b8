import os

import pytest

from pytest_sandbox.conformance import ProviderConformance
from pytest_sandbox.conformance.host import GREETING
from pytest_sandbox.providers.kubernetes.provider import KubernetesProvider
from pytest_sandbox.routing.policy import Policy
from tests.providers.kubernetes import cluster

pytestmark = pytest.mark.sandbox(provider="host")


class TestKubernetes(ProviderConformance):
    """In a namespace that enforces `restricted`, of a cluster that ignores NetworkPolicy."""

    declines = ("write", "host_ports")

    @pytest.fixture(scope="class")
    @classmethod
    def provider(cls):
        with cluster.use_cluster(), pytest.MonkeyPatch.context() as patch:
            patch.setenv("SANDBOX_USER_ID", f"conformance-{os.urandom(4).hex()}")
            provider = KubernetesProvider()
            yield provider
            assert provider.leftovers() == []

    @pytest.fixture(scope="class")
    @classmethod
    def policy(cls):
        return Policy(install="none")

    @pytest.fixture(scope="class")
    @classmethod
    def outside(cls, provider):
        with cluster.run_greeter_pod(GREETING) as address:
            yield address

    def test_it_holds_without_user_namespaces(self, guest):
        assert "landlock" in guest.sandbox.mechanism
