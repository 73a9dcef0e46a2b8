"""Simulates a provider's environment.

pytest imports this package at every start, so the implementation is imported on first use.

PYTEST_DONT_REWRITE
"""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Mapping, Sequence
    from os import PathLike

    import pytest

    from pytest_sandbox.simulation.in_process.session import Simulation

#: The pytest runs in progress, so that `simulate()` knows the same profiles as the fixtures.
running_configs: list[pytest.Config] = []


def simulate(
    *names: str | PathLike[str] | Sequence[str],
    env: Mapping[str, str | None] | None = None,
    files: Mapping[str, str | bytes | None] | None = None,
    dirs: Iterable[str] = (),
    user: str | None = None,
    hostname: str | None = None,
    modules: Iterable[str] = (),
    metadata: str | None = None,
) -> Simulation:
    """Return a context manager that simulates the named profiles, most specific first.

    `env`, `files`, `dirs`, `user` and `hostname` override the profiles; a value of None removes a
    variable or a file. `modules` names Python modules to stub. `metadata` injects a metadata
    service fault: "timeout", "refused" or "error".
    """
    __tracebackhide__ = True
    from pytest_sandbox.simulation.in_process.pyfakefs_fixture import use_real_filesystem

    with use_real_filesystem():
        from pytest_sandbox.errors import make_missing_extra_error
        from pytest_sandbox.simulation import catalog, profile

        extra = catalog.get_extra_paths(running_configs[-1]) if running_configs else []
        overrides = profile.from_overrides(env, files, dirs, user, hostname, modules, metadata)
        environment = catalog.load_environment(names, extra, overrides)
        try:
            from pytest_sandbox.simulation.in_process.session import Simulation
        except ModuleNotFoundError as error:
            if (error.name or "").partition(".")[0] in ("pyfakefs", "respx", "httpx", "anyio"):
                raise make_missing_extra_error("simulate") from None
            raise
        return Simulation(environment)
