"""The checks that every provider must pass. Subclass `ProviderConformance` in a test module:

class TestMine(ProviderConformance):
    @pytest.fixture(scope="class")
    @classmethod
    def provider(cls):
        return MyProvider()
"""

import pytest

from pytest_sandbox import remove_rewritten_bytecode

pytest.register_assert_rewrite(f"{__name__}.guest", f"{__name__}.suite")

from pytest_sandbox.conformance.guest import Guest  # noqa: E402
from pytest_sandbox.conformance.host import Host, Listener  # noqa: E402
from pytest_sandbox.conformance.suite import ProviderConformance  # noqa: E402

__all__ = ["Guest", "Host", "Listener", "ProviderConformance"]
remove_rewritten_bytecode(__file__)
