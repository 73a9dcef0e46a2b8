"""Detects passwords and tokens in configuration files and source code.

Ordinary code has similar assignments, so use this only on files that are already suspect.
"""

import os
import re

from pytest_sandbox.workspace.secrets.private_keys import has_private_key

MAX_SETTINGS_SIZE = 256 << 10
_MAX_MODULE_BYTES = 16 << 20
TOKEN_PATTERN = (
    r"://[^\s/:@'\"]{0,100}:(?![$%{<])[^\s/@'\"]{1,300}@"  # a password in a URL
    r"|https?://[\w-]{16,300}@"
    r"|hooks\.slack\.com/services/\w|\b(?:Bearer|Basic) [\w+/.=-]{20}"
    r"|\b(?:(?:AKIA|ASIA)[A-Z\d]{16}\b|AIza[\w-]{35}|pypi-AgE|eyJ[\w-]{10,500}\.eyJ"
    r"|(?:gh[opsur]_|github_pat_|glpat-|xox[abeprs]-|[rs]k_live_|sk-|hf_|npm_)"
    r"(?=[\w-]{0,40}\d)[\w-]{20})"
)
# Matches a name that ends in a credential word plus known suffixes, as in SECRET_KEY_BASE.
NAME_PATTERN = (
    r"(?P<word>passw(?:or)?d|passphrase|secret|token|credential|(?:api|access|auth)[_-]?key"
    r"|(?<![a-z])(?:pass|pwd|pw|auth)|[_-]key)s?"
    r"(?:[_-]?(?:key|base|hash|value|live|prod|production|staging|dev|test|local|\d)){0,3}"
)
_QUOTE = r"""\\?['"]"""
_LITERAL = r"""[\s(\[]{0,80}[bru]?(?:'{3}|"{3}|['"])(?P<value>[^'"\s][^'"\n]{0,200})"""
_IN_CODE = (
    rf"{NAME_PATTERN}(?:{_QUOTE} ?:|(?:{_QUOTE}\]|: ?[\w|\[\] ]{{1,30}})? {{0,40}}=){_LITERAL}",
    # A default for a variable: getenv("DB_PASSWORD", "...")
    rf"(?:env|get|default|config|str)\({_QUOTE}\w{{0,60}}?{NAME_PATTERN}{_QUOTE},"
    rf"(?: ?default=)?{_LITERAL}",
)
# In settings a value needs no quotes. One that starts like a variable or a list is no credential.
_VALUE = r"""[ \t]{0,40}['"]?(?P<value>[^'"\s$%{<\[,=:][^'"\s,<}]{0,200})"""
_IN_SETTINGS = (
    rf'{NAME_PATTERN}(?:(?:{_QUOTE})?[ \t]{{0,40}}[:=]|" value=){_VALUE}',
    rf"<\w{{0,40}}?{NAME_PATTERN}>{_VALUE}</",
)
_PLACEHOLDER_VALUES = {"str", "string", "null", "none", "nil", "true", "false", "~", "0", "1"}
_MIN_KEY_LENGTH = 16
_MAX_BARE_BYTES = 4096
_BARE_TOKEN = r"\s*+(?![{\[<#])[!-~]++\s*+"


def settings_assign_credential(descriptor: int, size: int) -> bool:
    """Return True if the open settings file holds a private key or assigns a credential."""
    if has_private_key(descriptor, size):
        return True
    text = read_text(descriptor, MAX_SETTINGS_SIZE)
    return "\0" not in text and _has_credential(text, _IN_SETTINGS)


def has_settings_credential(descriptor: int, size: int) -> bool:
    """Like `settings_assign_credential`, and also True if the file is one bare token."""
    is_bare = size < _MAX_BARE_BYTES and re.fullmatch(_BARE_TOKEN, read_text(descriptor, size))
    return bool(is_bare) or settings_assign_credential(descriptor, size)


def has_code_credential(descriptor: int, size: int) -> bool:
    """Return True if a module contains a credential, or is too large to search."""
    return size > _MAX_MODULE_BYTES or _has_credential(read_text(descriptor, size), _IN_CODE)


def read_text(descriptor: int, most: int) -> str:
    content = os.pread(descriptor, most, 0)
    is_utf16 = content.startswith((b"\xff\xfe", b"\xfe\xff"))  # as PowerShell 5 writes files
    return content.decode("utf-16" if is_utf16 else "utf-8", errors="replace")


def _has_credential(text: str, assignments: tuple[str, ...]) -> bool:
    matches = (
        match for pattern in assignments for match in re.finditer(pattern, text, re.IGNORECASE)
    )
    return re.search(TOKEN_PATTERN, text) is not None or any(map(is_credential, matches))


def is_credential(assignment: re.Match[str]) -> bool:
    """Return True if the value of `assignment` looks like a real credential.

    Generated clients often have `"access_token": "accessToken"` or `SORT_KEY = "id"`, which do not.
    """
    word, value = assignment["word"].lower(), assignment["value"].lower()
    if word[1:] == "key" or (word == "token" and value.isdecimal()):
        return len(value) >= _MIN_KEY_LENGTH and any(map(str.isdigit, value))
    before = assignment.string[max(0, assignment.start() - 60) : assignment.start("value")]
    repeats_name = re.sub(r"[_-]", "", value) in re.sub(r"[_-]", "", before.lower())
    return value not in _PLACEHOLDER_VALUES and not (repeats_name and word[-3:] in value)
