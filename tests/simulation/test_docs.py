"""The examples in the pages on detection and simulation."""

import re
import sys
from pathlib import Path

import pytest

from pytest_sandbox import cli
from tests.detection.signals_page import render_page

DOCS = Path(__file__).parents[2] / "docs"


def read_code_blocks(name, language):
    return re.findall(f"```{language}\n(.*?)```", (DOCS / name).read_text(), re.DOTALL)


@pytest.mark.sandbox(provider="host")
def test_the_python_examples_pass(pytester):
    examples = read_code_blocks("detection.md", "python") + read_code_blocks(
        "simulation.md", "python"
    )
    pytester.makepyfile(**{f"test_{number}": code for number, code in enumerate(examples)})
    pytester.makefile(".toml", acme=read_code_blocks("simulation.md", "toml")[0])
    pytester.makeini("[pytest]\nsandbox_profiles = acme.toml")
    # The per-profile example calls detect(), which has no rule for the page's acme profile.
    chosen = "not (everywhere and acme)"
    if sys.platform == "win32":  # real simulation needs the native provider
        chosen += " and not any_program"
    outcomes = pytester.runpytest_subprocess("-k", chosen).parseoutcomes()
    assert outcomes["passed"] > 80
    assert not outcomes.keys() & {"failed", "errors", "skipped"}


def test_the_commands_output(fake_provider, capsys):
    fake_provider("fly.io")
    cli.main(["detect"])
    assert read_code_blocks("detection.md", "console") == [
        f"$ pytest-sandbox detect\n{capsys.readouterr().out}"
    ]


def test_the_signals_page_is_current():
    assert (DOCS / "signals.md").read_text() == render_page()
