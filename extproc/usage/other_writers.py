"""Notices processes that share the ledger with this one and have no Valkey to share limits through."""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import suppress

import structlog

from extproc.domain.ledger import Ledger
from extproc.domain.storage import StoreUnavailable
from extproc.telemetry import is_due_for_log

POLL_SECONDS = 5

log = structlog.get_logger()


class OtherWriters:
    """Calls `on_write` when another process has stored usage, which this one's limits have not counted."""

    def __init__(self, ledger: Ledger, on_write: Callable[[], None]) -> None:
        self.active = 0  # how many wrote between the last two looks
        self._ledger = ledger
        self._on_write = on_write
        self._sequences: Mapping[str, int] | None = None
        self._sightings = 0

    async def run(self) -> None:
        while True:
            with suppress(StoreUnavailable):
                await self.look()
            await asyncio.sleep(POLL_SECONDS)

    async def look(self) -> None:
        before = self._sequences
        self._sequences = await self._ledger.last_writes_of_others()
        self.active = 0 if before is None else len(self._sequences.items() - before.items())
        if self.active:
            self._on_write()
            self._sightings += 1
            if is_due_for_log(self._sightings):
                log.warning("other processes write this ledger, and share no Valkey", processes=self.active)
