"""Which models exist, and which endpoints serve each."""

import math
import time
from collections.abc import Callable, Sequence

from extproc.config import LiveConfig
from extproc.config.models import Alias, Target
from extproc.fleet.endpoint import Endpoint, ModelCard
from extproc.fleet.engines import engine_owning
from extproc.fleet.listings import ListedModel, Listings
from extproc.fleet.registry import Fleet

# How long a model whose pods have all gone answers 503 rather than 404.
REMEMBER_SECONDS = 3600


def context_length(endpoint: Endpoint, model: str) -> float:
    """The most tokens that a request for a model may have on an endpoint. Infinite if it does not say."""
    card = endpoint.models.get(model, {})
    length = card.get("max_model_len") or endpoint.models.get(str(card.get("parent")), {}).get(
        "max_model_len"
    )
    return length if type(length) is int and length > 0 else math.inf


def upstream_name(endpoint: Endpoint, model: str) -> str:
    """What to ask an endpoint for. SGLang takes an adapter's bare name for the base model's."""
    return _adapter_name(endpoint.models.get(model, {})) or model


def _adapter_name(card: ModelCard) -> str | None:
    parent = card.get("parent")
    if not isinstance(parent, str) or not parent or parent == card.get("id"):
        return None
    separator = engine_owning(card).adapter_separator
    return f"{parent}{separator}{card.get('id')}" if separator else None


def _other_names(card: ModelCard) -> list[str]:
    if (asked_as := _adapter_name(card)) is not None:
        return [asked_as]
    names = card.get("aliases")
    return [name for name in names if isinstance(name, str)] if isinstance(names, list) else []


class Catalog:
    """Learns served models from the endpoints' lists and the pools' settings, and aliases from the config."""

    def __init__(self, config: LiveConfig, fleet: Fleet, clock: Callable[[], float] = time.monotonic) -> None:
        self._config = config
        self._fleet = fleet
        self._clock = clock
        self._declared: dict[str, frozenset[str]] = {}  # pools, by the models that their settings name
        self._listings = Listings()
        # These four are filled as they are asked for, and emptied at each change.
        self._serving: dict[str, list[Endpoint]] = {}
        self._context_ranges: dict[str, tuple[float, float]] = {}
        self._roomiest: dict[str, Endpoint] = {}
        self._listed_names: dict[str, str] | None = None
        self._unlisted: list[Endpoint] = []  # those that list no models, and so may serve any
        fleet.subscribe(self._on_fleet_change)
        config.subscribe(self._on_fleet_change)
        self._on_fleet_change()

    def serving(self, model: str) -> Sequence[Endpoint]:
        """The endpoints that may take a new request for a served model."""
        if model in self._serving:
            return self._serving[model]
        if model in self._listings.listed:
            endpoints = self._fleet.endpoints
            self._serving[model] = [
                each for each in endpoints if model in each.models and each.takes_requests
            ]
            return self._serving[model]
        pools = self.pools_of(model)
        return [endpoint for endpoint in self._unlisted if not pools or endpoint.pool in pools]

    def any_endpoints(self) -> Sequence[Endpoint]:
        """For a request that names no model: the first pool that has endpoints."""
        for pool in self._config.current.pools:
            members = self._fleet.pools.get(pool.name, {}).values()
            if endpoints := [endpoint for endpoint in members if endpoint.takes_requests]:
                return endpoints
        return ()

    def knows(self, name: str) -> bool:
        return name in self._listings.listed or self.alias(name) is not None or bool(self.pools_of(name))

    def listed_name(self, name: str) -> str:
        """The served model whose card has this among its `aliases`. Any other name is its own."""
        return self._by_other_name().get(name, name)

    def parent_of(self, model: str) -> str | None:
        """The base model, if this is a LoRA adapter."""
        known = self._listings.find(model)
        parent = known.card.get("parent") if known else None
        return parent if isinstance(parent, str) and parent != model else None

    def engine_of(self, model: str) -> str:
        """For a request that we do not place: the engine, if all of the model's endpoints run the same."""
        engines = {endpoint.engine for endpoint in self.serving(model) or self._fleet.endpoints}
        return engines.pop() if len(engines) == 1 else ""

    def context_range(self, model: str) -> tuple[float, float]:
        """The least and the greatest `context_length` among a served model's endpoints."""
        if model not in self._context_ranges and model in self._listings.listed:
            lengths = [context_length(endpoint, model) for endpoint in self.serving(model)] or [math.inf]
            self._context_ranges[model] = (min(lengths), max(lengths))
        return self._context_ranges.get(model, (math.inf, math.inf))

    def alias(self, name: str) -> Alias | None:
        if listed := self._by_other_name().get(name):
            return Alias(name, (Target(listed),))
        return self._config.current.aliases.get(name)

    def expand(self, name: str) -> Sequence[Target]:
        """An alias's targets. Any other name is its own only target. A target is never expanded again."""
        alias = self.alias(name)
        return alias.targets if alias else (Target(name),)

    def pools_of(self, model: str) -> frozenset[str]:
        """The pools that declare a served model, or have lately had a pod that listed it."""
        declared = self._declared.get(model, frozenset())
        known = self._listings.find(model)
        if known is None or not self._is_remembered(known):
            return declared
        return declared | known.pools if declared else known.pools

    def cards(self) -> dict[str, ModelCard]:
        config = self._config.current
        names = (*self._listings.listed, *self._listings.lost, *self._declared)
        cards = {name: self._card(name) for name in names if self.pools_of(name)}
        return dict(
            sorted((cards | {alias.name: self._alias_card(alias) for alias in config.models}).items())
        )

    def _card(self, name: str) -> ModelCard:
        """As the endpoint with the longest context gives it, since long prompts go there."""
        known = self._listings.find(name)
        learned = known.card if known else {}
        if name in self._listings.listed:
            if name not in self._roomiest:
                listers = (each for each in self._fleet.endpoints if name in each.models)
                self._roomiest[name] = max(listers, key=lambda each: context_length(each, name))
            learned = self._roomiest[name].models[name]
        return {"id": name, "object": "model", "created": 0, "owned_by": "llm-extproc", **learned}

    def _alias_card(self, alias: Alias) -> ModelCard:
        served = max(alias.targets, key=lambda target: target.weight).full_name
        return self._card(served) | {"id": alias.name, "served_model": served}

    def _is_remembered(self, model: ListedModel) -> bool:
        return model.lost_at is None or self._clock() - model.lost_at < REMEMBER_SECONDS

    def _by_other_name(self) -> dict[str, str]:
        """Served models, by the other names that their engines take for them."""
        if self._listed_names is None:
            models = self._listings.lost | self._listings.listed
            taken = (models, self._declared, self._config.current.aliases)
            self._listed_names = {
                other: name
                for name, model in models.items()
                for other in _other_names(model.card)
                if not any(other in names for names in taken)
            }
        return self._listed_names

    def _on_fleet_change(self) -> None:
        self._serving = {}
        self._context_ranges = {}
        self._roomiest = {}
        self._listed_names = None
        self._declared = {}
        for pool in self._config.current.pools:
            for name in pool.models:
                self._declared[name] = self._declared.get(name, frozenset()) | {pool.name}
        self._unlisted = [
            endpoint
            for endpoint in self._fleet.endpoints
            if not endpoint.models and endpoint.probed and endpoint.takes_requests
        ]
        self._listings.update(self._fleet.endpoints, self._clock())
        pools = self._config.current.pools_by_name
        for name, model in list(self._listings.lost.items()):
            if model.pools.isdisjoint(pools) or not self._is_remembered(model):
                del self._listings.lost[name]
