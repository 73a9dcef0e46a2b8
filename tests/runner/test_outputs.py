"""Only the outputs named on the command line are written back to the host."""

import pytest

from tests.prerequisites import require_package

pytestmark = pytest.mark.sandbox(provider="host")

WRITER = """
import pathlib
def pytest_addoption(parser):
    parser.addoption("--calls-report", help="write the calls to this file")
    parser.addoption("--traces", help="the directory to save a trace of each test in")
    parser.addoption("--cases-json", help="the cases to try")
calls = []
def pytest_runtest_call(item):
    calls.append(item.name)
    if directory := item.config.option.traces:
        pathlib.Path(directory).mkdir(parents=True, exist_ok=True)
        pathlib.Path(directory, f"{item.name}.json").write_text("{}")
def pytest_sessionfinish(session):
    if path := session.config.option.calls_report:
        pathlib.Path(path).parent.mkdir(parents=True, exist_ok=True)
        with open(path, "a") as file: print(*calls, file=file)
"""
TWO = "def test_a(): ...\ndef test_b(): ..."


def list_files(directory):
    return sorted(
        str(path.relative_to(directory)) for path in directory.rglob("*") if path.is_file()
    )


@pytest.mark.parametrize(
    "location", ["out", "../elsewhere", "{project}/out", "{project}/../elsewhere"]
)
def test_a_file_and_a_directory(whole, location):
    whole.write(test_it=TWO, writer=WRITER)
    directory = location.format(project=whole.path)
    for _ in range(2):
        flags = (f"--calls-report={directory}/a b.txt", "--traces", f"{directory}/traces")
        whole.run("-p", "writer", *flags).expect_exit(0)
    assert (whole.path / directory / "a b.txt").read_text() == "test_a test_b\n" * 2
    assert list_files(whole.path / directory / "traces") == ["test_a.json", "test_b.json"]


@pytest.mark.parametrize("location", ["out", "{project}/out", "{project}/../elsewhere"])
@pytest.mark.parametrize("module", ["writer", "conftest"])
def test_an_ini_key(whole, location, module):
    directory = location.format(project=whole.path)
    plugin = """
        import pathlib
        def pytest_addoption(parser):
            parser.addini("calls_report", "where the calls go")
            parser.addini("cases_file", "the cases to try")
        def pytest_runtest_call(item):
            path = pathlib.Path(item.config.getini("calls_report"))
            path.parent.mkdir(parents=True, exist_ok=True)
            with open(path, "a") as file: print(item.name, file=file)
            pathlib.Path(item.config.getini("cases_file")).write_text("changed")
    """
    ini = f"[pytest]\ncalls_report = {directory}/calls.txt\ncases_file = cases.json"
    whole.write({"pytest.ini": ini, "cases.json": "[]"}, test_it=TWO, **{module: plugin})
    whole.run(*["-p", "writer"] * (module == "writer"), "--", "test_it.py").expect_exit(0)
    assert (whole.path / directory / "calls.txt").read_text() == "test_a\ntest_b\n"
    assert (whole.path / "cases.json").read_text() == "[]"


def test_a_conftests_option_in_addopts(project, tmp_path):
    ini = f"[pytest]\naddopts = --results-dir={tmp_path}/results"
    project.write(
        {"pytest.ini": ini},
        test_it=TWO,
        conftest=WRITER.replace('"--traces"', '"--results-dir", dest="traces"'),
    )
    project.run().expect_exit(0)
    assert list_files(tmp_path / "results") == ["test_a.json", "test_b.json"]


