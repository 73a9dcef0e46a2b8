"""Parses sandbox ini values (comments, quotes, stringified tables), and detects misspelled keys."""

import contextlib
import re
from collections.abc import Iterable

from pytest_sandbox import options
from pytest_sandbox.errors import InvalidValueError

_QUOTED = r"""(?<![^\s,=\[{:])(?:"([^"\n]*)"|'([^'\n]*)')(?![^\s,\]}:])"""
_COMMENT = r"(?<!\S)[#;].*"


def clean_value(value: object, *, is_toml: bool) -> object:
    """Strip the comments and quotes that pytest leaves in an ini value, and parse literals."""
    if not isinstance(value, str):
        return value
    if not is_toml or "\n" in value:  # TOML has removed the comment after a one-line string
        value = re.sub(f"({_QUOTED})|{_COMMENT}", r"\1", value).strip()
    if value.startswith(("[", "{")):  # under ini_options, pytest has called str() on a table
        import ast

        with contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return ast.literal_eval(value)
    return value if is_toml else re.sub(_QUOTED, r"\1\2", value)


def reject_misspelled_keys(undeclared: Iterable[str]) -> None:
    """Raise for a misspelled key, which would leave tests on the host with only a warning."""
    import difflib

    known_keys = [option.ini for option in options.ALL]
    for key in sorted(undeclared):
        normalized = key.lower().replace("-", "_").strip("_").removeprefix("pytest_")
        has_prefix = normalized.startswith("sandbox")
        if nearest := difflib.get_close_matches(
            normalized, known_keys, 1, 0 if has_prefix else 0.85
        ):
            intended = known_keys[0] if normalized == "sandbox" else nearest[0]
            raise InvalidValueError(
                f"there is no ini key {key!r}. Did you mean {intended!r}? See `pytest --help`."
            )
