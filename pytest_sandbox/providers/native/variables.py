"""The environment variables that describe a native sandbox's machine."""

import os
import sys
from collections.abc import Mapping

from pytest_sandbox.paths import is_within
from pytest_sandbox.providers.native import machine
from pytest_sandbox.providers.native.plan import MountPlan
from pytest_sandbox.workspace import interpreter
from pytest_sandbox.workspace.pathmap import PathMap
from pytest_sandbox.workspace.request import Request


def build_machine_variables(
    layout: MountPlan, request: Request, user: str | None, mechanism: str
) -> dict[str, str]:
    """Return PATH, HOME and similar variables. `user` is the simulated account name, if any."""
    if (venv := request.project.venv) is None:
        first: tuple[str, ...] = (os.path.dirname(os.path.abspath(sys.executable)),)
        venv = os.environ.get("VIRTUAL_ENV") and sys.prefix
    else:
        is_on_path = f"{venv}/bin" in machine.get_search_path("PATH")
        first = (f"{venv}/bin",) if venv and not is_on_path else ()
    variables = {
        "PATH": layout.filter_search_path("PATH", first),
        "HOME": layout.home,
        "TMPDIR": layout.temp,
        "LD_LIBRARY_PATH": layout.filter_search_path("LD_LIBRARY_PATH"),
        "PYTHONUSERBASE": interpreter.get_user_base(),
        "VIRTUAL_ENV": venv,
        **{
            name: user or machine.get_user_name()
            for name in ("USER", "LOGNAME")
            if name in os.environ
        },
    }
    if mechanism == "bubblewrap" and os.geteuid() == 0:  # no other user has an id there
        variables["TAR_OPTIONS"] = "--no-same-owner"
    return layout.variables | {name: value for name, value in variables.items() if value}


def remap_variables(env: Mapping[str, str], layout: MountPlan, paths: PathMap) -> dict[str, str]:
    """Return `env` with project paths, also in search paths, remapped to the project copy."""

    if not paths.root_prefix:
        return dict(env)

    def remap_path(entry: str) -> str:
        is_path = os.path.isabs(entry) and not is_within(entry, paths.sandbox_root)
        return paths.to_sandbox(entry) if is_path and layout.is_copied(entry) else entry

    # Skip PYTHONPATH: Python remaps sys.path at start-up, and it must match the fork server's.
    return {
        name: value if name == "PYTHONPATH" else ":".join(map(remap_path, value.split(":")))
        for name, value in env.items()
    }
