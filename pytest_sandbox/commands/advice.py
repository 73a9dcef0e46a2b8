"""Rewrites a provider's advice, which names pytest settings, to name a command's flags."""

import re
from collections.abc import Iterable

from pytest_sandbox.options import Option


def substitute_flags(fix: str, declared: Iterable[Option]) -> str:
    """Replace each flag, ini key and marker argument of `declared` with the command's flag."""
    for option in declared:
        pattern = rf"(?:{option.flag}|{option.ini})(?![\w-])|`{option.name}`"
        fix = re.sub(pattern, option.flag.replace("sandbox-", ""), fix)
    return fix
