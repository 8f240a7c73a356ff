"""Usage that the store will not take, or took and then lost."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import psutil
import pytest
from structlog.testing import capture_logs

from extproc.store.drivers import SQLITE_FILE, Sqlite
from extproc.store.ledger import SqlLedger
from extproc.usage import ledger as writing
from extproc.usage.other_writers import OtherWriters
from testkit.ledgers import writer_of
from testkit.stores import Store


@pytest.fixture
def store(tmp_path):
    return Store(directory=tmp_path / "data")


def minutes_in(store):
    return dict(store.sql("SELECT minute, requests FROM usage"))


async def test_full_disk_keeps_usage_in_a_bounded_buffer_and_a_stop_logs_it(database, monkeypatch):
    for name, value in (("MAX_WAITING_ROWS", 1200), ("STOP_SECONDS", 2)):
        monkeypatch.setattr(writing, name, value)
    writer, use = writer_of(database)
    await database.write(lambda db: db.exec_driver_sql("PRAGMA max_page_count = 1").all())
    use([*range(1300), 0])
    with capture_logs() as logs:
        await writer.close()
    assert "disk is full" in logs[0]["error"]
    assert sum(line.get("requests", 0) for line in logs) == 1201
    assert (writer.unwritten, writer.dropped, database.takes_writes) == (1200, 100, False)
    assert writer.stalled_seconds > 1
    await database.write(lambda db: db.exec_driver_sql("PRAGMA max_page_count = 100000").all())
    await writer.flush()
    assert (await SqlLedger(database).totals_since(0))["t"].requests == 1201
    assert writer.stalled_seconds == 0


async def write_then_lose(store, writer, use):
    """Stores minute 1, then 2 and 3, and takes the store back to when it had only the first."""
    with closing(store.connect()) as live, closing(sqlite3.connect(":memory:")) as backup:
        for minute in (1, 2, 3):
            use([minute])
            await writer.flush()
            if minute == 1:
                live.backup(backup)
        backup.backup(live)


@pytest.mark.parametrize("noticed", ["at the next write", "while idle", "at the stop"])
async def test_writes_that_the_store_lost_are_made_again_once(store, database, monkeypatch, noticed):
    writer, use = writer_of(database)
    await write_then_lose(store, writer, use)
    more = [3] if noticed == "at the next write" else []
    use(more)
    monkeypatch.setattr(writing, "CONFIRM_SECONDS", 0 if noticed == "while idle" else 1000)
    for _ in range(2):
        await (writer.close() if noticed == "at the stop" else writer.flush())
    assert (minutes_in(store), writer.gaps) == ({1: 1, 2: 1, 3: 1 + len(more)}, 0)


async def test_lost_writes_that_are_no_longer_kept_are_counted_and_block_nothing(
    store, database, monkeypatch
):
    monkeypatch.setattr(writing, "MAX_KEPT_ROWS", 1)
    writer, use = writer_of(database)
    await write_then_lose(store, writer, use)
    use([4])
    await writer.flush()
    assert (minutes_in(store), writer.gaps) == ({1: 1, 3: 1, 4: 1}, 1)


async def test_store_is_down_while_its_folder_is_away_and_usage_waits(store, database, tmp_path):
    writer, use = writer_of(database)
    store.directory.rename(tmp_path / "elsewhere")
    await database.check()
    use([1])
    await writer.flush()
    assert (database.is_up, writer.unwritten) == (False, 1) and "is gone" in database.problem
    (tmp_path / "elsewhere").rename(store.directory)
    await database.check()
    await writer.flush()
    assert minutes_in(store) == {1: 1}


@pytest.mark.skipif(not psutil.LINUX, reason="needs /proc")
async def test_deleted_store_is_not_swapped_for_a_new_one_and_can_be_copied_back(store, database, tmp_path):
    writer, use = writer_of(database)
    use([1])
    await writer.flush()
    shutil.rmtree(store.directory)
    Sqlite(str(store.directory))
    await database.check()
    assert "replaced" in database.problem
    for held in list(Path("/proc/self/fd").iterdir()):
        for name in (SQLITE_FILE, f"{SQLITE_FILE}-wal"):
            if held.exists() and str(held.readlink()) == f"{store.directory / name} (deleted)":
                shutil.copyfile(held, tmp_path / name)
    assert minutes_in(Store(directory=tmp_path)) == {1: 1}


async def test_only_another_process_s_new_writes_call_for_reading_the_ledger(database):
    ours, theirs = SqlLedger(database), SqlLedger(database)
    calls = []
    others = OtherWriters(ours, lambda: calls.append(others.active))
    await theirs.add("ended", 9, [])
    await others.look()
    await ours.add("ours", 1, [])
    await others.look()
    await theirs.add("running", 1, [])
    await others.look()
    await others.look()
    assert (calls, others.active) == ([1], 0)
