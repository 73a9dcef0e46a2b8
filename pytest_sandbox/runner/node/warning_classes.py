"""Placeholders for a sandbox's warning classes, which the host must not import.

Any attribute name resolves, because xdist rebuilds a warning from its module and class name.
"""

_classes: dict[str, type[Warning]] = {}


def _get_class(name: str) -> type[Warning]:
    if not name.isidentifier() or name.startswith("__") or name in globals():
        name = "Warning"
    if name not in _classes:
        _classes[name] = type(name, (Warning,), {"__module__": __name__})
    return _classes[name]


def __getattr__(name: str) -> type[Warning]:
    if name.startswith("__"):
        raise AttributeError(name)
    return _get_class(name)
