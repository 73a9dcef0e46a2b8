"""The errors that users see. Each message names the cause and the fix."""

from collections.abc import Collection, Iterable, Mapping

#: The exit status for a failure of pytest-sandbox itself, as in `docker run` and `env`.
SANDBOX_ERROR = 125


class SandboxError(Exception):
    """A sandbox operation failed. Displayed without a traceback."""


class InvalidValueError(SandboxError, ValueError):
    """A marker, flag, ini key, environment variable or file has an invalid value."""


class Unavailable(SandboxError):
    """A provider cannot run here or cannot enforce the policy. The next provider is tried."""

    def __init__(self, reason: str, fix: str) -> None:
        super().__init__(reason, fix)
        self.reason = reason
        self.fix = fix

    def __str__(self) -> str:
        return f"{self.reason}. Fix: {self.fix}"


class NoProviderError(SandboxError):
    """No provider is available. `refusals` maps each provider to its reason and fix."""

    def __init__(self, refusals: Mapping[str, Unavailable]) -> None:
        super().__init__(refusals)
        self.refusals = dict(refusals)

    def __str__(self) -> str:
        lines = (f"  {name}: {refusal}" for name, refusal in self.refusals.items())
        return "\n".join(["no sandbox provider can run this:", *lines])


def describe_root_cause(error: BaseException) -> str:
    """Return the message of the first exception in the chain that ends with `error`."""
    while cause := error.__cause__ or error.__context__:
        error = cause
    return getattr(error, "strerror", None) or str(error) or type(error).__name__


def check_choice(source: str, value: str, choices: Collection[str]) -> None:
    """Raise InvalidValueError unless `value`, which the setting `source` gave, is in `choices`."""
    if value not in choices:
        raise InvalidValueError(f"{source}={value!r} is unknown. {suggest_choice(value, choices)}")


def make_missing_extra_error(extra: str) -> Unavailable:
    return Unavailable(
        f"the {extra!r} extra is not installed", f"pip install 'pytest-sandbox[{extra}]'"
    )


def suggest_choice(value: object, choices: Iterable[str]) -> str:
    """Return a sentence that suggests the closest match for `value` and lists `choices`."""
    import difflib

    options = list(choices)
    nearest = difflib.get_close_matches(str(value).lower(), options, n=1)
    listing = f"Choose from: {', '.join(options)}."
    return f"Did you mean {nearest[0]!r}? {listing}" if nearest else listing
