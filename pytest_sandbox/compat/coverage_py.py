"""Integration with coverage.py under pytest-cov or `coverage run`, including its private APIs."""

import argparse
import atexit
import sys
from collections.abc import Callable
from typing import Any

_DISABLED_WARNINGS = ["no-data-collected", "module-not-imported"]


def is_measuring(flags: argparse.Namespace) -> bool:
    return bool(getattr(flags, "cov_source", None) or _get_current())


def get_settings(flags: argparse.Namespace) -> dict[str, Any] | None:
    """Return the host's `coverage run` settings, or None under pytest-cov, which workers run."""
    if getattr(flags, "cov_source", None) or not (measurement := _get_current()):
        return None
    names = ("branch", "source", "source_pkgs", "omit", "include")
    options = {name: measurement.get_option(f"run:{name}") or None for name in names}
    return options | {"config_file": measurement.config.config_file or False}


def measure_until_exit(settings: dict[str, Any]) -> None:
    import coverage

    measurement = coverage.Coverage(data_suffix=True, **settings)
    measurement.set_option("run:disable_warnings", _DISABLED_WARNINGS)
    measurement.start()
    atexit.register(measurement.save)


def get_save_function() -> Callable[[], object]:
    """Return a function that flushes the data, without the source scan of `Coverage.save`."""
    measurement = _get_current()
    return measurement._collector.flush_data if measurement else lambda: None


def merge_data(path: str, map_path: Callable[[str], str]) -> None:
    """Add a worker's data file to the host's data. Raises ValueError."""
    if path.endswith("-journal") or not (measurement := _get_current()):
        return
    import coverage

    measurement.set_option(
        "run:disable_warnings", measurement.config.disable_warnings + _DISABLED_WARNINGS
    )
    worker_data = coverage.CoverageData(path)
    try:
        worker_data.read()
        # `get_data` would also warn that this process has measured nothing.
        measurement._data.update(worker_data, map_path=map_path)
    except coverage.CoverageException as error:
        raise ValueError(f"unreadable coverage data: {error}") from None


def _get_current() -> Any:
    measurer = getattr(sys.modules.get("coverage"), "Coverage", None)
    return measurer and measurer.current()
