"""Finds profiles by name, among the built-in ones and the user's."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pytest_sandbox.errors import InvalidValueError, suggest_choice
from pytest_sandbox.simulation import profile
from pytest_sandbox.simulation.environment import SimulatedEnvironment, merge_profiles
from pytest_sandbox.simulation.profile import Profile, normalize_name

if TYPE_CHECKING:
    import pytest

BUILT_IN = os.path.join(os.path.dirname(os.path.abspath(__file__)), "profiles")
#: The base profile, which every other profile extends implicitly.
BASE = "none"
DEPTH_LIMIT = 32

Paths = Iterable[str | os.PathLike[str]]
Names = Sequence[str | os.PathLike[str] | Sequence[str]]


def get_extra_paths(config: pytest.Config) -> list[Path]:
    """Return the user's profile files and directories: from the ini key, then from plugins."""
    paths = list(config.getini("sandbox_profiles"))
    for added in config.hook.pytest_sandbox_profiles():
        paths += [added] if isinstance(added, str | os.PathLike) else added
    return [config.rootpath / path for path in paths]


def list_names(extra_paths: Paths = ()) -> list[str]:
    return sorted(_build_index(extra_paths))


def list_providers(extra_paths: Paths = ()) -> list[str]:
    """Return the names of the profiles that have an expected provider."""
    return [env.name for env in _load_all_environments(extra_paths) if env.provider != "unknown"]


def list_lookalikes(extra_paths: Paths = ()) -> list[str]:
    environments = _load_all_environments(extra_paths)
    return [env.name for env in environments if env.resembles and env.provider == "unknown"]


def resolve_names(names: Sequence[str], extra_paths: Paths = ()) -> tuple[str, ...]:
    """Validate `names`, and return names or paths that load without `extra_paths`."""
    if not names:
        return ()
    requested, stacked = load_layers(names, extra_paths)
    merge_profiles("", stacked)
    if any(not _is_built_in(layer.path) for layer in stacked if layer not in requested):
        requested = stacked
    return tuple(layer.name if _is_built_in(layer.path) else layer.path for layer in requested)


def load_environment(
    names: Names, extra_paths: Paths = (), overrides: Profile | None = None
) -> SimulatedEnvironment:
    """Merge the profiles in `names`, each a name or a path, into one environment."""
    requested, stacked = load_layers(names, extra_paths)
    name = "+".join(layer.name for layer in requested)
    return merge_profiles(name, [overrides, *stacked] if overrides else stacked)


def _load_all_environments(extra_paths: Paths) -> list[SimulatedEnvironment]:
    index = _build_index(extra_paths)
    return [
        merge_profiles(name, _expand_ancestors([_load_profile(index[name])], index))
        for name in sorted(index)
    ]


def load_layers(names: Names, extra_paths: Paths) -> tuple[list[Profile], list[Profile]]:
    """Return the named profiles, and the same profiles with all their ancestors."""
    groups = [names] if isinstance(names, str) else names
    flat: list[Any] = [
        name for group in groups for name in (group if isinstance(group, tuple | list) else [group])
    ]
    if not flat or not all(isinstance(name, str | os.PathLike) for name in flat):
        raise InvalidValueError(
            f"cannot simulate {flat!r}. Fix: name a profile, such as 'e2b' or 'none'."
        )
    references = [os.fspath(name).strip() for name in flat]
    index = _build_index([*filter(_is_file_name, references), *extra_paths])
    requested = [_load_profile(_find_profile(reference, index, "")) for reference in references]
    return requested, _expand_ancestors(requested, index)


def _expand_ancestors(requested: list[Profile], index: dict[str, str]) -> list[Profile]:
    """Return `requested` and their ancestors once each, children before parents."""
    order: dict[str, Profile] = {}

    def visit_profile(layer: Profile, children: tuple[str, ...]) -> None:
        if layer.path in children or len(children) > DEPTH_LIMIT:
            raise InvalidValueError(
                f"{children[-1]}: key 'extends' leads back to {layer.name!r}, or is more than "
                f"{DEPTH_LIMIT} deep. Fix: remove it from the list."
            )
        if layer.path not in order:
            for parent in reversed(layer.extends):
                visit_profile(
                    _load_profile(_find_parent(parent, layer, index)), (*children, layer.path)
                )
            order[layer.path] = layer

    for layer in (_load_profile(_index_built_in()[BASE]), *reversed(requested)):
        visit_profile(layer, ())
    return list(reversed(order.values()))


def _find_parent(reference: str, child: Profile, index: dict[str, str]) -> str:
    directory = os.path.dirname(child.path)
    if _is_file_name(reference):
        return os.path.abspath(os.path.join(directory, reference))
    # A user's "aws" that extends "aws" means the built-in. Built-ins extend only built-ins.
    if _is_built_in(child.path) or normalize_name(reference) == child.name:
        index = _index_built_in()
    elif normalize_name(reference) not in index:
        index = _index_directory(directory) | index
    return _find_profile(reference, index, f"{child.path}: key 'extends' names an ")


def _find_profile(reference: str, index: dict[str, str], origin: str) -> str:
    if _is_file_name(reference):
        return os.path.abspath(reference)
    if normalize_name(reference) not in index:
        hint = suggest_choice(normalize_name(reference), sorted(index))
        raise InvalidValueError(f"{origin}unknown profile {reference!r:.100}. {hint}")
    return index[normalize_name(reference)]


def _build_index(extra_paths: Paths) -> dict[str, str]:
    """Map profile names to files. User profiles override built-ins, and earlier paths win."""
    index = dict(_index_built_in())
    for path in reversed([os.path.abspath(path) for path in extra_paths]):
        if os.path.isdir(path):
            index |= _index_directory(path)
        elif _is_file_name(path) and os.path.isfile(path):
            index[_get_profile_name(path)] = path
        else:
            raise InvalidValueError(
                f"{path} is neither a profile (a .toml file) nor a directory. Fix: correct the "
                "path where it is given, or in sandbox_profiles."
            )
    return index


def _index_directory(directory: str) -> dict[str, str]:
    try:
        files = [name for name in sorted(os.listdir(directory)) if not name.startswith(".")]
    except OSError as error:
        raise InvalidValueError(
            f"{directory}: {error.strerror}. Fix: make the directory readable."
        ) from None
    return {
        _get_profile_name(name): os.path.join(directory, name)
        for name in filter(_is_file_name, files)
    }


@functools.cache
def _index_built_in() -> dict[str, str]:
    return _index_directory(BUILT_IN)


_read_cached = functools.cache(profile.read_profile)


def _load_profile(path: str) -> Profile:
    return _read_cached(path) if _is_built_in(path) else profile.read_profile(path)


def _get_profile_name(path: str) -> str:
    return normalize_name(os.path.basename(path)[: -len(".toml")])


def _is_file_name(reference: str) -> bool:
    return reference.lower().endswith(".toml")


def _is_built_in(path: str) -> bool:
    return os.path.dirname(path) == BUILT_IN
