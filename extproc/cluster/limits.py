"""Limits across replicas: one script checks and takes a request's claims for the whole fleet.

A replica sends its own totals and never differences, so a call that timed out is safe to repeat, and an empty
Valkey fills again from the replicas' memory. Only one call is out at a time. It carries all that waited.
"""

import asyncio
import time
from collections import deque
from collections.abc import Iterable, Sequence
from itertools import count, islice

import msgspec
import structlog

from extproc.cluster.connection import PREFIX, UNAVAILABLE, Cluster
from extproc.domain.limits import Claim, Decide, Level, Meter
from extproc.domain.membership import DEAD_AFTER_SECONDS

CALL_SECONDS = 0.5
# After a failed call, requests are decided locally for this long, so that they do not each wait in vain.
PAUSE_SECONDS = 1
MAX_REQUESTS_PER_CALL = MAX_CHANGES_PER_CALL = 64
# Longer than any request, which may hold a meter past the end of its window.
KEEP_SECONDS = 3600

_SCRIPT = """
local prefix, me, sequence = ARGV[1], ARGV[2], tonumber(ARGV[3])
local alive = redis.call('ZRANGEBYSCORE', KEYS[1], redis.call('TIME')[1] - ARGV[4], '+inf')
local meters, totals, found = cjson.decode(ARGV[5]), {}, {}
for index, meter in ipairs(meters) do
  meter.key = prefix .. me .. ':' .. meter.name
  local before = redis.call('HMGET', meter.key, 'sequence', 'own')
  if tonumber(before[1] or 0) > sequence then return redis.error_reply('overtaken by a later call') end
  local total = tonumber(redis.call('GET', prefix .. 'all:' .. meter.name) or 0)
  totals[index] = math.max(total, meter.base) + meter.own - math.max(tonumber(before[2] or 0), meter.shared)
  meter.others = 0
  for _, replica in ipairs(alive) do
    if replica ~= me then
      meter.others = meter.others + (redis.call('HGET', prefix .. replica .. ':' .. meter.name, 'held') or 0)
    end
  end
end
for number, claims in ipairs(cjson.decode(ARGV[6])) do
  local fits = true
  found[number] = {}
  for position, claim in ipairs(claims) do
    local used, held = totals[claim.meter], meters[claim.meter].others + meters[claim.meter].held
    found[number][position] = {used, held}
    fits = fits and (claim.ceiling < 0 or claim.need == 0 or used + held + claim.need <= claim.ceiling)
  end
  for _, claim in ipairs(fits and claims or {}) do
    meters[claim.meter].held = meters[claim.meter].held + claim.amount
  end
end
for index, meter in ipairs(meters) do
  redis.call('SET', prefix .. 'all:' .. meter.name, totals[index], 'EX', meter.keep)
  redis.call('HSET', meter.key, 'sequence', sequence, 'own', meter.own, 'held', meter.held)
  redis.call('EXPIRE', meter.key, meter.keep)
end
return {totals, found}
"""

log = structlog.get_logger()


class ValkeyMeters:
    def __init__(self, cluster: Cluster, expected_replicas: int) -> None:
        self.local_decisions = 0
        self._cluster, self._expected_replicas = cluster, expected_replicas
        self._script = cluster.client.register_script(_SCRIPT)
        self._sequence = count(1)
        self._waiting: deque[tuple[Sequence[Claim], Decide]] = deque()
        self._changed: set[Meter] = set()
        self._has_work = asyncio.Event()
        self._is_paused = False

    @property
    def replicas(self) -> int:
        return max(len(self._cluster.replicas), self._expected_replicas)

    def claim(self, claims: Sequence[Claim], decide: Decide) -> None:
        if self._is_usable:
            self._waiting.append((claims, decide))
            self._has_work.set()
        else:
            self._decide_locally(claims, decide)

    def publish(self, meters: Iterable[Meter]) -> None:
        self._changed.update(meters)
        self._has_work.set()

    async def run(self) -> None:
        while True:
            await self._has_work.wait()
            self._has_work.clear()
            await self.flush()
            if self._changed:  # Valkey is away
                self._is_paused, now = True, time.time()
                self._changed = {meter for meter in self._changed if meter.expires_at + KEEP_SECONDS > now}
                await asyncio.sleep(PAUSE_SECONDS)
                self._is_paused = False
                self._has_work.set()

    async def flush(self) -> None:
        try:
            while (self._waiting or self._changed) and self._is_usable:
                await self._call()
        except UNAVAILABLE as error:
            log.warning("limits could not be shared; enforcing this replica's share", error=repr(error))
        finally:
            while self._waiting:
                self._decide_locally(*self._waiting.popleft())

    @property
    def _is_usable(self) -> bool:
        return self._cluster.is_up and not self._is_paused

    def _decide_locally(self, claims: Sequence[Claim], decide: Decide) -> None:
        self.local_decisions += 1
        decide(None)
        self.publish(claim.meter for claim in claims)

    async def _call(self) -> None:
        requests = [claims for claims, _ in islice(self._waiting, MAX_REQUESTS_PER_CALL)]
        meters = {claim.meter for claims in requests for claim in claims}
        meters.update(islice(self._changed, MAX_CHANGES_PER_CALL))
        self._changed -= meters
        sent = {meter: meter.own for meter in meters}
        try:
            async with asyncio.timeout(CALL_SECONDS):
                totals, found = await self._script(
                    [f"{PREFIX}replicas"], self._arguments(list(sent), requests)
                )
        except BaseException:
            self._changed |= meters
            raise
        for (meter, own), total in zip(sent.items(), totals, strict=True):
            meter.base, meter.shared = max(total, meter.base + own - meter.shared), own
        for levels in found:
            self._waiting.popleft()[1]([Level(*level) for level in levels])

    def _arguments(self, meters: list[Meter], requests: list[Sequence[Claim]]) -> list[str | float | bytes]:
        now, numbers = time.time(), {meter: number for number, meter in enumerate(meters, 1)}
        states = [
            {field: getattr(meter, field) for field in ("name", "held", "own", "shared", "base")}
            | {"keep": max(0, int(meter.expires_at - now)) + KEEP_SECONDS}
            for meter in meters
        ]
        claims = [
            [
                {
                    "meter": numbers[meter],
                    "amount": amount,
                    "need": need,
                    "ceiling": -1 if top is None else top,
                }
                for meter, amount, need, top in request
            ]
            for request in requests
        ]
        header = (f"{PREFIX}limits:", self._cluster.replica, next(self._sequence), DEAD_AFTER_SECONDS)
        return [*header, msgspec.json.encode(states), msgspec.json.encode(claims)]
