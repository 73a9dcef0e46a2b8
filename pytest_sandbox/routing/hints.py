"""The hints and hard requirements from which a provider is selected."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from pytest_sandbox.errors import InvalidValueError
from pytest_sandbox.routing import values

PARSERS: dict[str, Callable[[object], Any]] = {
    "duration": values.parse_minutes,
    "network": values.parse_network,
    "gpu": values.parse_boolean,
    "resources": values.make_choice_parser("low", "medium", "high"),
    "cost_sensitive": values.parse_boolean,
    "prefer": values.make_choice_parser("cost", "speed", "security"),
    "image": values.parse_images,
    "host_ports": values.parse_ports,
    "simulate": values.parse_lines,
}


@dataclass(frozen=True)
class Hints:
    """Accepts the marker's value formats and stores them parsed: `duration` becomes minutes."""

    duration: float | str | timedelta | None = None
    network: bool | str | Sequence[str] = False
    gpu: bool = False
    resources: str | None = None
    cost_sensitive: bool = False
    prefer: str | None = None
    image: str | Mapping[str, str] | None = None
    host_ports: int | Sequence[int] = ()
    simulate: str | Sequence[str] = ()

    def __post_init__(self) -> None:
        for name, parse in PARSERS.items():
            if (value := getattr(self, name)) is None:
                continue
            try:
                parsed = parse(value)
            except ValueError as error:
                raise InvalidValueError(f"Hints({name}={value!r}): {error}") from None
            object.__setattr__(self, name, dict(parsed) or None if name == "image" else parsed)

    def __hash__(self) -> int:
        return hash(repr(self))
