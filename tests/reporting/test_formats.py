"""One record in each format."""

import json
from html.parser import HTMLParser
from pathlib import Path

import pytest

from pytest_sandbox.reporting import files, grid
from pytest_sandbox.reporting.markdown import as_markdown
from pytest_sandbox.reporting.merging import merge_reports
from pytest_sandbox.reporting.page import as_html
from pytest_sandbox.reporting.record import Column, Result, as_json, load_record
from pytest_sandbox.reporting.terminal import format_grid
from tests.prerequisites import require_package
from tests.reporting.samples import make_column, make_matrix, read_examples

#: Text with special characters, and its expected rendering (None if unchanged).
SPECIAL_TEXTS = {
    "<script>alert(1)</script>": None,
    '"><img src=x>&amp;</pre></details>': None,
    "a|b\\|c||": None,
    "`one` ``two`` ````four````": None,
    "[link](x) ![i](x) *b* _i_ @name #1 $x$": None,
    "naïve 日本語": None,
    "\x1b[2J\x1b]0;title\x07\x9b": r"\x1b[2J\x1b]0;title\x07\x9b",
    "a\rb\x00\u202e\u2028\udcff": r"a\rb\x00\u202e\u2028\udcff",
}
each_special_text = pytest.mark.parametrize("text", SPECIAL_TEXTS, ids=range(len(SPECIAL_TEXTS)))


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.texts, self.attributes = [], [], []
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, [name for name, _ in attributes]))
        self.attributes.append(dict(attributes))

    def handle_data(self, data):
        self.texts.append(data.strip())


def make_record_with_text(text):
    result = Result("failed", text, text, 1.0, text, text)
    special = Column(text, "incomplete", text, [text], 0.5, 0.01, [text], {text: result})
    special.pythons, special.simulated, special.started = [text], {text: 1}, text
    return make_matrix(special, make_column("other", **{text: "passed"}))


def as_text(record):
    return "\n".join(format_grid(record))


def render_markdown(record):
    require_package("markdown_it")
    from markdown_it import MarkdownIt

    return MarkdownIt("commonmark").enable("table").render(as_markdown(record))


@each_special_text
@pytest.mark.parametrize("render", [as_html, render_markdown])
def test_text_adds_no_markup(render, text):
    page, plain = (
        Page(render(make_record_with_text(value)).encode().decode()) for value in (text, "plain")
    )
    assert page.tags == plain.tags
    assert page.texts == [
        node.replace("plain", SPECIAL_TEXTS[text] or text) for node in plain.texts
    ]


@each_special_text
def test_text_cannot_drive_a_terminal(text):
    lines = list(format_grid(make_record_with_text(text)))
    assert all(line.isprintable() for line in lines)
    assert lines[1].endswith(f"  {SPECIAL_TEXTS[text] or text}")


@each_special_text
def test_json_keeps_text_exactly(text, tmp_path):
    files.write_reports(make_record_with_text(text), [tmp_path / "r.json"])
    assert load_record(str(tmp_path / "r.json")) == make_record_with_text(text)


def test_a_failure_cannot_leave_its_fence():
    record = make_matrix(make_column("a", t="failed"))
    record.columns[0].results["t"].text = "```\n# title\n````\n<b>"
    assert "```\n# title\n````\n<b>" in Page(render_markdown(record)).texts


def test_failing_differences_sort_first():
    record = make_matrix(
        make_column(
            "a", same="passed", broken="failed", skips="passed", odd="passed", pin="passed"
        ),
        make_column("b", same="passed", broken="failed", skips="skipped", odd="error"),
        Column("c", "missing"),
    )
    assert [(row.test, *row.cells) for row in grid.build_rows(record)] == [
        ("odd", "passed", "error", "missing"),
        ("skips", "passed", "skipped", "missing"),
        ("broken", "failed", "failed", "missing"),
        ("same", "passed", "passed", "missing"),
        ("pin", "passed", "-", "missing"),
    ]


