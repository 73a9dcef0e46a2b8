"""Detects the provider that this process runs on, with few standard library imports."""

import os

from pytest_sandbox.detection.matching import Layer, Matcher
from pytest_sandbox.detection.result import UNKNOWN, Detection
from pytest_sandbox.detection.rules import CLOUD, PLATFORM

__all__ = ["Detection", "clear_cache", "detect", "detect_async"]

#: The detected layers, keyed by the `network` argument.
cache: dict[bool, list[Layer]] = {}


def detect(*, network: bool = False, identifiers: bool = False) -> Detection:
    """Detect where this process runs. The result is cached, and this never raises.

    `network` also queries cloud metadata services, for at most 500 ms. `identifiers` adds sandbox,
    machine and account ids to `metadata`.
    """
    if _read_setting("DISABLE_PROVIDER_DETECTION") not in ("", "0", "false", "no", "off"):
        return Detection([], method="disabled")
    if forced := _read_setting("FORCE_PROVIDER"):
        layer = Layer(forced, PLATFORM, "high", "forced", "$FORCE_PROVIDER")
        return Detection([] if forced in (UNKNOWN, "none") else [layer], method="forced")
    layers = cache.get(network)
    if layers is None:
        layers = Matcher().match_layers()
        if network:
            _query_metadata_services(layers)
        cache[network] = layers
    return Detection(layers, identifiers)


async def detect_async(*, network: bool = False, identifiers: bool = False) -> Detection:
    """Run `detect()` in a thread, so that metadata queries do not block the event loop."""
    import asyncio

    return await asyncio.to_thread(detect, network=network, identifiers=identifiers)


def clear_cache() -> None:
    """Discard cached results, for example after a virtual machine is cloned or resumed."""
    cache.clear()


def _read_setting(name: str) -> str:
    return os.environ.get(name, "").strip().lower()


def _query_metadata_services(layers: list[Layer]) -> None:
    from pytest_sandbox.detection.probes import identify_cloud

    known = next((layer for layer in layers if layer.kind == CLOUD), None)
    probed = identify_cloud(known.name if known else None)
    if probed and known:
        known.confidence = probed.confidence
        known.signals += probed.signals
        known.details |= probed.details
        known.identifiers |= probed.identifiers
    elif probed:
        layers.append(probed)