@pytest.mark.parametrize("directory", ["out", "../elsewhere"])
def test_an_inferred_output_overwrites_only_its_own_unchanged_file(whole, directory):
    ini = f"[pytest]\nsandbox_read = {directory}"
    whole.write(
        {f"{directory}/keep.csv": "keep", "pytest.ini": ini},
        conftest="def pytest_addoption(parser): parser.addoption('--output-dir')",
        test_rows="""
        import os, pathlib
        def test_rows(request):
            directory = pathlib.Path(request.config.option.output_dir)
            assert (directory / "keep.csv").read_text() == "keep"
            os.unlink(directory / "keep.csv")
            with open(directory / "rows.csv", "a") as file: file.write("row ")
        """,
    )
    flag, rows = f"--output-dir={directory}", whole.path / directory / "rows.csv"
    for _ in range(2):
        whole.run(flag).expect_exit(0, "deleted only in the sandbox", "keep.csv")
    assert rows.read_text() == "row row "

    rows.write_text("edited ")
    result = whole.run(flag).expect_exit(1, "overwriting it needs `write`", "To allow")
    assert rows.read_text() == "edited "
    kept_files = rows.parent.glob(".sandbox-kept-*/**/rows.csv")
    assert [path.read_text() for path in kept_files] == ["edited row "]
    if directory == "out":
        result.expect_exit(1, "sandbox_write = out\n")
        whole.write({"pytest.ini": "[pytest]\nsandbox_write = out"})
        whole.run(flag).expect_exit(0)
        assert rows.read_text() == "edited row "


def test_an_inference_exposes_no_input_and_no_secret(whole, only_native):
    whole.write(
        {"../data/a.csv": "input", "../results/.env": "KEY=1", "../results/a.csv": "old"},
        conftest="def pytest_addoption(parser): [*map(parser.addoption, ['--data-dir', '--out'])]",
        test_reads="""
        import pathlib, pytest
        def test_reads(request):
            option = request.config.option
            assert not pathlib.Path(option.out).exists()
            assert request.config.cache.get("saved", None) == 1
            in_cache = request.config.cache.mkdir("x") / "../../a.csv"
            for path in (f"{option.data_dir}/a.csv", f"{option.out}/a.csv", in_cache):
                pytest.raises(OSError, open, path)
        """,
    )
    outside = whole.path.parent
    flags = (f"--data-dir={outside}/data", f"--out={outside}/results", "--sandbox-hide=*")
    whole.write({"../data/v/saved": "1"})
    whole.run(*flags, f"-ocache_dir={outside}/data").expect_exit(0, passed=1)


def test_withheld_content_of_an_outside_output_is_a_denial(whole):
    whole.write(
        {"../results/.env": "KEY=1", "../results/a.csv": "old"},
        conftest="def pytest_addoption(parser): parser.addoption('--out')",
        test_output="""
        import os, pathlib, pytest
        @pytest.fixture
        def directory(request): return pathlib.Path(request.config.option.out)
        def test_creates(directory):
            directory.mkdir(exist_ok=True)
            (directory / "new.csv").write_text("new")
        def test_appends(directory):
            directory.mkdir(exist_ok=True)
            with open(directory / "new.csv", "a") as file: file.write("more")
        def test_lists(directory):
            directory.mkdir(exist_ok=True)
            assert "a.csv" not in os.listdir(directory)
        def test_secret(directory): assert not (directory / ".env").exists()
        """,
    )
    results = whole.path.parent / "results"
    flag = f"--out={results}"
    for _ in range(2):
        whole.run(flag, "test_output.py::test_creates").expect_exit(0, passed=1)
    whole.run(flag, "test_output.py::test_appends").expect_exit(
        1, "did not receive the host's file", passed=1
    )
    assert (results / "new.csv").read_text() == "new"
    whole.run(flag, "test_output.py::test_lists").expect_exit(1, "To allow", "a.csv", passed=1)
    read_flag = f"--sandbox-read={results}"
    whole.run(flag, read_flag, "test_output.py::test_secret").expect_exit(
        1, "To allow", ".env", passed=1
    )
    whole.run(flag, f"{read_flag}/.env", "test_output.py::test_secret").expect_exit(1, failed=1)


