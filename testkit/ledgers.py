"""Ledgers of made-up usage, written by the database itself, and their sums as release 1 took them."""

import time
from calendar import timegm
from collections import defaultdict
from types import SimpleNamespace

from extproc.domain.ledger import DAY, Counts, UsageKey, UsageRow
from extproc.store.ledger import SqlLedger
from extproc.usage.ledger import LedgerWriter

MODELS = 12


def fill(store, rows, tenants, start, days):
    """Spreads `rows` evenly over `days`. A tenant has 2 keys and 3 models; 1 row in 50 is estimated."""
    minutes = days * DAY // 60
    assert rows / minutes <= tenants, "a minute's rows must be of different tenants"
    [(revision,)] = store.sql("SELECT version_num FROM alembic_version")
    audio_seconds = ", r % 7" if int(revision) >= 4 else ""
    store.sql(f"""
        WITH RECURSIVE
            numbers(n) AS (SELECT CAST(0 AS bigint) UNION ALL SELECT n + 1 FROM numbers WHERE n < {rows - 1}),
            drawn AS (SELECT n, n % {tenants} AS t, n * n % 1000003 AS r FROM numbers)
        INSERT INTO usage
        SELECT {start} + n * {minutes} / {rows} * 60, 'team-' || t, 'key-' || (r % 2), 'chat',
            'model-' || ((t + r % 3) % {MODELS}), 'model-' || ((t + r % 3) % {MODELS}),
            CASE WHEN r % 101 < 2 THEN 'estimated' ELSE 'reported' END, false,
            1 + r % 9, r % 97 / 96, 100 + r % 9000, r % 100, 10 + r % 900, r % 10,
            1000 * r, 200 * (r % 997), 1{audio_seconds}
        FROM drawn""")


def writer_of(database):
    """A `LedgerWriter`, and a function that gives it one request of tenant `t` in each of some minutes."""

    def entry(outcome):
        return UsageKey(outcome.minute, "t", "", "chat", "m", "m", "reported", False), Counts(requests=1)

    def use(minutes):
        for minute in minutes:
            writer.record(SimpleNamespace(minute=minute, request=SimpleNamespace(batch=False)))

    writer = LedgerWriter(SqlLedger(database), SimpleNamespace(entry=entry))
    return writer, use


def summed_by_minute(store, query):
    """The answer to a `UsageQuery`, from `usage` alone and with none of the product's code."""
    names = ("minute", *query.group_by, *query.only, *Counts._fields)
    span = f"minute >= {query.start} AND minute < {query.end}"
    sums = defaultdict(Counts)
    for values in store.sql(f"SELECT {', '.join(names)} FROM usage WHERE {span}"):
        row = dict(zip(names, values, strict=True))
        if all(row[name] in wanted for name, wanted in query.only.items()):
            key = (_bucket_start(query, row["minute"]), *(row[name] for name in query.group_by))
            sums[key] = sums[key].plus(Counts(*values[-len(Counts._fields) :]))
    return [
        UsageRow(start, dict(zip(query.group_by, group, strict=True)), counts)
        for (start, *group), counts in sorted(sums.items())
    ]


def _bucket_start(query, minute):
    if query.bucket is None:
        return query.start
    kept = {"month": 2, "day": 3, "hour": 4, "minute": 5}[query.bucket]
    return timegm(time.gmtime(minute)[:kept] + (0, 1, 1, 0, 0, 0)[kept:])
