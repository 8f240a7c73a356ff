"""Release 1 writes and expires usage on a store that is migrated and rolled up under it."""

import asyncio
import csv
import subprocess
import time

from typer.testing import CliRunner

from extproc.cli import app
from extproc.domain.ledger import DAY, MAX_TIME, UsageQuery, window
from extproc.store.database import opened
from extproc.store.ledger import SqlLedger
from testkit.ledgers import fill, summed_by_minute
from testkit.pods import Pod
from testkit.product import Sidecar, Up, pool
from testkit.releases import release_1
from testkit.stores import infer, wait_until_written
from testkit.waiting import wait_for

EVERYTHING = UsageQuery(start=0, end=MAX_TIME, bucket="month", group_by=("tenant", "model"))


def csv_of(url):
    return ["usage", "--admin-url", url, "--format", "csv", "--bucket", "day"]


async def test_reports_stay_exact_through_a_rolling_update_and_a_rollback(run, new_store):
    store = new_store()
    config = {"pools": [pool(run(Pod()))]}
    today = window("day", time.time())[0]
    old = run(Up(config, *store.flags, command=release_1()))
    fill(store, rows=60, tenants=3, start=today - 20 * DAY, days=20)
    infer(old, 1)
    wait_until_written(old)

    new = run(Sidecar(config, *store.flags))
    wait_for(lambda: store.sql("SELECT until FROM usage_rollup_mark")[0][0] > today - DAY)
    theirs = subprocess.check_output([*release_1(), *csv_of(new.admin_address)], text=True).splitlines()
    ours = (await asyncio.to_thread(CliRunner().invoke, app, csv_of(old.admin_address))).output.splitlines()
    assert len(theirs) > 20 and list(csv.reader(theirs)) == [line[:12] for line in csv.reader(ours)]
    assert new.stop() == 0

    async with opened(store.driver()) as database:
        ledger = SqlLedger(database)
        while await ledger.roll_up(MAX_TIME):  # so that release 1 writes to a day that is rolled up
            pass
        infer(old, 1)
        assert old.stop() == 0
        expired = f"SELECT 1 FROM usage WHERE minute < {int(time.time()) - 10 * DAY}"
        run(Sidecar(config | {"ledger": {"retentionDays": 10}}, *store.flags, command=release_1()))
        wait_for(lambda: not store.sql(expired))
        assert await ledger.usage(EVERYTHING) == summed_by_minute(store, EVERYTHING)
        assert (await ledger.totals_since(0))["default"].requests == 2
