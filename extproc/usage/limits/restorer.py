"""Restores counters from the ledger, and keeps a limit closed until its counter is restored."""

import asyncio
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import product

import structlog

from extproc.config import LiveConfig
from extproc.domain.ledger import Item, Ledger, Period, Totals, window
from extproc.domain.values import Refusal
from extproc.tenants.directory import TenantDirectory
from extproc.usage.limits.counters import WindowCounters, in_slices
from extproc.usage.limits.scopes import LimitKind, LimitScope, ScopedLimit, limits_of_tenant, scoped

# How long a request waits for its limits. Envoy allows a reply at least twice this.
WAIT_SECONDS = 5
RETRY_SECONDS = 1
# The ledger is a moment behind the replicas, so each reading is repeated after this long.
REREAD_SECONDS = 3
# Past this, the ledger is asked about all tenants.
MAX_TENANTS_IN_A_QUERY = 200

# In place of a tenant's id.
_EVERYONE = None
Scopes = frozenset[LimitScope]

log = structlog.get_logger()


@dataclass(frozen=True, eq=False)
class _Moment:
    """A Unix time that is compared by identity, to tell whether work was asked for again while it ran."""

    at: float


@dataclass(frozen=True)
class _Coverage:
    """The scopes that have windows, for each tenant."""

    defaults: Scopes
    by_tenant: Mapping[str, Scopes]  # of those that differ from the defaults

    def of(self, tenant: str) -> Scopes:
        return self.by_tenant.get(tenant, self.defaults)


