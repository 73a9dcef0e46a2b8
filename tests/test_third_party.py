"""The provider in docs/extending.md, exactly as printed there."""

import pytest

from tests.providers.docker.engine import get_test_image
from tests.workspace.machine import read_example

pytestmark = pytest.mark.sandbox(provider="host")


@pytest.fixture
def image(pytester):
    pytester.makepyfile(toy_provider=read_example("extending.md", "toy_provider.py"))
    return get_test_image()


def test_it_passes_the_conformance_suite(pytester, image):
    suite = read_example("extending.md", "test_toy.py").replace("python:3.12-slim", image)
    pytester.makepyfile(test_toy=suite)
    result = pytester.runpytest_subprocess()
    assert result.ret == 0
    assert result.parseoutcomes()["passed"] > 25


def test_the_hook_makes_it_a_provider(pytester, image):
    pytester.makepyfile(
        """
        import os

        def test_inside():
            assert (os.environ["PYTEST_SANDBOX"], os.getcwd()) == ("toy", "/project")

        def test_fails():
            assert False
        """
    )
    options = ["--sandbox-provider=toy", f"--sandbox-image={image}", "--sandbox-install=none"]
    result = pytester.runpytest_subprocess("-p", "toy_provider", *options)
    result.assert_outcomes(passed=1, failed=1)
