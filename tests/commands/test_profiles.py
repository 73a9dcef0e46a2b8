"""`pytest-sandbox profiles` and `--version`."""

import json
import tomllib
from pathlib import Path

import pytest

from pytest_sandbox import cli
from pytest_sandbox.simulation import catalog


def test_the_list_has_builtin_and_user_profiles(capsys, tmp_path):
    (tmp_path / "acme.toml").write_text('version = 1\nresembles = "e2b"\ndescription = "a\\u001bb"')
    assert cli.main(["profiles", "--path", str(tmp_path)]) == 0
    rows = {line.split()[0]: line.split()[1:] for line in capsys.readouterr().out.splitlines()[1:]}
    assert rows.keys() == {"acme", *catalog.list_names()}
    assert (rows["acme"], rows["aws-xen"][0]) == (["not", "e2b", r"a\x1bb"], "aws")
    cli.main(["profiles", "--json"])
    assert [
        profile["name"] for profile in json.loads(capsys.readouterr().out)["profiles"]
    ] == catalog.list_names()


def test_one_is_shown_with_what_it_inherits(capsys):
    assert cli.main(["profiles", "Kubernetes_GKE"]) == 0
    output = capsys.readouterr().out
    for fact in ("KUBERNETES_SERVICE_HOST=10.96.0.1", "Google Compute Engine", "gcp.toml"):
        assert fact in output
    cli.main(["profiles", "colab", "aws", "--json"])
    machine = json.loads(capsys.readouterr().out)
    assert [layer["name"] for layer in machine["layers"]] == ["colab", "docker", "aws", "none"]
    assert (machine["modules"], machine["services"][0]["port"]) == (["google.colab"], 80)


def test_an_unknown_name(capsys):
    assert cli.main(["profiles", "jenkns"]) == cli.USAGE_ERROR
    assert "Did you mean 'jenkins'?" in capsys.readouterr().err


def test_version(capsys):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    with pytest.raises(SystemExit, match="0"):
        cli.main(["--version"])
    assert capsys.readouterr().out == f"pytest-sandbox {project['version']}\n"
