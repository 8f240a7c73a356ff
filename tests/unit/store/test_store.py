"""The store's own promises, on both databases: formats, leases, and writes that are safe to repeat."""

import asyncio
import time
from contextlib import AsyncExitStack, closing
from pathlib import Path

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from structlog.testing import capture_logs

from extproc.config import ConfigError
from extproc.domain.batches import Batch, File, Line, LineResult, Page
from extproc.domain.ledger import Counts, Totals, UsageKey
from extproc.domain.storage import StoreUnavailable
from extproc.store import migrations, rows
from extproc.store.batches import SqlBatches
from extproc.store.database import Database, opened
from extproc.store.drivers import Postgres, Sqlite
from extproc.store.files import SqlFiles
from extproc.store.ledger import SqlLedger
from extproc.store.schema import metadata

ENTRY = UsageKey(60, "t", "", "chat", "m", "m", "reported", True), Counts(requests=1, input_tokens=7, cost=3)


async def running_batch(batches, name="b", tenant="t"):
    batch = Batch(
        id=name, tenant=tenant, key_name="", endpoint="", input_file_id="f", input_size=1, created_at=0
    )
    await batches.create(batch, quota=100)
    await batches.add_lines(name, [Line(n, "pending", bytes([n]), b"null", b"{}") for n in (1, 2)])
    await batches.accept(name)


async def test_migrations_make_exactly_the_declared_tables(database):
    assert await database.read(lambda db: compare_metadata(MigrationContext.configure(db), metadata)) == []
    assert ScriptDirectory(Path(migrations.__file__).parent).get_current_head() == str(migrations.REVISION)


async def test_replicas_that_start_together_migrate_once(store):
    async with AsyncExitStack() as stack:
        with capture_logs() as logs:
            await asyncio.gather(*(stack.enter_async_context(opened(store.driver())) for _ in range(4)))
    assert [line["event"] for line in logs] == ["database migrated"]
    assert store.sql("SELECT * FROM compatibility") == [(1,)]


async def test_this_release_runs_on_a_newer_format_that_only_adds_and_on_no_other(store, database):
    store.sql(f"UPDATE alembic_version SET version_num = '{migrations.REVISION + 1}'")
    for table in metadata.tables:
        store.sql(f"ALTER TABLE {table} ADD COLUMN added_later INTEGER NOT NULL DEFAULT 0")
    async with opened(store.driver()) as older:
        batches = SqlBatches(older, keeps_ledger=True)
        await running_batch(batches)
        await batches.record("b", [LineResult(1, "completed", b"1\n", ENTRY)])
        await SqlLedger(older).add("w", 1, [ENTRY])
        assert await SqlLedger(older).totals_since(0) == {"t": Totals(2, 14, 6)}
    assert store.sql("SELECT * FROM alembic_version") == [(str(migrations.REVISION + 1),)]

    store.sql(f"UPDATE compatibility SET oldest_revision = {migrations.REVISION + 1}")
    with closing(Database(store.driver())) as too_old:
        await too_old.check()
        with pytest.raises(StoreUnavailable, match="needs a newer release"):
            await SqlLedger(too_old).totals_since(0)


async def test_repeated_ledger_write_counts_once(database):
    ledger = SqlLedger(database)
    await asyncio.gather(*(ledger.add("w", 1, [ENTRY]) for _ in range(3)))
    for writer, sequence in (("w", 2), ("w", 1), ("other", 1)):
        await ledger.add(writer, sequence, [ENTRY])
    assert await ledger.totals_since(60) == {"t": Totals(3, 21, 9)}
    assert await ledger.totals_since(61) == {}


async def test_totals_can_be_itemised_and_confined_to_some_tenants(database):
    key, counts = ENTRY
    rows = [key, key._replace(minute=120), key._replace(key_name="ci", model="big"), key._replace(tenant="u")]
    ledger = SqlLedger(database)
    await ledger.add("w", 1, [(row, counts) for row in rows])
    assert await ledger.totals_since(0, ["u"]) == {"u": Totals(1, 7, 3)}
    assert await ledger.itemised_totals_since(0, ["t"]) == {
        ("t", key.key_name, key.requested_model, key.model): Totals(2, 14, 6),
        ("t", "ci", key.requested_model, "big"): Totals(1, 7, 3),
    }


