"""A run from above must not switch off a subdirectory's `sandbox_provider` in silence."""

import pytest

pytestmark = pytest.mark.sandbox(provider="host")


def test_unread_provider_of_a_subdirectory_is_refused(mixed, only_native):
    (mixed.path / "pytest.ini").unlink()
    mixed.write(
        {
            "src/pkg/pyproject.toml": "[tool.pytest.ini_options]\nsandbox_provider = 'native'",
            "src/pkg/conftest.py": "open('imported', 'w').close()",
            "src/pkg/test_a.py": "def test_a(): pass",
            "other/test_b.py": "def test_b(): pass",
        }
    )
    message = f"{mixed.path}/src/pkg/pyproject.toml sets sandbox_provider"
    mixed.run_bare().expect_exit(2, message, "no config file", error=1)
    mixed.write({"pytest.ini": "[pytest]\n"})
    mixed.run_bare("src/pkg/test_a.py", "other").expect_exit(4, message)
    mixed.run_bare("-o", "testpaths=src/*").expect_exit(4, message)
    mixed.run_bare("--ignore=src/pkg").expect_exit(0, passed=1)
    assert not (mixed.path / "imported").exists()
    mixed.run_bare("--no-sandbox").expect_exit(0, passed=2)
