"""The endpoints of every pool, as discovery last saw them."""

from collections.abc import Callable, Iterable

from extproc.fleet.endpoint import Endpoint, Member


class Fleet:
    """Every pool's endpoints by their keys, with notice of changes."""

    def __init__(self) -> None:
        self.pools: dict[str, dict[str, Endpoint]] = {}
        self.endpoints: list[Endpoint] = []
        self.engines_with_ranks: set[str] = set()
        self.pod_names: dict[str, str] = {}  # by address; replaced and never changed, so records keep it
        self._by_address: dict[str, Endpoint] = {}
        self._subscribers: list[Callable[[], None]] = []

    def subscribe(self, on_change: Callable[[], None]) -> None:
        """`on_change` runs when endpoints come or go, or change cordon, role, sleep, ranks or models."""
        self._subscribers.append(on_change)

    def at(self, address: str) -> Endpoint | None:
        return self._by_address.get(address)

    def find(self, key: str) -> Endpoint | None:
        pool = key.partition("/")[0]
        return self.pools.get(pool, {}).get(key)

    def set_members(self, pool: str, members: Iterable[Member]) -> None:
        """Replaces a pool's whole set. An endpoint that stays keeps its object, and so its state."""
        before = self.pools.get(pool)
        after: dict[str, Endpoint] = {}
        has_changed = False
        for key, member in {f"{pool}/{each.uid}/{each.address}": each for each in members}.items():
            endpoint = (before or {}).get(key) or Endpoint(key, pool, member.address, member.name)
            has_changed |= (endpoint.cordoned, endpoint.role) != (member.cordoned, member.role)
            endpoint.cordoned = member.cordoned
            endpoint.role = member.role
            endpoint.has_helper = member.has_helper
            after[key] = endpoint
        if has_changed or after != before:
            self.pools[pool] = after
            self.changed()

    def remove_pool(self, pool: str) -> None:
        if self.pools.pop(pool, None) is not None:
            self.changed()

    def changed(self) -> None:
        self.endpoints = [endpoint for pool in self.pools.values() for endpoint in pool.values()]
        self._by_address = {endpoint.address: endpoint for endpoint in self.endpoints}
        if (names := {each.address: each.name for each in self.endpoints}) != self.pod_names:
            self.pod_names = names
        self.engines_with_ranks = {endpoint.engine for endpoint in self.endpoints if endpoint.ranks}
        for on_change in self._subscribers:
            on_change()
