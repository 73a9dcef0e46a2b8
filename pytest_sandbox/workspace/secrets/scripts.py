"""Recognizes a shell script or a Compose file that assigns a literal credential.

Most such files are harmless and a test may need them, so a value does not count if it is computed,
is a path, or is a placeholder or a well-known default.
"""

import os
import re

from pytest_sandbox.workspace.secrets.credentials import (
    MAX_SETTINGS_SIZE,
    NAME_PATTERN,
    TOKEN_PATTERN,
    is_credential,
    read_text,
)
from pytest_sandbox.workspace.secrets.private_keys import has_private_key

_SHELL_HEADER = (
    rb"#![^\n]*\b(?:ba|z|k|da|fi|t?c)?sh\b"
    rb"""|(?:\s*+#[^\n]*+)*+\s*+(?:export \w+=|\w++=(?:['"]|\S*+(?:\r?\n|\Z)))"""
)
# An optional `${NAME:-` prefix, and then a whole word that contains no expansion.
_LITERAL = (
    r"""['"]?(?:\$\{\w{1,80}:?[-=])?"""
    r"""(?P<value>(?<=')[^'\n]{1,200}+"""
    r"""|(?<=")(?!\s)(?:[^"`$\\\n]|\\.){1,200}+(?=")"""
    r"""|[^\s'"`$\\{}()<>;]{1,200}+(?![`$\\{(<]))"""
)
_VARIABLE = rf"\w{{0,60}}?(?i:{NAME_PATTERN})"
# Matches before a value that has 7 consecutive alphanumerics, with both a letter and a digit.
_LOOKS_GENERATED = (
    r"""(?=['"]?[^\s'"]{0,100}?(?=[A-Za-z]{0,60}+\d)(?=\d{0,60}+[A-Za-z])[A-Za-z\d]{7})"""
)
_QUALIFIER = (
    r"(?:_(?!(?:id|name|file|path|dir|url|type|user|version|alg|sha|finger))[a-z\d]{1,30}){0,3}"
)
_ASSIGNMENTS = (
    # A lower-case name that is not exported is usually a local of some algorithm.
    rf"(?:\b(?=[A-Z\d_]{{1,80}}=)|\b(?i:export|set) ['\"]?){_VARIABLE}={_LITERAL}",
    rf"(?:\bsetenv|\bset -\w+|\$(?i:env):) ?{_VARIABLE}(?: ?= ?| ){_LITERAL}",
    rf"""(?m)^[ \t#-]{{0,80}}['"]?{_VARIABLE}['"]?: {{1,40}}{_LITERAL}""",
    # Such a value counts in any syntax: make, flow-style YAML, a connection string or an option.
    rf"""(?i:{NAME_PATTERN}{_QUALIFIER})['"]?[ \t]{{0,40}}(?:[:?]?=|:(?![-?+]))[ \t]{{0,40}}"""
    rf"{_LOOKS_GENERATED}{_LITERAL}",
    rf"--[\w-]{{0,40}}?(?P<word>password|requirepass|token) {_LOOKS_GENERATED}{_LITERAL}",
)
_URL_PASSWORD = r"://(?P<user>[^\s/:@'\"]{0,100}):(?P<value>[^\s/@'\"]{1,300})@"
# An AWS secret key has 40 base64 characters, and may start with a slash.
_PATH_OR_REFERENCE = (
    r"^(?![a-z\d/]{40}$)(?:~|\.{0,2})/[\w.-]+(?:/[\w.-]+)*$|\.(?:json|pem|key|txt)$|^\\?[%<${]"
)
_DEFAULT_PASSWORD = (
    r"^(?:(?:my|dev|test|local|root|admin|db)[_-]?)?(?:postgres|mysql|mariadb|mongo|redis|rabbitmq"
    r"|minioadmin|minio123|airflow|guest|root|admin|pass|password|secret|token|test|testing"
    r"|default|disabled|enabled|required|optional)$"
)
_PLACEHOLDER = (
    r"(?i)your|xxx|\.\.\.|\*\*\*|change[_-]?(?:me|it|this)|example|dummy|fake|placeholder|replace"
    rf"|{_PATH_OR_REFERENCE}|{_DEFAULT_PASSWORD}"
)
#: Such a variable is often a mode or a label, so its value counts only if it has a digit.
_AMBIGUOUS_NAME = r"(?i)(?:auth|\bpass|\bpwd)$"
#: A shorter value counts only if the variable is a password's, and the value is no switch.
_MIN_VALUE_LENGTH = 6
_PASSWORD_NAME = r"(?i)(?:passw(?:or)?d|passphrase|_pass|_pwd?|secret)$"
_SWITCH_VALUE = r"(?i)y|n|yes|no|on|off|\W+"


def _is_shell_script(descriptor: int) -> bool:
    """Return True if the open file starts with a shell's shebang line or an assignment."""
    return re.match(_SHELL_HEADER, os.pread(descriptor, 1024, 0)) is not None


def script_holds_credential(descriptor: int, size: int) -> bool:
    """Return True if the open script or Compose file of `size` bytes holds a credential."""
    if has_private_key(descriptor, size):
        return True
    text = read_text(descriptor, MAX_SETTINGS_SIZE)
    for url in re.finditer(_URL_PASSWORD, text):
        if url["value"] != url["user"] and not re.search(_PLACEHOLDER, url["value"]):
            return True
    tokens = re.finditer(rf"(?:{TOKEN_PATTERN})[\w-]*", re.sub(_URL_PASSWORD, "://", text))
    if any(not re.search(_PLACEHOLDER, token[0]) for token in tokens):
        return True
    assignments = (match for pattern in _ASSIGNMENTS for match in re.finditer(pattern, text))
    return any(map(_assigns_credential, assignments))


def extensionless_file_holds_credential(descriptor: int, size: int) -> bool:
    rule = script_holds_credential if _is_shell_script(descriptor) else has_private_key
    return rule(descriptor, size)


def _assigns_credential(assignment: re.Match[str]) -> bool:
    value = assignment["value"]
    name = assignment.string[assignment.start() : assignment.end("word")]
    if re.search(_PLACEHOLDER, value) or "://" in value:
        return False
    if len(value) < _MIN_VALUE_LENGTH and (
        not re.search(_PASSWORD_NAME, name) or re.fullmatch(_SWITCH_VALUE, value)
    ):
        return False
    may_be_label = re.search(_AMBIGUOUS_NAME, name) or not value.isascii()
    if may_be_label and not re.search(r"\d", value):
        return False
    return is_credential(assignment)
