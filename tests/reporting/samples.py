"""Records for tests, and the examples in the manual."""

import re
from pathlib import Path

from pytest_sandbox.reporting.record import Column, Record, Result

DOCS = Path(__file__).parents[2] / "docs"


def make_column(name, **outcomes):
    return Column(name, results={test: Result(outcome, name) for test, outcome in outcomes.items()})


def make_matrix(*columns):
    return Record(list(columns), matrix=True)


def read_examples(page, language):
    text = (DOCS / page).read_text("utf-8")
    return re.findall(f"(?ms)^```{language}\n(.*?)^```", text)
