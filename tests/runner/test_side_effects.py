"""What each test leaves behind: in the summary, the audit and the reports, and with `fail_on`."""

import json
import re

import pytest

pytestmark = pytest.mark.sandbox(provider="host")

SUITE = """
    import multiprocessing, os, pytest, shutil, sqlite3, subprocess, sys
    from pathlib import Path

    def start_process(*argv):
        return subprocess.Popen(argv, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

    @pytest.fixture(scope="module")
    def tidy():
        original = Path("data/settings").read_text()
        Path("data/settings").write_text("changed")
        os.mkdir("work")
        server = start_process("sleep", "301")
        yield
        server.terminate()
        shutil.rmtree("work")
        Path("data/settings").write_text(original)

    @pytest.fixture(scope="session")
    def untidy():
        Path("fixture.db").touch()

    @pytest.fixture
    def temporary_file():
        Path("temporary").touch()
        yield
        os.unlink("temporary")

    def test_clean(tmp_path, temporary_file, pytestconfig):
        (tmp_path / "scratch").touch()
        sqlite3.connect("data/empty.db").execute("select 1").connection.close()
        Path("data/deep/er/file").touch()
        multiprocessing.get_context("spawn").Lock()
        os.makedirs("cache/entries")
        Path("cache/CACHEDIR.TAG").touch()

    def test_project():
        subprocess.run("echo more >> data/deep/er/file; mkdir -p new/empty", shell=True)
        shutil.rmtree("old")

    def test_home():
        subprocess.run("echo alias >> ~/.bashrc; touch ~/.new", shell=True)

    def test_daemon():
        code = "import subprocess; subprocess.Popen(['sleep', '300'], start_new_session=True)"
        subprocess.run([sys.executable, "-c", code])

    def test_with_fixtures(untidy, tidy):
        Path("work/file").touch()

    class TestOverride:
        @pytest.fixture(scope="module")
        @staticmethod
        def tidy(tidy):
            yield

        def test_deferred(self, tidy):
            Path("deferred <b>").touch()

    def test_last(): ...
"""
EXPECTED = {
    ("test_project", "project-write", "modified", "data/deep/er/file"),
    ("test_project", "project-write", "created", "new/empty/"),
    ("test_project", "project-write", "deleted", "old/file"),
    ("test_home", "home-write", "created", "~/.bashrc"),
    ("test_home", "home-write", "created", "~/.new"),
    ("test_daemon", "process", "running", "sleep 300"),
    ("session fixture 'untidy'", "project-write", "created", "fixture.db"),
    ("test_deferred", "project-write", "created", "deferred <b>"),
}


def write_suite(project, tmp_path):
    files = ("data/settings", "data/empty.db", "data/deep/er/file", "old/file")
    project.write(dict.fromkeys(files, ""), test_effects=SUITE)
    (home := tmp_path / "home").mkdir()
    (home / ".bashrc").touch()
    project.env["HOME"] = str(home)


def read_side_effects(project):
    (column,) = json.loads((project.path / "report.json").read_text())["columns"]
    return column["side_effects"]


def summarize_effect(effect):
    owner = effect["fixture"] or effect["test"].rpartition("::")[2]
    return owner, effect["kind"], effect["action"], effect["subject"]


def test_effects_are_attributed_and_reported(project, tmp_path):
    write_suite(project, tmp_path)
    reports = [f"--sandbox-report=report.{suffix}" for suffix in ("json", "md", "html")]
    result = project.run(*reports, "--sandbox-hide=*")
    result.expect_exit(0, "8 side effects would have stayed on the host", "and 2 more", passed=7)
    effects = read_side_effects(project)
    assert sorted(map(summarize_effect, effects)) == sorted(EXPECTED)
    overwritten = {effect["subject"] for effect in effects if effect["exists_on_host"]}
    assert overwritten == {"~/.bashrc", "data/deep/er/file", "old/file"}
    assert "`created deferred <b>`" in (project.path / "report.md").read_text()
    assert "created deferred &lt;b&gt;" in (project.path / "report.html").read_text()


@pytest.mark.parametrize(
    "mechanism", ["", pytest.param("landlock", marks=pytest.mark.own_mechanism)]
)
def test_fail_on_makes_errors_of_the_responsible_tests(whole, tmp_path, mechanism, provider):
    if mechanism:
        if provider != "native":
            pytest.skip("the mechanism is chosen only on native")
        whole.env["PYTEST_SANDBOX_NATIVE"] = mechanism
    write_suite(whole, tmp_path)
    result = whole.run("--sandbox-fail-on=Project-Write, process", "--sandbox-audit")
    result.expect_exit(1, *(subject for *_, subject in EXPECTED), passed=7, error=4)
    names = {"test_project", "test_daemon", "test_with_fixtures", "test_deferred"}
    assert set(re.findall(r"(?m)^ERROR test_effects.py::(?:\w+::)?(\w+)", result.out)) == names


@pytest.mark.parametrize("scope", ["session", "function"])
def test_crashes_markers_collection_and_declared_paths(whole, scope):
    whole.write(
        {"out/.keep": ""},
        test_effects="""
        import os, pytest
        from pathlib import Path

        Path("imported").touch()
        def test_first(): Path("litter").write_text("same")
        @pytest.mark.sandbox(fail_on="all")
        def test_second(): Path("litter").write_text("same")
        def test_crash(): Path("core").touch(), os._exit(1)
        @pytest.mark.sandbox(fail_on="all", write="out", artifacts="**/*.png")
        def test_declared(): Path("out/file").touch(), Path("image.png").touch()
        """,
    )
    flags = f"--sandbox-scope={scope}", "--sandbox-allow=write", "--sandbox-report=report.json"
    whole.run(*flags).expect_exit(
        1, "ERROR test_effects.py::test_second", passed=3, failed=1, error=1
    )
    assert {summarize_effect(effect)[::3] for effect in read_side_effects(whole)} == {
        ("(collection)", "imported"),
        ("test_first", "litter"),
        ("test_second", "litter"),
        ("test_crash", "core"),
    }


def test_unknown_kind_is_a_usage_error(whole):
    whole.run("--sandbox-fail-on=home-writes").expect_exit(4, "--sandbox-fail-on", "'home-write'")
