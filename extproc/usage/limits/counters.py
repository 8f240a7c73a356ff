"""This replica's counters."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from typing import TypeVar

from extproc.domain.ledger import window
from extproc.domain.limits import WindowCounter
from extproc.tenants.directory import TenantDirectory
from extproc.usage.limits.scopes import LimitScope

# Past this, tenants that the directory does not know count as one.
MAX_COUNTERS = 50_000
# A window outlives its end, for requests that arrived in it and are still uploading.
LATE_SECONDS = 60
ITEMS_PER_SLICE = 200
# Joins the parts of a counter's name. No tenant's or key's id has a control character.
_SEPARATOR = "\x1f"

T = TypeVar("T")


class WindowCounters:
    """Makes a counter for each tenant, scope and window as it is needed, and forgets it afterwards."""

    def __init__(self, tenants: TenantDirectory, clock: Callable[[], float] = time.time) -> None:
        self.clock = clock
        self._tenants = tenants
        self._by_name: dict[str, WindowCounter] = {}

    def __iter__(self) -> Iterator[WindowCounter]:
        return iter(self._by_name.values())

    def find(self, tenant: str, scope: LimitScope, at: float) -> WindowCounter:
        """The counter of the window around a Unix time, made if need be."""
        start, end = window(scope.per, at) if scope.per else (0, self.clock())
        name = _name(tenant, scope, start)
        if name not in self._by_name:
            if len(self._by_name) >= MAX_COUNTERS and self._tenants.tenant(tenant) is None:
                name = _name("", scope, start)
            self._by_name.setdefault(name, WindowCounter(name, end))
        counter = self._by_name[name]
        counter.expires_at = end + LATE_SECONDS
        return counter

    def used_now(self, tenant: str, scope: LimitScope) -> int:
        """The window's usage as this replica last heard. For `concurrent`, its own open requests."""
        start = window(scope.per, self.clock())[0] if scope.per else 0
        counter = self._by_name.get(_name(tenant, scope, start))
        if counter is None:
            return 0
        return counter.used if scope.per else counter.held

    async def forget_expired(self) -> None:
        async for counter in in_slices(list(self)):
            if counter.expires_at < self.clock() and not counter.held:
                del self._by_name[counter.name]


def _name(tenant: str, scope: LimitScope, start: int) -> str:
    """Part of the counter's keys in Valkey, so it must not change between releases."""
    name = f"{scope.kind}:{scope.per or 'now'}:{start}:{tenant}"
    return _SEPARATOR.join((name, scope.key, scope.model)) if scope.key or scope.model else name


async def in_slices(items: Iterable[T]) -> AsyncIterator[T]:
    """Yields the items, and lets requests run in between. `items` must not change meanwhile."""
    for number, item in enumerate(items, 1):
        yield item
        if number % ITEMS_PER_SLICE == 0:
            await asyncio.sleep(0)
