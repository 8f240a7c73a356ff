"""Reports give the sums of the ledger's own rows, however much of it is rolled up and whoever changes it."""

import asyncio
import random
from calendar import timegm
from contextlib import closing

import psycopg
import pytest

from extproc.domain.ledger import DAY, DIMENSIONS, HOUR, PERIODS, Counts, Totals, UsageKey, UsageQuery
from extproc.store import rollups
from extproc.store.ledger import SqlLedger
from testkit.ledgers import fill, summed_by_minute
from testkit.stores import Store
from testkit.waiting import wait_for

START = timegm((2027, 12, 20, 0, 0, 0))  # a year's end and a leap day follow
DAYS = 80
END = START + DAYS * DAY
MONTHS = [timegm((2028, month, 1, 0, 0, 0)) for month in (1, 2, 3)]
EVERYTHING = UsageQuery(start=0, end=2 * END, bucket="month", group_by=DIMENSIONS)


@pytest.fixture
def ledger(database):
    return SqlLedger(database)


async def roll_up(ledger, until):
    while await ledger.roll_up(until):
        pass


def entry(minute, tenant="late", cost=5):
    return UsageKey(minute, tenant, "", "chat", "m", "m", "reported", True), Counts(requests=1, cost=cost)


def random_queries(chance, count):
    def moment():
        day = START + chance.randrange(-2, DAYS + 2) * DAY
        return chance.choice([day, day + chance.randrange(DAY), chance.choice(MONTHS), 0, 2 * END])

    for _ in range(count):
        start, end = sorted((moment(), moment()))
        yield UsageQuery(
            start=start,
            end=end,
            bucket=chance.choice([None, None, "month", *PERIODS]),
            group_by=tuple(chance.sample(DIMENSIONS, chance.randrange(3))),
            only=chance.choice(
                [{}, {"tenant": ["team-1", "late"]}, {"batch": [False], "key_name": ["key-0"]}]
            ),
        )


async def test_any_report_is_exact_before_during_and_after_rolling_up(store, ledger, monkeypatch):
    monkeypatch.setattr(rollups, "ROWS_PER_SLICE", 7)
    fill(store, rows=900, tenants=5, start=START, days=DAYS)
    chance = random.Random(1)
    for until in (0, MONTHS[0], MONTHS[1] + 20 * DAY + 13 * HOUR, END):
        await roll_up(ledger, until)
        for query in random_queries(chance, 25):
            assert await ledger.usage(query) == summed_by_minute(store, query), (until, query)
    assert store.sql("SELECT sum(minutes) FROM usage_rollups GROUP BY period") == [(900,), (900,)]


async def test_late_writes_retention_and_edits_by_hand_keep_reports_exact(store, ledger):
    fill(store, rows=300, tenants=5, start=START, days=DAYS)
    await roll_up(ledger, END)
    for sequence in (1, 2):
        await ledger.add("w", sequence, [entry(MONTHS[1] - 60), entry(MONTHS[1]), entry(END + DAY)])
    while await ledger.forget_before(MONTHS[0] + 3 * DAY + HOUR):
        pass
    store.sql("DELETE FROM usage WHERE tenant = 'team-2'")
    store.sql("UPDATE usage SET tenant = 'renamed', cost = cost * 2 WHERE tenant = 'team-3'")
    store.sql(
        f"UPDATE usage SET minute = minute + {30 * DAY + 60} WHERE tenant = 'team-4' AND minute % 7 = 0"
    )
    for query in (EVERYTHING, *random_queries(random.Random(2), 25)):
        assert await ledger.usage(query) == summed_by_minute(store, query), query
    assert (await ledger.totals_since(MONTHS[1]))["late"] == Totals(4, 0, 20)
    assert store.sql(f"SELECT * FROM usage_rollups WHERE tenant = 'team-2' OR start < {MONTHS[0]}") == []
    store.sql("TRUNCATE usage" if store.url else "DELETE FROM usage")
    assert await ledger.usage(EVERYTHING) == []


async def test_replicas_that_write_and_roll_up_at_once_lose_nothing(store, ledger):
    async def write(name, chance):
        for sequence in range(1, 21):
            minutes = (START + chance.randrange(sequence + 2) * HOUR for _ in range(8))
            await ledger.add(name, sequence, [entry(minute, chance.choice("abc")) for minute in minutes])
            await ledger.roll_up(END)

    await asyncio.gather(*(write(name, random.Random(name)) for name in "xyz"))
    rows = await ledger.usage(EVERYTHING)
    assert rows == summed_by_minute(store, EVERYTHING)
    assert sum(row.counts.requests for row in rows) == 3 * 20 * 8


@pytest.mark.parametrize(
    "start, end, days, hours",
    [
        (MONTHS[0], MONTHS[1], 0, 0),
        (MONTHS[2], 2 * END, 0, 0),  # this month so far, as limits ask
        (MONTHS[0] + 2 * DAY + HOUR, MONTHS[1] + DAY + 23 * HOUR, 4, 2),
    ],
)
def test_long_report_reads_few_days_and_fewer_minutes(start, end, days, hours):
    spans = rollups.plan(UsageQuery(start=start, end=end), mark=END)

    def read(period):
        return sum(span.end - span.start for span in spans if span.period == period and span.start < END)

    assert (read("day"), read("minute")) == (days * DAY, hours * HOUR)


@pytest.mark.postgres
class TestOnPostgres:
    @pytest.fixture
    def store(self, postgres):
        return Store(url=postgres.new_database())

    INSERT = f"INSERT INTO usage VALUES ({START}, 'slow', '', '', '', '', '', false, 1{', 0' * 9})"

    async def test_write_that_commits_after_its_minute_was_rolled_up_counts(self, store, ledger):
        await ledger.add("w", 1, [entry(START)])
        with closing(store.connect()) as slow, slow.transaction():
            slow.execute(self.INSERT)
            await roll_up(ledger, END)
        assert (await ledger.totals_since(0))["slow"].requests == 1

    async def test_slice_waits_for_a_write_that_has_seen_the_old_mark(self, store, ledger):
        await ledger.add("w", 1, [entry(START)])
        with closing(store.connect()) as slow, slow.transaction():
            slow.execute(self.INSERT)
            slow.execute("SET CONSTRAINTS ALL IMMEDIATE")  # as if its commit had begun
            rolling = asyncio.create_task(roll_up(ledger, END))
            await asyncio.to_thread(wait_for, lambda: store.sql("SELECT 1 FROM pg_locks WHERE NOT granted"))
        await rolling
        assert (await ledger.totals_since(0))["slow"].requests == 1

    async def test_writer_whose_snapshot_is_older_than_the_mark_must_try_again(self, store, ledger):
        await ledger.add("w", 1, [entry(START)])
        with closing(store.connect()) as slow:
            slow.execute("BEGIN ISOLATION LEVEL REPEATABLE READ")
            slow.execute(self.INSERT)
            await roll_up(ledger, END)
            with pytest.raises(psycopg.errors.SerializationFailure):
                slow.execute("COMMIT")

    async def test_month_may_cost_more_than_a_bigint_holds(self, ledger):
        await ledger.add("w", 1, [entry(START + minute * 60, cost=2**62) for minute in range(4)])
        await roll_up(ledger, END)
        assert (await ledger.totals_since(0))["late"].cost == 2**64
