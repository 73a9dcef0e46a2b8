import json
import shlex
from pathlib import Path

import pytest

from pytest_sandbox.cli import main
from pytest_sandbox.reporting import files, record
from pytest_sandbox.reporting.record import Column, Record, as_json
from tests.reporting.samples import make_column, make_matrix, read_examples

GOOD = as_json(Record([make_column("native", t="passed")]))


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        return main(["matrix", *arguments]), *capsys.readouterr()

    return run


def save_report(path, *columns):
    files.write_reports(Record(list(columns)), [path])


def parse_states(output):
    return {entry["name"]: entry["state"] for entry in json.loads(output)["columns"]}


def test_the_default_matrix_is_free_and_on_one_line(command):
    status, out, _ = command()
    assert (status, out.count("\n")) == (0, 1)
    assert [entry["job"] for entry in json.loads(out)["include"]] == ["native", "docker"]


@pytest.mark.parametrize(
    ("names", "namespace", "is_included"),
    [("all", "", False), ("all", "tests", True), ("all,kubernetes", "", True)],
)
def test_all_has_kubernetes_only_by_choice(command, monkeypatch, names, namespace, is_included):
    monkeypatch.setenv("SANDBOX_KUBERNETES_NAMESPACE", namespace)
    jobs = [entry["job"] for entry in json.loads(command("--provider", names)[1])["include"]]
    assert ("e2b" in jobs, "kubernetes" in jobs) == (True, is_included)


def test_the_documented_matrix(command):
    (example,) = (text for text in read_examples("matrix.md", "console") if '"include"' in text)
    command_line, printed = example.split("\n", 1)
    assert json.loads(command(*shlex.split(command_line)[3:])[1]) == json.loads(printed)


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        ("--provider dokcer", "Did you mean 'docker'?"),
        ("--provider ''", "Choose from"),
        ("--python '3.12;x'", "such as 3.12"),
        ("--simulate awz", "'aws'"),
        ("--report r.md", "--merge"),
        ("--merge a.json --report r.pdf", ".json, .md, .html"),
        ("--merge a.json --expect ''", "names no job"),
        ("--merge a.json --expect '{\"include\": [1]}'", "names no job"),
    ],
)
def test_bad_arguments(command, arguments, advice):
    status, _, err = command(*shlex.split(arguments))
    assert status == 2 and advice in err


def test_the_test_that_fails_in_one_job_comes_first(command):
    save_report(
        "r/native.json",
        make_column("native", a="passed", z="passed"),
        make_column("host", h="passed"),
    )
    save_report("r/deeper/docker.json", make_column("docker", a="passed", z="failed"))
    status, out, err = command("--merge", "r", "--expect", "native,docker", "--report", "s.md")
    assert out.splitlines()[:3] == ["native   docker   test", "passed   FAILED   z", ""]
    assert (status, err) == (1, "pytest-sandbox: 1 test failed\n")
    assert "| `z` | passed | **failed** |" in Path("s.md").read_text()


@pytest.mark.parametrize("way", ["path", "names", "matrix", "flags"])
def test_a_job_without_a_report_is_missing(command, way):
    save_report("native.json", make_column("native", a="passed"))
    arguments = {
        "path": ["docker.json"],
        "names": ["--expect", "native,docker"],
        "matrix": ["--expect", command()[1]],
        "flags": ["--provider", "native,docker"],
    }
    status, out, err = command("--json", "--merge", "native.json", *arguments[way])
    assert parse_states(out) == {"native": "complete", "docker": "missing"}
    assert status == 1 and "docker is missing" in err


@pytest.mark.parametrize(
    ("columns", "status"),
    [
        ([make_column("a", t="passed"), Column("b", "skipped", "no key")], 0),
        ([make_column("a", t="passed"), make_column("b", t="skipped")], 0),
        ([make_column("a", t="passed"), Column("b", "incomplete", "interrupted")], 1),
        ([make_column("a", t="error")], 1),
        ([Column("a", "skipped", "no key")], 1),
        ([], 1),
    ],
)
def test_exit_status(command, columns, status):
    for job in columns:
        save_report(f"{job.name}.json", job)
    assert command("--merge", ".")[0] == status


