"""Reserves a request's estimate against its tenant's limits, and settles it to what was used.

A request is admitted if what it is known to need fits beside what is used and held. Without an output limit
of its own, it needs only its prompt, but holds the default for the output too.
"""

import asyncio
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from extproc.config import LiveConfig
from extproc.domain.limits import Claim, Level, SharedMeters
from extproc.domain.values import NANOS_PER_UNIT, Outcome, Refusal, Request, Usage
from extproc.tenants.principal import Principal
from extproc.usage.meters import LATE_SECONDS, Gauge, Meters, read_limit, window

# Takes the tenant, what was exceeded, and whether the request was refused for it.
OnBreach = Callable[[str, Gauge, bool], None]


class Standing(NamedTuple):
    """How one request stands with one enforced limit."""

    gauge: Gauge
    limit: int
    claim: Claim
    level: Level
    reset: int  # seconds until the window ends

    @property
    def room(self) -> int:
        return self.limit - sum(self.level)

    @property
    def wait(self) -> float:
        """Seconds until a retry may succeed: 0 if the request fits now, infinite if it never will."""
        need = self.claim.need
        if not need or need <= self.room:
            return 0
        if need > self.limit:
            return math.inf
        # Open requests mostly use less than they hold, so there may be room well before the window ends.
        hopeful = self.gauge.kind != "requests" and self.level.used + need <= self.limit
        return 1 if hopeful else self.reset


class Limiter:
    @staticmethod
    def applies_to(principal: Principal) -> bool:
        """Whether the caller has any limit. If not, there is nothing to estimate or reserve."""
        return bool(principal.rules.limits)

    def __init__(
        self, config: LiveConfig, meters: Meters, on_breach: OnBreach, shared: SharedMeters | None = None
    ) -> None:
        self.config, self.meters, self.on_breach, self.shared = config, meters, on_breach, shared

    async def reserve(
        self,
        principal: Principal,
        request: Request,
        estimate: Usage,
        estimated_cost: int,
        *,
        open_ended: bool,
    ) -> "LimitReservation":
        """Raises Refusal if a limit is reached. If it raises or is cancelled, nothing stays reserved.

        `open_ended` means that the request sets no limit on its output, so the estimate has a default.
        """
        hold = LimitReservation(self, principal, request, estimate, estimated_cost, open_ended)
        if self.shared:
            self.shared.claim(list(hold.claims.values()), hold.decide)
            try:
                await hold.decided.wait()
            except asyncio.CancelledError:
                hold.cancel()
                raise
        else:
            hold.decide(None)
        if hold.refusal:
            raise hold.refusal
        return hold


