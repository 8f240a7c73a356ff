"""Chooses the limits that show in the metrics."""

import asyncio
import heapq
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from extproc.config import LiveConfig
from extproc.config.section import DEFAULT_NAME
from extproc.tenants.directory import TenantDirectory
from extproc.usage.billing_gaps import LimitsInUse
from extproc.usage.labels import Labels
from extproc.usage.limits.counters import WindowCounters, in_slices
from extproc.usage.limits.scopes import LimitScope, ScopedLimit, limits_of_tenant, scoped

MAX_WATCHED_LIMITS = 2000
REFRESH_SECONDS = 30
# After a refresh comes a rest this many times as long, so that a run of changes takes little of the loop.
REST_FACTOR = 100
LABELS = ("tenant", "limit", "per", "key", "model", "action")


class WatchedLimit(NamedTuple):
    tenant: str
    limit: ScopedLimit

    @property
    def labels(self) -> tuple[str, ...]:
        scope = self.limit.scope
        action = "reported" if self.limit.report_only else "refused"
        return self.tenant, scope.kind, scope.per or "", scope.key, scope.model, action


class LimitWatchlist:
    """Every limit while there are few, and otherwise the fullest. `run` must be running."""

    def __init__(
        self, config: LiveConfig, tenants: TenantDirectory, counters: WindowCounters, labels: Labels
    ) -> None:
        self.left_out = 0
        self.in_use = LimitsInUse()  # over all limits, also those left out
        self._config = config
        self._tenants = tenants
        self._counters = counters
        self._labels = labels
        self._chosen: list[WatchedLimit] = []
        self._woken = asyncio.Event()
        tenants.subscribe(lambda _tenant: self._woken.set())

    def sizes(self) -> Iterator[tuple[tuple[str, ...], float]]:
        for watched in self._all():
            yield watched.labels, watched.limit.scope.in_units(watched.limit.size)

    def usage(self) -> Iterator[tuple[tuple[str, ...], float]]:
        for watched in self._all():
            scope = watched.limit.scope
            yield watched.labels, scope.in_units(self._counters.used_now(watched.tenant, scope))

    async def run(self) -> None:
        while True:
            self._woken.clear()
            began = time.monotonic()
            await self.refresh()
            await asyncio.sleep(min((time.monotonic() - began) * REST_FACTOR, REFRESH_SECONDS))
            with suppress(TimeoutError):
                async with asyncio.timeout(REFRESH_SECONDS):
                    await self._woken.wait()

    async def refresh(self) -> None:
        fullest: list[tuple[float, int, WatchedLimit]] = []  # a heap, with the emptiest first
        count = 0
        scopes = {limit.scope for limit in scoped(self._config.current.tenant_defaults.limits)}
        async for record in in_slices(self._tenants.tenants()):
            for watched in _distinct(record.id, limits_of_tenant(record, self._tenants)):
                count += 1
                scope = watched.limit.scope
                scopes.add(LimitScope(scope.kind, scope.per, model=scope.model))
                used = self._counters.used_now(record.id, scope)
                entry = (used / max(1, watched.limit.size), -count, watched)
                if count <= MAX_WATCHED_LIMITS:
                    heapq.heappush(fullest, entry)
                else:
                    heapq.heappushpop(fullest, entry)
        self._chosen = [watched for _, _, watched in fullest]
        self.left_out = count - len(fullest)
        self.in_use = LimitsInUse.of(scopes)

    def _all(self) -> Iterator[WatchedLimit]:
        """The chosen limits, and the defaults of each unlisted tenant that has a label of its own."""
        config = self._config.current
        names = {"keys": (), "header": self._labels.unlisted_tenants, "none": (DEFAULT_NAME,)}[
            config.auth_mode
        ]
        unlisted = {name for name in names if self._tenants.tenant(name) is None}
        yield from (watched for watched in self._chosen if watched.tenant not in unlisted)
        for tenant in unlisted:
            yield from _distinct(tenant, scoped(config.tenant_defaults.limits))


def _distinct(tenant: str, limits: Iterable[ScopedLimit]) -> Iterable[WatchedLimit]:
    """Of limits that would have the same labels, only the smallest."""
    largest_first = sorted(limits, key=lambda limit: limit.size, reverse=True)
    return {(each.scope, each.report_only): WatchedLimit(tenant, each) for each in largest_first}.values()
