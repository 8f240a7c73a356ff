"""Who holds how much of a bounded space, so that one tenant's flood pushes out only its own."""

from collections import OrderedDict


class Holdings:
    """Keys with a weight each, by tenant and in the order in which they were added."""

    def __init__(self) -> None:
        self.total = 0
        self._owners: dict[str, str] = {}
        self._weights: dict[str, OrderedDict[str, int]] = {}
        self._totals: dict[str, int] = {}

    def __contains__(self, key: str) -> bool:
        return key in self._owners

    def add(self, key: str, tenant: str, weight: int = 1) -> None:
        self._owners[key] = tenant
        if tenant not in self._totals:
            self._weights[tenant] = OrderedDict()
            self._totals[tenant] = 0
        self._weights[tenant][key] = weight
        self._totals[tenant] += weight
        self.total += weight

    def discard(self, key: str) -> None:
        if (tenant := self._owners.pop(key, None)) is None:
            return
        weight = self._weights[tenant].pop(key)
        self._totals[tenant] -= weight
        self.total -= weight
        if not self._weights[tenant]:
            del self._weights[tenant], self._totals[tenant]

    def first_to_go(self) -> str:
        """The oldest key of the tenant that holds most. Of equals, the one that has been here longest."""
        return next(iter(self._weights[max(self._totals, key=self._totals.__getitem__)]))