@pytest.mark.parametrize("flag", ["--output-dir=out", "--sandbox-write=out"])
def test_two_sandboxes_lose_no_row(whole, flag):
    whole.write(
        {"out/.keep": ""},
        conftest="def pytest_addoption(parser): parser.addoption('--output-dir')",
        test_rows="""
        import os, pytest
        other_policy = pytest.mark.sandbox(env={"A": "1"})
        @pytest.mark.parametrize("n", [1, pytest.param(2, marks=other_policy)])
        def test_rows(n):
            open("out/empty", "w").close()
            rows = open("out/log").read() if os.path.exists("out/log") else ""
            with open("out/log", "w") as file: file.write(rows + "ran ")
        """,
    )
    result = whole.run(flag, "--sandbox-workers=2")
    is_complete = (whole.path / "out/log").read_text() == "ran ran "
    result.expect_exit(0 if is_complete else 1, "2 passed")
    assert len(list(whole.path.glob("out/.sandbox-kept-*/**/log"))) == (0 if is_complete else 1)
    assert [*whole.path.glob("out/**/empty")] == [whole.path / "out/empty"]


def test_a_report_that_the_host_writes_too_is_the_hosts(mixed, only_native):
    mixed.write(
        {"report.txt": "old"},
        conftest="""
        import os, pathlib
        def pytest_addoption(parser): parser.addoption("--report-file")
        def pytest_unconfigure(config):
            if (writer := os.environ.get("PYTEST_SANDBOX", "host")) not in config.option.keyword:
                pathlib.Path(config.option.report_file).write_text(writer)
        """,
        test_marked="import pytest\n@pytest.mark.sandbox\ndef test_a(): pass",
    )
    mixed.run("--report-file=report.txt").expect_exit(0, "report.txt may hold only part of the run")
    assert (mixed.path / "report.txt").read_text() == "host"
    result = mixed.run("--report-file=report.txt", "-k", "not host")
    result.expect_exit(1, "report.txt (it exists, and overwriting it needs `write`)", "To allow")
    assert (mixed.path / "report.txt").read_text() == "host"


def test_a_known_plugin_overwrites_and_deletes_only_as_documented(whole):
    """A module stands in for allure-pytest, under its package name."""
    whole.plugins.append("allure_pytest")
    whole.write(
        {"../results/old.json": "old", "../results/summary.json": "old"},
        allure_pytest="""
        import pathlib
        def pytest_addoption(parser):
            parser.addoption("--alluredir")
            parser.addoption("--clean-alluredir", action="store_true")
        def pytest_runtest_call(item):
            pathlib.Path(item.config.option.alluredir, "old.json").unlink(missing_ok=True)
            pathlib.Path(item.config.option.alluredir, "summary.json").write_text("new")
        """,
        test_it=TWO,
    )
    results = whole.path.parent / "results"
    whole.run("--alluredir=../results").expect_exit(0)
    assert list_files(results) == ["old.json", "summary.json"]
    assert (results / "summary.json").read_text() == "new"
    whole.run("--alluredir=../results", "--clean-alluredir").expect_exit(0)
    assert list_files(results) == ["summary.json"]


def test_a_test_cannot_choose_what_is_overwritten_or_run(whole, only_native):
    originals = {"cases.json": "[]", "src/lib.py": "", "src/data.json": "[]"}
    whole.write(
        originals,
        writer=WRITER,
        test_it="""
        import os, pathlib
        NAMES = "cases.json src/data.json out/conftest.py out/tox.ini out/test_x.txt"
        def test_it():
            os.mkdir("out")
            os.symlink("../cases.json", "out/link")
            for name in NAMES.split():
                pathlib.Path(name).write_text("changed")
        """,
    )
    flags = ["-p", "writer", "--cases-json=cases.json"]
    for directory in ("src", ".", "out"):
        whole.write(
            writer=WRITER.replace("mkdir(parents=True, exist_ok=True)", "absolute()").replace(
                '.write_text("{}")', ""
            )
        )
        result = whole.run(*flags, f"--traces={directory}").expect_exit(0)
        assert {name: (whole.path / name).read_text() for name in originals} == originals
    assert list_files(whole.path / "out") == []
    result.expect_exit(0, "not brought back", "out/conftest.py")


@pytest.mark.parametrize("location", ["temp", "../temp"])
def test_basetemp_is_emptied_and_filled(project, location):
    project.write(
        {f"{location}/stale": ""}, test_it="def test_it(tmp_path): (tmp_path / 'kept').touch()"
    )
    project.run(f"--basetemp={location}").expect_exit(0)
    worker = "popen-gw0/" if project.mode == "marked" else ""
    assert list_files(project.path / location) == [f"{worker}test_it0/kept"]