class LimitReservation:
    """One request's claims on its tenant's meters."""

    def __init__(
        self,
        limits: Limiter,
        principal: Principal,
        request: Request,
        estimate: Usage,
        cost: int,
        open_ended: bool,
    ) -> None:
        self.headers: dict[str, str] = {}
        self.refusal: Refusal | None = None
        self.decided = asyncio.Event()
        self.claims: dict[Gauge, Claim] = {}
        self._limits, self._tenant = limits, principal.tenant
        self._holding = self._released = False
        self._watched: list[tuple[Gauge, int]] = []  # report-only
        # A slow upload must not reach back into a window that has been forgotten.
        self._at = max(request.received_at, limits.meters.clock() - LATE_SECONDS)

        amounts_and_needs = {
            "tokens": (estimate.total, estimate.input + 1 if open_ended else max(1, estimate.total)),
            "spend": (cost, min(cost, 1) if open_ended else cost),
        }
        for limit in principal.rules.limits:
            gauge, size = read_limit(limit)
            meter = limits.meters.find(principal.tenant, gauge, self._at)
            claim = self.claims.get(gauge) or Claim(meter, *amounts_and_needs.get(gauge.kind, (1, 1)), None)
            if limit.report_only:
                self._watched.append((gauge, size))
            elif claim.ceiling is None or size < claim.ceiling:
                claim = claim._replace(ceiling=size)
            self.claims[gauge] = claim

    def decide(self, levels: Sequence[Level] | None) -> None:
        self.decided.set()
        if self._released:  # the client left while the other replicas were asked
            self.release({})
            return
        found = dict(zip(self.claims, levels or map(self._local_level, self.claims.values()), strict=True))
        standings = [
            Standing(gauge, claim.ceiling, claim, found[gauge], self._seconds_left(gauge))
            for gauge, claim in self.claims.items()
            if claim.ceiling is not None
        ]
        worst = max(standings, key=lambda standing: standing.wait, default=None)
        if worst and worst.wait:
            self.refusal = _refusal(worst, _headers(standings, admitted=False), self._limits.config)
            self._limits.on_breach(self._tenant, worst.gauge, True)
            return
        self._holding, self.headers = True, _headers(standings, admitted=True)
        for claim in self.claims.values():
            claim.meter.held += claim.amount
        for gauge, size in self._watched:
            if (need := self.claims[gauge].need) and sum(found[gauge]) + need > size:
                self._limits.on_breach(self._tenant, gauge, False)

    def settle(self, outcome: Outcome) -> None:
        tokens = outcome.usage.total if outcome.usage else 0
        requests = int(outcome.was_sent and outcome.result != "rejected")
        self.release({"requests": requests, "tokens": tokens, "spend": outcome.cost})

    def cancel(self) -> None:
        """Gives everything back, as if the request had never come."""
        self.release({})

    def release(self, used: dict[str, int]) -> None:
        if self._holding:
            for gauge, claim in self.claims.items():
                claim.meter.held -= claim.amount
                claim.meter.own += used.get(gauge.kind, 0)
        self._holding, self._released = False, True
        if self._limits.shared:
            self._limits.shared.publish(claim.meter for claim in self.claims.values())

    def _local_level(self, claim: Claim) -> Level:
        """Cut off from the others, a replica takes only its share of what was left when it last heard."""
        meter, shared = claim.meter, self._limits.shared
        if shared and claim.ceiling is not None:
            share = math.ceil((claim.ceiling - meter.base) / shared.replicas)
            if meter.used - meter.base + meter.held >= share:
                return Level(meter.used, max(meter.held, claim.ceiling - meter.used))
        return Level(meter.used, meter.held)

    def _seconds_left(self, gauge: Gauge) -> int:
        end = window(gauge.per, self._at)[1] if gauge.per else 0
        return max(1, math.ceil(end - self._limits.meters.clock()))


def _headers(standings: Sequence[Standing], admitted: bool) -> dict[str, str]:
    """OpenAI's headers, for the limit of each kind that has least room."""
    headers = {}
    for standing in sorted(standings, key=lambda each: each.room, reverse=True):
        if (kind := standing.gauge.kind) in ("requests", "tokens"):
            remaining = standing.room - standing.claim.amount * admitted
            headers[f"x-ratelimit-limit-{kind}"] = str(standing.limit)
            headers[f"x-ratelimit-remaining-{kind}"] = str(max(0, remaining))
            headers[f"x-ratelimit-reset-{kind}"] = _duration(standing.reset)
    return headers


def _duration(seconds: int) -> str:
    """As OpenAI writes one: 17s, 6m0s, 3h2m1s."""
    hours, minutes = seconds // 3600, seconds // 60 % 60
    return f"{hours}h" * bool(hours) + f"{minutes}m" * bool(hours or minutes) + f"{seconds % 60}s"


def _refusal(standing: Standing, headers: dict[str, str], config: LiveConfig) -> Refusal:
    kind, per = standing.gauge

    def amount(number: int) -> str:
        if kind == "spend":
            return f"{number / NANOS_PER_UNIT:.9f}".rstrip("0").rstrip(".") + f" {config.current.currency}"
        return f"{number} {'concurrent requests' if kind == 'concurrent' else kind}"

    limit = amount(standing.limit) + (f" per {per}" if per else "")
    if standing.wait == math.inf:
        advice = " Shorten the prompt or lower `max_tokens`." if standing.limit else ""
        message = f"This request needs {amount(standing.claim.need)}, and the whole limit is {limit}.{advice}"
        hints = {"retry-after": str(standing.reset), "x-should-retry": "false"}
        return Refusal(429, "request_exceeds_limit", message, headers | hints)
    wait = int(standing.wait)
    message = f"The limit of {limit} leaves no room for this request. Try again in {_duration(wait)}."
    return Refusal(429, "rate_limit_exceeded", message, headers | {"retry-after": str(wait)})
