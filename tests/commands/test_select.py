import json
import shlex

import pytest

from pytest_sandbox.cli import main
from tests.reporting.samples import read_examples

pytestmark = pytest.mark.sandbox(provider="host")


@pytest.fixture(autouse=True)
def no_engine(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none.sock")


@pytest.mark.parametrize(
    ("hints", "order"),
    [
        ("--duration 45", ["e2b", "native", "docker"]),
        ("--network on", ["docker", "native"]),
        ("", ["native", "docker"]),
        ("--auto", ["e2b", "native", "docker"]),
        ("--image alpine", ["docker"]),
        ("--provider e2b --gpu", [None]),
    ],
)
def test_choices(capsys, hints, order):
    status = main(["select", "--json", "--available", "native,docker,e2b", *hints.split()])
    choice = json.loads(capsys.readouterr().out)
    assert [choice["provider"], *choice["fallbacks"]] == order
    assert (status, choice["version"]) == (int(order == [None]), 1)


def test_select_probes_and_lists_skipped_providers(capsys):
    assert main(["select", "--json", "--prefer", "speed"]) == 0
    choice = json.loads(capsys.readouterr().out)
    assert choice["provider"] == "native" and choice["mechanism"]
    assert list(choice["passed_over"]) == ["e2b", "daytona", "cubesandbox", "kubernetes", "docker"]
    assert "E2B_API_KEY" in choice["passed_over"]["e2b"]["fix"]


def test_the_reason_explains_a_provider_that_did_not_come_first(capsys):
    main(["select", "--duration", "45"])
    assert (
        capsys.readouterr()
        .out.splitlines()[1]
        .endswith("fell back to native from e2b, daytona, cubesandbox, kubernetes")
    )
    main(["select", "--duration", "2"])
    assert capsys.readouterr().out.splitlines()[1].endswith("prefers a local provider")


@pytest.mark.parametrize(
    ("hints", "advice"),
    [
        ("--image alpine", "drop --image"),
        ("--gpu", "list it in --gpu-providers"),
        ("--network on", "add --auto"),
    ],
)
def test_advice_names_the_commands_flags(capsys, hints, advice):
    main(["select", "--available", "native", *hints.split()])
    assert advice in capsys.readouterr().out


@pytest.mark.parametrize("bad", ["--duration=soon", "--available=e3b", "--provider=native,e2b"])
def test_bad_values_are_named(capsys, bad):
    assert main(["select", bad]) == 2
    assert "{}={!r}".format(*bad.split("=")) in capsys.readouterr().err


def test_the_documented_example(capsys):
    (example,) = (
        text for text in read_examples("providers.md", "console") if "sandbox select" in text
    )
    command_line, printed = example.split("\n", 1)
    main(shlex.split(command_line)[2:])
    assert capsys.readouterr().out == printed
