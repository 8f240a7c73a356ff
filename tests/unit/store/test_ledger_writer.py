"""Usage that waits in memory while the store takes no writes."""

from types import SimpleNamespace

from structlog.testing import capture_logs

from extproc.domain.ledger import Counts, UsageKey
from extproc.store.database import opened
from extproc.store.drivers import Sqlite
from extproc.store.ledger import SqlLedger
from extproc.usage import ledger as writing


async def test_full_disk_keeps_usage_in_a_bounded_buffer_and_a_stop_logs_it(tmp_path, monkeypatch):
    for name, value in (("MAX_WAITING_ROWS", 1200), ("STOP_SECONDS", 2)):
        monkeypatch.setattr(writing, name, value)

    def entry(outcome):
        return UsageKey(outcome.minute, "t", "", "chat", "m", "m", "reported", False), Counts(requests=1)

    async with opened(Sqlite(str(tmp_path))) as database:
        ledger = SqlLedger(database)
        writer = writing.LedgerWriter(ledger, SimpleNamespace(entry=entry))
        await database.write(lambda db: db.exec_driver_sql("PRAGMA max_page_count = 1").all())
        for minute in (*range(1300), 0):
            writer.record(SimpleNamespace(minute=minute, request=SimpleNamespace(batch=False)))
        with capture_logs() as logs:
            await writer.close()
        assert "disk is full" in logs[0]["error"]
        assert sum(line.get("requests", 0) for line in logs) == 1201
        assert (writer.unwritten, writer.dropped) == (1200, 100)
        await database.write(lambda db: db.exec_driver_sql("PRAGMA max_page_count = 100000").all())
        await writer.flush()
        assert (await ledger.totals_since(0))["t"].requests == 1201
