"""Turns outcomes into ledger entries, and writes them off the request path."""

import asyncio
import os
import time
from contextlib import suppress
from itertools import islice

import structlog

from extproc.domain.ledger import DAY, MINUTE, Counts, LedgerEntry, UsageKey, WritableLedger
from extproc.domain.storage import StoreUnavailable, storable
from extproc.domain.values import Outcome, Usage
from extproc.fleet.catalog import Catalog
from extproc.tenants.directory import TenantDirectory
from extproc.usage.labels import OTHER, Labels

FLUSH_SECONDS = 0.25
STOP_SECONDS = 5
MAX_WAITING_ROWS = 100_000
ROWS_PER_WRITE = 500
MAX_UNCONFIGURED_TENANTS_A_DAY = 10_000
# Of one request. A server's absurd count must not overflow a column and so block every later write.
MAX_TOKENS = 10**10
MAX_COST = 10**14

log = structlog.get_logger()


class LedgerEntryBuilder:
    """Turns an outcome into a ledger entry, bounding the names and counts that others can choose.

    Unlike a metric's label, the name of a model that a pod lists is never folded into `other`.
    """

    def __init__(self, directory: TenantDirectory, catalog: Catalog, labels: Labels) -> None:
        self._directory = directory
        self._catalog = catalog
        self._labels = labels
        self._day = 0
        self._tenants: set[str] = set()

    def entry(self, outcome: Outcome) -> LedgerEntry | None:
        """The outcome's entry, or None for a request that never went to a server."""
        request = outcome.request
        usage = outcome.usage or Usage()
        is_for_a_server = outcome.usage or outcome.endpoint or request.operation != "other"
        if not (outcome.was_sent and is_for_a_server) or (outcome.result == "rejected" and not outcome.usage):
            return None
        served = outcome.usage is not None
        key = UsageKey(
            minute=int(request.received_at) // MINUTE * MINUTE,
            tenant=storable(self._tenant(request.tenant)),
            key_name=storable(request.key_name),
            operation=request.operation,
            requested_model=storable(self._model(request.model, served)),
            model=storable(self._model(outcome.model, served)),
            source=usage.source,
            batch=request.batch,
        )
        return key, Counts(
            requests=1,
            errors=int(outcome.result in ("client_error", "server_error")),
            input_tokens=min(usage.input, MAX_TOKENS),
            cached_input_tokens=min(usage.cached_input or 0, MAX_TOKENS),
            output_tokens=min(usage.output, MAX_TOKENS),
            reasoning_tokens=min(usage.reasoning or 0, MAX_TOKENS),
            cost=min(outcome.cost, MAX_COST),
            first_token_micros=round((outcome.first_token or 0) * 1e6),
            first_tokens=int(outcome.first_token is not None),
        )

    def _model(self, name: str, was_served: bool) -> str:
        return name if self._catalog.knows(name) else self._labels.model(name, was_served)

    def _tenant(self, name: str) -> str:
        if self._directory.tenant(name):
            return name
        if (today := int(time.time()) // DAY) != self._day:
            self._day = today
            self._tenants = set()
        if len(self._tenants) < MAX_UNCONFIGURED_TENANTS_A_DAY:
            self._tenants.add(name)
        return name if name in self._tenants else OTHER


class LedgerWriter:
    """Sums entries in memory and writes them to the ledger in the background.

    A write that fails is repeated unchanged, under the same number, so it counts exactly once.
    """

    def __init__(self, ledger: WritableLedger, entry_builder: LedgerEntryBuilder) -> None:
        self.dropped = 0
        self._ledger = ledger
        self._entry_builder = entry_builder
        self._id = os.urandom(12).hex()
        self._sequence = 0
        self._waiting: dict[UsageKey, Counts] = {}
        self._writing: list[LedgerEntry] = []

    @property
    def unwritten(self) -> int:
        return len(self._waiting) + len(self._writing)

    def record(self, outcome: Outcome) -> None:
        # A batch line's usage is stored with its result.
        if outcome.request.batch or (entry := self._entry_builder.entry(outcome)) is None:
            return
        key, counts = entry
        if key in self._waiting:
            self._waiting[key] = counts.plus(self._waiting[key])
        elif self.unwritten < MAX_WAITING_ROWS:
            self._waiting[key] = counts
        else:
            self.dropped += 1

    async def run(self) -> None:
        while True:
            await asyncio.sleep(FLUSH_SECONDS)
            await self.flush()

    async def flush(self) -> None:
        with suppress(StoreUnavailable):
            for _ in range(0, self.unwritten, ROWS_PER_WRITE):
                if not self._writing:
                    oldest = list(islice(self._waiting, ROWS_PER_WRITE))
                    self._writing = [(key, self._waiting.pop(key)) for key in oldest]
                    self._sequence += 1
                await self._ledger.add(self._id, self._sequence, self._writing)
                self._writing = []

    async def close(self) -> None:
        """Writes what is left. What the database will not take is logged, so it can still be billed."""
        with suppress(TimeoutError):
            async with asyncio.timeout(STOP_SECONDS):
                await self.flush()
                while self.unwritten:
                    await asyncio.sleep(FLUSH_SECONDS)
                    await self.flush()
        for key, counts in (*self._writing, *self._waiting.items()):
            log.error("usage not confirmed as stored", **key._asdict(), **counts._asdict())