def test_the_page_fetches_nothing_and_shows_start_up_and_cost():
    page = Page(as_html(make_record_with_text("plain")))
    assert not [attributes for attributes in page.attributes if attributes.keys() & {"src", "href"}]
    assert {"0.50 s", "$0.0100"} <= set(page.texts)


def test_ten_thousand_failures():
    results = {f"t{index}": Result("failed", text="語" * 5000) for index in range(10_000)}
    record = make_matrix(*(Column(name, results=results) for name in "ab"))
    assert len(as_markdown(record).encode()) < 1 << 20
    assert "and 9,960 more, which -v and the HTML report show" in format_grid(record)
    assert len(list(format_grid(record, show_all=True))) > 10_000


def test_many_differences_hide_no_failure():
    tests = [f"t{index}" for index in range(600)]
    record = make_matrix(
        make_column("a", **dict.fromkeys(tests, "passed"), everywhere="failed", once="passed"),
        make_column("b", **dict.fromkeys(tests, "skipped"), everywhere="failed", once="error"),
    )
    page = Page(as_html(record))
    assert [attributes["id"] for attributes in page.attributes if "checked" in attributes] == [
        "all"
    ]
    ids = ["once", "everywhere", *tests]
    assert [node for node in page.texts if node in ids] == ids
    for text in (as_text(record), as_markdown(record)):
        assert "once" in text and "everywhere" in text and "t599" not in text


@pytest.mark.parametrize("render", [as_html, render_markdown])
def test_a_column_says_what_it_tested_and_when(render):
    record = make_matrix(
        make_column("a", t="passed", u="passed"), make_column("b", t="passed", u="passed")
    )
    a, b = record.columns
    a.commit, a.started, a.seconds = "0123456789" * 4, "2026-01-31T09:30:59Z", 1234.56
    a.simulated, b.simulated = {"aws": 2}, {"gcp": 1}
    expected = {"01234567", "2026-01-31 09:30", "1,234.6 s", "aws", "gcp (1 of 2)"}
    assert expected <= set(Page(render(record)).texts)


@pytest.mark.parametrize("render", [as_json, as_html, as_markdown, as_text])
def test_every_format_names_pythons_and_differing_commits(render):
    record = make_matrix(*(make_column(name, t="passed") for name in "abcd"))
    a, b, c, _ = record.columns
    a.pythons, b.pythons = ["3.11.2"], ["3.12.1", "3.13.0"]
    a.commit = b.commit = c.commit = "1" * 40
    assert all(version in render(record) for version in ("3.11.2", "3.12.1", "3.13.0"))
    assert "different commits" not in render(record)
    b.commit = "2" * 40
    assert "different commits: 11111111 (a, c); 22222222 (b)" in render(record)


def is_superset(new, old):
    if isinstance(old, dict):
        return all(is_superset(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return all(is_superset(*pair) for pair in zip(new, old, strict=True))
    return new == old


@pytest.mark.parametrize("name", ["matrix", "merge", "native-3.13", "e2b"])
def test_reports_of_the_first_release_open_whole(name, tmp_path):
    """The fixture files were written by that release. Never regenerate them."""
    stored = Path(__file__).parent / "version1" / f"{name}.json"
    record = load_record(str(stored))
    files.write_reports(record, [tmp_path / f"r.{suffix}" for suffix in ("json", "md", "html")])
    assert is_superset(
        json.loads((tmp_path / "r.json").read_text()), json.loads(stored.read_text())
    )
    merged = merge_reports([stored])
    assert [column.results for column in merged.columns] == [
        column.results for column in record.columns
    ]
    assert (merged.describe_failure(), merged.list_warnings()) == (record.describe_failure(), [])


def test_the_documented_record_is_what_we_write(tmp_path):
    (example,) = read_examples("reports.md", "json")
    (tmp_path / "r.json").write_text(example)
    assert json.loads(as_json(load_record(str(tmp_path / "r.json")))) == json.loads(example)
