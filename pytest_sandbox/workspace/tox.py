"""Finds the variables that tox has set from the project's own `setenv`."""

import configparser
import os
import re
import tomllib
from collections.abc import Iterator, Mapping

from pytest_sandbox.workspace.environment import MACHINE_VARIABLES

_CONFIG_FILES = ("tox.ini", "setup.cfg", "tox.toml", "pyproject.toml")
_KEYS = ("setenv", "set_env")
#: An entry of an ini file, after any condition such as `py311: `.
_ENTRY = re.compile(r"(?m)^(?:[\w.,!{} -]+: +)?(\w+) *= *(.*?) *$")
#: Maps a substitution's name, without underscores, to the tox variable that holds its value.
_FROM_TOX = {
    "envname": "{TOX_ENV_NAME}",
    "envdir": "{TOX_ENV_DIR}",
    "envtmpdir": "{TOX_ENV_DIR}/tmp",
    "envlogdir": "{TOX_ENV_DIR}/log",
    "envbindir": "{TOX_ENV_DIR}/bin",
    "toxworkdir": "{TOX_WORK_DIR}",
    "workdir": "{TOX_WORK_DIR}",
}


def find_setenv_variables(directory: str, environ: Mapping[str, str]) -> dict[str, str]:
    """Return the variables of `environ` whose value is literal in `directory`'s tox config.

    The project knows such a value already, so passing it reveals nothing. A value that came from
    the host, through `{env:NAME}` or `file|`, does not match and is not returned.
    """
    own = {name: environ.get(name, "") for name in ("TOX_ENV_NAME", "TOX_ENV_DIR", "TOX_WORK_DIR")}
    substitutions = {key: template.format_map(own) for key, template in _FROM_TOX.items()}
    substitutions |= {"toxinidir": directory, "toxroot": directory, "/": os.sep, ":": os.pathsep}

    def expand_substitution(match: re.Match[str]) -> str:
        if match[1].startswith("env:"):
            return "".join(match[1].split(":", 2)[2:])  # its default
        return substitutions.get(match[1].replace("_", ""), match[0])

    variables = {}
    for name, value in _read_entries(directory):
        for _ in range(2):  # a default may hold a substitution
            value = re.sub(r"\{([^{}]*)\}", expand_substitution, value)
        if environ.get(name) == value and name not in MACHINE_VARIABLES:
            variables[name] = value
    return variables


def _read_entries(directory: str) -> Iterator[tuple[str, str]]:
    for name in _CONFIG_FILES:
        try:
            with open(os.path.join(directory, name), encoding="utf-8-sig") as file:
                text = file.read()
            yield from _parse_table(tomllib.loads(text)) if ".toml" in name else _parse_ini(text)
        except (OSError, ValueError, configparser.Error):  # tox reports these itself
            continue


def _parse_ini(text: str) -> Iterator[tuple[str, str]]:
    parser = configparser.ConfigParser(interpolation=None, strict=False)
    parser.read_string(text)
    for section in parser.values():
        for key in _KEYS:
            yield from _ENTRY.findall(re.sub(r"(?m) +#.*", "", section.get(key, "")))


def _parse_table(table: Mapping[str, object]) -> Iterator[tuple[str, str]]:
    for key, value in table.items():
        if key == "legacy_tox_ini" and isinstance(value, str):
            yield from _parse_ini(value)
        elif key in _KEYS:
            for entries in value if isinstance(value, list) else [value]:
                for name, setting in entries.items() if isinstance(entries, dict) else ():
                    yield name, str(setting.get("default") if type(setting) is dict else setting)
        elif isinstance(value, dict):
            yield from _parse_table(value)
