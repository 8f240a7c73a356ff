"""Sums of the ledger by day and by month, which spare a long report from reading every minute.

One number, the mark, divides the ledger. `usage_rollups` holds exactly the rows of `usage` whose minute is
before it. `advance` moves the mark on, a slice at a time, both through an old ledger and behind the present.
When a row before the mark changes, by a late write or by retention, a trigger of migration 3 corrects its
sums. So they stay exact under a release that knows nothing of them, and writes after the mark cost no more.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from sqlalchemy import BigInteger, ColumnElement, Connection, Select, func, literal, select, union_all, update

from extproc.domain.ledger import DIMENSIONS, MINUTE, PERIOD_SECONDS, Counts, Period, UsageQuery, window
from extproc.domain.storage import storable
from extproc.store.drivers import insert_or, month_of
from extproc.store.schema import usage, usage_rollup_mark, usage_rollups

ROWS_PER_SLICE = 10_000  # the ledger's writes wait for one slice at most

_PERIODS: tuple[Period, ...] = ("month", "day")  # longest first
_SLICE_LOCK = int.from_bytes(b"rollup")  # as in the trigger


class Span(NamedTuple):
    """Rows to read: the roll-ups of one period, or with "minute" the ledger's own rows."""

    period: Period
    start: int
    end: int
    sign: int = 1  # -1 takes them off a longer period


def advance(db: Connection, limit: int) -> bool:
    """Rolls up one slice of the minutes before `limit`. False if none is left, or a replica is at it."""
    mark = db.scalar(select(usage_rollup_mark.c.until).with_for_update(skip_locked=True))
    if mark is None:
        return False
    minutes = select(usage.c.minute).where(usage.c.minute >= mark, usage.c.minute < limit)
    minutes = minutes.order_by(usage.c.minute).limit(1)
    if db.scalar(minutes) is None:
        return False
    if db.dialect.name == "postgresql":
        db.execute(select(func.pg_advisory_xact_lock(_SLICE_LOCK)))
    # Asked again, because an earlier row may have come before we had the lock.
    first = db.scalar(minutes)
    if first is None:
        return False
    full_at = db.scalar(minutes.offset(ROWS_PER_SLICE)) or limit
    end = min(max(full_at, first + MINUTE), window("day", first)[1])
    for period in _PERIODS:
        _add_slice(db, period, first, end)
    db.execute(update(usage_rollup_mark).values(until=end))
    return True


def summed(db: Connection, query: UsageQuery, counts: Sequence[str]) -> Select[Any]:
    """Selects each bucket's start, the query's groups and the sums of `counts`. `db` must be one snapshot."""
    mark = db.execute(select(usage_rollup_mark.c.until)).scalar_one()
    parts = [_read(db, span, query, counts) for span in plan(query, mark)]
    rows = union_all(*parts).subquery()
    groups = [rows.c.start, *(rows.c[name] for name in query.group_by)]
    sums = [func.sum(rows.c[name]) for name in counts]
    # A group all of whose rows were taken off again was idle.
    return select(*groups, *sums).group_by(*groups).having(func.sum(rows.c.minutes) > 0)


def plan(query: UsageQuery, mark: int) -> list[Span]:
    """The spans that add up to the query's minutes."""
    periods = {None: _PERIODS, "month": _PERIODS, "day": _PERIODS[1:]}.get(query.bucket, ())
    rolled_up = _cover(query.start, min(query.end, mark), periods, mark, 1)
    return [*rolled_up, Span("minute", max(query.start, mark), query.end)]


def _cover(start: int, end: int, periods: Sequence[Period], mark: int, sign: int) -> Iterator[Span]:
    """Covers a time before the mark with whole periods, and what is left at either end with shorter ones."""
    if start >= end:
        return
    if not periods:
        yield Span("minute", start, end, sign)
        return
    period, *shorter = periods
    opens, closes = window(period, start)
    last_opens = window(period, end)[0]
    if start == opens < last_opens:
        yield Span(period, start, last_opens, sign)
        yield from _cover(last_opens, end, periods, mark, sign)
    elif end > closes:
        yield from _cover(start, closes, periods, mark, sign)
        yield from _cover(closes, end, periods, mark, sign)
    elif 2 * (end - start) > min(closes, mark) - opens:
        # Most of the period is wanted, so there is less to read in the rest of it.
        yield Span(period, opens, closes, sign)
        yield from _cover(opens, start, shorter, mark, -sign)
        yield from _cover(end, min(closes, mark), shorter, mark, -sign)
    else:
        yield from _cover(start, end, shorter, mark, sign)


def _read(db: Connection, span: Span, query: UsageQuery, counts: Sequence[str]) -> Select[Any]:
    table = usage if span.period == "minute" else usage_rollups
    time = usage.c.minute if table is usage else usage_rollups.c.start
    amounts: Mapping[str, ColumnElement[int]] = {
        "minutes": literal(1) if table is usage else usage_rollups.c.minutes,
        **{name: table.c[name] for name in counts},
    }
    rows = select(
        _bucket_of(db, time, query).label("start"),
        *(table.c[name] for name in query.group_by),
        *((amount if span.sign > 0 else -amount).label(name) for name, amount in amounts.items()),
    ).where(time >= span.start, time < span.end)
    if table is usage_rollups:
        rows = rows.where(usage_rollups.c.period == span.period)
    for name, values in query.only.items():
        wanted = [storable(value) if isinstance(value, str) else value for value in values]
        rows = rows.where(table.c[name].in_(wanted))
    return rows


def _bucket_of(db: Connection, time: ColumnElement[int], query: UsageQuery) -> ColumnElement[int]:
    if query.bucket is None:
        return literal(query.start, BigInteger)
    return month_of(db, time) if query.bucket == "month" else time - time % PERIOD_SECONDS[query.bucket]


def _add_slice(db: Connection, period: Period, start: int, end: int) -> None:
    dimensions = [usage.c[name] for name in DIMENSIONS]
    sums = select(
        literal(period),
        literal(window(period, start)[0], BigInteger),
        *dimensions,
        func.count(),
        *(func.sum(usage.c[name]) for name in Counts._fields),
    )
    sums = sums.where(usage.c.minute >= start, usage.c.minute < end).group_by(*dimensions)
    insert = insert_or(db, usage_rollups).from_select(usage_rollups.c.keys(), sums)
    added = {name: usage_rollups.c[name] + insert.excluded[name] for name in ("minutes", *Counts._fields)}
    db.execute(insert.on_conflict_do_update(index_elements=usage_rollups.primary_key, set_=added))
