"""What a nox session installs, as arguments for pip."""

import json
import tomllib
from importlib import metadata
from pathlib import Path
from typing import Any

import nox
from packaging.requirements import Requirement

from pytest_sandbox.errors import InvalidValueError
from pytest_sandbox.routing.traits import BUILT_IN

_DISTRIBUTION = "pytest-sandbox"
_NOT_FOR_SESSIONS = {"nox", "all"}
_TEST_GROUPS = ("test", "tests", "testing", "dev")
_REQUIREMENTS = ("requirements.txt", "requirements-test.txt", "requirements-dev.txt")


def get_plugin_requirements(source: str | None, provider: str) -> list[str]:
    """Return a path or URL requirement. An index could resolve the bare name to another package."""
    extras = _find_installed_extras()
    if provider in BUILT_IN and provider != "native":
        extras.add(provider)
    extra = f"[{','.join(sorted(extras))}]" if extras else ""
    checkout = Path(__file__).parents[2]
    if not source and _read_pyproject(checkout).get("project", {}).get("name") == _DISTRIBUTION:
        return ["-e", f"{checkout}{extra}"]
    if not (source := source or _read_install_url()):
        raise InvalidValueError(
            f"there is no record of where {_DISTRIBUTION} was installed from. "
            "Give add_sessions() its path or URL as plugin=."
        )
    url = source if "://" in source else Path(source).absolute().as_uri()
    return [f"{_DISTRIBUTION}{extra} @ {url}"]


def _find_installed_extras() -> set[str]:
    """Infer the extras in nox's environment from their packages; installers do not record them."""
    try:
        plugin = metadata.metadata(_DISTRIBUTION)
    except metadata.PackageNotFoundError:
        return set()
    requirements = map(Requirement, plugin.get_all("Requires-Dist", []))
    absent = [req for req in requirements if not any(metadata.distributions(name=req.name))]
    return {
        extra
        for extra in set(plugin.get_all("Provides-Extra", [])) - _NOT_FOR_SESSIONS
        if not any(req.marker and req.marker.evaluate({"extra": extra}) for req in absent)
    }


def _read_install_url() -> str | None:
    """Return the URL that the installer recorded, as PEP 610 describes."""
    try:
        origin = json.loads(metadata.distribution(_DISTRIBUTION).read_text("direct_url.json") or "")
    except (metadata.PackageNotFoundError, ValueError):
        return None
    url: str = origin["url"]
    if vcs := origin.get("vcs_info"):
        url = f"{vcs['vcs']}+{url}@{vcs['commit_id']}"
    return f"{url}#subdirectory={origin['subdirectory']}" if "subdirectory" in origin else url


def get_test_requirements() -> list[str]:
    """Return pip arguments for the test dependencies in pyproject.toml and requirements files."""
    pyproject, arguments = _read_pyproject(Path()), []
    is_package = pyproject.get("tool", {}).get("uv", {}).get("package", True)
    project = pyproject.get("project", {})
    if not is_package:
        arguments += project.get("dependencies", ())
    elif project or "build-system" in pyproject or Path("setup.py").exists():
        extra = next(
            (name for name in _TEST_GROUPS if name in project.get("optional-dependencies", ())), ""
        )
        arguments += ["-e", f".[{extra}]" if extra else "."]
    if group := next(
        (name for name in _TEST_GROUPS if name in pyproject.get("dependency-groups", ())), ""
    ):
        arguments += nox.project.dependency_groups(pyproject, group)
    return arguments + [
        word for name in _REQUIREMENTS if Path(name).is_file() for word in ("-r", name)
    ]


def _read_pyproject(directory: Path) -> dict[str, Any]:
    path = directory / "pyproject.toml"
    return tomllib.loads(path.read_text("utf-8")) if path.is_file() else {}