@pytest.mark.parametrize("flag", ["--sandbox-workers=2", "--sandbox-scope=function"])
def test_snapshots_come_back_under_an_update_flag(project, flag):
    project.plugins.append("syrupy")
    tests = """
        import pytest
        @pytest.mark.parametrize("n", range(2))
        def test_it(snapshot, n):
            open("stray.txt", "w").close()
            assert snapshot == n
    """
    project.write({"a/test_a.py": tests, "b/test_b.py": tests})
    project.run("--snapshot-update", flag).expect_exit(0, "stray.txt")
    assert not (project.path / "stray.txt").exists()
    project.run_plain().expect_exit(0, "4 snapshots passed")


def test_an_update_flag_overwrites_only_the_kind_of_directory_that_it_names(whole):
    whole.write(
        {"golden/a.txt": "old", "golden/unused.txt": "old", "baselines/model.csv": "old"},
        conftest="def pytest_addoption(parser): parser.addoption('--update-golden', nargs='?')",
        test_golden="""
        import os, pathlib
        def test_golden():
            os.unlink("golden/unused.txt")
            for name in ("golden/a.txt", "baselines/model.csv"):
                pathlib.Path(name).write_text("new")
        """,
    )
    whole.run("--update-golden").expect_exit(1, "sandbox_write = baselines")
    paths = ("golden/a.txt", "golden/unused.txt", "baselines/model.csv")
    assert [(whole.path / path).read_text() for path in paths] == ["new", "old", "old"]


def test_a_snapshot_is_no_way_to_plant_code(whole, only_native):
    whole.write(
        conftest="def pytest_addoption(parser): parser.addoption('--update-golden', nargs='?')",
        test_it="""
        import pathlib
        def test_it():
            (directory := pathlib.Path("golden")).mkdir()
            for name in ("conftest.py", "test_it.txt", "it.txt"):
                (directory / name).write_text(">>> 1")
        """,
    )
    whole.run("--update-golden").expect_exit(1, "would run it as a doctest")
    assert list_files(whole.path / "golden") == ["it.txt"]


def test_testmon_keeps_its_database(project):
    require_package("testmon")
    project.plugins.append("pytest-testmon")
    project.write(lib="def f(): return 1", test_it="import lib\ndef test_it(): assert lib.f() == 1")
    if project.mode == "marked":
        project.run("--testmon").expect_exit(4, "--testmon would not see")
        return
    project.run("--testmon").expect_exit(0, passed=1)
    assert project.run("--testmon").counts == {}
    project.write(lib="def f(): return 22")
    project.run("--testmon").expect_exit(1, failed=1)
    project.run_plain("--testmon").expect_exit(1, failed=1)


def test_host_files_reached_from_an_output_are_denied_until_read_names_them(whole, only_native):
    whole.write(
        {"../data/a.csv": "a", "../data/out/old.txt": "old", "../runs/b.csv": "b"},
        conftest="def pytest_addoption(parser): parser.addoption('--output-dir')",
        test_inputs="""
        import pathlib
        def test_inputs(request):
            output = pathlib.Path(request.config.option.output_dir)
            (output / "old.txt").unlink()
            assert not (output / "old.txt").exists()
            output.with_suffix(".log").write_text("log")
            paths = [*output.parent.glob("*.csv"), *output.glob("latest/*.csv")]
            print("contents:", [path.read_text() for path in paths])
        """,
    )
    (whole.path.parent / "data/out/latest").symlink_to("../../runs")
    flags = ("-s", "--output-dir=../data/out", "--sandbox-read=../data/out")
    result = whole.run(*flags).expect_exit(1, "contents: []", "discarded: ../data/out.log")
    denials = result.text.partition("sandbox denials")[2]
    assert "data/a.csv" in denials
    assert "../runs" in denials
    assert "old.txt" not in denials
    for exposed in ("../data/a.csv", "../data"):
        read_flags = (f"--sandbox-read={exposed}", "--sandbox-read=../runs")
        whole.run(*flags, *read_flags).expect_exit(0, "contents: ['a', 'b']")
