"""The README's and the manual's examples run, and their links and lists are right."""

import re
import tempfile
from pathlib import Path

import pytest

from pytest_sandbox import options
from pytest_sandbox.providers.protocol import Request
from pytest_sandbox.routing.policy import Policy
from tests.runner.project import Project

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def read_code_blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", (ROOT / page).read_text())


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path, "native", "mixed")


@pytest.mark.sandbox(provider="host")
@pytest.mark.parametrize(
    "page", ["docs/getting-started.md", "docs/network.md", "docs/providers.md"]
)
def test_examples(project, page):
    (example,) = read_code_blocks(page, "python")
    (permissions,) = read_code_blocks("docs/settings.md", "ini")
    project.write({example.split()[1]: example, "pytest.ini": permissions})
    assert project.run_bare().expect_exit(0).counts == {"passed": example.count("def test_")}


@pytest.mark.sandbox(provider="host")
def test_getting_started_config_sandboxes_a_bare_pytest(project):
    (ini,) = read_code_blocks("docs/getting-started.md", "ini")
    project.write({"pytest.ini": ini}, test_unmarked="def test_unmarked(): pass")
    project.run_bare().expect_exit(0, "1 test ran on native", passed=1)


@pytest.mark.sandbox(provider="host")
def test_parallel_example(project):
    (example,), (command,) = (
        read_code_blocks("docs/parallel.md", language) for language in ("python", "sh")
    )
    project.write({example.split()[1]: example})
    project.run_bare(*command.split()[1:]).expect_exit(0, passed=2)
    assert not (project.path / "state.txt").exists()


@pytest.mark.sandbox(provider="host")
def test_the_demo_harms_nothing(project):
    demo = ROOT / "fixtures/demo"
    project.env |= {"HOME": tempfile.mkdtemp(dir=project.path), "COLUMNS": "80"}
    result = project.run_bare(str(demo), "--sandbox-provider=auto", "-p", "no:cacheprovider")
    result.expect_exit(0, "deleted only in the sandbox: precious.txt", passed=4)
    assert (demo / "precious.txt").exists()
    documented = read_code_blocks("README.md", "console")[0].splitlines()
    assert [
        line for line in documented if line.removesuffix("(namespaces)") not in result.out
    ] == []


def test_every_option_is_documented():
    page = (ROOT / "docs/settings.md").read_text()
    first_cells = " ".join(re.findall(r"(?m)^\|([^|]*)", page))
    assert [
        option.name for option in options.PER_TEST if f"`{option.name}`" not in first_cells
    ] == []
    assert [
        option.flag for option in options.PER_RUN + options.DEPENDENCIES if option.flag not in page
    ] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!http)([\w./-]*)#?([\w-]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", path.read_text().lower())
            assert anchor in [
                re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings
            ]


def test_pages_named_in_the_source_exist():
    source = "".join(path.read_text("utf-8") for path in ROOT.glob("pytest_sandbox/**/*.py"))
    pages = set(re.findall(r"\bdocs/[\w-]+\.md", source))
    assert pages and [page for page in pages if not (ROOT / page).exists()] == []


@pytest.mark.sandbox(provider="host")
def test_the_denial_is_shown_as_it_is_printed(project):
    ((example,), (console,)) = (
        read_code_blocks("docs/denials.md", language) for language in ("python", "console")
    )
    project.write({example.split()[1]: example})
    project.env |= {"DB_URL": "postgres://localhost/app", "COLUMNS": "80"}
    project.run_bare("--sandbox-provider=auto").expect_exit(1, console.partition("\n")[2])


@pytest.mark.sandbox(provider="host")
def test_side_effects_example_is_shown_as_it_is_printed(project):
    (example,), (console,), (ini,) = (
        read_code_blocks("docs/side-effects.md", language)
        for language in ("python", "console", "ini")
    )
    project.write({example.split()[1]: example, "home/.bashrc": ""})
    project.env |= {"HOME": str(project.path / "home"), "COLUMNS": "80"}
    project.run_bare("--sandbox-provider=auto").expect_exit(0, console.partition("\n")[2], passed=3)
    project.write({"pytest.ini": ini})
    project.run_bare("--sandbox-provider=auto").expect_exit(1, passed=3, error=2)


@pytest.mark.sandbox(provider="host")
def test_bisect_example_is_shown_as_it_is_printed(project):
    (example,), (console,) = (
        read_code_blocks("docs/bisect.md", name) for name in ("python", "console")
    )
    project.write({example.split()[1]: example})
    project.env |= {"COLUMNS": "80"}
    command, _, expected = console.partition("\n")
    result = project.run_bare(*command.split()[2:]).expect_exit(1, failed=1, passed=2)
    assert expected in result.out.replace("pytest -p sandbox ", "pytest "), result.out


def test_the_architecture_names_files_that_exist():
    named = re.findall(r"`((?:\w+/)+\w+\.py)`", (ROOT / "docs/architecture.md").read_text())
    directories = (ROOT, ROOT / "pytest_sandbox")
    assert (
        named
        and [path for path in named if not any((root / path).exists() for root in directories)]
        == []
    )


def test_every_field_for_providers_is_documented():
    page = (ROOT / "docs/extending.md").read_text()
    assert [field for field in Request._fields + Policy._fields if f"`{field}" not in page] == []
