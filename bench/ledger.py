"""The CPU that reports and the restoring of limits take on a large ledger, beside reading every minute.

    python -m bench.ledger [--keep DIR]

The rows are made up. CPU time is this process's, which includes SQLite, and PostgreSQL's processes'.
"""

import argparse
import asyncio
import statistics
import tempfile
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from decimal import Decimal
from pathlib import Path

import psutil
from msgspec.structs import replace

from extproc.config import LiveConfig, parse_config
from extproc.domain.ledger import DAY, HOUR, MAX_TIME, Counts, Item, UsageQuery, window
from extproc.store.database import opened
from extproc.store.ledger import SqlLedger
from extproc.tenants.directory import TenantDirectory
from extproc.usage.report import Reports, Row
from extproc.web.replies import encoded
from testkit.ledgers import fill
from testkit.services import Postgres
from testkit.stores import Store

ROUNDS = 3
TARGET_SECONDS = 1
BY_MODEL = ("tenant", "model")

Sums = Mapping[tuple[str, ...], tuple[int, ...]]


class CpuClock:
    def __init__(self, server: Postgres | None) -> None:
        self._server = server and psutil.Process(server.process.pid)

    def __call__(self) -> float:
        total = time.process_time()
        for process in (self._server, *self._server.children()) if self._server else ():
            try:
                total += sum(process.cpu_times()[:4])  # with that of children that have ended
            except psutil.NoSuchProcess:
                continue
        return total


def every_minute(store: Store, query: UsageQuery, sums: Sequence[str]) -> Sums:
    """Release 1's statement, which reads `usage` alone."""
    groups = ", ".join(query.group_by)
    columns = ", ".join(f"sum({each})" for each in sums)
    span = f"minute >= {query.start} AND minute < {query.end}"
    rows = store.sql(f"SELECT {groups}, {columns} FROM usage WHERE {span} GROUP BY {groups}")
    return {tuple(row[: len(query.group_by)]): tuple(map(int, row[len(query.group_by) :])) for row in rows}


def counts_of(row: Row) -> tuple[int, ...]:
    exact = {
        "cost": int(Decimal(row["cost"]) * 10**9),
        "first_token_micros": round(row["first_token_seconds"] * 1e6),
    }
    return tuple(exact[name] if name in exact else row[name] for name in Counts._fields)


async def compare(
    name: str, clock: CpuClock, ours: Callable[[], Awaitable[Sums]], release_1: Callable[[], Sums]
) -> bool:
    """Prints one row, and says whether it meets the target with the same sums."""
    rounds = []
    for _ in range(ROUNDS):
        began_at = clock()
        found = await ours()
        rounds.append(clock() - began_at)
    began_at = clock()
    expected = await asyncio.to_thread(release_1)
    before = clock() - began_at
    seconds = statistics.median(rounds)
    sums = "same" if found == expected else "DIFFERENT"
    print(
        f"| {name} | {len(found):,} | {seconds:.2f} | {before:.2f} | {before / seconds:.0f} | {sums} |",
        flush=True,
    )
    return found == expected and seconds < TARGET_SECONDS


async def prepare(store: Store, ledger: SqlLedger, clock: CpuClock, options: argparse.Namespace) -> int:
    """Fills the ledger and rolls it up. Gives its last minute."""
    if not store.sql("SELECT 1 FROM usage LIMIT 1"):
        start = window("hour", time.time())[0] - options.days * DAY
        await asyncio.to_thread(fill, store, options.rows, options.tenants, start, options.days)
    began_at = clock()
    slices = 0
    [(last_minute,)] = store.sql("SELECT max(minute) FROM usage")
    while await ledger.roll_up(last_minute - HOUR // 4):
        slices += 1
    print(f"Rolled up once, in {slices} slices and {clock() - began_at:.0f} s of CPU.\n")
    if store.url:
        store.sql("VACUUM ANALYZE")  # or the server would do it during a measurement
    return last_minute


async def measure(store: Store, clock: CpuClock, options: argparse.Namespace) -> bool:
    async with opened(store.driver()) as database:
        ledger = SqlLedger(database)
        now = await prepare(store, ledger, clock, options)
        directory = TenantDirectory(LiveConfig(parse_config(b"")))
        month = window("month", now)

        async def report(query: UsageQuery) -> Sums:
            rows = list(await Reports(ledger, directory).rows(query))
            list(map(encoded, rows))
            return {(row["tenant"], row["model"]): counts_of(row) for row in rows}

        async def restore() -> Sums:
            for period in ("minute", "hour", "day"):
                await ledger.itemised_totals_since(window(period, now)[0])
                await ledger.totals_since(window(period, now)[0])
            await ledger.totals_since(month[0])
            return await ledger.itemised_totals_since(month[0])

        print(
            "| Work | Rows | CPU s | Reading every minute | Times faster | Sums |\n|---|---|---|---|---|---|"
        )
        met = []
        this_month = UsageQuery(start=month[0], end=month[1], group_by=BY_MODEL)
        spans = {
            "The calendar month": this_month,
            "The last 30 days": replace(this_month, start=now - 30 * DAY, end=now + 1),
            "Noon to noon, over two half months": replace(
                this_month,
                start=month[0] - 14 * DAY - 12 * HOUR,
                end=(month[0] + now) // 2 // DAY * DAY + 12 * HOUR,
            ),
        }
        for name, query in spans.items():
            met.append(
                await compare(
                    f"{name}, by tenant and model",
                    clock,
                    lambda query=query: report(query),
                    lambda query=query: every_minute(store, query, Counts._fields),
                )
            )
        itemised = UsageQuery(start=month[0], end=MAX_TIME, group_by=Item._fields)
        sums = ("requests", "input_tokens + output_tokens", "cost")
        name = "Restoring limits of every period, by tenant and by key and model"
        met.append(await compare(name, clock, restore, lambda: every_minute(store, itemised, sums)))
    return all(met)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", type=int, default=5_000_000)
    parser.add_argument("--tenants", type=int, default=2000)
    parser.add_argument("--days", type=int, default=31, help="up to now")
    parser.add_argument("--only", choices=("sqlite", "postgres"))
    parser.add_argument(
        "--keep", type=Path, metavar="DIR", help="keep the SQLite store here, and use it again"
    )
    options = parser.parse_args()
    met = []
    with ExitStack() as stack:
        if options.only != "postgres":
            print("\nSQLite")
            store = Store(directory=options.keep or Path(stack.enter_context(tempfile.TemporaryDirectory())))
            met.append(asyncio.run(measure(store, CpuClock(None), options)))
        if options.only != "sqlite":
            print("\nPostgreSQL")
            server = stack.enter_context(closing(Postgres()))
            met.append(asyncio.run(measure(Store(url=server.new_database()), CpuClock(server), options)))
    raise SystemExit(not all(met))


if __name__ == "__main__":
    main()
