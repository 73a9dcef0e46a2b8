"""Formatting helpers for user-facing messages."""

from collections.abc import Sequence


def format_count(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def format_truncated(names: Sequence[str], limit: int = 5, *, omitted: int = 0) -> str:
    """Return "a, b and 3 more". `omitted` counts further entries that are not in `names`."""
    more = len(names[limit:]) + omitted
    return ", ".join(names[:limit]) + (f" and {more:,} more" if more else "")


def escape_unprintable(text: str) -> str:
    """Escape control characters in untrusted `text`, such as terminal escape sequences."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def to_single_line(text: str, limit: int) -> str:
    return " ".join("".join(char if char.isprintable() else " " for char in text).split())[:limit]
