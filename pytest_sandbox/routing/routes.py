"""Maps a test's requirements to an ordered list of providers."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from pytest_sandbox.errors import InvalidValueError, Unavailable
from pytest_sandbox.routing import selection
from pytest_sandbox.routing.hints import Hints
from pytest_sandbox.routing.policy import Policy
from pytest_sandbox.routing.selection import Choice
from pytest_sandbox.routing.settings import HOST, SandboxRequirements, Settings
from pytest_sandbox.routing.traits import Traits

Rule = Callable[[Hints, Sequence[str]], Choice | None]
NAMED_BY_RUN = "named by the run"
_NOT_OFFERED = Unavailable(
    "cloud providers are used only on request",
    "write auto=True in the marker, name the provider, or set ENABLE_SANDBOX=true",
)


class Route(NamedTuple):
    """A test's requirements, and the providers to try in order."""

    requirements: SandboxRequirements
    reason: str
    #: (provider name, refusal). The refusal is None unless the provider is already ruled out.
    chain: tuple[tuple[str, Unavailable | None], ...]


class Router:
    """Builds the routes of a run."""

    def __init__(
        self,
        settings: Settings,
        traits: Mapping[str, Traits],
        environ: Mapping[str, str],
        rule: Rule = lambda hints, candidates: None,
    ) -> None:
        self.settings = settings
        self.traits = traits
        self._environ = environ
        self._rule = rule

    def build_routes(self, requirements: SandboxRequirements) -> list[Route]:
        """Return one route, or one per provider in a matrix run."""
        if requirements.pinned and requirements.provider:
            return [
                self.build_pinned_route(
                    requirements, requirements.provider, f"pinned to {requirements.provider}"
                )
            ]
        if self.settings.named:
            return [
                self.build_pinned_route(requirements, name, NAMED_BY_RUN)
                for name in self.settings.named
            ]
        return [self.build_auto_route(requirements)]

    def build_pinned_route(
        self, requirements: SandboxRequirements, name: str, reason: str
    ) -> Route:
        return Route(
            requirements,
            reason,
            ((name, None if name == HOST else self._find_refusal(requirements, name)),),
        )

    def build_auto_route(self, requirements: SandboxRequirements) -> Route:
        row = selection.match_row(requirements.hints)
        if row is selection.NO_HINT and not requirements.explicit_auto:
            row = selection.QUICK
        clouds_offered = (
            requirements.explicit_auto
            or row.kinds[0] == "cloud"
            or selection.get_clouds_enabled(self._environ)
        )
        chain: dict[str, Unavailable | None] = {}
        for traits in selection.sort_providers(self.traits.values(), row, self._environ):
            is_excluded = traits.kind == "cloud" and not clouds_offered
            chain[traits.name] = self._find_refusal(requirements, traits.name) or (
                _NOT_OFFERED if is_excluded else None
            )
        candidates = [name for name, refusal in chain.items() if refusal is None]
        order, reason = list(chain), row.reason
        if requirements.provider:
            order.insert(0, requirements.provider)
            reason = f"the marker prefers {requirements.provider}; otherwise {reason}"
        elif choice := self._rule(requirements.hints, candidates):
            order, reason = [choice.provider, *choice.fallbacks], choice.reason
            if unknown := [name for name in order if name not in candidates]:
                raise InvalidValueError(
                    f"a pytest_sandbox_select hook chose {unknown[0]!r}. "
                    f"It must choose among its candidates: {', '.join(candidates)}."
                )
        return Route(
            requirements, reason, tuple((name, chain[name]) for name in dict.fromkeys(order))
        )

    def normalize_policy(self, name: str, policy: Policy) -> Policy:
        """Clear the fields that provider `name` ignores, so that more tests share a sandbox."""
        if name == HOST:
            return Policy(env=policy.env)
        traits = self.traits[name]
        if not traits.image:
            policy = policy._replace(
                image=(), resources=None, install="auto", requirements=(), setup=None
            )
        # For a provider listed in sandbox_gpu_providers, the image supplies the GPU.
        return policy._replace(gpu=policy.gpu and traits.gpu)

    def _find_refusal(self, requirements: SandboxRequirements, name: str) -> Unavailable | None:
        settings, traits = self.settings, self.traits[name]
        gpu_providers = settings.defaults.get("gpu_providers", ())
        is_named = name == requirements.provider or (
            name in settings.named and not settings.every_provider
        )
        refusal = selection.find_unmet_requirement(
            requirements.hints, traits, gpu_providers, self._environ
        )
        return refusal or (None if is_named else selection.check_opt_in(traits, self._environ))
