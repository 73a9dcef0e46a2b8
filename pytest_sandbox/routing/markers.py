"""Reads a test's sandbox markers."""

import os
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any

import pytest


def get_arguments(item: pytest.Item | pytest.Collector) -> dict[str, object] | None:
    """Return the merged arguments of `item`'s sandbox markers (nearest wins), or None."""
    marks = list(item.iter_markers_with_node("sandbox"))
    if not marks:
        return None
    merged: dict[str, object] = {}
    for mark in _sort_nearest_first(item, marks):
        arguments = dict(mark.kwargs)
        if len(mark.args) + ("provider" in arguments) > 1:
            raise pytest.UsageError(
                f"{item.nodeid}: the sandbox marker takes one provider, and everything else by "
                f"name, as in sandbox('native', timeout=30). It got {mark.args!r}."
            )
        if mark.args:
            arguments["provider"] = mark.args[0]
        if merged.keys() & {"provider", "auto"}:
            arguments.pop("provider", None)
            arguments.pop("auto", None)
        merged = arguments | merged
    return merged


def _sort_nearest_first(
    item: pytest.Item | pytest.Collector, marks: Sequence[tuple[object, pytest.Mark]]
) -> list[pytest.Mark]:
    """Sort `marks`. pytest lists parameter marks after the function's, and bases' marks first."""
    callspec = getattr(item, "callspec", None)
    parameter_marks = {id(mark) for mark in callspec.marks} if callspec else set()
    depth = {id(node): distance for distance, node in enumerate(item.iter_parents())}

    def get_distance(entry: tuple[int, tuple[object, pytest.Mark]]) -> tuple[int, bool, int]:
        index, (node, mark) = entry
        order = -index if isinstance(node, pytest.Class) else index
        return depth[id(node)], id(mark) not in parameter_marks, order

    return [mark for _, (_, mark) in sorted(enumerate(marks), key=get_distance)]


def is_skipped(item: pytest.Item) -> bool:
    """Return True for an unconditional skip. A `skipif` may evaluate differently in a sandbox."""
    return bool(item.get_closest_marker("skip")) and item.config.pluginmanager.has_plugin(
        "skipping"
    )


def as_data(value: object) -> Any:
    """Convert marker arguments to JSON-compatible values that parse to the same result."""
    if isinstance(value, Mapping):
        return {str(key): as_data(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [as_data(item) for item in value]
    if isinstance(value, timedelta):
        return f"{value.total_seconds():f}s"
    if isinstance(value, os.PathLike | bytes):
        return os.fsdecode(value)
    return value if value is None or isinstance(value, str | int | float) else [{"": repr(value)}]


def format_parameter_indices(item: pytest.Item) -> str:
    """Return the comma-separated index of each of `item`'s parametrized values, or "".

    Unlike parameter ids, the indices do not depend on the process that collected `item`.
    """
    callspec = getattr(item, "callspec", None)
    return ",".join(map(str, callspec.indices.values())) if callspec else ""
