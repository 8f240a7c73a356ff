"""Limits across replicas: one script checks and takes a request's charges for all of them.

A replica sends its own totals and never differences, so a call that timed out is safe to repeat, and an empty
Valkey fills again from the replicas' memory. Only one call is out at a time. It carries all that waited.

Usage that is reported late may already be in the total, if another replica has read it from the ledger
meanwhile. The script then keeps the greater of the two totals, and does not add them.
"""

import asyncio
import time
from collections import deque
from collections.abc import Iterable, Sequence
from itertools import count, islice
from typing import NamedTuple

import msgspec
import structlog

from extproc.cluster.connection import PREFIX, UNAVAILABLE, Cluster
from extproc.domain.limits import CounterReading, Decide, LimitCharge, WindowCounter
from extproc.domain.membership import DEAD_AFTER_SECONDS

CALL_SECONDS = 0.5
# After a failed call, requests are decided locally for this long, so that they do not each wait in vain.
PAUSE_SECONDS = 1
MAX_REQUESTS_PER_CALL = 64
MAX_CHANGES_PER_CALL = 64
# Longer than any request, which may hold a counter past the end of its window.
KEEP_SECONDS = 3600
# Usage that is reported sooner than this cannot have gone through the ledger first.
PROMPT_REPORT_SECONDS = 0.1

# Replicas of every release share `all:NAME`, and `REPLICA:NAME` with its fields sequence, own and held.
# Release 1 neither writes nor reads its field running.
_SCRIPT = """
local prefix, me, sequence = ARGV[1], ARGV[2], tonumber(ARGV[3])
local alive = redis.call('ZRANGEBYSCORE', KEYS[1], redis.call('TIME')[1] - ARGV[4], '+inf')
local counters, totals, found = cjson.decode(ARGV[5]), {}, {}
for index, counter in ipairs(counters) do
  counter.key = prefix .. me .. ':' .. counter.name
  local before = redis.call('HMGET', counter.key, 'sequence', 'own')
  if tonumber(before[1] or 0) > sequence then return redis.error_reply('overtaken by a later call') end
  local stored = redis.call('MGET', prefix .. 'all:' .. counter.name, prefix .. 'restored:' .. counter.name)
  local total, restored_at = tonumber(stored[1] or 0), tonumber(stored[2] or 0)
  local unreported = counter.own - math.max(tonumber(before[2] or 0), counter.shared)
  if counter.late_since > 0 and restored_at >= counter.late_since then
    counter.total = math.max(total, counter.base + counter.own - counter.shared)
  else
    counter.total = math.max(total, counter.base) + unreported
  end
  if counter.base > total and counter.restored_at > restored_at then
    counter.raised, restored_at = true, counter.restored_at
  end
  counter.others = 0
  local running = 0
  for _, replica in ipairs(alive) do
    if replica ~= me then
      local open = redis.call('HMGET', prefix .. replica .. ':' .. counter.name, 'held', 'running')
      counter.others = counter.others + (open[1] or 0)
      running = running + (open[2] or 0)
    end
  end
  totals[index] = {counter.total, restored_at, counter.others, running}
end
for number, charges in ipairs(cjson.decode(ARGV[6])) do
  local fits = true
  found[number] = {}
  for position, charge in ipairs(charges) do
    local counter = counters[charge.meter]
    local used, held = counter.total, counter.others + counter.held
    found[number][position] = {used, held}
    fits = fits and (charge.ceiling < 0 or charge.need == 0 or used + held + charge.need <= charge.ceiling)
  end
  for _, charge in ipairs(fits and charges or {}) do
    counters[charge.meter].held = counters[charge.meter].held + charge.amount
  end
end
for _, counter in ipairs(counters) do
  redis.call('SET', prefix .. 'all:' .. counter.name, counter.total, 'EX', counter.keep)
  if counter.raised then
    redis.call('SET', prefix .. 'restored:' .. counter.name, counter.restored_at, 'EX', counter.keep)
  end
  redis.call('HSET', counter.key, 'sequence', sequence, 'own', counter.own, 'held', counter.held,
    'running', counter.running)
  redis.call('EXPIRE', counter.key, counter.keep)
end
return {totals, found}
"""

log = structlog.get_logger()


class _WaitingRequest(NamedTuple):
    charges: Sequence[LimitCharge]
    decide: Decide


