"""The arguments that change a simulated machine."""

import pytest

from pytest_sandbox.errors import InvalidValueError
from pytest_sandbox.routing.policy import Overrides
from pytest_sandbox.routing.settings import Settings


def parse_overrides(marker, **flags):
    settings = Settings(flags, {}, providers=["native"], rootdir="/", cwd="/")
    return settings.get_requirements(marker, "test_it").policy.overrides


def test_a_marker_beats_the_flags():
    flags = {"simulate": ["aws"], "files": ["/a = 1", "/b"], "metadata": "error"}
    assert parse_overrides(
        {"metadata": " Timeout", "env": {"A": None, "B": "1"}}, **flags
    ) == Overrides(unset=("A",), files=(("/a", b"1"), ("/b", None)), metadata="timeout")


@pytest.mark.parametrize(
    ("marker", "fragment"),
    [
        ({"metadata": "timeuot"}, "Did you mean 'timeout'?"),
        ({"files": {"/a": 1}}, "text, bytes or None"),
        ({"files": {"/": ""}}, "'/etc/example'"),
        ({"user": "a:b"}, "user='a:b'"),
        ({"hostname": "a b"}, "hostname='a b'"),
        ({"modules": ["a-b"]}, "modules='a-b'"),
        ({"simulate": None, "user": "dev"}, "user changes a simulated machine"),
        ({"simulate": None, "env": {"A": None}}, "env={'A': None} changes a simulated machine"),
    ],
)
def test_bad_values(marker, fragment):
    with pytest.raises(InvalidValueError, match="test_it") as raised:
        parse_overrides({"simulate": "aws"} | marker)
    assert fragment in str(raised.value)
