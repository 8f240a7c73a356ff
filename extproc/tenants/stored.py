"""This replica's copy of the tenants in the store, and the one way to change them.

The audit log numbers every change, and each row carries the number of its last. A replica asks for the rows
after the last number that it saw. It decides on a change from its copy, and writes it under the next number.
If another replica took that number first, it catches up and decides again. So there are no locks, and no
change is made to a state that its author did not see.
"""

import asyncio
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple, Protocol, TypeVar

from msgspec import Struct

from extproc.domain.storage import StoreUnavailable
from extproc.tenants.change import Change
from extproc.tenants.index import TenantIndex
from extproc.tenants.records import AuditEvent, Record, TenantRecord

POLL_SECONDS = 0.5
WRITE_ATTEMPTS = 100
RECORDS_PER_SLICE = 500

T = TypeVar("T")


class Position(NamedTuple):
    """A place in the audit log. The id shows whether a database that was restored still has that event."""

    sequence: int = 0
    event_id: str = ""


class Update(NamedTuple):
    position: Position
    records: Sequence[Record]
    is_whole: bool  # every record, and not only the changed ones


class AuditQuery(Struct, frozen=True, kw_only=True):
    """An empty filter lets everything through. `after` and `before` are ids in a list, newest first."""

    limit: int
    types: Collection[str] = ()
    tenants: Collection[str] = ()
    resources: Collection[str] = ()
    earliest: int
    latest: int
    after: str = ""
    before: str = ""


class TenantStore(Protocol):
    """Every method may raise StoreUnavailable."""

    async def read_since(self, position: Position | None) -> Update | None:
        """None if nothing has changed."""

    async def append(self, after: int, events: Sequence[AuditEvent], records: Sequence[Record]) -> bool:
        """False, with nothing written, if `after` is no longer the last number."""

    async def audit_log(self, query: AuditQuery) -> list[AuditEvent]:
        """The events nearest to the cursor, nearest first."""

    async def note_use(self, used_at: Mapping[tuple[str, str], int]) -> None:
        """Takes a time for each pair of a tenant's and a key's id. A later time that is stored stays."""

    async def last_use(self, tenant_id: str, key_ids: Collection[str]) -> dict[str, int]: ...


class StoredTenants:
    def __init__(self, store: TenantStore) -> None:
        self.index = TenantIndex()
        self._store = store
        self._position: Position | None = None
        self._read_at = time.monotonic()
        self._reading = asyncio.Lock()
        self._writing = asyncio.Lock()
        self._subscribers: list[Callable[[str | None], None]] = []

    @property
    def is_loaded(self) -> bool:
        return self._position is not None

    @property
    def age_seconds(self) -> float:
        """For how long a change could have gone unseen."""
        return time.monotonic() - self._read_at

    def subscribe(self, on_change: Callable[[str | None], None]) -> None:
        self._subscribers.append(on_change)

    async def poll(self) -> None:
        """While the database is down, the copy stays as it is."""
        with suppress(StoreUnavailable):
            await self.refresh()

    async def refresh(self) -> None:
        """Takes in every change that was made before the call. Raises StoreUnavailable."""
        async with self._reading:
            began_at = time.monotonic()
            if update := await self._store.read_since(self._position):
                await self._take_in(update)
            self._read_at = began_at

    async def change(self, address: str, decide: Callable[[Change], T]) -> T:
        """`decide` may run more than once, or raise a Refusal. `address` is the caller's."""
        async with self._writing:
            for _ in range(WRITE_ATTEMPTS):
                await self.refresh()
                assert self._position is not None
                change = Change(self.index, int(time.time()), address)
                result = decide(change)
                if await self._store.append(self._position.sequence, change.events, change.records):
                    # The change is made, and its secret must be shown, even if the database goes down now.
                    await self.poll()
                    return result
        raise StoreUnavailable("other replicas keep changing the tenants first")

    async def _take_in(self, update: Update) -> None:
        """A whole copy is built aside, and replaces the old one at once."""
        index = TenantIndex() if update.is_whole else self.index
        for count, record in enumerate(update.records, 1):
            index.put(record)
            if not update.is_whole:
                self._announce(record.id if isinstance(record, TenantRecord) else record.tenant)
            if count % RECORDS_PER_SLICE == 0:
                await asyncio.sleep(0)
        self.index = index
        self._position = update.position
        if update.is_whole:
            self._announce(None)

    def _announce(self, tenant_id: str | None) -> None:
        for on_change in self._subscribers:
            on_change(tenant_id)