async def test_line_that_two_replicas_ran_keeps_one_result_and_one_usage(database):
    batches = SqlBatches(database, keeps_ledger=True)
    await running_batch(batches)
    await asyncio.gather(
        *(batches.record("b", [LineResult(1, "completed", b"1\n", ENTRY)]) for _ in range(3))
    )
    await batches.close("b")
    assert (await batches.find("t", "b")).status == "in_progress"
    await batches.record("b", [LineResult(number, "failed", b"late\n") for number in (1, 2)])
    assert (await batches.cancel("b")).status == "finalizing"
    await asyncio.gather(batches.close("b"), batches.close("b"))
    batch = await batches.find("t", "b")
    assert (batch.status, batch.completed, batch.failed, batch.input_tokens) == ("completed", 1, 1, 7)
    assert sorted(file.size for file in await SqlFiles(database).newest("t", "", Page(9))) == [2, 5]
    assert await SqlLedger(database).totals_since(0) == {"t": Totals(1, 7, 3)}


async def test_batch_has_one_owner_until_its_lease_runs_out(store, database):
    batches = SqlBatches(database, keeps_ledger=False)
    await running_batch(batches)
    assert await batches.claim("x", [], busy=["t"]) is None
    claims = await asyncio.gather(*(batches.claim(owner, [], []) for owner in "xyz"))
    [owner] = [owner for owner, batch in zip("xyz", claims, strict=True) if batch]
    assert [batch.id for batch in await batches.renew(owner, ["b"])] == ["b"]
    store.sql("UPDATE batches SET leased_until = leased_until - 60")
    assert (await batches.claim("heir", [], [])).id == "b"
    assert await batches.renew(owner, ["b"]) == []
    await batches.release("heir", "b")
    await batches.cancel("b")
    assert (await batches.claim("full", [], busy=None)).status == "cancelling"


async def test_batch_that_gave_way_rests_and_then_comes_after_newer_ones(store, database):
    batches = SqlBatches(database, keeps_ledger=False)
    await running_batch(batches, "a")
    await batches.claim("x", [], [])
    await batches.release("x", "a", pause_seconds=30)
    assert await batches.claim("x", [], []) is None
    await running_batch(batches, "b")
    store.sql("UPDATE batches SET leased_until = leased_until - 60 WHERE id = 'a'")
    assert [(await batches.claim("x", [], [])).id for _ in range(2)] == ["b", "a"]


async def test_replica_whose_clock_is_wrong_takes_no_lease_early_and_loses_none(database, monkeypatch):
    batches = SqlBatches(database, keeps_ledger=False)
    await running_batch(batches)
    now = int(time.time())
    monkeypatch.setattr(rows, "now", lambda: now - 600)
    assert await batches.claim("behind", [], [])
    await batches.renew("behind", ["b"])
    monkeypatch.setattr(rows, "now", lambda: now + 600)
    assert await batches.claim("ahead", [], []) is None


async def test_sweep_frees_what_has_expired_but_not_an_input_still_to_be_read(store, database):
    files, batches = SqlFiles(database), SqlBatches(database, keeps_ledger=False)
    await running_batch(batches)
    await batches.record("b", [LineResult(1, "completed", b"1\n"), LineResult(2, "failed", b"2\n")])
    await batches.close("b")
    for name in ("kept", "deleted", "unread"):
        file = File(id=name, tenant="t", created_at=int(time.time()))
        for position in range(20):
            await files.append(file, position, b"x", quota=100)
        await (files.publish if name == "kept" else files.discard)(file)
    waiting = Batch(
        id="w", tenant="t", key_name="", endpoint="", input_file_id="unread", input_size=1, created_at=0
    )
    await batches.create(waiting, quota=100)
    store.sql("UPDATE files SET expires_at = 1 WHERE line_state = 'output'")
    while await files.sweep():
        pass
    assert sorted(store.sql("SELECT DISTINCT file_id FROM file_chunks")) == [("kept",), ("unread",)]
    assert store.sql("SELECT state FROM batch_lines") == [("error",)]
    assert len(store.sql("SELECT id FROM files")) == 3
    store.sql("UPDATE batches SET completed_at = 1 WHERE id = 'b'")
    await files.sweep()
    assert store.sql("SELECT id FROM batches") == [("w",)]


@pytest.mark.parametrize(
    "url", ["mysql://u:secret@h/d", "postgresql://u:p@secret@h/d", "postgresql://u:secret/x@h/d", "secret"]
)
def test_bad_database_url_is_refused_without_showing_it(url):
    with pytest.raises(ConfigError, match="postgresql://USER") as refused:
        Postgres(url)
    assert "secret" not in str(refused.value)


def test_data_directory_is_private_and_an_unusable_one_is_named(tmp_path):
    assert Path(Sqlite(str(tmp_path / "new")).name).stat().st_mode & 0o077 == 0
    with pytest.raises(ConfigError, match=r"cannot use the data directory .*extproc\.db"):
        Sqlite(str(tmp_path / "new/extproc.db"))
