"""Builds the command line that reproduces an order-dependent failure."""

import os
import shlex
from collections.abc import Collection, Iterator, Sequence

import pytest

from pytest_sandbox.compat import plugins, xdist
from pytest_sandbox.runner.node.job_builder import expand_argument_files

#: Options that would reorder or distribute the tests, or overwrite one of the run's reports.
_DROPPED_SWITCHES = frozenset({
    "--sandbox-bisect", "--lf", "--last-failed", "--ff", "--failed-first", "--nf", "--new-first",
    "--sw", "--stepwise", "--sw-skip", "--stepwise-skip", "-x", "--exitfirst", "--pyargs",
    "--random-order", "--reverse",
})  # fmt: skip
_DROPPED_OPTIONS = frozenset({
    "--sandbox-workers", "--sandbox-report", "-n", "--numprocesses", "--dist", "--maxfail",
    "--junitxml", "--junit-xml", "--randomly-seed", "--random-order-seed", "--random-order-bucket",
})  # fmt: skip


def format_command(
    config: pytest.Config, provider: str | None, arguments: Sequence[str], *, is_parallel: bool
) -> str:
    """Return a command that runs `arguments` in order. `provider` is None for marked tests."""
    words = ["pytest", *[f"--sandbox-provider={provider}"] * bool(provider)]
    if xdist.is_worker(config):
        words.append("-n0")
    if is_parallel:
        words.append("--sandbox-workers=1")
    if (seed := plugins.get_shared_options(config.option)["randomly_seed"]) is not None:
        words += [f"--randomly-seed={seed}", "--randomly-dont-reorganize"]
    return shlex.join([*words, *arguments])


def format_user_options(config: pytest.Config, *, whole: bool) -> str:
    """Return the run's command line without the arguments that select or order tests."""
    flags = config.known_args_namespace
    arguments = list(expand_argument_files(config.invocation_params.args))
    cwd = str(config.invocation_params.dir)
    # These may include the values of a conftest's options, which the host has not loaded.
    positionals = [
        argument
        for argument in flags.file_or_dir or ()
        if flags.pyargs or _may_contain_tests(os.path.join(cwd, argument.partition("::")[0]))
    ]
    return shlex.join(filter_arguments(arguments, positionals, keeps_provider=not whole))


def filter_arguments(
    arguments: Sequence[str], positionals: Collection[str], *, keeps_provider: bool
) -> Iterator[str]:
    dropped_options = _DROPPED_OPTIONS | (set() if keeps_provider else {"--sandbox-provider"})
    # In `--cov src src`, only the last occurrence is the positional one.
    last_indices = {argument: index for index, argument in enumerate(arguments)}
    dropped_indices = {last_indices.get(argument) for argument in positionals}
    for index, argument in enumerate(arguments):
        if argument in dropped_options:
            dropped_indices.add(index + 1)
        name = "-n" if argument.startswith("-n") else argument.partition("=")[0]
        if not (index in dropped_indices or name in dropped_options or name in _DROPPED_SWITCHES):
            yield argument


def _may_contain_tests(path: str) -> bool:
    if os.path.isfile(path):
        return path.endswith((".py", ".rst", ".txt", ".md"))
    return any(name.endswith(".py") for _, _, names in os.walk(path) for name in names)
