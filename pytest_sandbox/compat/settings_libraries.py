"""Libraries that read a project's variables from a copy of the environment."""

from collections.abc import Iterator
from types import FrameType


def iter_settings_variables(frame: FrameType) -> Iterator[str]:
    """Yield the variable names of the pydantic-settings class that `frame` is loading, if any."""
    if frame.f_code.co_name != "_load_env_vars":
        return
    source = frame.f_locals["self"]
    nested = source.env_nested_delimiter
    for name, field in source.settings_cls.model_fields.items():
        alias = field.validation_alias
        for choice in getattr(alias, "choices", [alias or source.env_prefix + name]):
            if isinstance(choice, str):
                for variable in (
                    (choice,) if source.case_sensitive else (choice.upper(), choice.lower())
                ):
                    yield variable
                    yield from [f"{variable}{nested}*"] if nested else ()
