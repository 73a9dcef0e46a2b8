"""Parses and merges settings. Precedence: marker, flag, ini key, then the user's defaults."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from pytest_sandbox import options
from pytest_sandbox.errors import InvalidValueError, suggest_choice
from pytest_sandbox.routing import hints, overrides, subjects, values
from pytest_sandbox.routing.ceiling import Ceiling
from pytest_sandbox.routing.grants import parse_grants
from pytest_sandbox.routing.hints import Hints
from pytest_sandbox.routing.policy import ANY_PROVIDER, Policy
from pytest_sandbox.routing.traits import UNCONFINED, Traits

AUTO, ALL, HOST = "auto", "all", "host"
MARKER_ARGUMENTS = ("auto", *(option.name for option in options.PER_TEST))
_PATHS = ("read", "write", "requirements", "report")
#: `simulate` is a list too, but it describes one machine.
_ADDITIVE = {option.name for option in options.ALL if option.repeatable} - {"simulate"}
_PARSERS: dict[str, Callable[[object], Any]] = {
    **hints.PARSERS,
    **overrides.PARSERS,
    **dict.fromkeys(
        ("audit", "auto", "bisect", "marked_only", "own_pins", "plan"), values.parse_boolean
    ),
    **dict.fromkeys(_PATHS, values.parse_lines),
    **dict.fromkeys(("provider", "default_provider"), values.parse_names),
    "env": values.parse_variables,
    "hide": subjects.parse_subjects,
    "fail_on": values.parse_side_effect_kinds,
    "artifacts": values.parse_globs,
    "timeout": values.parse_seconds,
    "memory": values.parse_size,
    "scope": values.make_choice_parser("session", "module", "function"),
    "install": values.make_choice_parser("auto", "none"),
    "setup": values.parse_text,
    "workers": values.parse_workers,
    "unavailable": values.make_choice_parser("error", "skip"),
    "max_cost": values.parse_dollars,
    "allow": parse_grants,
    **dict.fromkeys(("gpu_providers", "host_plugins", "worker_plugins"), values.parse_names),
}


class SandboxRequirements(NamedTuple):
    """One test's sandbox settings, with defaults applied."""

    #: The marker's provider, or `sandbox_default_provider`.
    provider: str | None
    pinned: bool
    #: True if the marker explicitly sets auto=True, which permits a cloud provider.
    explicit_auto: bool
    hints: Hints
    policy: Policy
    timeout: float | None
    scope: str
    #: Resources blocked on purpose. This grants no access, so marker, flag and ini are combined.
    hide: tuple[subjects.Subject, ...]
    #: The kinds of side effect that are errors of the test.
    fail_on: tuple[str, ...] = ()