@pytest.mark.parametrize(
    ("job", "pythons", "status"),
    [
        ("docker-3.13", ["3.11.2"], 1),
        ("docker-3.13", ["3.11.2", "3.13.0"], 1),
        ("docker-3.13", ["3.13.0", "3.13.1"], 0),
        ("docker-3.1", ["3.13.0"], 1),
        ("docker-3.13.1", ["3.13.10"], 1),
        ("docker-3.14t", ["3.14.0rc1"], 0),
        ("e2b-pypy-3.11", ["3.12.1"], 1),
        ("simulate-aws-xen-3.13", ["3.11.2"], 1),
        ("theirs-3.13", ["3.11.2"], 1),
        ("alpine-3.19", ["3.11.2"], 0),
        ("docker-28.2", ["3.11.2"], 0),
    ],
)
def test_a_job_named_for_a_python_fails_on_another(command, job, pythons, status):
    job_column = make_column("theirs", t="passed")
    job_column.pythons = pythons
    save_report(f"r/{job}.json", job_column, make_column("host", h="passed"))
    actual, out, _ = command("--merge", "r")
    assert (actual, f"but ran on {pythons[0]}." in out) == (status, bool(status))


def test_jobs_with_one_name_stay_apart_and_a_merge_can_be_merged(command):
    save_report("linux/r.json", make_column("native", t="passed"))
    save_report("mac/r.json", make_column("native", t="failed"))
    for name in ("old", "new"):
        files.write_reports(
            make_matrix(make_column("e2b", t="passed"), make_column(name, t="passed")),
            [f"m/{name}.json"],
        )
    command("--merge", "linux", "mac", "m", "linux/r.json", "--report", "all.json")
    status, out, _ = command("--merge", "all.json", "--json")
    assert list(parse_states(out)) == ["linux/r", "mac/r", "new/e2b", "new", "old/e2b", "old"]
    assert status == 1


def test_an_earlier_merge_does_not_replace_a_missing_job(command):
    for name in ("native", "docker"):
        save_report(f"{name}.json", make_column(name, t="passed"))
    arguments = ["--merge", ".", "--expect", "native,docker", "--report", "all.json", "--json"]
    assert command(*arguments)[0] == 0
    Path("docker.json").unlink()
    assert parse_states(command(*arguments)[1]) == {"native": "complete", "docker": "missing"}


def test_the_merge_that_nox_wrote_counts_only_where_it_is_alone(command):
    save_report("a/native.json", make_column("native", t="passed"))
    files.write_reports(
        make_matrix(make_column("native", t="passed"), make_column("old", t="passed")),
        ["a/_merged.json"],
    )
    files.write_reports(make_matrix(make_column("e2b", t="failed")), ["b/_merged.json"])
    assert list(parse_states(command("--merge", ".", "--json")[1])) == ["native", "e2b"]
    assert list(parse_states(command("--merge", "a/_merged.json", "--json")[1])) == [
        "native",
        "old",
    ]


DAMAGED = {
    "truncated": (GOOD[:-20], "cut short"),
    "empty": ("", "cut short"),
    "binary": ("\xff\xfe\xfd", "not JSON"),
    "deep": ("[" * 100_000, "not JSON"),
    "foreign": ('{"tests": []}', "did not write it"),
    "list": ("[]", "did not write it"),
    "newer": (GOOD.replace('"version": 1', '"version": 2'), "version is 2"),
    "outcome": (GOOD.replace('"outcome": "passed"', '"outcome": "fine"'), "outcome is"),
    "number": (GOOD.replace('"cost": 0.0', '"cost": NaN'), "cost is"),
    "shape": (GOOD.replace('"remarks": []', '"remarks": [{}]'), "remarks is"),
    "lacking": (GOOD.replace('"state": "complete",', ""), "state is"),
    "added": (GOOD.replace('"pythons": []', '"pythons": 3.11'), "pythons is"),
    "large": (GOOD + " " * (2 << 20), "over the limit of 1 MB"),
}


@pytest.mark.parametrize("damage", DAMAGED)
def test_a_file_that_is_no_report_is_named(command, monkeypatch, damage):
    monkeypatch.setattr(record, "SIZE_LIMIT", 1 << 20)
    content, phrase = DAMAGED[damage]
    Path("good.json").write_text(GOOD)
    Path("bad.json").write_text(content, "latin-1")
    status, out, err = command("--merge", ".")
    assert (status, out) == (2, "")
    assert "'bad.json'" in err and phrase in err
