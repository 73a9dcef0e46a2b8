"""The simulation fixtures. Loaded at every pytest start, so it imports nothing heavy.

PYTEST_DONT_REWRITE
"""

from __future__ import annotations

import pytest

from pytest_sandbox.simulation import running_configs, simulate

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from pytest_sandbox.simulation.in_process.session import Simulation


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addini(
        "sandbox_profiles",
        "simulation profiles to add: TOML files, or directories of them",
        "paths",
    )


def pytest_configure(config: pytest.Config) -> None:
    running_configs.append(config)
    config.add_cleanup(lambda: running_configs.remove(config))


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    for fixture in ("each_provider", "each_lookalike"):
        if fixture in metafunc.fixturenames:
            _add_profile_params(metafunc, fixture)


def _add_profile_params(metafunc: pytest.Metafunc, fixture: str) -> None:
    from pytest_sandbox.errors import InvalidValueError
    from pytest_sandbox.simulation import catalog

    for mark in metafunc.definition.iter_markers("parametrize"):
        if fixture in (mark.args[0] if mark.args else mark.kwargs["argnames"]):
            return  # the test chose its own profiles
    list_profiles = (
        catalog.list_providers if fixture == "each_provider" else catalog.list_lookalikes
    )
    try:
        names = list_profiles(catalog.get_extra_paths(metafunc.config))
    except InvalidValueError as error:
        raise pytest.Collector.CollectError(str(error)) from None
    metafunc.parametrize(fixture, names, indirect=True)


@pytest.fixture
def fake_provider(
    request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch
) -> Callable[..., Simulation]:
    """Call it with profile names to simulate them until the test ends. See `simulate()`."""
    # its base directory must be named after the real user
    if "tmp_path_factory" in request.fixturenames:
        request.getfixturevalue("tmp_path_factory").getbasetemp()
    if "fs" in request.fixturenames:
        # start pyfakefs first, so simulated files are added to it
        request.getfixturevalue("fs")

    def start(*names: Any, **overrides: Any) -> Simulation:
        __tracebackhide__ = True
        # Share the test's monkeypatch, so that variables are restored in the right order.
        simulation = simulate(*names, **overrides).start(monkeypatch)
        request.addfinalizer(simulation.stop)
        simulation.attach_subprocess_note(request.node)
        return simulation

    return start


@pytest.fixture
def each_provider(
    request: pytest.FixtureRequest, fake_provider: Callable[..., Simulation]
) -> Simulation:
    """Run the test once per profile that has a provider. `.provider` is the expected result."""
    return fake_provider(request.param)


@pytest.fixture
def each_lookalike(
    request: pytest.FixtureRequest, fake_provider: Callable[..., Simulation]
) -> Simulation:
    """Run the test once under each machine that only resembles a provider."""
    return fake_provider(request.param)