class Settings:
    """A run's flags and ini keys, which give each marker its defaults."""

    def __init__(
        self,
        flags: Mapping[str, object],
        ini: Mapping[str, object],
        *,
        providers: Mapping[str, Traits],
        rootdir: str,
        cwd: str,
        profiles: Callable[[Sequence[str]], tuple[str, ...]] = tuple,
        flag_prefix: str = "--sandbox-",
        ceiling: Ceiling | None = None,
        user_defaults: Mapping[str, object] = {},
    ) -> None:
        """`user_defaults` is the `[defaults]` table of the file that `ceiling` came from."""
        self._ceiling = ceiling or Ceiling({}, "")
        self.rootdir = rootdir
        #: The raw, unparsed settings.
        self.raw_flags, self.raw_ini = flags, ini
        self._providers = providers
        self._profiles = profiles
        self._flags: dict[str, Any] = {}
        self._ini: dict[str, Any] = {}
        self._user: dict[str, Any] = {}
        for option in options.ALL:
            name = option.name
            if (value := user_defaults.get(name)) not in (None, "", []):
                source = f"{self._ceiling.source}: [defaults] {name}"
                self._user[name] = self._parse_value(name, value, source, rootdir, True)
            if (value := ini.get(name)) not in (None, "", []):
                self._ini[name] = self._parse_value(
                    name, value, f"ini key {option.ini}", rootdir, True
                )
            if (value := flags.get(name)) is not None:
                flag = option.flag.replace("--sandbox-", flag_prefix)
                self._flags[name] = self._parse_value(name, value, flag, cwd, True)
        self.defaults = _merge_user_defaults(self._user, self._ini | self._flags)
        self._sources = self._user, self._ini, self._flags
        self.grants = tuple(grant for source in self._sources for grant in source.get("allow", ()))
        requested = self.defaults.get("provider", ())
        self.every_provider = ALL in requested
        #: The providers that the run names. `auto` tests run once on each.
        self.named: tuple[str, ...] = tuple(
            providers if self.every_provider else (name for name in requested if name != AUTO)
        )
        self.get_requirements({}, "this run")

    def get_requirements(self, marker: Mapping[str, object], test: str) -> SandboxRequirements:
        arguments = self.parse_marker(marker, test)
        merged = {
            name: value for name, value in (self.defaults | arguments).items() if value is not None
        }
        merged = self._ceiling.defaults | merged
        provider, pinned = self._resolve_provider(arguments, test)
        if merged.get("timeout", float("inf")) < merged.get("duration", 0) * 60 - 1e-6:
            raise InvalidValueError(
                f"{test}: timeout ({merged['timeout']:g} s) is shorter than duration "
                f"({merged['duration']:g} min). A bare timeout is in seconds and a bare duration "
                "in minutes: raise the one or lower the other."
            )
        if merged.get("simulate") and merged.get("network"):
            raise InvalidValueError(
                f"{test}: simulate cannot go with network, because a simulated metadata service "
                "needs a network of its own. Drop one of them."
            )
        hinted = {name: merged[name] for name in hints.PARSERS if name in merged}
        image_is_needed = not self.named and ("image" in arguments or "image" in self._flags)
        hinted["image"] = dict(merged.get("image", ())) if image_is_needed else None
        unset = overrides.list_removed_variables(marker.get("env"))
        merged["overrides"] = overrides.collect_overrides(merged, unset, test)
        policy = Policy(**{name: merged[name] for name in Policy._fields if name in merged})
        policy = _with_network(policy, merged.get("network", False))
        self._ceiling.check_policy(policy, merged.get("timeout"), self.rootdir, test)
        if HOST in (provider, *self.defaults.get("provider", ())):
            self._ceiling.check_host(test)
        return SandboxRequirements(
            provider,
            pinned,
            arguments.get("auto") is True,
            Hints(**hinted),
            policy,
            merged.get("timeout"),
            merged.get("scope", "session"),
            tuple(
                entry
                for source in (*self._sources, arguments)
                for entry in source.get("hide") or ()
            ),
            merged.get("fail_on", ()),
        )

    def is_for_another_run(self, requirements: SandboxRequirements) -> bool:
        is_other = requirements.pinned and requirements.provider not in (*self.named, HOST)
        # Keep a test whose `simulate` comes from the run's own settings.
        if requirements.policy.simulate and not (
            requirements.pinned or self.defaults.get("simulate")
        ):
            named = (self._providers.get(name, UNCONFINED) for name in self.named)
            is_other = not any(traits.simulate for traits in named)
        return bool(is_other and self.named and self.defaults.get("own_pins"))

    def parse_marker(self, marker: Mapping[str, object], test: str) -> dict[str, Any]:
        """Parse the marker's arguments. A value of None clears the run's default."""
        for name in marker.keys() - MARKER_ARGUMENTS:
            advice = suggest_choice(name, MARKER_ARGUMENTS)
            raise InvalidValueError(
                f"{test}: the sandbox marker has no argument {name!r}. {advice}"
            )
        source = f"{test}: sandbox marker argument "
        return {
            name: None
            if value is None
            else self._parse_value(name, value, source + name, self.rootdir)
            for name, value in marker.items()
        }

    def _resolve_provider(self, arguments: Mapping[str, Any], test: str) -> tuple[str | None, bool]:
        auto = arguments.get("auto")
        (provider,) = arguments.get("provider") or (AUTO,)
        if provider == HOST and auto:
            raise InvalidValueError(f"{test}: provider='host' cannot fall back. Drop auto=True.")
        if not arguments.get("provider") and not auto and "provider" not in self.defaults:
            (provider,) = self.defaults.get("default_provider", (AUTO,))
        if provider != AUTO:
            return provider, not auto
        if auto is False and not self.named:
            raise InvalidValueError(
                f"{test}: auto=False needs a provider. Name one in the marker, with "
                "--sandbox-provider or in sandbox_default_provider."
            )
        return None, False

    def _parse_value(
        self, name: str, value: Any, source: str, base: str, is_run_level: bool = False
    ) -> Any:
        try:
            is_flag_list = name == "network" and is_run_level and isinstance(value, list)
            parsed = _PARSERS[name]("\n".join(map(str, value)) if is_flag_list else value)
            if name in ("read", "write"):
                resolve = partial(values.resolve_paths, base=base, allow_glob=name == "read")
                return tuple(sorted({path for entry in parsed for path in resolve(entry)}))
            if name in _PATHS:
                return tuple(sorted({values.parse_path(entry, base) for entry in parsed}))
            if name == "simulate" and parsed:
                return self._profiles(values.parse_words(parsed))
            if name in ("provider", "default_provider"):
                self._check_provider_list(parsed, is_run_level and name == "provider")
            elif name == "gpu_providers":
                self._check_providers(parsed)
            elif name == "image":
                self._check_providers(dict(parsed).keys() - {ANY_PROVIDER})
            return parsed
        except ValueError as error:
            displayed = value[0] if isinstance(value, list) and len(value) == 1 else value
            raise InvalidValueError(f"{source}={repr(displayed)[:200]}: {error}") from None

    def _check_provider_list(self, names: Sequence[str], is_run_level: bool) -> None:
        if len(names) == 1:
            self._check_providers(names, AUTO, HOST, *([ALL] if is_run_level else []))
        elif names and is_run_level:
            self._check_providers(names, HOST)
        else:
            raise ValueError(
                f"expected one provider. {suggest_choice('', [*self._providers, AUTO])}"
            )

    def _check_providers(self, names: Iterable[str], *extra: str) -> None:
        known = [*self._providers, *extra]
        for name in names:
            if name not in known:
                raise ValueError(f"there is no provider {name!r}. {suggest_choice(name, known)}")


def _merge_user_defaults(user: Mapping[str, Any], project: Mapping[str, Any]) -> dict[str, Any]:
    """Return `project` over `user`. If both give a list, the result has the entries of both."""
    merged = {**user, **project}
    for name in user.keys() & project.keys() & _ADDITIVE:
        if name in ("env", "image"):  # (name, value) pairs
            merged[name] = tuple((dict(user[name]) | dict(project[name])).items())
        elif isinstance(user[name], tuple) and isinstance(project[name], tuple):
            merged[name] = tuple(dict.fromkeys(user[name] + project[name]))
    return merged


def _with_network(policy: Policy, network: bool | str | tuple[str, ...]) -> Policy:
    if not isinstance(network, tuple):
        return policy._replace(network=bool(network))
    from pytest_sandbox.network.rules import parse_rule

    rules = [parse_rule(host) for host in network]
    ports = {*policy.host_ports, *(rule.port for rule in rules if rule.is_host_port)}
    hosts = tuple(str(rule) for rule in rules if not rule.is_host_port)
    return policy._replace(network=False, hosts=hosts, host_ports=tuple(sorted(ports)))
