"""Turns outcomes into ledger entries, and writes them off the request path."""

import asyncio
import os
import time
from collections import deque
from contextlib import suppress
from itertools import chain, islice
from typing import NamedTuple

import structlog

from extproc.domain.ledger import DAY, MINUTE, Counts, LedgerEntry, UsageKey, WritableLedger
from extproc.domain.storage import StoreUnavailable, storable
from extproc.domain.values import LIMIT_OVERRUN, Outcome, Usage
from extproc.fleet.catalog import Catalog
from extproc.tenants.directory import TenantDirectory
from extproc.usage.labels import OTHER, Labels

FLUSH_SECONDS = 0.25
STOP_SECONDS = 5
MAX_WAITING_ROWS = 100_000
ROWS_PER_WRITE = 500
# Stored writes are kept this long, up to this many rows, in case the database fails over and lacks them.
KEEP_SECONDS = 60
MAX_KEPT_ROWS = 20_000
CONFIRM_SECONDS = 2  # how often an idle writer asks whether they are still there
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
            audio_seconds=usage.audio_seconds or 0,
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


class _Write(NamedTuple):
    sequence: int
    entries: list[LedgerEntry]


class _StoredWrite(NamedTuple):
    write: _Write
    stored_at: float


class LedgerWriter:
    """Sums entries in memory and writes them to the ledger in the background.

    Writes are numbered, and the ledger keeps the last number. So one that fails is repeated unchanged and
    counts once, and those that a promoted standby never received are known and made again.
    """

    def __init__(self, ledger: WritableLedger, entry_builder: LedgerEntryBuilder) -> None:
        self.dropped = 0
        self.gaps = 0  # times that the database lost writes which were no longer kept
        self._ledger = ledger
        self._entry_builder = entry_builder
        self._id = os.urandom(12).hex()
        self._sequence = 0
        self._waiting: dict[UsageKey, Counts] = {}
        self._writing = deque[_Write]()
        self._kept = deque[_StoredWrite]()
        self._kept_rows = 0
        self._confirmed_at = time.monotonic()
        self._stalled_since: float | None = None

    @property
    def unwritten(self) -> int:
        return len(self._waiting) + sum(len(write.entries) for write in self._writing)

    @property
    def stalled_seconds(self) -> float:
        """For how long usage has waited with no write getting through."""
        return 0 if self._stalled_since is None else time.monotonic() - self._stalled_since

    def record(self, outcome: Outcome) -> None:
        # A batch line's usage is stored with its result, which a try that a limit ended does not have.
        is_stored = outcome.request.batch and outcome.error_code != LIMIT_OVERRUN
        if is_stored or (entry := self._entry_builder.entry(outcome)) is None:
            return
        key, counts = entry
        if key in self._waiting:
            self._waiting[key] = counts.plus(self._waiting[key])
        elif self.unwritten < MAX_WAITING_ROWS:
            self._waiting[key] = counts
            self._stalled_since = self._stalled_since or time.monotonic()
        else:
            self.dropped += 1

    async def run(self) -> None:
        while True:
            await asyncio.sleep(FLUSH_SECONDS)
            await self.flush()

    async def flush(self) -> None:
        with suppress(StoreUnavailable):
            if not self.unwritten and time.monotonic() - self._confirmed_at > CONFIRM_SECONDS:
                await self._confirm_kept()
            await self._write_numbered()
            for _ in range(0, len(self._waiting), ROWS_PER_WRITE):
                oldest = list(islice(self._waiting, ROWS_PER_WRITE))
                self._sequence += 1
                self._writing.append(
                    _Write(self._sequence, [(key, self._waiting.pop(key)) for key in oldest])
                )
                await self._write_numbered()

    async def close(self) -> None:
        """Writes what is left. What the database will not take is logged, so it can still be billed."""
        with suppress(TimeoutError):
            async with asyncio.timeout(STOP_SECONDS):
                with suppress(StoreUnavailable):
                    await self._confirm_kept()
                await self.flush()
                while self.unwritten:
                    await asyncio.sleep(FLUSH_SECONDS)
                    await self.flush()
        for key, counts in chain(*(write.entries for write in self._writing), self._waiting.items()):
            log.error("usage not confirmed as stored", **key._asdict(), **counts._asdict())

    async def _write_numbered(self) -> None:
        while self._writing:
            write = self._writing[0]
            follows = write.sequence - 1 if self._kept else 0
            if not await self._ledger.add(self._id, write.sequence, write.entries, follows):
                await self._confirm_kept()
                continue
            self._kept.append(_StoredWrite(self._writing.popleft(), time.monotonic()))
            self._kept_rows += len(write.entries)
            self._note_confirmed()

    async def _confirm_kept(self) -> None:
        """Takes up again the writes that the ledger no longer has."""
        if not self._kept:
            return
        last_stored = await self._ledger.last_write(self._id)
        if last_stored < self._kept[-1].write.sequence:
            log.warning("the database has lost its latest usage, which is written again")
            if last_stored + 1 < self._kept[0].write.sequence:
                self.gaps += 1
                log.error("the database has lost more usage than can be written again")
        while self._kept and self._kept[-1].write.sequence > last_stored:
            self._writing.appendleft(self._kept.pop().write)
            self._kept_rows -= len(self._writing[0].entries)
        self._note_confirmed()

    def _note_confirmed(self) -> None:
        """The ledger has every kept write. Only now may old ones go, so none goes during an outage."""
        now = time.monotonic()
        self._confirmed_at = now
        self._stalled_since = now if self.unwritten else None
        while self._kept and (
            self._kept_rows > MAX_KEPT_ROWS or now - self._kept[0].stored_at > KEEP_SECONDS
        ):
            self._kept_rows -= len(self._kept.popleft().write.entries)
