"""The sessions run without a venv of their own here, so that nothing has to be installed."""

import importlib
import json
import re
import sys
from unittest import mock

import pytest

from tests.prerequisites import require_condition, require_package
from tests.providers.docker.engine import get_test_image
from tests.reporting.samples import DOCS, read_examples
from tests.runner.project import Project

require_package("nox")
sessions = importlib.import_module("pytest_sandbox.nox")
requirements = importlib.import_module("pytest_sandbox.nox.requirements")
pytestmark = pytest.mark.sandbox(provider="host")

THREE_LINES, WITH_OPTIONS = (
    code for code in read_examples("matrix.md", "python") if "add_sessions" in code
)


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path / "project", "native", "whole")
    project.env |= {"PYTEST_PLUGINS": "pytest_sandbox.plugin", "NO_COLOR": "1"}
    project.env = {name: value for name, value in project.env.items() if not name.startswith("NOX")}
    project.env["NOX_DOWNLOAD_PYTHON"] = "never"
    project.env.pop("CI", None)  # where nox itself fails a session that has no interpreter
    project.write(noxfile=THREE_LINES, test_a="def test_a(): pass")
    return project


@pytest.fixture
def no_engine(project):
    project.env["DOCKER_HOST"] = f"unix://{project.path}/none.sock"


def run(project, *arguments):
    return project.run_command([sys.executable, "-m", "nox", "--no-venv", *arguments])


def run_with_venvs(project, *arguments):
    return project.run_command([sys.executable, "-m", "nox", "-db", "venv", *arguments])


def with_options(project, options):
    project.write(noxfile=THREE_LINES.replace("()", f"({options})"))


def list_sessions(project, *arguments):
    result = project.run_command([sys.executable, "-m", "nox", "--list", "--json", *arguments])
    return {entry["session"]: entry["tags"] for entry in json.loads(result.expect_exit(0).out)}


def run_merge(project):
    command = [sys.executable, "-m", "pytest_sandbox", "matrix", "--merge", "sandbox-reports"]
    return project.run_command(command)


def test_only_free_providers_are_in_a_bare_nox(project):
    assert list(list_sessions(project)) == ["sandbox(native)", "sandbox(docker)"]
    tags_by_session = list_sessions(project, "-t", "local", "cloud", "simulated")
    assert tags_by_session["sandbox(native)"] == ["local"] and tags_by_session[
        "simulate(fly.io)"
    ] == ["simulated"]
    clouds = [name for name, tags in tags_by_session.items() if tags == ["cloud"]]
    assert clouds == ["sandbox(e2b)", "sandbox(daytona)", "sandbox(cubesandbox)"]


def test_a_ci_matrix_names_the_sessions(project):
    project.write(noxfile=WITH_OPTIONS)
    flags = ["--provider=native,docker,e2b", "--python=3.11,3.13", "--simulate=aws,gcp"]
    printed = project.run_command([sys.executable, "-m", "pytest_sandbox", "matrix", *flags]).out
    names = [entry["session"] for entry in json.loads(printed)["include"]]
    assert len(names) == 10 and set(list_sessions(project, "-s", *names)) == set(names)


def test_our_own_noxfile(project):
    tags_by_session = list_sessions(project, "-f", str(DOCS.parent / "noxfile.py"))
    assert list(tags_by_session) == ["lint", "types", "tests", "sandbox(native)", "sandbox(docker)"]


def test_an_unavailable_provider_is_skipped_with_its_reason(project, no_engine):
    project.write(test_b="import pytest\n@pytest.mark.sandbox('docker')\ndef test_b(): assert 0")
    result = run(project).expect_exit(0, "1 passed, 1 deselected")
    assert re.search(r"sandbox\(docker\) skipped: .*Fix: ", result.err)
    assert (project.path / "sandbox-reports/index.html").exists()
    run_merge(project).expect_exit(
        0, "docker  skipped: ", "native  1 passed", "1 of 2 jobs skipped"
    )
    written = json.loads((project.path / "sandbox-reports/_merged.json").read_text())
    assert [column["name"] for column in written["columns"]] == ["native", "docker"]


