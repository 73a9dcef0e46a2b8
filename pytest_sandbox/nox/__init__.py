"""The provider matrix as nox sessions. See docs/matrix.md.

This runs in nox's own environment, so it imports neither pytest nor a provider.
"""

import difflib
import os
import shlex
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

from pytest_sandbox.errors import InvalidValueError, make_missing_extra_error, suggest_choice
from pytest_sandbox.reporting.jobs import FREE_PROVIDERS, NoxJob
from pytest_sandbox.routing import values
from pytest_sandbox.routing.policy import ANY_PROVIDER
from pytest_sandbox.routing.selection import check_opt_in
from pytest_sandbox.routing.traits import BUILT_IN
from pytest_sandbox.simulation import catalog

try:
    import nox
except ImportError:
    raise make_missing_extra_error("nox") from None

from pytest_sandbox.nox import internals
from pytest_sandbox.nox.matrix import REPORT_SESSION, Matrix

__all__ = ["add_sessions"]

_PAID = "Run the tests on this provider, which may cost money."


def add_sessions(
    providers: str | Sequence[str] = tuple(BUILT_IN),
    *,
    python: str | Sequence[str] = (),
    images: Mapping[str, str | Mapping[str, str]] | None = None,
    simulate: str | Sequence[str] | None = None,
    required: str | Sequence[str] = (),
    install: str | Sequence[str] | None = None,
    args: str | Sequence[str] = (),
    plugin: str | None = None,
    reports: str = "sandbox-reports",
) -> None:
    """Add the sessions `sandbox(PROVIDER)`, `simulate(PROFILE)` and `sandbox_report`.

    `images` has an image, or one for each provider, for versions in `python`. `required` providers
    fail where they or an interpreter are unavailable, and the others skip. `install` and `args`
    are arguments for pip and pytest. `plugin` is the path or URL to install this plugin from.
    """
    providers, required = values.parse_names(providers), values.parse_names(required)
    for name in providers:
        # Plugin providers may be installed only in a session, so reject only likely typos.
        if name not in BUILT_IN and difflib.get_close_matches(name, BUILT_IN, cutoff=0.8):
            raise InvalidValueError(
                f"add_sessions(providers={name!r}): {suggest_choice(name, BUILT_IN)}"
            )
    for name in required:
        if name not in providers:
            raise InvalidValueError(
                f"add_sessions(required={name!r}): it is not among the providers. "
                + suggest_choice(name, providers)
            )
    pythons = values.parse_words(python)
    profiles = _list_main_profiles() if simulate is None else values.parse_words(simulate)
    matrix = Matrix(
        required,
        _parse_images({} if images is None else images, pythons, providers),
        None if install is None else _split_arguments(install),
        _split_arguments(args),
        plugin,
        Path(reports).absolute(),
    )

    def make_session_function(job: Callable[..., NoxJob], summary: str) -> Callable[..., None]:
        """Build a session function. `job` takes the Python version and the session's parameters."""

        def run(session: nox.Session, **parameters: str) -> None:
            python = session.python if isinstance(session.python, str) else ""
            matrix.run(session, job(python, **parameters))

        run.__doc__ = summary
        internals.wrap_sessions(
            run, lambda entry: matrix.ensure_report(entry, job(entry.python, **entry.parameters))
        )
        return run

    def sandbox_report(session: nox.Session) -> None:
        """Merge the sessions' reports into one grid."""
        matrix.merge_reports(session)

    sandbox = make_session_function(
        lambda python, provider: NoxJob(provider, python), "Run the tests on this provider."
    )
    simulated = make_session_function(
        lambda python, profile: NoxJob("native", python, profile),
        "Run the tests in a native sandbox that simulates this provider.",
    )
    free = [name for name in providers if name in FREE_PROVIDERS]
    for name, function, argument, choices, tag in (
        ("sandbox", sandbox, "provider", free, "local"),
        ("simulate", simulated, "profile", profiles, "simulated"),
    ):
        if choices:
            nox.session(name=name, python=pythons or None, tags=[tag], default=tag == "local")(
                nox.parametrize(argument, list(choices), ids=choices)(function)
            )
    # `default` applies to all parameters of a session, so each paid provider gets its own.
    for version in pythons or ("",):
        for provider in (name for name in providers if name not in free):
            name = NoxJob(provider, version).session
            # Selecting by tag does not count as naming the provider explicitly.
            is_withheld = provider in BUILT_IN and check_opt_in(BUILT_IN[provider], os.environ)
            tags = [] if is_withheld else ["cloud"]
            register = nox.session(name=name, python=version or None, tags=tags, default=False)
            register(make_session_function(partial(NoxJob, provider), _PAID))
    nox.session(name=REPORT_SESSION, venv_backend="none", default=False)(sandbox_report)


def _parse_images(
    value: object, pythons: Sequence[str], providers: Sequence[str]
) -> dict[str, dict[str, str]]:
    try:
        if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
            raise ValueError('expected an image for each version, such as {"3.13": "python:3.13"}')
        by_version = {
            version.strip(): dict(values.parse_images(spec)) for version, spec in value.items()
        }
        for version, images in by_version.items():
            if version not in pythons:
                raise ValueError(f"{version!r} is not among the versions. Add it to python=.")
            for name in images.keys() - {ANY_PROVIDER, *providers}:
                raise ValueError(
                    f"{name!r} is not among the providers. {suggest_choice(name, providers)}"
                )
    except ValueError as error:
        raise InvalidValueError(f"add_sessions(images={value!r:.200}): {error}") from None
    return by_version


def _list_main_profiles() -> tuple[str, ...]:
    """Return one profile per provider, excluding variants and lookalikes."""
    return tuple(
        name
        for name in catalog.list_providers()
        if catalog.load_environment([name]).provider == name
    )


def _split_arguments(value: str | Sequence[str]) -> list[str]:
    return shlex.split(value) if isinstance(value, str) else list(value)
