"""The counts that limits are checked against: fixed UTC windows, in memory."""

import asyncio
import calendar
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from typing import Literal, NamedTuple, TypeVar

from extproc.config import LiveConfig
from extproc.config.schema import Limit, Period
from extproc.domain.ledger import Ledger
from extproc.domain.limits import Meter
from extproc.domain.values import NANOS_PER_UNIT

# Past this, tenants that the config does not name count as one.
MAX_METERS = 50_000
# A window outlives its end, for requests that arrived in it and are still uploading.
LATE_SECONDS = 60
_SECONDS = {"minute": 60, "hour": 3600, "day": 86400}

T = TypeVar("T")
Kind = Literal["requests", "tokens", "spend", "concurrent"]


class Gauge(NamedTuple):
    """What a limit measures. Limits that differ only in size read the same meter."""

    kind: Kind
    per: Period | None


def read_limit(limit: Limit) -> tuple[Gauge, int]:
    if limit.spend is not None:
        return Gauge("spend", limit.per), int(limit.spend * NANOS_PER_UNIT)
    if limit.tokens is not None:
        return Gauge("tokens", limit.per), limit.tokens
    if limit.requests is not None:
        return Gauge("requests", limit.per), limit.requests
    return Gauge("concurrent", None), limit.concurrent or 0


def window(per: Period, at: float) -> tuple[int, int]:
    """The start and end of the UTC window around a Unix time."""
    if per != "month":
        start = int(at) - int(at) % _SECONDS[per]
        return start, start + _SECONDS[per]
    year, month = time.gmtime(at)[:2]
    start = calendar.timegm((year, month, 1, 0, 0, 0))
    return start, start + calendar.monthrange(year, month)[1] * 86400


class Meters:
    def __init__(self, config: LiveConfig, clock: Callable[[], float] = time.time) -> None:
        self.clock = clock
        self._config = config
        self._meters: dict[str, Meter] = {}

    def __iter__(self) -> Iterator[Meter]:
        return iter(self._meters.values())

    def find(self, tenant: str, gauge: Gauge, at: float) -> Meter:
        start, end = window(gauge.per, at) if gauge.per else (0, self.clock())
        prefix = f"{gauge.kind}:{gauge.per or 'now'}:{start}:"
        name = prefix + tenant
        if name not in self._meters:
            if len(self._meters) >= MAX_METERS and tenant not in self._config.current.tenants_by_name:
                name = prefix
            self._meters.setdefault(name, Meter(name, end))
        meter = self._meters[name]
        meter.expires_at = end + LATE_SECONDS
        return meter

    async def forget_expired(self) -> None:
        async for meter in _in_slices(list(self)):
            if meter.expires_at < self.clock() and not meter.held:
                del self._meters[meter.name]

    async def catch_up(self, ledger: Ledger) -> None:
        """Raises each count to the ledger's, so it is safe to repeat. Raises OSError as the ledger does."""
        config, now = self._config.current, self.clock()
        everyone = (config.tenant_defaults, *config.tenants)
        for per in {limit.per for rules in everyone for limit in rules.limits if limit.per}:
            stored = await ledger.totals_since(window(per, now)[0])
            async for tenant, totals in _in_slices(stored.items()):
                counts = {"requests": totals.requests, "tokens": totals.tokens, "spend": totals.cost}
                for gauge, _ in map(read_limit, config.rules_for(tenant).limits):
                    if gauge.per == per:
                        meter = self.find(tenant, gauge, now)
                        meter.base += max(0, counts[gauge.kind] - meter.used)


async def _in_slices(items: Iterable[T]) -> AsyncIterator[T]:
    for count, item in enumerate(items, 1):
        yield item
        if count % 200 == 0:
            await asyncio.sleep(0)
