"""Reserves a request's estimate against its caller's limits, and settles it to what was used."""

import asyncio
import math
from collections.abc import Callable, Mapping, Sequence

from msgspec import Struct

from extproc.config import LiveConfig
from extproc.domain.ledger import Period, window
from extproc.domain.limits import CounterReading, LimitCharge, SharedCounters
from extproc.domain.values import Refusal, Request, Usage
from extproc.tenants.principal import Principal
from extproc.usage.limits.checks import LimitCheck, rate_limit_headers, refusal_for, refusal_for_overrun
from extproc.usage.limits.counters import LATE_SECONDS, WindowCounters
from extproc.usage.limits.reservation import Charges, LimitReservation
from extproc.usage.limits.restorer import LimitRestorer
from extproc.usage.limits.scopes import LimitKind, LimitScope, ScopedLimit, limits_of_caller

# Takes the tenant, what was exceeded, and whether the request was refused for it.
OnBreach = Callable[[str, LimitScope, bool], None]
Readings = Mapping[LimitScope, CounterReading]


class LimitStatus(Struct, frozen=True, kw_only=True):
    """One limit in its current window, as its holder sees it. Spend is in units of the currency."""

    kind: LimitKind
    per: Period | None
    size: float
    used: float  # by requests that have ended; for `concurrent`, the open requests
    resets_at: int | None  # Unix time
    model: str | None
    key: str | None  # None for a limit of the whole tenant
    report_only: bool


