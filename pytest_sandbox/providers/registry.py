"""Providers by name. A built-in one is imported when it is first used."""

import importlib
from collections.abc import Iterable

from pytest_sandbox.providers.protocol import Provider
from pytest_sandbox.routing.traits import BUILT_IN


class Registry:
    """The built-in providers and those that plugins add."""

    def __init__(self, added: Iterable[Provider] = ()) -> None:
        self._loaded = {provider.traits.name: provider for provider in added}
        self.traits = BUILT_IN | {name: provider.traits for name, provider in self._loaded.items()}

    def close(self) -> None:
        for provider in self._loaded.values():
            provider.close()

    def __getitem__(self, name: str) -> Provider:
        if name not in self._loaded:
            self._loaded[name] = importlib.import_module(f"{__package__}.{name}").PROVIDER
        return self._loaded[name]