def test_install_only_keeps_earlier_reports(project):
    def read_reports():
        return {
            path.name: path.read_bytes() for path in (project.path / "sandbox-reports").iterdir()
        }

    run(project, "-s", "sandbox(native)").expect_exit(0)
    before = read_reports()
    run(project, "--install-only").expect_exit(0)
    assert read_reports() == before and {"native.json", "index.html"} <= before.keys()


@pytest.mark.parametrize("how", ["named", "required"])
def test_it_fails_when_it_had_to_run(project, how):
    if how == "required":
        with_options(project, "'e2b', required='e2b'")
    selection = ["-s", "sandbox(e2b)"] if how == "named" else ["-t", "cloud"]
    run(project, *selection).expect_exit(1, "aborted: E2B_API_KEY is not set")
    run_merge(project).expect_exit(1, "e2b is incomplete")


@pytest.mark.parametrize(
    ("options", "arguments", "state"),
    [
        ("", [], "skipped"),
        ("required='native'", [], "incomplete"),
        ("", ["-s", "sandbox-3.99(native)"], "incomplete"),
        ("", ["--error-on-missing-interpreters"], "incomplete"),
    ],
)
def test_a_session_without_its_interpreter_has_a_column(project, options, arguments, state):
    run(project, "-s", "sandbox(native)").expect_exit(0)
    with_options(project, f"'native', python='3.99', {options}")
    line, status = f"native-3.99  {state}: Python interpreter 3.99 not found", state != "skipped"
    run_with_venvs(project, *arguments).expect_exit(status, line)
    run_merge(project).expect_exit(
        status, line, "1 passed", "" if status else "1 of 2 jobs skipped"
    )


def test_a_session_that_ends_before_pytest_reports_has_a_column(project):
    run(project, "-s", "sandbox(native)").expect_exit(0)
    run(project, "-x", "-s", "sandbox(native)", "--", "--sandbox-duration=soon").expect_exit(1)
    assert not (project.path / "sandbox-reports/index.html").exists()
    run_merge(project).expect_exit(
        1, "native  incomplete: the session ended before pytest wrote a report"
    )


def test_a_job_takes_its_versions_image_and_fails_on_another_python(project):
    image = get_test_image()
    project.write({"pytest.ini": "[pytest]\nsandbox_image = Not/A/Name\nsandbox_install = none"})
    with_options(project, f"'docker', python='3.99', images={ {'3.99': image} }")
    # Without a venv, nox keeps a session's version only if it is forced on it.
    result = run(project, "--force-python", "3.99").expect_exit(1, "1 passed")
    version = re.search(r"aborted: .* named for Python 3.99, but ran on (3.\d+)", result.err)[1]
    report = json.loads((project.path / "sandbox-reports/docker-3.99.json").read_text())
    assert report["passed"] is False and report["columns"][0]["results"]
    images = {"3.99": "Not/A/Name", version: {"docker": image}}
    with_options(project, f"'docker', python={list(images)}, images={images}")
    run(project, "--force-python", version).expect_exit(0, f"docker-{version}  1 passed")


@pytest.mark.parametrize(
    ("images", "advice"),
    [
        ("python:3.13", "an image for each version"),
        ({3.13: "a"}, "an image for each version"),
        ({"3.12": "a"}, "Add it to python="),
        ({"3.13": {"dokcer": "a"}}, "Did you mean 'docker'"),
        ({"3.13": None}, "expected text"),
    ],
)
def test_bad_images_are_refused(images, advice):
    with pytest.raises(ValueError, match=f"images=.*{advice}"):
        sessions.add_sessions(python="3.13", images=images)


def test_a_session_whose_tests_are_all_pinned_elsewhere_is_skipped(project):
    project.write(test_a="import pytest\n@pytest.mark.sandbox('e2b')\ndef test_a(): pass")
    run(project, "-s", "sandbox(native)").expect_exit(0, "skipped: every test was deselected")


def test_a_session_without_tests_fails(project):
    project.write(test_a="")
    run(project, "-s", "sandbox(native)").expect_exit(1, "exit status 5")


