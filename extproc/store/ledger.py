"""The ledger's tables."""

import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

from sqlalchemy import BigInteger, ColumnElement, Connection, delete, func, literal, select

from extproc.domain.ledger import (
    HOUR,
    MAX_REPORT_ROWS,
    Counts,
    Item,
    LedgerEntry,
    Totals,
    UsageKey,
    UsageQuery,
    UsageRow,
)
from extproc.domain.storage import storable
from extproc.domain.values import Refusal
from extproc.store.database import Tables, reads, writes
from extproc.store.drivers import insert_or
from extproc.store.schema import usage, usage_writers


class SqlLedger(Tables):
    """The `Ledger` and the `WritableLedger` in SQL."""

    @writes
    def add(self, db: Connection, writer: str, sequence: int, entries: Sequence[LedgerEntry]) -> None:
        mark = {"sequence": sequence, "written_at": int(time.time())}
        advance = insert_or(db, usage_writers).values(id=writer, **mark)
        is_new = usage_writers.c.sequence < sequence
        if db.scalar(
            advance.on_conflict_do_update(index_elements=["id"], set_=mark, where=is_new).returning(
                usage_writers.c.id
            )
        ):
            add_usage(db, entries)

    @writes
    def forget_before(self, db: Connection, time: int) -> bool:
        db.execute(delete(usage_writers).where(usage_writers.c.written_at < time))
        oldest = db.scalar(select(func.min(usage.c.minute)))
        if oldest is None or oldest >= time:
            return False
        db.execute(delete(usage).where(usage.c.minute < min(time, oldest + HOUR)))
        return True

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

    @reads
    def usage(self, db: Connection, query: UsageQuery) -> list[UsageRow]:
        width = query.bucket_seconds
        groups = [usage.c[name] for name in query.group_by]
        start: ColumnElement[Any] = literal(query.start, BigInteger)
        if width:
            start = usage.c.minute - usage.c.minute % width
        statement = (
            select(start.label("start"), *groups, *(func.sum(usage.c[name]) for name in Counts._fields))
            .where(usage.c.minute >= query.start, usage.c.minute < query.end)
            .group_by("start", *groups)
            .limit(MAX_REPORT_ROWS + 1)
        )
        for name, values in query.only.items():
            wanted = [storable(value) if isinstance(value, str) else value for value in values]
            statement = statement.where(usage.c[name].in_(wanted))
        # Sorted here, because the two databases order text differently.
        rows = sorted(map(tuple, db.execute(statement)))
        if len(rows) > MAX_REPORT_ROWS:
            message = f"The report has over {MAX_REPORT_ROWS} rows. Ask for a shorter span or fewer groups."
            raise Refusal(400, "report_too_large", message)
        return [
            UsageRow(
                at, dict(zip(query.group_by, rest, strict=False)), Counts(*map(int, rest[len(groups) :]))
            )
            for at, *rest in rows
        ]


def _sum_since(
    db: Connection, start: int, tenants: Collection[str] | None, group_by: Sequence[str]
) -> Iterator[tuple[Sequence[str], Totals]]:
    groups = [usage.c[name] for name in group_by]
    sums = (usage.c.requests, usage.c.input_tokens + usage.c.output_tokens, usage.c.cost)
    query = select(*groups, *map(func.sum, sums)).where(usage.c.minute >= start).group_by(*groups)
    if tenants is not None:
        query = query.where(usage.c.tenant.in_(tenants))
    for row in db.execute(query):
        yield row[: len(groups)], Totals(*map(int, row[len(groups) :]))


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
