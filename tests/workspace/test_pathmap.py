import json

import pytest

from pytest_sandbox.workspace.pathmap import PathMap

PATHS = PathMap("/home/me/äpp", "/project")


@pytest.mark.parametrize(
    "text", ["{}", "{}/a.py:1: in f", "see\n{}/a", "\x1b[31m{}/a", "file://{}/a", "'{}'", "in {}."]
)
def test_the_root_is_replaced_wherever_a_path_begins_with_it(text):
    inside, outside = text.format("/project"), text.format("/home/me/äpp")
    assert PATHS.to_host(inside) == outside
    assert json.loads(PATHS.to_host_json(json.dumps([inside]))) == [outside]


@pytest.mark.parametrize(
    "text", ["tests/projects/a.py", "tests/project/a.py", "/projects", "/project.toml", "./project"]
)
def test_other_names_stay(text):
    assert PATHS.to_host(text) == text
