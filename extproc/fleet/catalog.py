"""Which models exist, and which endpoints serve each."""

import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from extproc.config import LiveConfig
from extproc.config.schema import Alias
from extproc.fleet.endpoint import Endpoint, ModelCard
from extproc.fleet.registry import Fleet

# How long a model whose pods have all gone answers 503 rather than 404.
REMEMBER_SECONDS = 3600


@dataclass
class _Model:
    card: ModelCard
    pools: set[str] = field(default_factory=set)
    listed_by: list[Endpoint] = field(default_factory=list)
    lost_at: float | None = None


class Catalog:
    def __init__(self, config: LiveConfig, fleet: Fleet, clock: Callable[[], float] = time.monotonic) -> None:
        self._config, self._fleet, self._clock = config, fleet, clock
        self._learned: dict[str, _Model] = {}
        self._serving: dict[str, list[Endpoint]] = {}
        self._unlisted: list[Endpoint] = []
        fleet.subscribe(self._on_fleet_change)
        config.subscribe(self._on_fleet_change)
        self._on_fleet_change()

    def serving(self, model: str) -> Sequence[Endpoint]:
        """The endpoints that may take a new request for a served model."""
        if model in self._serving:
            return self._serving[model]
        pools = self._pools_of(model)
        return [endpoint for endpoint in self._unlisted if not pools or endpoint.pool in pools]

    def any_endpoints(self) -> Sequence[Endpoint]:
        """For a request that names no model: the first pool that has endpoints."""
        for pool in self._config.current.pools:
            members = self._fleet.pools.get(pool.name, {}).values()
            if endpoints := [endpoint for endpoint in members if not endpoint.cordoned]:
                return endpoints
        return ()

    def knows(self, name: str) -> bool:
        return name in self._serving or name in self._config.current.aliases or bool(self._pools_of(name))

    def parent_of(self, model: str) -> str | None:
        """The base model, if this is a LoRA adapter."""
        known = self._learned.get(model)
        parent = known.card.get("parent") if known else None
        return parent if isinstance(parent, str) and parent != model else None

    def engine_of(self, model: str) -> str:
        """For a request that we do not place: the engine, if all of the model's endpoints run the same."""
        engines = {endpoint.engine for endpoint in self.serving(model) or self._fleet.endpoints}
        return engines.pop() if len(engines) == 1 else ""

    def served_name(self, name: str) -> str:
        """Draws an alias's target by weight, from those that have an endpoint if any has."""
        alias = self._config.current.aliases.get(name)
        if alias is None:
            return name
        targets = [target for target in alias.targets if target.weight]
        targets = [target for target in targets if self.serving(target.model)] or targets
        return random.choices(targets, [target.weight for target in targets])[0].model

    def cards(self) -> dict[str, ModelCard]:
        config = self._config.current
        declared = [model for pool in config.pools for model in pool.models]
        cards = {name: self._card(name) for name in (*self._learned, *declared) if self._pools_of(name)}
        return dict(
            sorted((cards | {alias.name: self._alias_card(alias) for alias in config.models}).items())
        )

    def _card(self, name: str) -> ModelCard:
        learned = self._learned[name].card if name in self._learned else {}
        return {"id": name, "object": "model", "created": 0, "owned_by": "llm-extproc", **learned}

    def _alias_card(self, alias: Alias) -> ModelCard:
        served = max(alias.targets, key=lambda target: target.weight).model
        return self._card(served) | {"id": alias.name, "served_model": served}

    def _pools_of(self, model: str) -> set[str]:
        pools = {pool.name for pool in self._config.current.pools if model in pool.models}
        known = self._learned.get(model)
        return pools | known.pools if known and self._is_remembered(known) else pools

    def _is_remembered(self, model: _Model) -> bool:
        return model.lost_at is None or self._clock() - model.lost_at < REMEMBER_SECONDS

    def _on_fleet_change(self) -> None:
        learned: dict[str, _Model] = {}
        for endpoint in self._fleet.endpoints:
            for name, card in endpoint.models.items():
                if name not in learned:
                    learned[name] = _Model(card)
                learned[name].pools.add(endpoint.pool)
                learned[name].listed_by.append(endpoint)
        self._serving = {
            name: [endpoint for endpoint in model.listed_by if not endpoint.cordoned]
            for name, model in learned.items()
        }
        self._unlisted = [
            endpoint
            for endpoint in self._fleet.endpoints
            if endpoint.probed and not endpoint.models and not endpoint.cordoned
        ]

        present = set(self._fleet.endpoints)
        pools = {pool.name for pool in self._config.current.pools}
        for name, old in self._learned.items():
            # A pod that is still here and no longer lists the model has unloaded it.
            unloaded = not present.isdisjoint(old.listed_by)
            if name not in learned and not unloaded and old.pools & pools and self._is_remembered(old):
                lost_at = self._clock() if old.lost_at is None else old.lost_at
                learned[name] = _Model(old.card, old.pools, [], lost_at)
        self._learned = learned