class LimitRestorer:
    """Raises counters to the ledger's sums: at the start, for a new limit, and after Valkey was away.

    A counter only ever rises to the ledger's sum, so a reading is safe to repeat. `run` must be running.
    """

    def __init__(
        self, config: LiveConfig, tenants: TenantDirectory, counters: WindowCounters, ledger: Ledger
    ) -> None:
        self.has_tried = False
        self.is_failing = False
        self._config = config
        self._tenants = tenants
        self._counters = counters
        self._ledger = ledger
        self._clock = counters.clock
        self._restored = _Coverage(frozenset(), {})
        self._changes: dict[str | None, _Moment] = {_EVERYONE: _Moment(self._clock())}
        self._rereads: dict[str | None, _Moment] = {}  # when each is due
        self._woken = asyncio.Event()
        self._attempt_ended = asyncio.Event()
        tenants.subscribe(self._note_change)

    @property
    def is_behind(self) -> bool:
        """Whether some limit may still lack its earlier usage."""
        return bool(self._changes)

    def reread_soon(self, tenant: str | None = _EVERYONE) -> None:
        self._rereads[tenant] = _Moment(self._clock() + REREAD_SECONDS)

    async def wait_for(self, tenant: str, scopes: Sequence[LimitScope]) -> None:
        """Returns once these counters can be trusted. Raises Refusal if that takes too long."""
        if self._config.current.ledger.unrestored_limits == "admit":
            return
        with suppress(TimeoutError):
            async with asyncio.timeout(WAIT_SECONDS):
                while self._lacks_usage(tenant, scopes) and not self.is_failing:
                    await self._attempt_ended.wait()
        if self._lacks_usage(tenant, scopes):
            message = "The gateway has not yet read your earlier usage, so it cannot check your limits."
            raise Refusal(503, "limits_not_restored", message, {"retry-after": "2"})

    async def run(self) -> None:
        while True:
            self._woken.clear()
            await self.restore()
            with suppress(TimeoutError):
                async with asyncio.timeout(RETRY_SECONDS):
                    await self._woken.wait()

    async def restore(self) -> None:
        """Makes one attempt at all that is due."""
        try:
            await self._restore_due()
        except OSError as error:
            if not self.is_failing:
                log.error("limits cannot read earlier usage from the ledger", error=str(error))
            self.is_failing = True
        else:
            if self.is_failing:
                log.info("limits have read earlier usage from the ledger")
            self.is_failing = False
        self.has_tried = True
        self._attempt_ended.set()
        self._attempt_ended.clear()

    def _note_change(self, tenant: str | None) -> None:
        self._changes[tenant] = _Moment(self._clock())
        self._woken.set()

    def _lacks_usage(self, tenant: str, scopes: Sequence[LimitScope]) -> bool:
        """Whether one of the scopes is new, in a window that began before it was counted here."""
        changes = [self._changes[each].at for each in (tenant, _EVERYONE) if each in self._changes]
        restored = self._restored.of(tenant)
        return bool(changes) and any(
            scope.per and scope not in restored and window(scope.per, self._clock())[0] <= max(changes)
            for scope in scopes
        )

    async def _restore_due(self) -> None:
        changes = dict(self._changes)
        rereads = {tenant: due for tenant, due in self._rereads.items() if due.at <= self._clock()}
        wanted, grown = await self._find_new_scopes(changes)
        if grown or rereads:
            await self._raise_counters(wanted, {*grown, *rereads})
        self._restored = wanted
        _remove_done(self._changes, changes)
        _remove_done(self._rereads, rereads)
        for tenant in grown:
            self.reread_soon(tenant)

    async def _find_new_scopes(self, changed: Collection[str | None]) -> tuple[_Coverage, set[str | None]]:
        """What must be restored once these tenants have changed, and which of them have gained a scope."""
        before = self._restored
        if not changed:
            return before, set()
        defaults = before.defaults
        by_tenant = dict(before.by_tenant)
        tenants = {tenant for tenant in changed if tenant is not _EVERYONE}
        if _EVERYONE in changed:
            defaults = _with_windows(scoped(self._config.current.tenant_defaults.limits))
            tenants.update(by_tenant, (record.id for record in self._tenants.tenants()))
        grown: set[str | None] = set() if defaults <= before.defaults else {_EVERYONE}
        async for tenant in in_slices(tenants):
            record = self._tenants.tenant(tenant)
            scopes = _with_windows(limits_of_tenant(record, self._tenants)) if record else defaults
            if scopes == defaults:
                by_tenant.pop(tenant, None)
            else:
                by_tenant[tenant] = scopes
            if not scopes <= before.of(tenant):
                grown.add(tenant)
        return _Coverage(defaults, by_tenant), grown

    async def _raise_counters(self, coverage: _Coverage, tenants: Collection[str | None]) -> None:
        scopes: dict[str | None, Scopes]
        if _EVERYONE in tenants:
            scopes = {_EVERYONE: coverage.defaults}
            scopes.update(coverage.by_tenant.items())
        else:
            scopes = {tenant: coverage.of(tenant) for tenant in tenants if tenant is not _EVERYONE}
        # The tenants to ask about, for each period and for whether its sums must be by key and model.
        queries: dict[tuple[Period, bool], set[str | None]] = {}
        async for tenant, of_tenant in in_slices(scopes.items()):
            for scope in of_tenant:
                assert scope.per is not None
                queries.setdefault((scope.per, bool(scope.key or scope.model)), set()).add(tenant)

        for (per, itemised), asked in queries.items():
            now = self._clock()
            sums = await self._read_sums(coverage, per, window(per, now)[0], _as_filter(asked), itemised)
            read_at = self._clock()
            async for (tenant, scope), stored in in_slices(sums.items()):
                counter = self._counters.find(tenant, scope, now)
                if stored > counter.used:
                    counter.cluster_total += stored - counter.used
                    counter.restored_at = read_at

    async def _read_sums(
        self, coverage: _Coverage, per: Period, start: int, tenants: list[str] | None, itemised: bool
    ) -> Counter[tuple[str, LimitScope]]:
        """The ledger's sum for each covered scope of one period."""
        sums = Counter[tuple[str, LimitScope]]()

        def add(tenant: str, key: str, model: str, totals: Totals) -> None:
            for kind, amount in _amounts(totals):
                scope = LimitScope(kind, per, key, model)
                if scope in coverage.of(tenant):
                    sums[tenant, scope] += amount

        if itemised:
            items = await self._ledger.itemised_totals_since(start, tenants)
            async for item, totals in in_slices(items.items()):
                for key, model in _narrowings(item):
                    add(item.tenant, key, model, totals)
        else:
            by_tenant = await self._ledger.totals_since(start, tenants)
            async for tenant, totals in in_slices(by_tenant.items()):
                add(tenant, "", "", totals)
        return sums


def _with_windows(limits: Iterable[ScopedLimit]) -> Scopes:
    return frozenset(limit.scope for limit in limits if limit.scope.per)


def _as_filter(tenants: Collection[str | None]) -> list[str] | None:
    if _EVERYONE in tenants or len(tenants) > MAX_TENANTS_IN_A_QUERY:
        return None
    return [tenant for tenant in tenants if tenant is not _EVERYONE]


def _amounts(totals: Totals) -> tuple[tuple[LimitKind, int], ...]:
    return ("requests", totals.requests), ("tokens", totals.tokens), ("spend", totals.cost)


def _narrowings(item: Item) -> Iterator[tuple[str, str]]:
    """Each pair of key and model whose limits count an item, other than the whole tenant's."""
    return filter(any, product({"", item.key_name}, {"", item.requested_model, item.model}))


def _remove_done(pending: dict[str | None, _Moment], done: Mapping[str | None, _Moment]) -> None:
    for tenant, moment in done.items():
        if pending[tenant] is moment:
            del pending[tenant]