def test_a_difference_leads_the_merged_grid(project):
    project.write(test_b="import os\ndef test_b(): assert 'E2B_SANDBOX' not in os.environ")
    result = run(project, "-s", "sandbox(native)", "simulate(e2b)")
    require_condition("cannot hold `simulate`" not in result.text, "Linux namespaces")
    result.expect_exit(1, "native   simulate-e2b  test\npassed   FAILED        test_b.py::test_b\n")
    assert re.findall(r"(?m)^(\S+) .*simulating (\w+),", result.out) == [("simulate-e2b", "e2b")]
    run(project, "-s", "sandbox_report").expect_exit(1, "1 test failed")


def test_docker_uses_the_projects_image_and_gives_the_documented_grid(project):
    ini = f"[pytest]\nsandbox_image = docker={get_test_image()}\nsandbox_install = none"
    (suite,) = (code for code in read_examples("matrix.md", "python") if "def test_" in code)
    project.write({"pytest.ini": ini, "tests/test_tools.py": suite}, test_a="")
    documented = read_examples("matrix.md", "console")[0].partition("=\n")[2].partition("\n\n")[0]
    run(project).expect_exit(1, documented)


@pytest.mark.parametrize(
    ("files", "arguments"),
    [
        ({}, []),
        ({"pyproject.toml": "[tool.ruff]", "requirements.txt": ""}, ["-r", "requirements.txt"]),
        ({"setup.py": ""}, ["-e", "."]),
        ({"pyproject.toml": "[project.optional-dependencies]\ntests = []"}, ["-e", ".[tests]"]),
        ({"pyproject.toml": "[dependency-groups]\ndev = ['a']\ntest = ['b']"}, ["b"]),
    ],
)
def test_what_is_installed_by_default(project, monkeypatch, files, arguments):
    project.write(files)
    monkeypatch.chdir(project.path)
    assert requirements.get_test_requirements() == arguments


@pytest.mark.parametrize(
    ("origin", "source"),
    [
        ({"url": "file:///clone", "dir_info": {}}, "file:///clone"),
        (
            {"url": "https://example.invalid/r", "vcs_info": {"vcs": "git", "commit_id": "abc"}},
            "git+https://example.invalid/r@abc",
        ),
        (None, None),
    ],
)
def test_the_plugin_comes_from_where_it_was_installed_from(monkeypatch, origin, source):
    distribution = mock.Mock(**{"read_text.return_value": origin and json.dumps(origin)})
    monkeypatch.setattr(requirements.metadata, "distribution", lambda name: distribution)
    assert requirements._read_install_url() == source


@pytest.mark.parametrize(
    ("absent", "provider", "extras"),
    [
        ({"docker", "e2b", "daytona", "cubesandbox", "kubernetes"}, "native", "[simulate]"),
        ({"docker", "e2b", "daytona", "cubesandbox", "kubernetes"}, "e2b", "[e2b,simulate]"),
        ({"respx", "e2b", "daytona", "cubesandbox", "kubernetes"}, "theirs", "[docker]"),
        ({"respx", "docker", "e2b", "daytona", "cubesandbox", "kubernetes"}, "native", ""),
    ],
)
def test_a_session_gets_the_extras_of_noxs_copy(monkeypatch, absent, provider, extras):
    find = requirements.metadata.distributions
    monkeypatch.setattr(
        requirements.metadata,
        "distributions",
        lambda name: () if name in absent else find(name=name),
    )
    assert (
        "".join(re.findall(r"\[[\w,]*\]", requirements.get_plugin_requirements(None, provider)[-1]))
        == extras
    )
    assert requirements.get_plugin_requirements("file:///r", provider) == [
        f"pytest-sandbox{extras} @ file:///r"
    ]


@pytest.mark.parametrize("argument", ["providers", "required"])
def test_a_misspelt_provider_is_refused(argument):
    with pytest.raises(ValueError, match=f"{argument}='dokcer'.*Did you mean 'docker'"):
        sessions.add_sessions(**{argument: ["dokcer"]})
