"""Orders the providers for a test's hints, according to the selection table."""

import os
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from pytest_sandbox.errors import InvalidValueError, NoProviderError, Unavailable, suggest_choice
from pytest_sandbox.routing import values
from pytest_sandbox.routing.hints import Hints
from pytest_sandbox.routing.policy import ANY_PROVIDER
from pytest_sandbox.routing.traits import BUILT_IN, Traits

FREE_FIRST = ("native", "docker", "cloud")
CLOUD_THEN_DOCKER = ("cloud", "docker", "native")
CLOUD_THEN_NATIVE = ("cloud", "native", "docker")
DOCKER_FIRST = ("docker", "cloud", "native")
QUICK_MINUTES, LONG_MINUTES = 5, 30


class Choice(NamedTuple):
    """The selected provider, the reason for selecting it, and the fallbacks in order."""

    provider: str
    reason: str
    fallbacks: tuple[str, ...] = ()


class Row(NamedTuple):
    """A row of the selection table: an order of provider kinds, and the reason for it."""

    kinds: tuple[str, ...]
    reason: str


NO_HINT = Row(CLOUD_THEN_NATIVE, "auto=True with no other hint prefers a cloud provider")
QUICK = Row(FREE_FIRST, "default (no hints)")


def select_provider(
    hints: Hints,
    available: Iterable[str | Traits],
    *,
    gpu_providers: Collection[str] = (),
    environ: Mapping[str, str] = os.environ,
) -> Choice:
    """Order the `available` providers for `hints`, without starting or probing any.

    Raises NoProviderError if none meets the hard requirements.
    """
    offered = [_to_traits(provider) for provider in available]
    row = match_row(hints)
    refusals = {
        name: Unavailable("it is not among the available providers", "run `pytest-sandbox doctor`")
        for name in BUILT_IN
    }
    eligible = []
    for traits in sort_providers(offered, row, environ):
        if refusal := find_unmet_requirement(hints, traits, gpu_providers, environ):
            refusals[traits.name] = refusal
        else:
            eligible.append(traits.name)
    if not eligible:
        raise NoProviderError(refusals)
    return Choice(eligible[0], row.reason, tuple(eligible[1:]))


def match_row(hints: Hints) -> Row:
    minutes = hints.duration if isinstance(hints.duration, float) else None
    duration = f"a duration of {minutes or 0:.3g} min"
    if hints.gpu:
        return Row(CLOUD_THEN_DOCKER, "gpu=True requires a provider with a GPU")
    if hints.prefer == "speed":
        return Row(CLOUD_THEN_DOCKER, "prefer='speed' prefers a cloud provider")
    if hints.prefer:
        return Row(FREE_FIRST, f"prefer={hints.prefer!r} prefers a local provider")
    if minutes and minutes > LONG_MINUTES:
        return Row(CLOUD_THEN_NATIVE, f"{duration} (over {LONG_MINUTES}) prefers a cloud provider")
    if minutes is not None and minutes < QUICK_MINUTES:
        return Row(FREE_FIRST, f"{duration} (under {QUICK_MINUTES}) prefers a local provider")
    if hints.cost_sensitive:
        return Row(FREE_FIRST, "cost_sensitive prefers a local provider")
    if hints.network == "full":
        return Row(CLOUD_THEN_DOCKER, "network='full' prefers a cloud provider")
    if hints.resources == "high":
        return Row(CLOUD_THEN_DOCKER, "resources='high' prefers a cloud provider")
    if hints.network is True:
        return Row(DOCKER_FIRST, "network=True prefers Docker")
    if hints.resources == "medium":
        return Row(DOCKER_FIRST, "resources='medium' prefers Docker")
    if hints.resources == "low":
        return Row(FREE_FIRST, "resources='low' prefers a local provider")
    if minutes:
        return Row(FREE_FIRST, f"{duration} (at most {LONG_MINUTES}) prefers a local provider")
    return NO_HINT


def sort_providers(offered: Iterable[Traits], row: Row, environ: Mapping[str, str]) -> list[Traits]:
    providers = {traits.name: traits for traits in offered}
    clouds = [name for name, traits in (BUILT_IN | providers).items() if traits.kind == "cloud"]
    default = "daytona" if get_clouds_enabled(environ) else ""
    platform = values.to_keyword(environ.get("SANDBOX_PLATFORM", "")) or default
    if platform and platform not in clouds:
        raise InvalidValueError(
            f"SANDBOX_PLATFORM={platform!r} is not a cloud provider. "
            f"{suggest_choice(platform, clouds)}"
        )
    order = list(dict.fromkeys([platform, *BUILT_IN, *providers]))
    return sorted(
        providers.values(),
        key=lambda traits: (row.kinds.index(traits.kind), order.index(traits.name)),
    )


def get_clouds_enabled(environ: Mapping[str, str]) -> bool | None:
    """Return the boolean value of ENABLE_SANDBOX, or None if it is unset."""
    if not (setting := environ.get("ENABLE_SANDBOX", "").strip()):
        return None
    try:
        return values.parse_boolean(setting)
    except ValueError as error:
        raise InvalidValueError(f"ENABLE_SANDBOX={setting!r}: {error}") from None


def check_opt_in(traits: Traits, environ: Mapping[str, str]) -> Unavailable | None:
    """Return a refusal if the provider's opt-in variable is unset, or else None."""
    variable = traits.offered_by
    is_platform = values.to_keyword(environ.get("SANDBOX_PLATFORM", "")) == traits.name
    if not variable or is_platform or environ.get(variable, "").strip():
        return None
    return Unavailable(f"{variable} is not set", f"set {variable}, or name the provider")


def find_unmet_requirement(
    hints: Hints, traits: Traits, gpu_providers: Collection[str], environ: Mapping[str, str]
) -> Unavailable | None:
    if traits.kind == "cloud" and get_clouds_enabled(environ) is False:
        return Unavailable("ENABLE_SANDBOX=false rules out clouds", "unset ENABLE_SANDBOX")
    if hints.gpu and not traits.gpu and traits.name not in gpu_providers:
        return Unavailable("it has no GPU", "if it has one, list it in sandbox_gpu_providers")
    if isinstance(hints.image, Mapping):
        if not traits.image:
            return Unavailable("it cannot run an image", "drop `image`, or use docker")
        if not hints.image.keys() & {traits.name, ANY_PROVIDER}:
            return Unavailable("`image` names none for it", f"add {traits.name!r} to `image`")
    if hints.host_ports and not traits.host_ports:
        return Unavailable("it cannot reach this machine's ports", "use native or docker")
    if isinstance(hints.network, tuple) and not traits.hosts:
        return Unavailable("it cannot enforce a list of hosts in `network`", "use native or docker")
    if hints.simulate and not traits.simulate:
        return Unavailable("it cannot simulate a provider", "drop `simulate`, or use native")
    return None


def _to_traits(provider: str | Traits) -> Traits:
    if isinstance(provider, Traits):
        return provider
    name = values.to_keyword(provider)
    return BUILT_IN.get(name) or Traits(name)
