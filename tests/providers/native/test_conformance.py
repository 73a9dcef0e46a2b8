import subprocess
import sys
from contextlib import ExitStack

import pytest

from pytest_sandbox.conformance import Guest, Host, ProviderConformance
from pytest_sandbox.providers.native import PROVIDER
from tests.providers.native.machines import use_mechanism

pytestmark = pytest.mark.sandbox(provider="host")


class Native(ProviderConformance):
    newest_landlock = None

    @pytest.fixture(scope="class")
    @classmethod
    def provider(cls, host):
        with pytest.MonkeyPatch.context() as patch:
            use_mechanism(cls.mechanism, patch, host.project)
            if cls.newest_landlock:
                target = "pytest_sandbox.providers.native.sandbox.NEWEST_LANDLOCK"
                patch.setattr(target, cls.newest_landlock)
            yield PROVIDER


class TestNamespaces(Native):
    mechanism = "namespaces"


class TestBubblewrap(Native):
    mechanism = "bubblewrap"


class TestLandlock(Native):
    mechanism = "landlock"


class TestOldestLandlock(TestLandlock):
    newest_landlock = 1


class Unconfined:
    python = sys.executable
    changes = None

    def __init__(self, root):
        self.root = str(root)

    def spawn(self, argv, *, env, cwd):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        return subprocess.Popen(argv, env=env, cwd=cwd, bufsize=0, **pipes)


@pytest.mark.parametrize(
    "check",
    [
        ProviderConformance.test_changes_to_the_project_are_thrown_away,
        ProviderConformance.test_the_hosts_project_cannot_be_changed_by_its_path,
        ProviderConformance.test_secrets_in_the_project_are_hidden,
        ProviderConformance.test_the_hosts_home_and_temp_are_out_of_reach,
        ProviderConformance.test_subprocesses_have_no_network,
    ],
)
def test_the_suite_fails_a_provider_that_does_not_confine(check):
    with ExitStack() as stack:
        host = Host(stack)
        guest = Guest(Unconfined(host.project))
        assert guest.get_value("read('data.txt')") == "original"
        with pytest.raises(AssertionError):
            check(ProviderConformance(), guest, host)
