"""The result type of `detect()`."""

from pytest_sandbox.detection.matching import Layer
from pytest_sandbox.detection.rules import CLOUD, HYPERVISOR, KINDS, NEVER_THE_PROVIDER

UNKNOWN = "unknown"


class Detection:
    """The detected environment.

    Not a dataclass: importing `dataclasses` is slower than detecting.
    """

    #: The most specific layer that can be a provider, or "unknown".
    provider: str
    #: "high", "medium", or "low" for "unknown".
    confidence: str
    #: "env", "filesystem", "cgroup", "dmi", "metadata", "forced", "disabled" or "none".
    method: str
    #: Every layer's name, the most specific first.
    layers: tuple[str, ...]
    #: Details such as the region. Where layers share a key, the most specific layer's value is
    #: used.
    metadata: dict[str, str]
    #: The matched signals, as "layer: signal". They name sources but never include their values.
    evidence: tuple[str, ...]

    def __init__(
        self, layers: list[Layer], identifiers: bool = False, method: str = "none"
    ) -> None:
        # a cloud's hypervisor is not informative
        if any(layer.kind == CLOUD for layer in layers):
            layers = [layer for layer in layers if layer.kind != HYPERVISOR]
        layers = sorted(layers, key=_get_sort_key)
        self.provider, self.confidence, self.method = UNKNOWN, "low", method
        if layers and layers[0].kind not in NEVER_THE_PROVIDER:
            best = layers[0]
            self.provider, self.confidence, self.method = best.name, best.confidence, best.method
        self.layers = tuple(layer.name for layer in layers)
        self.evidence = tuple(
            f"{layer.name}: {signal}" for layer in layers for signal in layer.signals
        )
        self._details = {
            layer.name: layer.details | (layer.identifiers if identifiers else {})
            for layer in layers
        }
        self.metadata = {}
        for details in reversed(self._details.values()):
            self.metadata |= details

    def as_dict(self) -> dict[str, object]:
        """Return the fields as JSON-compatible data."""
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    def resource_attributes(self) -> dict[str, str]:
        """OpenTelemetry resource attributes, for `Resource.create()`."""
        from pytest_sandbox.detection.opentelemetry import build_resource_attributes

        return build_resource_attributes(self._details)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Detection) and self.as_dict() == other.as_dict()

    def __hash__(self) -> int:
        return hash(self.layers)

    def __repr__(self) -> str:
        fields = (f"{name}={value!r}" for name, value in self.as_dict().items())
        return f"Detection({', '.join(fields)})"


def _get_sort_key(layer: Layer) -> tuple[int, bool]:
    # Kubernetes outranks the pod's container runtime, regardless of confidence.
    return KINDS.index(layer.kind), layer.confidence != "high" and layer.name != "kubernetes"
