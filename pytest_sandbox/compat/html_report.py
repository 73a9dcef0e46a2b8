"""Forwards a conftest's pytest-html and pytest-metadata settings to the host."""

import sys
from types import SimpleNamespace
from typing import Any

import pytest

#: The hooks whose results `collect_settings` forwards.
FORWARDED_HOOKS = ("pytest_html_report_title", "pytest_metadata")


def collect_settings(config: pytest.Config) -> dict[str, Any]:
    """Return the report title and metadata. Call in the worker that has the conftest files."""
    report = SimpleNamespace(title=None)
    if hook := getattr(config.hook, FORWARDED_HOOKS[0], None):
        hook(report=report)
    return {"title": report.title, "metadata": _get_metadata(config)}


class HtmlSettings:
    """The plugin that applies the result of `collect_settings` on the host."""

    def __init__(self, config: pytest.Config, settings: dict[str, Any]) -> None:
        self._title = settings.get("title")
        if isinstance(metadata := settings.get("metadata"), dict):
            _get_metadata(config).update(metadata)

    @pytest.hookimpl(optionalhook=True)
    def pytest_html_report_title(self, report: Any) -> None:
        if self._title:
            report.title = str(self._title)


def _get_metadata(config: pytest.Config) -> dict[str, Any]:
    key: Any = getattr(sys.modules.get("pytest_metadata.plugin"), "metadata_key", None)
    return config.stash.get(key, {})
