"""A nearer config file must not switch off the repository's `sandbox_provider` in silence."""

import pytest

pytestmark = pytest.mark.sandbox(provider="host")

TOP_LEVEL = "[tool.pytest.ini_options]\nsandbox_provider = 'native'"
TEST_MODULE = {"pkg/test_a.py": "def test_a(): pass"}


@pytest.mark.parametrize(
    ("ignored", "text", "used"),
    [
        ("pyproject.toml", TOP_LEVEL, "pkg/tox.ini"),
        ("setup.cfg", "[tool:pytest]\naddopts = -q --sandbox-provider native", "pkg/pytest.ini"),
        ("tox.ini", "[pytest]\naddopts = -o sandbox_provider=native", "pkg/pytest.ini"),
        ("pyproject.toml", TOP_LEVEL, "pytest.ini"),
    ],
)
@pytest.mark.own_mechanism
def test_a_shadowed_provider_is_a_usage_error(mixed, only_native, ignored, text, used):
    mixed.write(TEST_MODULE | {ignored: text, used: "[pytest]\n", "pkg/conftest.py": "1 / 0"})
    result = mixed.run_bare("pkg").expect_exit(
        4, f"{mixed.path / ignored} sets", f"only {mixed.path / used}"
    )
    assert "ZeroDivisionError" not in result.text


@pytest.mark.own_mechanism
def test_an_explicit_choice_or_another_repository_is_accepted(mixed, only_native):
    mixed.write(TEST_MODULE | {"pyproject.toml": TOP_LEVEL, "pkg/pytest.ini": "[pytest]\n"})
    mixed.run_bare("pkg", "--no-sandbox").expect_exit(0, passed=1)
    (mixed.path / "pkg/.git").mkdir()
    mixed.run_bare("pkg").expect_exit(4, "sets sandbox_provider")
    command = mixed.build_command(plain=True)[:-1]
    mixed.run_command(command, cwd="pkg").expect_exit(0, passed=1)
