"""Keeps requests to their limits, though a prompt may outgrow its estimate, and a reply its hold.

docs/architecture-limits.md gives the rules. None of this runs for a chunk.
"""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

from extproc.exchange.billing import Billing
from extproc.exchange.conclusion import usage_so_far
from extproc.exchange.exchange import Exchange, Phase
from extproc.telemetry import Faults
from extproc.usage.limits import Limiter, LimitReservation

TICK_SECONDS = 0.2
# A request that is far from its limits is measured only this often.
SLOW_SECONDS = 2
# The longest that a request waits for the prompts ahead of it to be counted. It then goes on regardless.
MAX_WAIT_SECONDS = 4


@dataclass(slots=True)
class _Watched:
    exchange: Exchange
    reservation: LimitReservation
    interrupt: Callable[[], None]
    measured_at: float
    is_doubted: bool = True


class LimitGuard:
    """Reserves for each request, and then watches those with a limit on tokens or spend until they settle."""

    def __init__(
        self, limiter: Limiter, billing: Billing, clock: Callable[[], float], faults: Faults
    ) -> None:
        self._limiter = limiter
        self._billing = billing
        self._clock = clock
        self._faults = faults
        self._watched: dict[str, dict[Exchange, _Watched]] = {}  # by tenant; swept at each tick
        self._rounds: dict[str, asyncio.Task[None]] = {}  # by tenant

    async def reserve(self, exchange: Exchange, interrupt: Callable[[], None]) -> None:
        """Holds the most that the request may use. Raises Refusal if that does not fit.

        `interrupt` is called if the exchange is later stopped, to wake whatever waits for its response.
        """
        if not self._limiter.applies_to(exchange.principal):
            return
        reservation = await self._hold(exchange)
        if not reservation.has_usage_limit:
            return
        if reservation.is_at_risk():
            reservation = await self._hold_once_counted(exchange, reservation)
        self._set_doubt(exchange, reservation)
        if exchange.estimate.may_run_long:
            exchange.allow_stopping()
        if not self._watched:
            asyncio.get_running_loop().call_later(TICK_SECONDS, self._tick)
        watched = self._watched.setdefault(exchange.principal.tenant, {})
        watched[exchange] = _Watched(exchange, reservation, interrupt, self._clock())

    async def _hold(self, exchange: Exchange) -> LimitReservation:
        estimate = exchange.estimate
        usage = estimate.usage_to_reserve()
        exchange.reservation = await self._limiter.reserve(
            exchange.principal,
            exchange.request,
            usage,
            self._billing.cost_to_reserve(usage, exchange.request.served_model),
            open_ended=estimate.is_open_ended,
            requests=int(exchange.api.counts_as_request),
            margin=estimate.margin_to_reserve(),
        )
        return exchange.reservation

    async def _hold_once_counted(self, exchange: Exchange, reservation: LimitReservation) -> LimitReservation:
        """Steps back while the tenant's prompts are counted, its own included, and reserves anew."""
        give_up_at = self._clock() + MAX_WAIT_SECONDS
        is_in_time = True
        while is_in_time and reservation.is_at_risk():
            counting = [*exchange.recount_prompt(), *self._count_open_prompts(exchange.principal.tenant)]
            if not counting and not exchange.estimate.doubt():
                break  # it adds no doubt to those that only a server's report can settle
            reservation.cancel()
            exchange.reservation = None
            seconds_left = give_up_at - self._clock()
            if counting:
                _, pending = await asyncio.wait(counting, timeout=seconds_left)
                is_in_time = not pending
            else:
                await asyncio.sleep(min(TICK_SECONDS, seconds_left))
                is_in_time = seconds_left > TICK_SECONDS
            exchange.estimate.refresh()
            reservation = await self._hold(exchange)
        return reservation

    def _count_open_prompts(self, tenant: str) -> list[asyncio.Task[None]]:
        """The round of recounts that a tenant's waiting requests share, unless there is nothing to count."""
        if tenant not in self._rounds:
            doubted = [each for each in self._watched.get(tenant, {}).values() if each.is_doubted]
            still_open = (each.exchange for each in doubted if each.exchange.phase < Phase.ENDED)
            recounts = [task for exchange in still_open for task in exchange.recount_prompt()]
            if not recounts:
                return []
            self._rounds[tenant] = asyncio.create_task(self._review_after(recounts, tenant, doubted))
        return [self._rounds[tenant]]

    async def _review_after(
        self, recounts: list[asyncio.Task[None]], tenant: str, doubted: list[_Watched]
    ) -> None:
        await asyncio.wait(recounts)
        del self._rounds[tenant]
        for each in doubted:
            self._faults.contain(self._review_prompt, each)

    def _set_doubt(self, exchange: Exchange, reservation: LimitReservation) -> int:
        tokens = exchange.estimate.doubt()
        reservation.set_doubt(tokens, self._billing.cost_of_input(tokens, exchange.request.served_model))
        return tokens

    def _review_prompt(self, watched: _Watched) -> None:
        """Trades a prompt's doubt for a larger hold, as far as it has been counted."""
        exchange = watched.exchange
        if exchange.phase is Phase.SETTLED:
            watched.is_doubted = False
        if not watched.is_doubted:
            return
        if exchange.response and exchange.response.has_input_count and (usage := exchange.usage()):
            exchange.estimate.note_reported(usage.input)
        watched.is_doubted = self._set_doubt(exchange, watched.reservation) > 0
        most = exchange.estimate.usage_to_reserve()
        cost = self._billing.cost_to_reserve(most, exchange.request.served_model)
        watched.reservation.hold_at_least(most.total, cost)

    def _tick(self) -> None:
        by_tenant = self._watched
        for tenant, watched in list(by_tenant.items()):
            for exchange in [each for each in watched if each.phase >= Phase.ENDED]:
                del watched[exchange]
            if watched:
                self._faults.contain(self._check, list(watched.values()))
            else:
                del by_tenant[tenant]
        if by_tenant:
            asyncio.get_running_loop().call_later(TICK_SECONDS, self._tick)

    def _check(self, watched: list[_Watched]) -> None:
        """Measures a tenant's open requests, and stops those under a limit that is clearly passed."""
        now = self._clock()
        near = [each for each in watched if each.reservation.is_near_limit]
        for each in watched:
            if now - each.measured_at >= SLOW_SECONDS:
                self._measure(each, now)
        for each in near:
            if each.measured_at < now:
                self._measure(each, now)
        for each in near:
            if each.exchange.can_be_stopped and (passed := each.reservation.passed_limit()):
                each.exchange.stop(self._limiter.overrun(each.exchange.principal.tenant, *passed))
                each.interrupt()

    def _measure(self, watched: _Watched, now: float) -> None:
        watched.measured_at = now
        self._review_prompt(watched)
        exchange = watched.exchange
        if usage := usage_so_far(exchange):
            watched.reservation.note_running(usage.total, self._billing.cost(usage, exchange.model))