class Limiter:
    """Admits or refuses a request by the limits of its tenant and of its key, all at once."""

    def __init__(
        self,
        config: LiveConfig,
        counters: WindowCounters,
        on_breach: OnBreach,
        shared: SharedCounters | None = None,
        restorer: LimitRestorer | None = None,
    ) -> None:
        self._config = config
        self._counters = counters
        self._on_breach = on_breach
        self._shared = shared
        self._restorer = restorer

    @staticmethod
    def applies_to(principal: Principal) -> bool:
        """Whether the caller has any limit. If not, there is nothing to estimate or reserve."""
        return bool(principal.rules.limits or principal.key_limits)

    async def reserve(
        self,
        principal: Principal,
        request: Request,
        estimate: Usage,
        estimated_cost: int,
        *,
        open_ended: bool,
        requests: int = 1,
        margin: int = 0,
    ) -> LimitReservation:
        """Raises Refusal if a limit is reached. If it raises or is cancelled, nothing stays reserved.

        `open_ended` means that the request sets no limit on its output. It then holds the default that is in
        its estimate, but only its prompt needs to fit. `requests` is what it takes of a limit on requests.
        `margin` is more tokens to hold, at the estimate's mean price. They need not fit either.
        """
        tenant = principal.tenant
        # A prompt that names no model may be answered by any.
        may_use_any_model = not request.served_model and estimate.total > 0
        limits = [
            limit
            for limit in limits_of_caller(principal)
            if may_use_any_model or limit.scope.covers(request.model, request.served_model)
        ]
        amounts = {"requests": requests, "concurrent": 1, "tokens": estimate.total, "spend": estimated_cost}
        needs = amounts | {"tokens": max(1, estimate.total)}
        if open_ended:
            needs |= {"tokens": estimate.input + 1, "spend": min(estimated_cost, 1)}
        if margin:
            amounts["tokens"] += margin
            amounts["spend"] += estimated_cost * margin // max(1, estimate.total)

        if self._restorer and self._restorer.is_behind:
            may_refuse = [each.scope for each in limits if needs[each.scope.kind] and not each.report_only]
            await self._restorer.wait_for(tenant, may_refuse)

        # A slow upload must not reach back into a window that has been forgotten.
        at = max(request.received_at, self._counters.clock() - LATE_SECONDS)
        charges = {
            scope: LimitCharge(
                self._counters.find(tenant, scope, at), amounts[scope.kind], needs[scope.kind], ceiling
            )
            for scope, ceiling in _ceilings(limits).items()
        }
        if self._shared and charges:
            return await self._decide_with_replicas(self._shared, tenant, limits, charges, at)
        return self._decide(tenant, limits, charges, self._readings(charges, None), at)

    def overrun(self, tenant: str, scope: LimitScope, size: int) -> Refusal:
        """Counts that an open request is to be ended for a limit, and gives its error."""
        self._on_breach(tenant, scope, True)
        seconds_left = self._seconds_left(scope, self._counters.clock())
        return refusal_for_overrun(scope, size, seconds_left, self._config.current.currency)

    async def statuses(self, principal: Principal) -> list[LimitStatus]:
        """The caller's limits, with what all replicas have used. Raises Refusal while they are unrestored."""
        limits = limits_of_caller(principal)
        scopes = [limit.scope for limit in limits]
        if self._restorer:
            await self._restorer.wait_for(principal.tenant, scopes)
        now = self._counters.clock()
        charges = {
            scope: LimitCharge(self._counters.find(principal.tenant, scope, now), 0, 0, None)
            for scope in scopes
        }
        answers: asyncio.Queue[Sequence[CounterReading] | None] = asyncio.Queue()
        if self._shared and charges:
            self._shared.charge(list(charges.values()), answers.put_nowait)
        else:
            answers.put_nowait(None)
        readings = self._readings(charges, await answers.get())
        return [_status(limit, readings[limit.scope], now) for limit in limits]

    async def _decide_with_replicas(
        self, shared: SharedCounters, tenant: str, limits: Sequence[ScopedLimit], charges: Charges, at: float
    ) -> LimitReservation:
        """Decides in the callback, since the next call to Valkey must already carry what this one holds."""
        decision: asyncio.Future[LimitReservation | Refusal] = asyncio.get_running_loop().create_future()

        def decide(found: Sequence[CounterReading] | None) -> None:
            if decision.cancelled():  # the client left, and Valkey must forget the hold that it took
                shared.publish(charge.counter for charge in charges.values())
                return
            try:
                decision.set_result(self._decide(tenant, limits, charges, self._readings(charges, found), at))
            except Refusal as refusal:
                decision.set_result(refusal)

        shared.charge(list(charges.values()), decide)
        try:
            result = await decision
        except asyncio.CancelledError:
            if not decision.cancelled() and isinstance(granted := decision.result(), LimitReservation):
                granted.cancel()
            raise
        if isinstance(result, Refusal):
            raise result
        return result

    def _decide(
        self, tenant: str, limits: Sequence[ScopedLimit], charges: Charges, readings: Readings, at: float
    ) -> LimitReservation:
        """Takes every charge, or raises the Refusal of the limit that will be longest in the way."""
        checks = [
            LimitCheck(scope, charge.ceiling, charge, readings[scope], self._seconds_left(scope, at))
            for scope, charge in charges.items()
            if charge.ceiling is not None
        ]
        worst = max(checks, key=lambda check: check.wait_seconds, default=None)
        if worst and worst.wait_seconds:
            self._on_breach(tenant, worst.scope, True)
            raise refusal_for(
                worst, rate_limit_headers(checks, admitted=False), self._config.current.currency
            )
        for scope, size, report_only in limits:
            need = charges[scope].need
            if report_only and need and sum(readings[scope]) + need > size:
                self._on_breach(tenant, scope, False)
        return LimitReservation(charges, rate_limit_headers(checks, admitted=True), self._shared)

    def _readings(self, charges: Charges, from_replicas: Sequence[CounterReading] | None) -> Readings:
        readings = from_replicas or map(self._local_reading, charges.values())
        return dict(zip(charges, readings, strict=True))

    def _local_reading(self, charge: LimitCharge) -> CounterReading:
        """What this replica alone knows of a counter.

        Cut off from the others, it may take only its share of what was left when it last heard. Past that
        share, the rest reads as held by them.
        """
        counter = charge.counter
        if self._shared and charge.ceiling is not None:
            share = math.ceil((charge.ceiling - counter.cluster_total) / self._shared.replicas)
            if counter.used - counter.cluster_total + counter.held >= share:
                return CounterReading(counter.used, max(counter.held, charge.ceiling - counter.used))
        return CounterReading(counter.used, counter.held)

    def _seconds_left(self, scope: LimitScope, at: float) -> int:
        end = window(scope.per, at)[1] if scope.per else 0
        return max(1, math.ceil(end - self._counters.clock()))


def _ceilings(limits: Sequence[ScopedLimit]) -> dict[LimitScope, int | None]:
    """Each scope's smallest enforced limit, or None if all of its limits only report."""
    ceilings: dict[LimitScope, int | None] = {}
    for scope, size, report_only in limits:
        smallest = ceilings.setdefault(scope, None)
        if not report_only and (smallest is None or size < smallest):
            ceilings[scope] = size
    return ceilings


def _status(limit: ScopedLimit, reading: CounterReading, now: float) -> LimitStatus:
    scope = limit.scope
    return LimitStatus(
        kind=scope.kind,
        per=scope.per,
        size=scope.in_units(limit.size),
        used=scope.in_units(reading.used if scope.per else reading.held),
        resets_at=window(scope.per, now)[1] if scope.per else None,
        model=scope.model or None,
        key=scope.key or None,
        report_only=limit.report_only,
    )