class ValkeyCounters:
    """The `SharedCounters` of replicas that have a Valkey. `run` must be running."""

    def __init__(self, cluster: Cluster, expected_replicas: int) -> None:
        self.local_decisions = 0
        self._cluster = cluster
        self._expected_replicas = expected_replicas
        self._script = cluster.client.register_script(_SCRIPT)
        self._sequence = count(1)
        self._waiting: deque[_WaitingRequest] = deque()
        self._unsent_since: dict[WindowCounter, float] = {}  # Unix time
        self._has_work = asyncio.Event()
        self._is_paused = False

    @property
    def replicas(self) -> int:
        return max(len(self._cluster.replicas), self._expected_replicas)

    def charge(self, charges: Sequence[LimitCharge], decide: Decide) -> None:
        request = _WaitingRequest(charges, decide)
        if self._is_usable:
            self._waiting.append(request)
            self._has_work.set()
        else:
            self._decide_locally(request)

    def publish(self, counters: Iterable[WindowCounter]) -> None:
        now = time.time()
        for counter in counters:
            self._unsent_since.setdefault(counter, now)
        self._has_work.set()

    async def run(self) -> None:
        while True:
            await self._has_work.wait()
            self._has_work.clear()
            await self.flush()
            if self._unsent_since:  # Valkey is away
                await self._pause()

    async def flush(self) -> None:
        """Sends all that waits. Requests that cannot be sent are decided locally."""
        try:
            while (self._waiting or self._unsent_since) and self._is_usable:
                await self._call()
        except UNAVAILABLE as error:
            log.warning("limits could not be shared; enforcing this replica's share", error=repr(error))
        finally:
            while self._waiting:
                self._decide_locally(self._waiting.popleft())

    @property
    def _is_usable(self) -> bool:
        return self._cluster.is_up and not self._is_paused

    async def _pause(self) -> None:
        cutoff = time.time() - KEEP_SECONDS
        for counter in [counter for counter in self._unsent_since if counter.expires_at < cutoff]:
            del self._unsent_since[counter]
        self._is_paused = True
        await asyncio.sleep(PAUSE_SECONDS)
        self._is_paused = False
        self._has_work.set()

    def _decide_locally(self, request: _WaitingRequest) -> None:
        self.local_decisions += 1
        request.decide(None)
        self.publish(charge.counter for charge in request.charges)

    async def _call(self) -> None:
        now = time.time()
        requests = [request.charges for request in islice(self._waiting, MAX_REQUESTS_PER_CALL)]
        counters = {charge.counter for charges in requests for charge in charges}
        counters.update(islice(self._unsent_since, MAX_CHANGES_PER_CALL))
        unsent_since = {counter: self._unsent_since.pop(counter, now) for counter in counters}
        sent_totals = {counter: counter.local_total for counter in unsent_since}
        try:
            async with asyncio.timeout(CALL_SECONDS):
                arguments = self._arguments(unsent_since, requests, now)
                totals, found = await self._script([f"{PREFIX}replicas"], arguments)
        except BaseException:
            self._unsent_since |= unsent_since
            raise
        for (counter, sent), answer in zip(sent_totals.items(), totals, strict=True):
            total, restored_ms, counter.held_elsewhere, counter.running_elsewhere = answer
            # The ledger may have raised the counter while the call was out.
            counter.cluster_total = max(total, counter.cluster_total + sent - counter.local_synced)
            counter.local_synced = sent
            counter.restored_at = max(counter.restored_at, restored_ms / 1000)
        for readings in found:
            self._waiting.popleft().decide([CounterReading(*reading) for reading in readings])

    def _arguments(
        self, unsent_since: dict[WindowCounter, float], requests: list[Sequence[LimitCharge]], now: float
    ) -> list[str | float | bytes]:
        numbers = {counter: number for number, counter in enumerate(unsent_since, 1)}
        counters = [_counter_argument(counter, since, now) for counter, since in unsent_since.items()]
        charges = [
            [_charge_argument(each, numbers[each.counter]) for each in request] for request in requests
        ]
        header = (f"{PREFIX}limits:", self._cluster.replica, next(self._sequence), DEAD_AFTER_SECONDS)
        return [*header, msgspec.json.encode(counters), msgspec.json.encode(charges)]


def _counter_argument(counter: WindowCounter, unsent_since: float, now: float) -> dict[str, str | int]:
    """A counter as the script takes it. Times are whole milliseconds, since scripts return no floats."""
    is_late = now - unsent_since > PROMPT_REPORT_SECONDS
    return {
        "name": counter.name,
        "held": counter.held,
        "running": counter.running,
        "own": counter.local_total,
        "shared": counter.local_synced,
        "base": counter.cluster_total,
        "keep": max(0, int(counter.expires_at - now)) + KEEP_SECONDS,
        "restored_at": round(counter.restored_at * 1000),
        "late_since": round(unsent_since * 1000) if is_late else 0,
    }


def _charge_argument(charge: LimitCharge, counter_number: int) -> dict[str, int]:
    ceiling = -1 if charge.ceiling is None else charge.ceiling
    return {"meter": counter_number, "amount": charge.amount, "need": charge.need, "ceiling": ceiling}
