"""A config, resolved into the providers, routes and scopes that requests use."""

import fnmatch
import re
import time
from ipaddress import ip_network
from typing import Literal

from msgspec import Struct
from msgspec.structs import force_setattr

from proxy.config.checks import combo_pattern, holds_unguarded_keys
from proxy.config.people import Override, issuer_of, settings_of
from proxy.config.schema import MB, Config, Key
from proxy.messages.errors import ApiError
from proxy.routing.providers.base import Provider
from proxy.routing.providers.formats import FORMATS

Lane = Literal["native", "translated"]
_MOST_KEPT_ROUTES, _LONGEST_KEPT_NAME = 1000, 200
_MOST_KEPT_PEOPLE = 10_000


class Target(Struct, frozen=True, gc=False):
    provider: Provider
    model: str
    weight: float = 1.0

    @property
    def name(self) -> str:
        return f"{self.provider.name}/{self.model}"


class Route(Struct, frozen=True, gc=False):
    name: str
    lane: Lane
    targets: tuple[Target, ...]
    balanced: bool = False
    has_queue: bool = False

    def __post_init__(self) -> None:
        force_setattr(self, "has_queue", any(target.provider.settings.queue_seconds for target in self.targets))


class Scope:
    """What one client key, or one person whom an issuer signs for, may run."""

    def __init__(self, name: str, key: Key, issuer: str | None = None) -> None:
        self.name, self.key, self.issuer = name, key, issuer
        self.label = issuer or name  # in metrics, where a series for each person would have no bound
        self.expires_at = key.expires_at
        self.is_limited = key.models is not None or key.providers is not None
        self.limits_models = key.models is not None
        self._models = re.compile("|".join(map(fnmatch.translate, key.models or ())) or "(?!)")
        self._providers = key.providers

    def allows_model(self, model: str | None) -> bool:
        return not self.limits_models or (model is not None and self._models.match(model) is not None)

    def allows_provider(self, name: str) -> bool:
        return self._providers is None or name in self._providers

    def allows(self, target: Target) -> bool:
        return self.allows_provider(target.provider.name) and self.allows_model(target.model)

    def refusal(self, what: str) -> ApiError:
        limits = {"models": self.key.models, "providers": self.key.providers}
        allowed = "; ".join(
            f"{kind}: {', '.join(names) or 'none'}" for kind, names in limits.items() if names is not None
        )
        return ApiError(403, f'The key "{self.name}" may not use {what}. It may use these {allowed}.')


UNLIMITED = Scope("", Key())


class RoutingTable:
    def __init__(self, config: Config) -> None:
        self.config = config
        self.server = config.server
        self.largest_body = min(config.server.max_body_mb, config.server.max_inflight_mb) * MB
        self.largest_event = config.server.max_event_mb * MB
        self.largest_answer = max(self.largest_body, self.largest_event)  # of one that is collected or kept
        self.providers = {
            name: FORMATS[settings.format](name, settings, is_default=name == config.default_provider)
            for name, settings in config.providers.items()
        }
        self.default = self.providers.get(config.default_provider or "")
        self.combos = {}
        for name, combo in config.combos.items():
            weights = combo.weights or [1.0] * len(combo.targets)
            targets = tuple(self._target(text, weight) for text, weight in zip(combo.targets, weights, strict=True))
            self.combos[name] = Route(name, "translated", targets, combo.strategy == "balance")
        # The longest glob wins, and of two as long, the one that spells out more.
        globs = sorted((name for name in self.combos if "*" in name), key=lambda name: (-len(name), name.count("*")))
        self._globs = [(combo_pattern(name), self.combos[name]) for name in globs]
        self.scopes = {
            bytes.fromhex(key.digest): Scope(name, settings_of(config, name) or key)
            for name, key in config.keys.items()
            if not isinstance(key, Override)
        }
        self._people: dict[tuple[str, str | None], Scope] = {}
        self.trusted_proxies = [ip_network(network, strict=False) for network in config.server.trusted_proxies]
        self._scopes_by_name = {scope.name: scope for scope in self.scopes.values()}
        self.needs_key = config.names_callers or config.server.require_key
        self.is_local_only = holds_unguarded_keys(config)
        self._routes: dict[str, Route] = {}
        self.advisor = self.resolve(config.advisor.model or "") if config.advisor.mode != "off" else None

    def resolve(self, model: str) -> Route:
        route = self._routes.get(model)
        if route is None:
            route = self._resolve(model)
            if len(self._routes) < _MOST_KEPT_ROUTES and len(model) < _LONGEST_KEPT_NAME:
                self._routes[model] = route
        return route

    def _resolve(self, model: str) -> Route:
        if "*" not in model and (combo := self.combos.get(model)):
            return combo
        if self.without_prefix(model) != model:
            return Route(model, "translated", (self._target(model),))
        for glob, combo in self._globs if len(model) < _LONGEST_KEPT_NAME else ():
            if fnmatch.fnmatchcase(model, glob):
                targets = tuple(Target(t.provider, t.model.replace("*", model), t.weight) for t in combo.targets)
                return Route(model, "translated", targets, combo.balanced)
        if self.default is None:
            raise ApiError(
                404, f'model: "{model[:100]}" is not a combo or provider/model, and no default_provider is set.'
            )
        is_native = self.default.settings.format == "anthropic" and self.default.model_id(model) == model
        return Route(model, "native" if is_native else "translated", (Target(self.default, model),))

    def person(self, name: str, claimed_team: str | None) -> Scope | None:
        """The scope of ISSUER:NAME. It stays one object, since a follow-up turn reuses a plan only under the same."""
        if (scope := self._people.get((name, claimed_team))) is None:
            issuer = issuer_of(self.config, name)
            if issuer is None or (key := settings_of(self.config, name, claimed_team)) is None:
                return None
            if len(self._people) >= _MOST_KEPT_PEOPLE:
                self._people.clear()
            scope = self._people[name, claimed_team] = Scope(name, key, issuer)
        return scope

    def scope_named(self, name: str, team: str = "") -> Scope | None:
        """The rights that a key has now, for work that is done on its behalf later. `None` if it may not go on.

        `team` is the one that it was last recorded under, since only a token can tell a person's.
        """
        if not name:
            return None if self.needs_key else UNLIMITED
        scope = self._scopes_by_name.get(name) or self.person(name, team or None)
        return scope if scope is not None and not scope.key.disabled and time.time() < scope.expires_at else None

    def without_prefix(self, model: str) -> str:
        provider, _, bare = model.partition("/")
        return bare if bare and provider in self.providers else model

    def _target(self, text: str, weight: float = 1.0) -> Target:
        provider, _, model = text.partition("/")
        return Target(self.providers[provider], model, weight)
