"""Hooks by which other plugins add providers, profiles and selection rules."""

from __future__ import annotations

from typing import TYPE_CHECKING

import pluggy

if TYPE_CHECKING:
    from collections.abc import Iterable, Sequence
    from os import PathLike

    from pytest_sandbox.providers.protocol import Provider
    from pytest_sandbox.routing.hints import Hints
    from pytest_sandbox.routing.selection import Choice

hookspec = pluggy.HookspecMarker("pytest")


@hookspec
def pytest_sandbox_providers() -> Iterable[Provider] | None:
    """Return providers to add. One that has a built-in provider's name replaces it."""


@hookspec
def pytest_sandbox_profiles() -> Iterable[str | PathLike[str]] | None:
    """Return simulation profiles to add: TOML files, or directories of them."""


@hookspec(firstresult=True)
def pytest_sandbox_select(hints: Hints, candidates: Sequence[str]) -> Choice | None:
    """Choose among `candidates`, or return None to use the selection table.

    `candidates` meet the hard requirements, are in table order, and have not been probed yet.
    """
