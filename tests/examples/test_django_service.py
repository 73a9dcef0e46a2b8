"""The Django example of docs/getting-started.md. `nox -s example` installs what it needs."""

import re
import shutil
from pathlib import Path

import pytest

from tests.prerequisites import require_package
from tests.runner.project import Project, get_suggestion

ROOT = Path(__file__).parents[2]


@pytest.mark.sandbox(provider="host")
@pytest.mark.parametrize("mechanism", ["namespaces", "landlock"])
def test_two_rounds_of_pasting_make_it_green(tmp_path, mechanism):
    require_package("pytest_django")
    from benchmarks.plugins.django_postgres import run_postgres

    project = Project(tmp_path / "shop", "native", "whole")
    shutil.copytree(ROOT / "fixtures/django_service", project.path, dirs_exist_ok=True)
    project.env |= {"HOME": str(tmp_path), "PYTEST_SANDBOX_NATIVE": mechanism}
    project.plugins.append("django")
    ini = project.path / "pytest.ini"
    first = ini.read_text()
    with run_postgres() as port:
        url = f"postgres://app@127.0.0.1:{port}/app"
        project.write({".env": f"DATABASE_URL={url}", "../catalogues/spring.txt": "kettle"})
        printed = []
        while (result := project.run()).code:
            assert len(printed) < 2, result.text
            printed.append(get_suggestion(result, "To allow"))
            ini.write_text(first + "".join(printed))
        result.expect_exit(0, passed=2)
    documented = re.search(
        r"(?s)```console\n\$ cd shop\n(.*?)```", (ROOT / "docs/getting-started.md").read_text()
    )
    settings = "".join(printed).replace(str(port), "5432").splitlines()
    assert [line for line in settings if f"    {line}\n" not in documented[1]] == []
