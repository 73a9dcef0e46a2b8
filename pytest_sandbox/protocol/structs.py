"""The base class of messages and events, and its form in JSON: `[class name, field, ...]`."""

from collections.abc import Callable
from functools import cache
from types import UnionType
from typing import Any, Literal, TypeVar, Union, cast, dataclass_transform, get_args, get_origin

S = TypeVar("S", bound="Struct")


@dataclass_transform()
class Struct:
    """A minimal dataclass. Real ones take 1 ms each to define, and a run defines about 60."""

    _fields: tuple[str, ...] = ()

    def __init_subclass__(cls) -> None:
        cls._fields = cls.__match_args__ = tuple(cls.__annotations__)  # type: ignore[attr-defined,misc]

    def __init__(self, *values: object, **named: object) -> None:
        self.__dict__.update(zip(self._fields, values, strict=False), **named)

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and as_list(other) == as_list(self)

    def __repr__(self) -> str:
        return f"{type(self).__name__}{tuple(as_list(self)[1:])!r}"


def as_list(struct: Struct) -> list[Any]:
    return [type(struct).__name__, *[getattr(struct, name) for name in struct._fields]]


def from_list(base: type[S], value: Any) -> S:
    """Deserialize `value` as an instance of `base` or a subclass, type-checking every field.

    Raises TypeError, ValueError or LookupError.
    """
    kind, parsers = _build_parsers(cast(Any, base))[value[0]]
    struct: S = kind(*[parse(item) for parse, item in zip(parsers, value[1:], strict=True)])
    return struct


@cache
def _build_parsers(base: Any) -> dict[str, Any]:
    """Map the name of each concrete class under `base` to (class, field parsers)."""
    parsers: dict[str, Any] = {}
    for kind in base.__subclasses__():
        parsers |= _build_parsers(kind)
    return parsers or {base.__name__: (base, [*map(_build_parser, base.__annotations__.values())])}


def _build_parser(kind: Any) -> Callable[[Any], Any]:
    """Return a function that converts a JSON value to type `kind`, or raises."""
    origin, arguments = get_origin(kind), get_args(kind)
    if kind is Any:
        return lambda value: value
    if origin is Literal:
        return {literal: literal for literal in arguments}.__getitem__
    inner = [_build_parser(argument) for argument in arguments]
    if origin in (Union, UnionType):  # only `X | None`
        return lambda value: None if value is None else inner[0](value)
    if origin is list:
        return lambda value: [*map(inner[0], _require_type(list, value))]
    if origin is tuple:
        return lambda value: tuple(
            [parse(item) for parse, item in zip(inner, _require_type(list, value), strict=True)]
        )
    if origin is dict:
        return lambda value: {
            key: inner[1](item) for key, item in _require_type(dict, value).items()
        }
    if issubclass(kind, Struct):
        return lambda value: from_list(kind, value)
    if kind is float:
        return lambda value: float(value) if type(value) is int else _require_type(float, value)
    return lambda value: _require_type(kind, value)


def _require_type(kind: type, value: Any) -> Any:
    if type(value) is not kind:
        raise TypeError(f"expected {kind.__name__}, not {value!r:.80}")
    return value
