"""The user's own config file, which no project can change.

Every pytest run looks for it, so this module imports little unless the file exists.
"""

import os
from typing import TYPE_CHECKING, Any

from pytest_sandbox import options

if TYPE_CHECKING:
    from pytest_sandbox.routing.ceiling import Ceiling

_TABLES = ("ceiling", "defaults")


def get_config_path() -> str:
    base = os.environ.get("XDG_CONFIG_HOME", "")
    if not os.path.isabs(base):  # as the XDG specification asks
        base = os.path.expanduser("~/.config")
    return os.path.join(base, "pytest-sandbox", "config.toml")


def load_ceiling() -> "Ceiling":
    from pytest_sandbox.routing.ceiling import Ceiling

    return Ceiling(_read_table("ceiling"), get_config_path())


def load_defaults() -> dict[str, object]:
    """Return the `[defaults]` table by option name. Raises InvalidValueError for an unknown key."""
    defaults: dict[str, object] = {}
    for key, value in _read_table("defaults").items():
        from pytest_sandbox.errors import InvalidValueError, suggest_choice

        names = [option.name for option in options.ALL]
        if (name := key.strip().lower().replace("-", "_")) not in names:
            advice = suggest_choice(name.removeprefix("sandbox_"), names)
            raise InvalidValueError(f"{get_config_path()}: [defaults] has no key {key!r}. {advice}")
        defaults[name] = value
    return defaults


def _read_table(name: str) -> dict[str, Any]:
    """Return the config file's table `name`. Raises InvalidValueError for an invalid file.

    Ignoring such a file could drop a limit or disable the sandbox.
    """
    path = get_config_path()
    if not (os.path.isabs(path) and os.path.lexists(path)):
        return {}
    import tomllib

    from pytest_sandbox.errors import InvalidValueError

    try:
        with open(path, encoding="utf-8-sig") as file:
            config = tomllib.loads(file.read())
    except (OSError, ValueError) as error:
        raise InvalidValueError(
            f"cannot read {path}: {error}. Correct the file, or remove it."
        ) from None
    for key, table in config.items():
        if key not in _TABLES or not isinstance(table, dict):
            raise InvalidValueError(
                f"{path}: {key!r} is unknown here. Put each key under a [ceiling] line or a "
                "[defaults] line."
            )
    return dict(config.get(name, {}))
