"""Applies the rules to a machine."""

from pytest_sandbox.detection.machine import LocalMachine
from pytest_sandbox.detection.rules import RULES, Details, Rule

_METHODS = {"$": "env", "host:": "env", "dmi:": "dmi", "cgroup": "cgroup"}
_DETAIL_LIMIT = 256


class Layer:
    """One detected environment, such as a platform, a container or a cloud."""

    def __init__(self, name: str, kind: str, confidence: str, method: str, signal: str) -> None:
        self.name = name
        self.kind = kind
        self.confidence = confidence
        self.method = method
        self.signals = [signal]
        self.details: dict[str, str] = {}
        self.identifiers: dict[str, str] = {}


class Matcher:
    """An evaluator of the rules on one machine."""

    def __init__(self) -> None:
        self._machine = LocalMachine()
        self._layers: dict[Rule, Layer | None] = {}

    def match_layers(self) -> list[Layer]:
        return [layer for rule in RULES if (layer := self._get_layer(rule))]

    def _get_layer(self, rule: Rule) -> Layer | None:
        if rule not in self._layers:
            self._layers[rule] = self._apply_rule(rule)
        return self._layers[rule]

    def _apply_rule(self, rule: Rule) -> Layer | None:
        signal = next(filter(self._matches_signal, rule.high + rule.medium), None)
        if signal is None or any(map(self._matches_signal, rule.unless)):
            return None
        methods = (method for start, method in _METHODS.items() if signal.startswith(start))
        confidence = "high" if signal in rule.high else "medium"
        layer = Layer(rule.name, rule.kind, confidence, next(methods, "filesystem"), signal)
        layer.details = self._extract_details(rule.details)
        layer.identifiers = self._extract_details(rule.identifiers)
        return layer

    def _matches_signal(self, signal: str) -> bool:
        return all(
            bool(self._find_matches(test.lstrip("!"))) != test.startswith("!")
            for test in signal.strip().split(" & ")
        )

    def _find_matches(self, test: str) -> list[str]:
        source, _, patterns = test.partition("=")
        expected = patterns.lower().split("|")
        if source == "layer":
            candidates = (rule for rule in RULES if rule.name in expected or rule.kind in expected)
            return [rule.name for rule in candidates if self._get_layer(rule)]
        lines = self._machine.get_lines(source)
        if not patterns:
            return lines
        return [
            line for line in lines if line and any(_matches_glob(line.lower(), p) for p in expected)
        ]

    def _extract_details(self, details: Details) -> dict[str, str]:
        extracted = {}
        for key, spec in details.items():
            if isinstance(spec, str):
                values = [line for test in spec.split() for line in self._find_matches(test)]
            else:
                values = [
                    value
                    for value in spec
                    if any(map(self._matches_signal, spec[value].split(";")))
                ]
            if values and values[0]:
                extracted[key] = values[0][:_DETAIL_LIMIT]
        return extracted


def _matches_glob(text: str, pattern: str) -> bool:
    """Match `*` wildcards without `fnmatch`, whose import of `re` costs more than detect()."""
    if "*" not in pattern:
        return text == pattern
    first, *middle, last = pattern.split("*")
    if not text.startswith(first):
        return False
    rest = text[len(first) :]
    for part in middle:
        _, separator, rest = rest.partition(part)
        if not separator:
            return False
    return rest.endswith(last)
