"""Which models the endpoints list, kept up by each list's changes: a large fleet lists 250,000."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from extproc.fleet.endpoint import Endpoint, ModelCard


@dataclass(slots=True)
class ListedModel:
    """A served model that endpoints list, or listed until `lost_at`."""

    card: ModelCard
    pools: frozenset[str] = frozenset()
    lost_at: float | None = None
    listers: Counter[str] = field(default_factory=Counter)  # how many endpoints, by pool


class Listings:
    """An endpoint's `models` must be replaced, and never edited, for a change to be seen."""

    def __init__(self) -> None:
        self.listed: dict[str, ListedModel] = {}
        self.lost: dict[str, ListedModel] = {}  # whose endpoints have all left the fleet
        self._seen: dict[Endpoint, dict[str, ModelCard]] = {}

    def find(self, name: str) -> ListedModel | None:
        return self.listed.get(name) or self.lost.get(name)

    def update(self, endpoints: Sequence[Endpoint], now: float) -> None:
        before = self._seen
        self._seen = {endpoint: endpoint.models for endpoint in endpoints}
        unloaded: set[str] = set()
        for endpoint, models in self._seen.items():
            if (old := before.pop(endpoint, {})) is not models and (old or models):
                self._add(endpoint.pool, models, old)
                unloaded |= self._remove(endpoint.pool, old.keys() - models.keys())
        left = {name for endpoint, old in before.items() for name in self._remove(endpoint.pool, old)}
        for name in unloaded | left:
            model = self.listed[name]
            if model.listers:
                model.pools = frozenset(model.listers)
                model.card = next(models[name] for models in self._seen.values() if name in models)
                continue
            del self.listed[name]
            if name not in unloaded:
                model.lost_at = now
                self.lost[name] = model

    def _add(self, pool: str, models: dict[str, ModelCard], old: dict[str, ModelCard]) -> None:
        for name in [name for name, card in models.items() if old.get(name) is not card]:
            model = self.listed.get(name)
            if model is None:
                model = self.listed[name] = ListedModel(models[name])
                self.lost.pop(name, None)
            if name in old:
                model.card = models[name]
            else:
                model.listers[pool] += 1
                if pool not in model.pools:
                    model.pools |= {pool}

    def _remove(self, pool: str, names: Collection[str]) -> set[str]:
        for name in names:
            listers = self.listed[name].listers
            listers[pool] -= 1
            if not listers[pool]:
                del listers[pool]
        return set(names)
