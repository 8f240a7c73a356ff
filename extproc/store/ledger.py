"""The ledger's tables."""

import time
from collections.abc import Collection, Iterable, Iterator, Sequence

from sqlalchemy import Connection, delete, func, select

from extproc.domain.ledger import (
    HOUR,
    MAX_REPORT_ROWS,
    MAX_TIME,
    Counts,
    Item,
    LedgerEntry,
    Totals,
    UsageKey,
    UsageQuery,
    UsageRow,
)
from extproc.domain.values import Refusal
from extproc.store import rollups
from extproc.store.database import Database, Tables, reads, writes
from extproc.store.drivers import insert_or
from extproc.store.schema import usage, usage_writers


class SqlLedger(Tables):
    """The `Ledger` and the `WritableLedger` in SQL."""

    def __init__(self, database: Database) -> None:
        super().__init__(database)
        self._own_writers: set[str] = set()

    @writes
    def add(
        self, db: Connection, writer: str, sequence: int, entries: Sequence[LedgerEntry], follows: int = 0
    ) -> bool:
        self._own_writers.add(writer)
        if _last_write(db, writer) < follows:
            return False
        mark = {"sequence": sequence, "written_at": int(time.time())}
        advance = insert_or(db, usage_writers).values(id=writer, **mark)
        is_new = usage_writers.c.sequence < sequence
        if db.scalar(
            advance.on_conflict_do_update(index_elements=["id"], set_=mark, where=is_new).returning(
                usage_writers.c.id
            )
        ):
            add_usage(db, entries)
        return True

    @reads
    def last_write(self, db: Connection, writer: str) -> int:
        return _last_write(db, writer)

    @reads
    def last_writes_of_others(self, db: Connection) -> dict[str, int]:
        found = db.execute(select(usage_writers.c.id, usage_writers.c.sequence))
        return {writer: sequence for writer, sequence in found if writer not in self._own_writers}

    @writes
    def forget_before(self, db: Connection, time: int) -> bool:
        db.execute(delete(usage_writers).where(usage_writers.c.written_at < time))
        oldest = db.scalar(select(func.min(usage.c.minute)))
        if oldest is None or oldest >= time:
            return False
        db.execute(delete(usage).where(usage.c.minute < min(time, oldest + HOUR)))
        return True

    @writes
    def roll_up(self, db: Connection, limit: int) -> bool:
        return rollups.advance(db, limit)

    @reads
    def totals_since(
        self, db: Connection, start: int, tenants: Collection[str] | None = None
    ) -> dict[str, Totals]:
        return {tenant: totals for (tenant,), totals in _sum_since(db, start, tenants, ("tenant",))}

    @reads
    def itemised_totals_since(
        self, db: Connection, start: int, tenants: Collection[str] | None = None
    ) -> dict[Item, Totals]:
        return {Item(*names): totals for names, totals in _sum_since(db, start, tenants, Item._fields)}

    async def usage(self, query: UsageQuery) -> list[UsageRow]:
        return await self.database.report(lambda db: _report(db, query))


def _last_write(db: Connection, writer: str) -> int:
    return db.scalar(select(usage_writers.c.sequence).where(usage_writers.c.id == writer)) or 0


def _report(db: Connection, query: UsageQuery) -> list[UsageRow]:
    statement = rollups.summed(db, query, Counts._fields).limit(MAX_REPORT_ROWS + 1)
    # Sorted here, because the two databases order text differently.
    rows = sorted(map(tuple, db.execute(statement)))
    if len(rows) > MAX_REPORT_ROWS:
        message = f"The report has over {MAX_REPORT_ROWS} rows. Ask for a shorter span or fewer groups."
        raise Refusal(400, "report_too_large", message)
    width = len(query.group_by)
    return [
        UsageRow(start, dict(zip(query.group_by, rest, strict=False)), Counts(*map(int, rest[width:])))
        for start, *rest in rows
    ]


def _sum_since(
    db: Connection, start: int, tenants: Collection[str] | None, group_by: tuple[str, ...]
) -> Iterator[tuple[Sequence[str], Totals]]:
    only = {} if tenants is None else {"tenant": list(tenants)}
    query = UsageQuery(start=start, end=MAX_TIME, group_by=group_by, only=only)
    statement = rollups.summed(db, query, ("requests", "input_tokens", "output_tokens", "cost"))
    end = 1 + len(group_by)  # after the bucket and the groups
    for row in db.execute(statement).all():
        requests, input_tokens, output_tokens, cost = map(int, row[end:])
        yield row[1:end], Totals(requests, input_tokens + output_tokens, cost)


def add_usage(db: Connection, entries: Iterable[LedgerEntry]) -> None:
    """Adds entries to the ledger's rows, inside the caller's transaction."""
    merged: dict[UsageKey, Counts] = {}
    for key, counts in entries:
        merged[key] = counts.plus(merged.get(key, Counts()))
    insert = insert_or(db, usage)
    sums = {name: usage.c[name] + insert.excluded[name] for name in Counts._fields}
    # Every replica locks rows in the same order, so none can deadlock.
    if rows := [key._asdict() | counts._asdict() for key, counts in sorted(merged.items())]:
        db.execute(insert.on_conflict_do_update(index_elements=UsageKey._fields, set_=sums), rows)
