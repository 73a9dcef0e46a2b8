"""Starts a whole run, before pytest imports the first conftest.py on the host."""

import argparse
import gc
from itertools import pairwise

import pytest

from pytest_sandbox import options
from pytest_sandbox.compat import plugins, pytest_private, xdist
from pytest_sandbox.routing import values
from pytest_sandbox.runner.modes.config import convert_usage_errors, get_ini_value, make_manager
from pytest_sandbox.runner.modes.host_plugins import needs_collected_items
from pytest_sandbox.runner.modes.whole import WholeRun
from pytest_sandbox.runner.node.job_builder import expand_argument_files
from pytest_sandbox.workspace.user_config import load_defaults

#: Options that print information about the project and run no test.
_LISTINGS = ("collectonly", "showfixtures", "show_fixtures_per_test", "markers", "help")


def begin_whole_run(config: pytest.Config, parser: pytest.Parser, args: list[str]) -> bool:
    """Start a whole run. Return False instead if only marked tests are sandboxed."""
    flags = config.known_args_namespace
    if flags.sandbox_marked_only or _is_marked_only_by_ini(config):
        return False
    if config.invocation_params.plugins is None:  # pytest owns this process
        gc.freeze()
    with convert_usage_errors():
        sandboxes = make_manager(config, flags, not_paths=_drop_unknown_options(parser, args))
        listed = [name for name in _LISTINGS if getattr(flags, name, False)]
        if listed and not (
            listed == ["collectonly"] and needs_collected_items(config, sandboxes.settings)
        ):
            from pytest_sandbox.runner.modes.listing import Listing

            config.pluginmanager.register(Listing(config, flags, sandboxes), options.RUNNER)
        else:
            config.pluginmanager.register(run := WholeRun(config, flags, sandboxes), options.RUNNER)
            run.start()
    _keep_project_off_host(config)
    return True


def _drop_unknown_options(parser: pytest.Parser, args: list[str]) -> list[str]:
    """Remove unknown options from `args`. A conftest may declare them, so the worker checks.

    Return the arguments that may be their values, which must not be exposed as paths.
    """
    arguments = list(expand_argument_files(args))
    unknown = parser.parse_known_and_unknown_args(arguments, argparse.Namespace())[1]
    dropped = {arg for arg in unknown if arg.startswith("-")}
    args[:] = (arg for arg in arguments if arg not in dropped)
    return [value for arg, value in pairwise(arguments) if arg in dropped and "=" not in arg]


def _keep_project_off_host(config: pytest.Config) -> None:
    flags = config.known_args_namespace
    flags.noconftest = True
    plugins.replace_options(flags, xdist.DISABLED_OPTIONS)
    # A filter may name one of the project's classes, which pytest would import.
    flags.pythonwarnings = []
    pytest_private.override_ini(config, "filterwarnings", ["ignore"])
    # As with options, the worker validates the keys that a conftest may declare.
    pytest_private.accept_unknown_ini_keys(config)


def _is_marked_only_by_ini(config: pytest.Config) -> bool:
    try:
        if (value := get_ini_value(config, "sandbox_marked_only")) in (None, ""):
            value = load_defaults().get("marked_only", False)
        return values.parse_boolean(value)
    except ValueError:
        return False  # the error is reported when the settings are read
